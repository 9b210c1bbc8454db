"""A model's weights, in one block of memory that the CPU's kernels read in place."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import iree.runtime as rt
import numpy as np

from shark.runtime.tensors import Array, aligned_bytes

SCOPE = "model"

Axis = tuple[tuple[int, int], ...]  # the size and the stride of each digit, outermost first


@dataclass(frozen=True)
class Matrices:
    """A batch of K x N matrices, as a strided view of an f32 weight."""

    weight: str
    size: int  # of the whole weight
    offset: int
    batch: Axis
    k: Axis
    n: Axis

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in axis) for axis in (self.batch, self.k, self.n))

    def view(self, weight: Array) -> Array:
        digits = [*self.batch, *self.k, *self.n]
        shape, strides = [size for size, _ in digits], [stride * 4 for _, stride in digits]
        return np.ndarray(shape, np.float32, weight.reshape(-1).view(np.uint8), self.offset * 4, strides)


@dataclass(frozen=True)
class Packing:
    """Matrices side by side in panels, [batch][panel][k][column], each padded with zeros to whole panels."""

    columns: int
    parts: tuple[Matrices, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        panels = sum(-(-part.shape[2] // self.columns) for part in self.parts)
        return max(part.shape[0] for part in self.parts), panels, self.parts[0].shape[1], self.columns

    def pack(self, sources: Mapping[str, Array], destination: Array) -> None:
        for part, panels in self._panels(destination):
            matrices = part.view(np.ascontiguousarray(sources[part.weight])).reshape(part.shape)
            for columns, panel in panels:
                panel[...] = matrices[:, :, columns]

    def unpack(self, packed: Array, sources: dict[str, Array]) -> None:
        for part, panels in self._panels(packed):
            view = part.view(sources.setdefault(part.weight, np.zeros(part.size * 4, np.uint8)))
            view[...] = np.concatenate([panel[: part.shape[0]] for _, panel in panels], axis=2).reshape(view.shape)

    def _panels(self, memory: Array) -> Iterator[tuple[Matrices, list[tuple[slice, Array]]]]:
        panels = iter(memory.view(np.float32).reshape(self.shape).swapaxes(0, 1))
        for part in self.parts:
            width = part.shape[2]
            starts = range(0, width, self.columns)
            yield part, [(slice(n, n + self.columns), next(panels)[:, :, : width - n]) for n in starts]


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
        """The model's own weights again, as bytes."""
        sources = {name: self[name].copy() for name in self.spans if name not in self.packings}
        for name, packing in self.packings.items():
            packing.unpack(self[name], sources)
        return sources

    def __getitem__(self, name: str) -> Array:
        offset, length = self.spans[name]
        return self.memory[offset : offset + length]

    def parameter_index(self) -> rt.ParameterIndex:
        index = rt.ParameterIndex()
        for name in self.spans:
            index.add_buffer(name, self[name])
        return index
