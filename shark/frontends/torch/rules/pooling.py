"""Rules for pooling, by gathering each window. torch-mlir keeps the plain cases, which it gets right."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, is_static

RULES = Rules()

Sizes = Sequence[int]


def _gather(x: Any, axes: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The windows along a new last axis, their flat places, and which of those are inside `x`.

    `axes` has a table for each pooled axis, whose rows are the places in each window.
    """
    rank = len(axes)
    place: Any = 0
    inside: Any = True
    for number, (table, size) in enumerate(zip(axes, x.shape[-rank:], strict=True)):
        shape = [1] * 2 * rank
        shape[number], shape[rank + number] = table.shape
        place, inside = table.view(shape) + place * size, ((table >= 0) & (table < size)).view(shape) & inside
    flat = x.flatten(-rank)
    place = place.flatten(rank).clamp(0, flat.shape[-1] - 1)
    return flat[..., place], place, inside.flatten(rank)


def _each(sizes: Sizes | int, rank: int) -> list[int]:
    return [sizes] * rank if isinstance(sizes, int) else list(sizes) * (rank // len(sizes))


def _sliding(x: Any, rank: int, ceil_mode: bool, kernel: Sizes, stride: Sizes, *rest: Sizes | int) -> list[Any]:
    axes = []
    settings = (_each(sizes, rank) for sizes in (kernel, stride or kernel, *rest))
    for size, width, step, padding, dilation in zip(x.shape[-rank:], *settings, strict=True):
        count = (size + 2 * padding - dilation * (width - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode:
            count = torch.sym_min(count, (size + padding - 1) // step + 1)
        axes.append(torch.arange(count).unsqueeze(1) * step - padding + torch.arange(width) * dilation)
    return axes


def _adaptive(x: Any, counts: Sizes) -> list[Any]:
    axes = []
    for size, count in zip(x.shape[-len(counts) :], counts, strict=True):
        number = torch.arange(count).unsqueeze(1)
        table = number * size // count + torch.arange(size // count + 2)
        axes.append(torch.where(table * count < (number + 1) * size, table, -1))
    return axes


def _largest(x: Any, axes: Sequence[Any]) -> tuple[Any, Any]:
    windows, place, inside = _gather(x, axes)
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    best = torch.where(inside, windows, least).amax(-1)
    first = torch.where(inside & (windows == best.unsqueeze(-1)), place, math.prod(x.shape[-len(axes) :])).amin(-1)
    last_nan = torch.where(inside & (windows != windows), place, 0).amax(-1)
    return best, torch.where(best != best, last_nan, first)


def _max_pool(
    rank: int,
    x: Any,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    ceil_mode: bool = False,
) -> Any:
    return _largest(x, _sliding(x, rank, ceil_mode, kernel, stride, padding, dilation))


@RULES.of(aten.max_pool2d.default)
def _max_pool2d(
    x: Any, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), dilation: Sizes = (1,), ceil_mode: bool = False
) -> Any:
    if ceil_mode or x.dim() != 4 or not x.is_floating_point():
        return _max_pool(2, x, kernel, stride, padding, dilation, ceil_mode)[0]
    return aten.max_pool2d(x, *(_each(sizes, 2) for sizes in (kernel, stride or kernel, padding, dilation)))


def _avg_pool(
    rank: int,
    x: Any,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    if rank == 2 and x.dim() == 4 and not (ceil_mode or divisor) and (counts_padding or not any(padding)):
        return aten.avg_pool2d(x, *(_each(sizes, 2) for sizes in (kernel, stride or kernel, padding)))
    axes = _sliding(x, rank, ceil_mode, kernel, stride, padding, 1)
    windows, _, inside = _gather(x, axes)
    count = inside.sum(-1)
    if counts_padding:
        ends = (size + width for size, width in zip(x.shape[-rank:], _each(padding, rank), strict=True))
        count = math.prod(
            (table < end).sum(-1).view([-1] + [1] * (rank - 1 - number))
            for number, (table, end) in enumerate(zip(axes, ends, strict=True))
        )
    return torch.where(inside, windows, 0).sum(-1) / (divisor or count)


@RULES.of(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(x: Any, counts: Sizes) -> Any:
    sizes = x.shape[-len(counts) :]
    if not all(counts):
        return NotImplemented
    if is_static(*sizes) and not any(size % count for size, count in zip(sizes, counts, strict=True)):
        return _avg_pool(len(counts), x, [size // count for size, count in zip(sizes, counts, strict=True)])
    windows, _, inside = _gather(x, _adaptive(x, counts))
    return torch.where(inside, windows, 0).sum(-1) / inside.sum(-1)


@RULES.of(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Any, counts: Sizes) -> Any:
    return _largest(x, _adaptive(x, counts)) if all(counts) else NotImplemented


@RULES.of(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(x: Any, places: Any, sizes: Sizes, *pooling: Sizes) -> Any:
    rank = len(sizes)
    blank = x.new_zeros(*x.shape[:-rank], math.prod(sizes))
    return blank.scatter(-1, places.flatten(-rank), x.flatten(-rank)).view(*x.shape[:-rank], *sizes)


RULES[aten.max_pool2d_with_indices.default] = partial(_max_pool, 2)
RULES[aten.max_pool3d_with_indices.default] = partial(_max_pool, 3)
RULES[aten.avg_pool2d.default] = partial(_avg_pool, 2)
RULES[aten.avg_pool3d.default] = partial(_avg_pool, 3)
