"""A model's weights, in one block of memory that the CPU's kernels read in place."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import iree.runtime as rt

from shark.runtime.packing import Packing
from shark.runtime.tensors import Array, aligned_bytes

SCOPE = "model"


@dataclass(frozen=True)
class Weights:
    memory: Array
    spans: dict[str, tuple[int, int]]  # offset and length in bytes
    packings: dict[str, Packing]  # how the weights that are not plain copies were made

    @staticmethod
    def snapshot(names: Iterable[str], packings: Mapping[str, Packing], sources: Mapping[str, Array]) -> "Weights":
        spans, end = {}, 0
        for name in names:
            length = math.prod(packings[name].shape) * 4 if name in packings else sources[name].nbytes
            spans[name] = (end, length)
            end += -(-length // 64) * 64
        weights = Weights(aligned_bytes(end), spans, {name: packings[name] for name in spans if name in packings})
        for name in spans:
            if name in packings:
                packings[name].pack(sources, weights[name])
            else:
                weights[name].view(sources[name].dtype).reshape(sources[name].shape)[...] = sources[name]
        return weights

    def sources(self) -> dict[str, Array]:
        """The model's own weights again, as bytes. One that is kept only in a narrow format has that rounding."""
        sources: dict[str, Array] = {}
        for name, packing in sorted(self.packings.items(), key=lambda item: item[1].is_exact):
            packing.unpack(self[name], sources)
        return sources | {name: self[name].copy() for name in self.spans if name not in self.packings}

    def __getitem__(self, name: str) -> Array:
        offset, length = self.spans[name]
        return self.memory[offset : offset + length]

    def parameter_index(self) -> rt.ParameterIndex:
        index = rt.ParameterIndex()
        for name in self.spans:
            index.add_buffer(name, self[name])
        return index
