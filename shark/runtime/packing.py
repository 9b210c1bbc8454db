"""Weights in the order and the format that the CPU's matmul kernels read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import numpy as np

from shark.runtime import winograd
from shark.runtime.formats import FORMATS, narrow_columns, widen_columns
from shark.runtime.tensors import Array

Axis = tuple[tuple[int, int], ...]  # the size and the stride of each digit, outermost first


@dataclass(frozen=True)
class Matrices:
    """A batch of K x N matrices, as a strided view of a weight."""

    weight: str
    size: int  # of the whole weight
    offset: int
    batch: Axis
    k: Axis
    n: Axis
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in axis) for axis in (self.batch, self.k, self.n))

    def view(self, weight: Array) -> Array:
        digits, unit = [*self.batch, *self.k, *self.n], np.dtype(self.dtype).itemsize
        shape, strides = [size for size, _ in digits], [stride * unit for _, stride in digits]
        return np.ndarray(shape, self.dtype, weight.reshape(-1).view(np.uint8), self.offset * unit, strides)


@dataclass(frozen=True)
class Packing:
    """Matrices side by side in panels, [batch][panel][word][column], each padded with zeros to whole panels."""

    columns: int
    parts: tuple[Matrices, ...]
    precision: str = "f32"
    limits_pairs: bool = False
    winograd: int = 0  # the side of the tile that 3x3 filters are transformed for

    @property
    def has_rounded(self) -> bool:
        return self.precision != "f32" and not (self.precision == "bf16" and self.parts[0].dtype == "bfloat16")

    @property
    def is_exact(self) -> bool:
        return not (self.has_rounded or self.winograd)

    @property
    def shape(self) -> tuple[int, ...]:
        panels, format = sum(-(-part.shape[2] // self.columns) for part in self.parts), FORMATS[self.precision]
        batch = (self.winograd + 2) ** 2 if self.winograd else max(part.shape[0] for part in self.parts)
        return batch, panels, format.words(self._depth) + format.footer, self.columns

    def pack(self, sources: Mapping[str, Array], destination: Array) -> None:
        for part, panels in self._panels(destination):
            matrices = part.view(np.ascontiguousarray(sources[part.weight])).reshape(part.shape)
            matrices = matrices.astype(np.float32, copy=False)
            if self.winograd:
                matrices = winograd.transform_filters(matrices, self.winograd)
            if self.precision != "f32":
                matrices = narrow_columns(matrices, FORMATS[self.precision], self.limits_pairs)
            for columns, panel in panels:
                panel[...] = matrices[:, :, columns].view(np.int32)

    def unpack(self, packed: Array, sources: dict[str, Array]) -> None:
        for part, panels in self._panels(packed):
            matrices = np.concatenate([panel for _, panel in panels], axis=2)
            if self.precision != "f32":
                matrices = widen_columns(matrices, FORMATS[self.precision], self._depth)
            matrices = matrices.view(np.float32)
            if self.winograd:
                matrices = winograd.restore_filters(matrices, self.winograd)
            view = part.view(sources.setdefault(part.weight, np.zeros(part.size, part.dtype).view(np.uint8)))
            view[...] = matrices[: part.shape[0]].reshape(view.shape)

    @property
    def _depth(self) -> int:
        return self.parts[0].shape[1] // (9 if self.winograd else 1)

    def _panels(self, memory: Array) -> Iterator[tuple[Matrices, list[tuple[slice, Array]]]]:
        panels = iter(memory.view(np.int32).reshape(self.shape).swapaxes(0, 1))
        for part in self.parts:
            width = part.shape[2]
            starts = range(0, width, self.columns)
            yield part, [(slice(n, n + self.columns), next(panels)[:, :, : width - n]) for n in starts]
