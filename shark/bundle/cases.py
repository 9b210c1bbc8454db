"""What is sent to a device, and what comes back."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shark.runtime.executable import Executable
from shark.runtime.tensors import Array, TensorSpec


@dataclass(frozen=True)
class Seeded:
    """A tensor that travels as a recipe: uniform values from `low` to `high`."""

    spec: TensorSpec
    seed: int
    low: float
    high: float

    @staticmethod
    def like(array: Array, seed: int) -> "Seeded":
        """With about the same spread, and within the same range, so that a variance stays positive."""
        sample = array.flat[:: max(1, array.size // 4096) | 1].astype(np.float64)
        sample = sample[np.isfinite(sample)] if np.isfinite(sample).any() else np.zeros(1)
        reach = math.sqrt(3) * sample.std()
        low, high = max(sample.mean() - reach, sample.min()), min(sample.mean() + reach, sample.max())
        return Seeded(TensorSpec.of(array), seed, float(low), float(high))

    def make(self) -> Array:
        values = np.random.default_rng(self.seed).random(math.prod(self.spec.shape), np.float32)
        values *= self.high - self.low
        values += self.low
        whole = self.spec.numpy_dtype.kind in "biu"
        return (values.round() if whole else values).astype(self.spec.numpy_dtype, copy=False).reshape(self.spec.shape)


Data = Seeded | Array


@dataclass(frozen=True)
class Case:
    name: str
    executable: Executable  # Its weights are laid out, but have no memory.
    tolerance: float = 1e-4


@dataclass(frozen=True)
class Contest:
    """Builds of one program. They get the same data, must agree, and are timed against the first."""

    name: str
    cases: list[Case]
    weights: dict[str, Data]
    inputs: list[Data]
    expected: list[Array] = field(default_factory=list)  # If empty, the first case's outputs are.
    rounds: int = 7
    limit_s: float = 60.0
    timeout_s: float = 120.0  # for one call
    cold_bytes: int = 0  # of other memory that is read between calls, as the rest of a model would
    about: dict[str, Any] = field(default_factory=dict)  # comes back with the outcomes

    def without(self, names: set[str]) -> "Contest":
        return dataclasses.replace(self, cases=[case for case in self.cases if case.name not in names])


@dataclass(frozen=True)
class Outcome:
    """A failure is a record, not an exception."""

    name: str
    status: str  # "ok", "wrong", "failed", "crashed" or "hung"
    seconds: list[float] = field(default_factory=list)  # for each round
    error: float | None = None
    message: str = ""
