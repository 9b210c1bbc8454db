"""Row programs: elementwise ops and reductions over the last axis, such as softmax and layer norm."""

import functools
import math
from collections.abc import Callable, Sequence

from shark.graph.expr import (
    IDENTITIES,
    Expr,
    Load,
    Op,
    Reduce,
    Tensor,
    apply,
    const,
    find,
    load,
    replace,
    substitute,
    walk,
)
from shark.graph.index import Index, Var
from shark.graph.ranges import settled, stretches
from shark.graph.sizes import ceil_div, largest, typical
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import SUM_CHUNK, Point, evaluate, hoist, placeholder, store
from shark.kernels.cpu.loops import Piece, block, count_of, fold, loop, pieces, spans
from shark.kernels.forms import RowProgram
from shark.kernels.kernel import Kernel
from shark.targets import WORKER_SCRATCH_BYTES, CpuTarget

# Vectors in flight at once: enough to fill the pipelines, and few enough for the registers.
INTERLEAVE = 4
ELEMENTS_PER_WORK_GROUP = 8192
MAX_SAVED_ROWS = 4
_MAX_CUT_ROW = 1 << 18  # Such a row is not shared between threads.


def row_kernel(
    form: RowProgram,
    target: CpuTarget,
    more_outputs: Sequence[Tensor] = (),
    after_row: Callable[[Builder, Point, Load], None] | None = None,
) -> Kernel:
    """`after_row` gets each whole row while it is still in the first-level cache, to write `more_outputs` from."""
    builder = Builder(target, [form.output, *more_outputs])
    row, column, value = form.row, form.column, vector_math.lower(form.value)
    over = form.over
    parts = stretches(value, column) if over is None and isinstance(column.size, int) else []
    is_cut = len(parts) > 1 and typical(column.size) <= _MAX_CUT_ROW
    is_whole_rows = over is not None and (form.reduces_rows or column.size == 1)
    depth = typical(over.size) if over and not form.reduces_rows else 1
    step = target.lanes * INTERLEAVE
    width = None if is_whole_rows or after_row or is_cut else max(1, ELEMENTS_PER_WORK_GROUP // depth // step) * step
    height = max(1, ELEMENTS_PER_WORK_GROUP // (min(typical(column.size), width or 1 << 62) * depth))
    column_block = builder.work_group(ceil_div(column.size, width) if width else 1)
    first_row, rows = block(builder, builder.work_group(ceil_div(row.size, height)), height, row.size)

    def new_row() -> Load | None:
        assert over
        fits = largest(over.size) * 4 * MAX_SAVED_ROWS <= WORKER_SCRATCH_BYTES // 2
        return load(builder.scratch(int(largest(over.size))), over.index) if fits else None

    for offset in loop(builder, rows):
        point = Point({row: first_row + offset})
        if is_whole_rows:
            point = point.at(column, Index.of(0)) if column.size == 1 else point
            value = run_reductions(builder, point, value, new_row)
        destination = load(form.output, row.index * column.size + column.index)
        if is_cut:
            _write_in_parts(builder, point, value, column, destination, parts)
        else:
            write_row(builder, point, value, column, destination, column_block, width)
        if after_row:
            after_row(builder, point, destination)
    return builder.finish("rows" if over else "elementwise")


def write_row(
    builder: Builder, point: Point, value: Expr, column: Var, destination: Load, number: Index, width: int | None
) -> None:
    """Stores `value` along block `number` of `column`, or along all of it."""
    hoist(builder, [point], value, column)
    for span in spans(builder, number, width, column.size, builder.target.lanes * INTERLEAVE):
        points = [point.across(column, piece) for piece in span]
        for each, result in zip(points, evaluate(builder, points, value), strict=True):
            store(builder, each, result, destination.tensor, destination.offset)


def _write_in_parts(
    builder: Builder, point: Point, value: Expr, column: Var, destination: Load, parts: Sequence[range]
) -> None:
    """Within each part, a padding or a concatenation needs no test, and reads whole vectors."""
    for part in parts:
        inside = Var("part", len(part))
        shift = {column: inside.index + part.start}
        shifted = load(destination.tensor, destination.offset.substitute(shift))
        write_row(builder, point, settled(substitute(value, shift)), inside, shifted, Index.of(0), None)


def run_reductions(
    builder: Builder, point: Point, value: Expr, new_row: Callable[[], Load | None], rows: Sequence[Load] = ()
) -> Expr:
    """Makes one pass along the row for each reduction in `value`, and returns what is left to compute.

    What a later pass would compute again is saved, in one of `rows` that is no longer read or in a new one.
    """
    rows = list(rows)
    while pending := find(Reduce, value):
        node = pending[0]
        result = placeholder(node.dtype)
        value = replace(value, {node: result})
        saves: dict[Expr, Load] = {}
        for saved in _needed_later(node, value):
            still_read = set(walk(replace(value, dict.fromkeys([saved, *saves], const(0)))))
            free = next((row for row in rows if row not in still_read and row not in saves.values()), None)
            if free is None and len(rows) < MAX_SAVED_ROWS and (free := new_row()):
                rows.append(free)
            if free:
                saves[saved] = free
        point.values[result] = _reduce_row(builder, point, node, saves)
        value = replace(value, saves)
    return value


def _needed_later(node: Reduce, rest: Expr) -> list[Expr]:
    computed = {part for part in walk(node.body) if isinstance(part, Op) and node.over in part.variables}
    return [part for part in walk(rest, opaque=computed.__contains__) if part in computed and part.dtype == "f32"]


def _reduce_row(builder: Builder, point: Point, node: Reduce, saves: dict[Expr, Load]) -> Value:
    over, lanes = node.over, builder.target.lanes
    hoist(builder, [point], node.body, over)
    first = -math.inf if node.combiner == vector_math.MAXIMUM_OF_NUMBERS else IDENTITIES[node.combiner]
    is_extreme, identity = math.isinf(first), builder.broadcast(builder.constant(const(first)), lanes)
    flags_nan = is_extreme and node.combiner in IDENTITIES
    left, right = placeholder(), placeholder()
    combiner = (
        vector_math.quick_extreme(node.combiner, right, left) if is_extreme else apply(node.combiner, left, right)
    )
    step = lanes * INTERLEAVE
    steps, rest = Index.of(over.size) // step, Index.of(over.size) % step

    def combine(total: Value, term: Value) -> Value:
        return evaluate(builder, [Point({}, values={left: total, right: term})], combiner)[0]

    def merged(values: Sequence[Value]) -> Value:
        """Unlike `combine`, this keeps a NaN on either side."""
        return functools.reduce(lambda a, b: builder.op(node.combiner, a, b), values)

    def terms(span: list[Piece]) -> list[Value]:
        points = [point.across(over, piece) for piece in span]
        values = evaluate(builder, points, node.body)
        for saved, row in saves.items():
            for each in points:
                store(builder, each, each.values[saved], row.tensor, row.offset)
        return [
            builder.op("arith.select", mask, value, identity)
            if (mask := each.mask(builder))
            else builder.broadcast(value, each.lanes)
            for value, each in zip(values, points, strict=True)
        ]

    def add(start: Index, totals: list[Value]) -> list[Value]:
        new = terms(pieces(builder, start, step))
        sums = [combine(total, term) for total, term in zip(totals, new, strict=False)]
        if not flags_nan:
            return sums
        # The quick maximum drops a NaN term, so those are gathered apart, two vectors to a test.
        flags = totals[-1]
        for pair in zip(new[::2], new[1::2], strict=True):
            unordered = builder.op("arith.cmpf", *pair, dtype="i1", attributes="predicate = 14")
            flags = builder.op("arith.ori", flags, builder.op("arith.extsi", unordered, dtype="i32"))
        return [*sums, flags]

    def add_steps(first: Index, count: Index) -> Value:
        no_flags = [builder.broadcast(builder.constant(const(0, "i32")), lanes)] if flags_nan else []
        sums = fold(builder, count, [identity] * INTERLEAVE + no_flags, lambda i, t: add((first + i) * step, t))
        result = functools.reduce(combine, sums[:INTERLEAVE])
        if not flags_nan:
            return result
        # All bits set is a NaN.
        bits = builder.op("arith.ori", builder.op("arith.bitcast", result, dtype="i32"), sums[-1])
        return builder.op("arith.bitcast", bits, dtype="f32")

    def add_chunk(chunk: Index, total: list[Value]) -> list[Value]:
        return [merged([*total, add_steps(*block(builder, chunk, SUM_CHUNK, steps))])]

    def add_last(count: Index, total: list[Value]) -> list[Value]:
        return [merged([*total, *terms([Piece(steps * step + count * lanes, lanes, may_overrun=True)])])]

    if largest(over.size) > SUM_CHUNK * step:
        parts = fold(builder, count_of(steps, SUM_CHUNK), [identity], add_chunk)
    else:
        parts = [] if steps is Index.of(0) else [add_steps(Index.of(0), steps)]
    if isinstance(over.size, int):
        parts += terms(pieces(builder, steps * step, over.size % step)) if over.size % step else []
    else:
        parts = fold(builder, count_of(rest, lanes), parts or [identity], add_last)
    full = [part for part in parts if part.lanes == lanes]
    vectors = ([merged(full)] if full else []) + [part for part in parts if part.lanes != lanes]
    return merged([builder.across_lanes(node.combiner, vector) for vector in vectors])
