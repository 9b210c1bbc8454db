"""Depthwise convolutions and pooling: row programs that reduce a small window, with channels along the row.

Neighbouring places are computed together, so that they share loads. Padding is never stored: places near an edge
get code of their own, in which the padded taps are constants.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shark.graph.expr import (
    IDENTITIES,
    Const,
    Expr,
    Gather,
    Op,
    Position,
    Reduce,
    Tensor,
    apply,
    const,
    find,
    indices_in,
    inline,
    replace,
    substitute,
    tensors_read,
)
from shark.graph.index import Index, Var, digits_of
from shark.graph.ranges import settled
from shark.graph.sizes import Size, ceil_div, quotient, typical
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder
from shark.kernels.cpu.evaluate import Point, evaluate, placeholder, store
from shark.kernels.cpu.loops import block, loop, spans, within
from shark.kernels.cpu.rows import ELEMENTS_PER_WORK_GROUP
from shark.kernels.forms import RowProgram, form_of
from shark.kernels.kernel import Kernel
from shark.targets import CpuTarget

_MAX_TAPS = 49
_MAX_SIDE = 4096  # Finding the edges looks at each line and each column.


@dataclass(frozen=True)
class Window:
    """`form` with its rows as lines of `width` places."""

    form: RowProgram
    taps: int
    lines: Size
    height: int  # lines in an image, or 1 where that is not known
    width: int

    @staticmethod
    def of(output: Tensor, value: Expr, stored: Mapping[Tensor, Expr]) -> "Window | None":
        """`stored` has the expressions of the other kernels, among which a padding may be."""
        pads = [tensor for tensor in tensors_read(value) if tensor in stored and _is_padding(stored[tensor])]
        for candidate in [*(inline(value, pad, stored[pad]) for pad in pads[:1]), value]:
            form = form_of(output, candidate)
            reductions: list[Reduce] = find(Reduce, form.value) if isinstance(form, RowProgram) else []
            if not isinstance(form, RowProgram) or len(reductions) != 1 or form.reduces_rows or form.column.size == 1:
                continue
            taps, digits = reductions[0].over.size, digits_of(form.row, indices_in(form.value)) or []
            if not (digits and isinstance(taps, int) and taps <= _MAX_TAPS and isinstance(width := digits[-1][0], int)):
                continue
            height = digits[-2][0] if len(digits) > 1 else 1
            is_padded_along_row = any(form.column in node.variables for node in find(Position, form.value))
            if is_padded_along_row or max(width, typical(height)) > _MAX_SIDE:
                continue
            lines = quotient(form.row.size, width)
            return Window(form, taps, lines, height if isinstance(height, int) else 1, width)
        return None


def _is_padding(value: Expr) -> bool:
    match value:
        case Op(name="arith.select", arguments=(_, Gather(coordinates=coordinates), Const())):
            return all(isinstance(coordinate, Position) for coordinate in coordinates)
    return False


def window_kernel(window: Window, target: CpuTarget) -> Kernel:
    form, builder = window.form, Builder(target, [window.form.output])
    (reduction,) = find(Reduce, form.value)
    together = min(window.width, max(range(4, 8), key=lambda count: (window.width % count == 0, -abs(count - 6))))
    share = max(1, 4 * ELEMENTS_PER_WORK_GROUP // (window.width * typical(form.column.size) * window.taps))
    first, count = block(builder, builder.work_group(ceil_div(window.lines, share)), share, window.lines)
    total = placeholder()
    rest = vector_math.lower(replace(form.value, {reduction: total}))

    def terms_at(row: Index) -> list[Expr]:
        at_taps = ({form.row: row, reduction.over: Index.of(tap)} for tap in range(window.taps))
        return [settled(substitute(reduction.body, place)) for place in at_taps]

    def is_inside(y: Index, x: Index) -> bool:
        """Whether no tap is padded on account of the coordinate that is a number. The other is a variable."""
        body = settled(substitute(reduction.body, {form.row: y * window.width + x}))
        tests = (node for node in find(Op, body) if node.name == "arith.cmpi")
        return all((y + x).variables & test.variables for test in tests)

    def compute(rows: list[Index]) -> None:
        """The variables in `rows` are the loops' own, so the expressions hold them directly."""
        steps = [[vector_math.lower(apply(reduction.combiner, term, total)) for term in terms_at(row)] for row in rows]
        known = {var: var.index for row in rows for var in row.variables}
        point = Point(known)
        for (piece,) in spans(builder, Index.of(0), None, form.column.size, target.lanes):
            points = [point.at(form.row, row).across(form.column, piece) for row in rows]
            totals = [builder.constant(const(IDENTITIES[reduction.combiner]))] * len(rows)
            for tap in range(window.taps):
                for place, each in enumerate(points):
                    alone = Point(each.place, each.along, each.piece, {**each.values, total: totals[place]})
                    (totals[place],) = evaluate(builder, [alone], steps[place][tap])
            for each, value in zip(points, totals, strict=True):
                each.values[total] = value
            for each, value in zip(points, evaluate(builder, points, rest), strict=True):
                store(builder, each, value, form.output, form.row.index * form.column.size + form.column.index)

    inside_y = [y for y in range(window.height) if is_inside(Index.of(y), Var("x", window.width).index)]
    inside_x = [x for x in range(window.width) if is_inside(Var("y", window.height).index, Index.of(x))]
    for step in loop(builder, count):
        image = builder.variable(builder.index((first + step) // window.height), quotient(window.lines, window.height))
        for y in _bands(builder, (first + step) % window.height, inside_y, window.height):
            for left, length in _blocks(builder, inside_x, window.width, together):
                compute([(image * window.height + y) * window.width + left + x for x in range(length)])
    return builder.finish("window")


def _bands(builder: Builder, y: Index, inside: list[int], height: int) -> Iterator[Index]:
    """`y` once with the range in which no tap is padded, and once for all other lines, which test each tap."""
    low, high = (inside[0], inside[-1] + 1) if inside else (0, 0)
    for _ in within(builder, y, low, high):
        yield builder.variable(builder.index(y - low), high - low) + low
    # Counted round from the end of that range, the other lines are one range too.
    for _ in within(builder, (y + (height - high)) % height, 0, height - high + low):
        yield builder.variable(builder.index(y), height)


def _blocks(builder: Builder, inside: list[int], width: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and the length of each block of a line. Those with no padded tap share a loop."""
    if len(inside) < width - 2 * _MAX_TAPS:  # Too many edges to give each its own code.
        inside = list(range(width))
    starts, unpadded = range(0, width, size), set(inside)
    plain = [start for start in starts if {start, start + size - 1} <= unpadded]
    # Blocks that are all padding count as plain too. What lies between them keeps its tests inside the loop.
    plain = list(range(plain[0], plain[-1] + 1, size)) if plain else []
    for start in starts:
        if start not in plain:
            yield Index.of(start), min(size, width - start)
        elif start == plain[0]:
            for number in loop(builder, len(plain)):
                yield number * size + start, size
