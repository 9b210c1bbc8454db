"""Rules for ops that sort, search or scan. NaN is the largest value to PyTorch, and unordered to IREE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, is_static, positions, promoted

RULES = Rules()


def _keys(x: Any) -> Any:
    """Signed integers in the order of `x`."""
    if not x.is_floating_point():
        return x.long()
    wide, integer = (torch.float64, torch.int64) if x.dtype == torch.float64 else (torch.float32, torch.int32)
    size = x.to(wide).abs().view(integer)
    return torch.where(x != x, torch.iinfo(integer).max, torch.where(x < 0, size * -1, size))


@RULES.of(aten.sort.default)
def _sort(x: Any, dim: int = -1, descending: bool = False) -> Any:
    if not x.dim():
        return x.clone(), torch.zeros((), dtype=torch.int64)
    order = aten.sort.default(-1 - _keys(x) if descending else _keys(x), dim % x.dim())[1]
    return x.gather(dim, order.clamp(0, x.shape[dim] - 1)), order


@RULES.of(aten.sort.stable)
def _stable_sort(x: Any, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    return aten.sort.default(x, dim, descending)


@RULES.of(aten.topk.default)
def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    return tuple(part.narrow(dim, 0, k) if x.dim() else part for part in x.sort(dim, largest))


@RULES.of(aten.kthvalue.default)
def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    parts = [part.narrow(dim, k - 1, 1) if x.dim() else part for part in x.sort(dim)]
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


def _median(x: Any, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool) -> Any:
    if dim is None:
        return _median(x.flatten(), 0, skips_nan=skips_nan)[0]
    if not x.dim():
        return x.sort()
    numbers = (x == x).sum(dim, keepdim=True)
    place = (numbers - 1).clamp(min=0) >> 1
    if not skips_nan:
        place = torch.where(numbers < x.shape[dim], numbers, place)
    parts = [part.gather(dim, place) for part in x.sort(dim)]
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


def _extreme(x: Any, dim: int, keepdim: bool = False, *, reduce: Callable[..., Any]) -> Any:
    if not x.dim():
        return x.sort()
    best = reduce(x, dim, True)
    place = torch.where((x == best) | (x != x), positions(x, dim), x.shape[dim] - 1).amin(dim, keepdim)
    return best if keepdim else best.squeeze(dim), place


def _place_of_extreme(x: Any, dim: int | None = None, keepdim: bool = False, *, reduce: Callable[..., Any]) -> Any:
    if dim is None:
        return _extreme(x.flatten(), 0, reduce=reduce)[1].view([1] * x.dim() * keepdim)
    return _extreme(x, dim, keepdim, reduce=reduce)[1]


def _scan(parts: list[Any], dim: int, combine: Callable[..., list[Any]]) -> list[Any]:
    """Each step doubles the span that an element sums up. `combine` takes the earlier parts, then the later."""
    length, span = parts[0].shape[dim] if parts[0].dim() else 1, 1
    while span < length:
        joined = combine(*(part.narrow(dim, start, length - span) for start in (0, span) for part in parts))
        parts = [torch.cat([part.narrow(dim, 0, span), rest], dim) for part, rest in zip(parts, joined, strict=True)]
        span *= 2
    return [part.clone() for part in parts]


def _running_extreme(x: Any, dim: int, *, beats: Callable[..., Any]) -> Any:
    def combine(old: Any, old_place: Any, new: Any, new_place: Any) -> list[Any]:
        wins = beats(new, old) | (new != new)
        return [torch.where(wins, new, old), torch.where(wins, new_place, old_place)]

    if not x.dim():
        return x.sort()
    places = positions(x, dim).expand(x.shape)
    return tuple(_scan([x, places], dim, combine)) if is_static(x.shape[dim]) else NotImplemented


@RULES.of(aten.logcumsumexp.default)
def _logcumsumexp(x: Any, dim: int) -> Any:
    if x.dim() and not is_static(x.shape[dim]):
        return NotImplemented
    return _scan([x], dim, lambda old, new: [torch.logaddexp(old, new)])[0]


@RULES.of(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    edges: Any, x: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Any:
    """PyTorch's bisection, step for step, so that NaN and unsorted edges give the same places."""
    count = edges.shape[-1]
    if not is_static(count):
        return NotImplemented
    edges, x = promoted(edges if sorter is None else edges.gather(-1, sorter), x)
    flat = x.flatten() if edges.dim() == 1 else x
    low, high = torch.zeros_like(flat, dtype=torch.int64), torch.full_like(flat, count, dtype=torch.int64)
    for _ in range(count.bit_length()):
        middle = (low + high) >> 1
        edge = edges.gather(-1, middle.clamp(0, count - 1))
        is_before = (edge > flat if right or side == "right" else edge >= flat) | (low == high)
        low, high = torch.where(is_before, low, middle + 1), torch.where(is_before, middle, high)
    return low.view(x.shape).to(torch.int32 if out_int32 else torch.int64)


@RULES.of(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Any, edges: Any, **options: Any) -> Any:
    return _searchsorted(edges, x, **options)


@RULES.of(aten.isin.Tensor_Tensor)
def _isin(x: Any, members: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    found = (x.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found


for _op in (aten.median, aten.nanmedian):
    RULES[_op.default] = RULES[_op.dim] = partial(_median, skips_nan=_op == aten.nanmedian)
RULES[aten.max.dim] = partial(_extreme, reduce=torch.amax)
RULES[aten.min.dim] = partial(_extreme, reduce=torch.amin)
RULES[aten.argmax.default] = partial(_place_of_extreme, reduce=torch.amax)
RULES[aten.argmin.default] = partial(_place_of_extreme, reduce=torch.amin)
RULES[aten.cummax.default] = partial(_running_extreme, beats=torch.ge)
RULES[aten.cummin.default] = partial(_running_extreme, beats=torch.le)
