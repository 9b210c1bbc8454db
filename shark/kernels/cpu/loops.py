"""Loops, branches and tilings in a kernel. A Python `for` over one runs its body once, to record it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shark.graph.index import Index, Var
from shark.graph.sizes import Size, at_most
from shark.kernels.cpu.builder import Builder, Value, names_of, types_of

Extent = Index | Size


@dataclass(frozen=True)
class Piece:
    """One vector of a row."""

    start: Index
    lanes: int
    may_overrun: bool = False  # The row's length is dynamic, and it may end inside this vector.


def loop(builder: Builder, count: Extent) -> Iterator[Index]:
    count = Index.of(count)
    if count is Index.of(1):
        yield Index.of(0)
    elif not at_most(count.upper, 0):
        counter = builder.fresh("index").name
        with builder.scope(f"scf.for {counter} = {_range(builder, count)}"):
            yield Var(counter, count.upper).index


def fold(
    builder: Builder, count: Extent, start: Sequence[Value], step: Callable[[Index, list[Value]], list[Value]]
) -> list[Value]:
    """A loop that carries values from one iteration to the next."""
    count = Index.of(count)
    if at_most(count.upper, 0):
        return list(start)
    if count is Index.of(1):
        return step(Index.of(0), list(start))
    counter = builder.fresh("index").name
    carried, results = ([builder.fresh(value.dtype, value.lanes) for value in start] for _ in range(2))
    pairs = ", ".join(f"{inner.name} = {outer.name}" for inner, outer in zip(carried, start, strict=True))
    header = f"scf.for {counter} = {_range(builder, count)} iter_args({pairs}) -> ({types_of(start)})"
    with builder.scope(f"{names_of(results)} = {header}"):
        builder.give(step(Var(counter, count.upper).index, carried))
    return results


def within(builder: Builder, index: Index, low: Size, high: Size) -> Iterator[None]:
    """Runs the body where `low <= index < high`."""
    if index.is_within(low, high):
        yield
    elif not (at_most(index.upper + 1, low) or at_most(high, index.lower) or at_most(high, low)):
        with builder.scope(f"scf.if {_test(builder, index, low, high).name}"):
            yield


def choose(
    builder: Builder,
    index: Index,
    at_zero: Callable[[], list[Value]],
    otherwise: Callable[[], list[Value]],
    like: Sequence[Value],
) -> list[Value]:
    """Both branches give values of the types of `like`."""
    if index.upper == 0:
        return at_zero()
    results = [builder.fresh(value.dtype, value.lanes) for value in like]
    with builder.scope(f"{names_of(results)} = scf.if {_test(builder, index, 0, 1).name} -> ({types_of(results)})"):
        builder.give(at_zero())
    with builder.scope("else"):
        builder.give(otherwise())
    return results


def count_of(extent: Extent, size: int) -> Index:
    """How many blocks of `size` cover `extent`."""
    return (Index.of(extent) + (size - 1)) // size


def block(builder: Builder, number: Index, size: int, extent: Extent) -> tuple[Index, Index]:
    """The start and the length of block `number`, when `extent` is cut into blocks of `size`."""
    start = number * size
    is_even = Index.of(extent) % size is Index.of(0)
    return start, Index.of(size) if is_even else builder.minimum(Index.of(extent) - start, size)


def tiles(builder: Builder, number: Index, size: int, extent: int, tile: int) -> Iterator[tuple[Index, int]]:
    """The start and the length of each tile in block `number`. A short last tile gets code of its own."""
    start, length = block(builder, number, size, extent)
    for count in loop(builder, length // tile):
        yield start + count * tile, tile
    for short in sorted({min(size, extent) % tile, extent % size % tile} - {0}):
        for _ in within(builder, length % tile, short, short + 1):
            yield start + length // tile * tile, short


def row_tiles(builder: Builder, number: Index, size: int, extent: Size, tile: int) -> Iterator[list[Index]]:
    """The rows of each tile in block `number`."""
    if isinstance(extent, int):
        for first, rows in tiles(builder, number, size, extent, tile):
            yield [first + row for row in range(rows)]
        return
    start, length = block(builder, number, size, extent)
    for count in loop(builder, length // tile):
        yield [start + count * tile + row for row in range(tile)]
    # Code for every short height would take long to compile. Two heights serve, and repeat the last row.
    first = start + length // tile * tile
    for low, rows in ((1, tile // 2), (tile // 2 + 1, tile - 1)):
        for _ in within(builder, length % tile, low, rows + 1):
            last = start + length - 1
            yield [first + row if row < low else builder.least(first + row, last, extent) for row in range(rows)]


def pieces(builder: Builder, start: Index, width: int) -> list[Piece]:
    """The vectors that cover `width` elements."""
    lanes = builder.target.lanes
    return [Piece(start + offset, min(lanes, width - offset)) for offset in range(0, width, lanes)]


def spans(builder: Builder, number: Index, size: int | None, extent: Size, step: int) -> Iterator[list[Piece]]:
    """The vectors of block `number` of a row, or of all of it, `step` elements at a time."""
    if isinstance(extent, int):
        for first, width in tiles(builder, number, size or extent, extent, step):
            yield pieces(builder, first, width)
        return
    start, length = block(builder, number, size, extent) if size else (Index.of(0), Index.of(extent))
    for count in loop(builder, length // step):
        yield pieces(builder, start + count * step, step)
    lanes = builder.target.lanes
    for count in loop(builder, count_of(length % step, lanes)):
        yield [Piece(start + length // step * step + count * lanes, lanes, may_overrun=True)]


def _test(builder: Builder, index: Index, low: Size, high: Size) -> Value:
    # As unsigned numbers, what is below `low` wraps around to above `high`.
    distances = builder.index(index - low), builder.index(high - low)
    return builder.op("arith.cmpi", *distances, dtype="i1", attributes="predicate = 6")


def _range(builder: Builder, count: Index) -> str:
    return f"{builder.index(0).name} to {builder.index(count).name} step {builder.index(1).name}"
