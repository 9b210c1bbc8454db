"""Rules that reduce the ops which take indices to the few whose indices `indices` guards."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, is_static, positions, require

RULES = Rules()
MASKS = (torch.bool, torch.uint8)


def _spread(index: Any, source: Any, dim: int) -> Any:
    """A list of places along `dim`, as the index of a scatter."""
    if not source.dim():
        return index.long().view([])
    return index.long().view(positions(source, dim).shape).expand(source.shape)


def _wrapped(index: Any, size: int) -> Any:
    return torch.where((index < 0) & (index >= -size), index + size, index)


def _scatter(op: Any, x: Any, dim: int, index: Any, source: Any, *rest: Any) -> Any:
    """Gives torch-mlir only vectors and larger, and a source of the index's shape."""
    if is_static(index.numel()) and not index.numel():
        return x.clone()
    whole, index = torch.atleast_1d(x, index.long())
    source = torch.atleast_1d(source)[tuple(slice(size) for size in index.shape)]
    return op(whole, dim % whole.dim(), index, source, *rest).view(x.shape)


@RULES.of(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_values(x: Any, dim: int, index: Any, source: Any, *, reduce: str | None = None) -> Any:
    if not torch.is_tensor(source):
        source = x.new_full(index.shape, source)
    if reduce:
        return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")
    return _scatter(aten.scatter.src, x, dim, index, source)


@RULES.of(aten.scatter_add.default)
def _scatter_add(x: Any, dim: int, index: Any, source: Any) -> Any:
    return x.scatter_reduce(dim, index, source, "sum")


@RULES.of(aten.scatter_reduce.two)
def _scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    if x.dtype == torch.bool:
        return _scatter_reduce(x.long(), dim, index, source.long(), reduce, include_self=include_self) != 0
    start = x
    if not include_self:
        low, high = (
            (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        start = x.scatter(dim, index, {"prod": 1, "amax": low, "amin": high}.get(reduce, 0))
    total = _scatter(aten.scatter_reduce.two, start, dim, index, source, "sum" if reduce == "mean" else reduce)
    if reduce != "mean":
        return total
    counts = torch.full_like(x, include_self, dtype=torch.int64)
    counts = _scatter(aten.scatter_reduce.two, counts, dim, index, torch.ones_like(index).long(), "sum").clamp(min=1)
    return total / counts if x.is_floating_point() else total // counts.to(x.dtype)


@RULES.of(aten.index_add.default)
def _index_add(x: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1) -> Any:
    return x.scatter_add(dim, _spread(index, source, dim), source if alpha == 1 else source * alpha)


@RULES.of(aten.index_copy.default)
def _index_copy(x: Any, dim: int, index: Any, source: Any) -> Any:
    return x.scatter(dim, _spread(index, source, dim), source)


@RULES.of(aten.index_reduce.default)
def _index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True) -> Any:
    return x.scatter_reduce(dim, _spread(index, source, dim), source, reduce, include_self=include_self)


@RULES.of(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    whole = torch.atleast_1d(x)
    size = whole.shape[dim]
    chosen = torch.zeros(size).scatter(0, _wrapped(index.flatten(), size), 1).view(positions(whole, dim).shape)
    filler = value.to(x.dtype) if torch.is_tensor(value) else x.new_full((), value)
    return torch.where(chosen != 0, filler, whole).view(x.shape)


@RULES.of(aten.put.default)
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    scatter = torch.scatter_add if accumulate else torch.scatter
    return scatter(x.flatten(), 0, _wrapped(index.flatten(), x.numel()), source.flatten()).view(x.shape)


@RULES.of(aten.masked_scatter.default)
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().long().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().gather(0, places).view(x.shape), x)


@RULES.of(aten.gather.default)
def _gather(x: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    if x.dim() and index.dim():
        return NotImplemented
    return aten.gather(x.flatten(), 0, index.flatten()).view(index.shape)


@RULES.of(aten.index_select.default)
def _index_select(x: Any, dim: int, index: Any) -> Any:
    if x.dim() and index.dim():
        return NotImplemented
    chosen = aten.index_select(torch.atleast_1d(x), dim, index.flatten())
    return chosen if x.dim() else chosen.view([])


@RULES.of(aten.one_hot.default)
def _one_hot(x: Any, classes: int = -1) -> Any:
    if is_static(classes) and classes < 0:
        return NotImplemented
    every = torch.arange(classes)
    return (every.gather(0, x.flatten()).view(*x.shape, 1) == every).long()


@RULES.of(aten.embedding_bag.padding_idx, aten.embedding_bag.default)
def _embedding_bag(
    table: Any,
    index: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Any = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> Any:
    """The other three results serve only the gradient, so they are empty here."""
    bags = offsets.shape[0] - has_last_offset
    ends = torch.cat([offsets[1:], offsets.new_full([1], index.shape[0])])
    require((offsets <= ends) & (offsets[:1] == 0), "The offsets do not rise from 0 to at most the number of indices")
    # What belongs to no bag goes to a spare one.
    bag = (torch.arange(index.shape[0]).unsqueeze(1) >= offsets[1:]).sum(1)
    if padding is not None:
        bag = torch.where(index == padding % table.shape[0], bags, bag)
    rows = table.index_select(0, index)
    rows = rows if weights is None else rows * weights.unsqueeze(1)
    blank, reduce = table.new_zeros(bags + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    pooled = blank.scatter_reduce(0, _spread(bag, rows, 0), rows, reduce, include_self=False)[:bags]
    return pooled, *(index.new_zeros(0) for _ in range(3))


@RULES.of(aten.as_strided.default)
def _as_strided(x: Any, sizes: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Any:
    """Only where `x` is all of its memory, in order."""
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    return x.flatten().gather(0, _strided(sizes, strides, offset)).view(sizes)


@RULES.of(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Any, source: Any, sizes: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Any:
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    return x.flatten().scatter(0, _strided(sizes, strides, offset), source.flatten()).view(x.shape)


def _strided(sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Any:
    places = torch.full((), offset or 0)
    for size, stride in zip(sizes, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size) * stride
    return places.flatten()


@RULES.of(aten.unfold.default)
def _unfold(x: Any, dim: int, size: int, step: int) -> Any:
    if not x.dim():
        return x.view(1)[:size]
    dim %= x.dim()
    places = _strided([(x.shape[dim] - size) // step + 1, size], [step, 1], 0).clamp(0, x.shape[dim] - 1)
    return x.index_select(dim, places).unflatten(dim, (-1, size)).movedim(dim + 1, -1) if size else NotImplemented


@RULES.of(aten.index_put.default)
def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if all(index.dtype not in MASKS for _, index in given):
        places = aten.index(torch.arange(x.numel()).view(x.shape), indices).clamp(0, x.numel() - 1)
        scatter = torch.scatter_add if accumulate else torch.scatter
        return scatter(x.flatten(), 0, places.flatten(), _fitted(values, places.shape).flatten()).view(x.shape)
    if len(given) > 1:
        return NotImplemented
    first, mask = given[0][0], given[0][1] != 0
    before, after = x.shape[:first], x.shape[first + mask.dim() :]
    count = values.shape[-1 - len(after)] if values.dim() > len(after) else 1
    if is_static(count) and count == 0:
        return NotImplemented
    values = _fitted(values, [*before, count, *after])
    if count != 1:
        require(mask.sum() == count, "The mask does not select as many places as there are values")
        values = values.index_select(first, (mask.flatten().cumsum(0) - 1).clamp(0, count - 1))
    values = values.expand(*before, mask.numel(), *after).reshape(x.shape)
    return torch.where(mask.view(*mask.shape, *[1] * len(after)), x + values if accumulate else values, x)


def _fitted(values: Any, shape: Sequence[int]) -> Any:
    """Assignment allows more leading axes of size 1 than the target has."""
    return values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)


@RULES.of(aten.embedding_renorm.default)
def _embedding_renorm(table: Any, index: Any, limit: float, power: float) -> Any:
    norms = torch.linalg.vector_norm(table, power, 1, keepdim=True)
    is_used = torch.zeros(table.shape[0], 1).index_fill(0, index.flatten(), 1) != 0
    return torch.where(is_used & (norms > limit), table * (limit / (norms + 1e-7)), table)
