"""A model's weights, in one block of memory that the CPU's kernels read in place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import iree.runtime as rt
import numpy as np

from shark.runtime.tensors import Array, aligned_bytes

SCOPE = "model"


class Derived(Protocol):
    """A weight in another layout, which is written only into its final place."""

    @property
    def nbytes(self) -> int: ...

    def write(self, destination: Array) -> None: ...


@dataclass(frozen=True)
class Weights:
    memory: Array
    spans: dict[str, tuple[int, int]]  # offset and length in bytes

    @staticmethod
    def snapshot(sources: Mapping[str, Array | Derived]) -> "Weights":
        spans, end = {}, 0
        for name, source in sources.items():
            spans[name] = (end, source.nbytes)
            end += -(-source.nbytes // 64) * 64
        weights = Weights(aligned_bytes(end), spans)
        for name, source in sources.items():
            if isinstance(source, np.ndarray):
                weights[name].view(source.dtype).reshape(source.shape)[...] = source
            else:
                source.write(weights[name])
        return weights

    def __getitem__(self, name: str) -> Array:
        offset, length = self.spans[name]
        return self.memory[offset : offset + length]

    def parameter_index(self) -> rt.ParameterIndex:
        index = rt.ParameterIndex()
        for name in self.spans:
            index.add_buffer(name, self[name])
        return index
