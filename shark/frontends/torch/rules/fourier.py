"""Rules for Fourier transforms, as products with the transform's matrix."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, is_static

RULES = Rules()
MAX_LENGTH = 4096  # The time and the memory grow with its square.

Parts = tuple[Any, Any]  # real and imaginary


def _waves(length: int, inputs: int, outputs: int, sign: int) -> Parts:
    turns = torch.arange(inputs).unsqueeze(1) * torch.arange(outputs) % length
    angles = torch.where(2 * turns > length, turns - length, turns) * (sign * math.tau / length)
    return angles.cos(), torch.where((turns == 0) | (2 * turns == length), 0, angles.sin())


def _times(x: Any, matrix: Any, dim: int) -> Any:
    moved = x.movedim(dim, -1)
    return (moved.reshape(-1, moved.shape[-1]) @ matrix).reshape(*moved.shape[:-1], -1).movedim(-1, dim)


def _transform(real: Any, imaginary: Any, dims: Sequence[int], sign: int) -> Parts:
    for dim in dims:
        cos, sin = _waves(real.shape[dim], real.shape[dim], real.shape[dim], sign)
        real, imaginary = (
            _times(real, cos, dim) - _times(imaginary, sin, dim),
            _times(real, sin, dim) + _times(imaginary, cos, dim),
        )
    return real, imaginary


def _scale(x: Any, lengths: Sequence[int], normalization: int) -> float | None:
    """None if the rules do not apply."""
    if x.dtype not in (torch.float32, torch.complex64) or not is_static(*lengths) or max(lengths) > MAX_LENGTH:
        return None
    return float(math.prod(lengths) ** (-normalization / 2))


@RULES.of(aten._fft_c2c.default)
def _complex_to_complex(x: Any, dims: Sequence[int], normalization: int, forward: bool) -> Any:
    if not (scale := _scale(x, [1, *(x.shape[dim] for dim in dims)], normalization)):
        return NotImplemented
    real, imaginary = _transform(x.real, x.imag, dims, -1 if forward else 1)
    return torch.complex(real * scale, imaginary * scale)


@RULES.of(aten._fft_r2c.default)
def _real_to_complex(x: Any, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    if not (scale := _scale(x, [x.shape[dim] for dim in dims], normalization)):
        return NotImplemented
    length = x.shape[dims[-1]]
    cos, sin = _waves(length, length, length // 2 + 1 if onesided else length, -1)
    real, imaginary = _transform(_times(x, cos, dims[-1]), _times(x, sin, dims[-1]), dims[:-1], -1)
    return torch.complex(real * scale, imaginary * scale)


@RULES.of(aten._fft_c2r.default)
def _complex_to_real(x: Any, dims: Sequence[int], normalization: int, length: int) -> Any:
    if not (scale := _scale(x, [*(x.shape[dim] for dim in dims[:-1]), length], normalization)):
        return NotImplemented
    last, count = dims[-1], length // 2 + 1
    real, imaginary = _transform(x.real.narrow(last, 0, count), x.imag.narrow(last, 0, count), dims[:-1], 1)
    cos, sin = _waves(length, count, length, 1)
    # Most frequencies stand for their mirror images too.
    frequencies = torch.arange(count).unsqueeze(1)
    weights = torch.where((frequencies == 0) | (2 * frequencies == length), scale, 2 * scale)
    return _times(real, cos * weights, last) - _times(imaginary, sin * weights, last)
