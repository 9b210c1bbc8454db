"""Rules for views, conversions and other plain ops, in the forms that torch-mlir lacks or gets wrong."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, is_static

RULES = Rules()


@RULES.of(aten.squeeze.dims, aten.squeeze.dim)
def _squeeze(x: Any, dims: Sequence[int] | int) -> Any:
    for dim in sorted({dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims)}, reverse=True):
        if x.dim() and x.shape[dim] == 1:
            x = aten.squeeze.dim(x, dim)
    return aten.alias(x)


@RULES.of(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(*bounds: Any, dtype: Any = None, **layout: Any) -> Any:
    is_real = any(isinstance(bound, float) for bound in bounds) and all(isinstance(b, int | float) for b in bounds)
    if is_real and dtype in (None, torch.float32, torch.float16, torch.bfloat16):
        # torch-mlir counts in f64, which IREE cannot hoist out of the program.
        start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        return (torch.arange(math.ceil((end - start) / step)).float() * step + start).to(dtype or torch.float32)
    return torch.arange(*bounds).to(dtype) if dtype in (torch.int8, torch.uint8) else NotImplemented


@RULES.of(aten.log_softmax.int)
def _log_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    return NotImplemented if dtype is None else x.to(dtype).log_softmax(dim)


@RULES.of(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Any, source: Any, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    if not source.shape[-1]:
        return x.clone()
    x = x.movedim((first, second), (-2, -1))
    rows, columns = torch.arange(x.shape[-2]).unsqueeze(1), torch.arange(x.shape[-1])
    spread = source[..., torch.minimum(rows, columns).clamp(0, source.shape[-1] - 1)]
    return torch.where(columns - rows == offset, spread, x).movedim((-2, -1), (first, second))


@RULES.of(aten._cdist_forward.default)
def _distances(a: Any, b: Any, power: float, mode: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), power, -1)


@RULES.of(aten._pdist_forward.default)
def _pairwise_distances(x: Any, power: float = 2) -> Any:
    count = x.shape[0]
    if not is_static(count) or count < 2:
        return NotImplemented
    distances = _distances(x, x, power, None)
    return torch.cat([distances[row, row + 1 :] for row in range(count - 1)])


@RULES.of(aten.empty_permuted.default, aten.empty_strided.default)
def _empty(sizes: Sequence[int], order: Sequence[int], **options: Any) -> Any:
    return torch.zeros(sizes, **options)


@RULES.of(aten.complex.default)
def _complex(real: Any, imaginary: Any) -> Any:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


@RULES.of(aten.polar.default)
def _polar(size: Any, angle: Any) -> Any:
    return torch.complex(size * angle.cos(), size * angle.sin())


@RULES.of(aten._conj.default, aten._conj_physical.default)
def _conjugate(x: Any) -> Any:
    return torch.complex(x.real, -x.imag) if x.is_complex() else x.clone()


@RULES.of(aten._to_copy.default)
def _convert(x: Any, *, dtype: Any = None, **layout: Any) -> Any:
    if x.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16):
        return aten._to_copy(aten._to_copy(x, dtype=torch.int32), dtype=dtype)  # PyTorch wraps what does not fit.
    if dtype is None or not (dtype.is_complex or x.is_complex()):
        return NotImplemented
    real, imaginary = (x.real, x.imag) if x.is_complex() else (x, torch.zeros_like(x))
    if dtype.is_complex:
        return torch.complex(real.to(dtype.to_real()), imaginary.to(dtype.to_real()))
    return (real != 0) | (imaginary != 0) if dtype == torch.bool else real.to(dtype, copy=True)


@RULES.of(aten.constant_pad_nd.default)
def _pad(x: Any, widths: Sequence[int], value: Any = 0) -> Any:
    if x.is_complex():
        pad = torch.nn.functional.pad
        return torch.complex(pad(x.real, widths, value=value.real), pad(x.imag, widths, value=value.imag))
    if not is_static(*widths) or min(widths, default=0) >= 0:
        return NotImplemented
    x = aten.constant_pad_nd(x, [max(width, 0) for width in widths], value)
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        x = aten.slice(x, -1 - number, max(-before, 0), after if after < 0 else None)
    return x
