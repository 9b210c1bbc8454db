"""The product of compiling: all that is needed to run a model."""

from dataclasses import dataclass

from shark.runtime.dispatches import Dispatches
from shark.runtime.signature import Signature
from shark.runtime.weights import Weights
from shark.targets import Target


@dataclass(frozen=True)
class Executable:
    binary: bytes
    entry_point: str
    weights: Weights
    signature: Signature
    target: Target
    dispatches: Dispatches
