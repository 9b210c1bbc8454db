"""The product of compiling: all that is needed to run a model."""

from dataclasses import dataclass

from shark.runtime.dispatches import Dispatches
from shark.runtime.signature import Signature
from shark.runtime.weights import Weights
from shark.targets import Target

# A binary that has this function reports through it whether the last call overflowed f16.
OVERFLOW_FUNCTION = "shark_overflowed"


@dataclass(frozen=True)
class Executable:
    binary: bytes
    entry_point: str
    weights: Weights
    signature: Signature
    target: Target
    dispatches: Dispatches
