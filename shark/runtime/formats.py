"""The number formats of a CPU matmul's operands. Kernels narrow activations, and NumPy narrows weights, by this table.

Each format puts a few values along K into one 32-bit word, so a narrow matmul is a shorter one on words.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from shark.runtime.tensors import Array

# With norms within these, an int16 sum cannot overflow 32 bits. Both leave room for rounding at any allowed depth.
INT16_ROW_NORM, INT16_COLUMN_NORM = 32500, 65000
INT8_LARGEST, INT8_ZERO = 127, 128  # The instructions take activations as unsigned, so they are shifted.
MAX_DEPTH = 1 << 15


@dataclass(frozen=True)
class Format:
    name: str
    group: int  # values in a word
    footer: int = 0  # the rows after a panel's words: each column's scale, and then what the shifted zero adds

    @property
    def is_integer(self) -> bool:
        return self.footer > 0

    @property
    def word_type(self) -> str:
        return "f32" if self.group == 1 else "i32"

    @property
    def sum_type(self) -> str:
        return "i32" if self.is_integer else "f32"

    def rotation(self, depth: int) -> int:
        """How many values are mixed before rounding, so that no outlier decides the scale alone."""
        if self.name != "int8":
            return 1
        return next(size for size in (128, 64, 32, 16) if -depth % size * 16 <= depth or size == 16)

    def words(self, depth: int) -> int:
        block = max(self.group, self.rotation(depth))
        return -(-depth // block) * block // self.group


FORMATS = {
    each.name: each for each in (Format("f32", 1), Format("int16", 2, 1), Format("bf16", 2), Format("int8", 4, 2))
}
F32 = FORMATS["f32"]


def signs(size: int) -> Array:
    """Irregular signs. Without them a Hadamard matrix would gather a row's mean into one outlier."""
    return np.array([1 - 2 * (pow(place + 2, 65, 131) != 1) for place in range(size)], np.float32)


def _rotation_matrix(size: int) -> Array:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix * signs(size)


def narrow_columns(matrices: Array, format: Format, limits_pairs: bool) -> Array:
    """From [batch][k][n] in f32 to [batch][words, then the footer][n].

    `limits_pairs` is for an instruction that adds two int8 products in 16 bits.
    """
    batch, depth, width = matrices.shape
    values: Array = np.zeros((batch, format.words(depth) * format.group, width), np.float32)
    values[:, :depth] = matrices
    if not format.is_integer:
        return _as_words(values.astype(ml_dtypes.bfloat16), format)
    with np.errstate(invalid="ignore", over="ignore"):
        if format.name == "int16":
            norms = np.sqrt(np.einsum("bkn,bkn->bn", values, values, dtype=np.float64))
            scales = np.maximum(norms / INT16_COLUMN_NORM, np.abs(values).max(1) / np.iinfo(np.int16).max)
        else:
            size = format.rotation(depth)
            values = (_rotation_matrix(size) / size @ values.reshape(batch, -1, size, width)).reshape(values.shape)
            sizes = np.abs(values)
            scales = (sizes[:, ::2] + sizes[:, 1::2] if limits_pairs else sizes).max(1) / INT8_LARGEST
        # A column with a NaN or an infinity gets such a scale, which every result of that column then shows.
        scales = np.maximum(scales, np.finfo(np.float32).tiny).astype(np.float32)[:, None]
        whole = np.rint(np.divide(values, scales, out=values), out=values).astype(format.name)
    footer = [scales.view(np.int32), whole.sum(1, np.int32, keepdims=True) * np.int32(INT8_ZERO)]
    return np.concatenate([_as_words(whole, format), *footer[: format.footer]], axis=1)


def widen_columns(narrowed: Array, format: Format, depth: int) -> Array:
    """Undoes `narrow_columns`, but for its rounding."""
    (batch, _, width), words = narrowed.shape, format.words(depth)
    parts = np.ascontiguousarray(narrowed[:, :words]).view(format.name if format.is_integer else ml_dtypes.bfloat16)
    values = parts.reshape(batch, words, width, -1).swapaxes(2, 3).reshape(batch, -1, width).astype(np.float32)
    if format.is_integer:
        values *= narrowed[:, words : words + 1].view(np.float32)
    if (size := format.rotation(depth)) > 1:
        values = (_rotation_matrix(size).T @ values.reshape(batch, -1, size, width)).reshape(values.shape)
    return values[:, :depth]


def _as_words(values: Array, format: Format) -> Array:
    batch, depth, width = values.shape
    grouped = values.reshape(batch, math.ceil(depth / format.group), format.group, width).swapaxes(2, 3)
    return np.ascontiguousarray(grouped).view(np.int32)[..., 0]
