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
    walk,
)
from shark.graph.index import Index, Var, ceil_div
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import SUM_CHUNK, Point, evaluate, hoist, store
from shark.kernels.forms import RowProgram
from shark.kernels.kernel import Kernel
from shark.targets import WORKER_SCRATCH_BYTES, CpuTarget

# Vectors in flight at once: enough to fill the pipelines, and few enough for the registers.
INTERLEAVE = 4
_ELEMENTS_PER_WORK_GROUP = 8192
_MAX_SAVED_ROWS = 4


def row_kernel(form: RowProgram, target: CpuTarget) -> Kernel:
    builder = Builder(target, [form.output])
    row, column, value = form.row, form.column, vector_math.lower(form.value)
    reductions: list[Reduce] = find(Reduce, value)
    is_whole_rows = bool(reductions) and (form.reduces_rows or column.size == 1)
    depth = reductions[0].over.size if reductions and not form.reduces_rows else 1
    step = target.lanes * INTERLEAVE
    width = column.size if is_whole_rows else min(column.size, max(1, _ELEMENTS_PER_WORK_GROUP // depth // step) * step)
    height = min(row.size, max(1, _ELEMENTS_PER_WORK_GROUP // (width * depth)))
    column_block = builder.work_group(ceil_div(column.size, width))
    first_row, rows = builder.block(builder.work_group(ceil_div(row.size, height)), height, row.size)

    def new_row() -> Load | None:
        size = reductions[0].over.size
        fits = size * 4 * _MAX_SAVED_ROWS <= WORKER_SCRATCH_BYTES // 2
        return load(builder.scratch(size), reductions[0].over.index) if fits else None

    for offset in builder.loop(rows):
        point = Point({row: first_row + offset})
        if is_whole_rows:
            point = point.at(column, Index.of(0)) if column.size == 1 else point
            value = run_reductions(builder, point, value, new_row)
        write_row(
            builder,
            point,
            value,
            column,
            form.output,
            row.index * column.size + column.index,
            column_block,
            width,
        )
    return builder.finish("rows" if reductions else "elementwise")


def write_row(
    builder: Builder,
    point: Point,
    value: Expr,
    column: Var,
    tensor: Tensor,
    destination: Index,
    block: Index | None = None,
    width: int | None = None,
) -> None:
    """Stores `value` along `column`, or along one block of it."""
    hoist(builder, [point], value, column)
    step = builder.target.lanes * INTERLEAVE
    for start, size in builder.tiles(block or Index.of(0), width or column.size, column.size, step):
        points = _spread(builder, point, column, start, size)
        for piece, result in zip(points, evaluate(builder, points, value), strict=True):
            store(builder, piece, result, tensor, destination)


def run_reductions(
    builder: Builder, point: Point, value: Expr, new_row: Callable[[], Load | None], rows: Sequence[Load] = ()
) -> Expr:
    """Makes one pass along the row for each reduction in `value`, and returns what is left to compute.

    What a later pass would compute again is saved, in one of `rows` that is no longer read or in a new one.
    """
    rows = list(rows)
    while pending := find(Reduce, value):
        node = pending[0]
        # Stands for the result, which is a scalar that `point` holds.
        result = load(Tensor(1, node.dtype), Index.of(0))
        value = replace(value, {node: result})
        saves: dict[Expr, Load] = {}
        shared = _needed_later(node, value)
        for saved in shared[:_MAX_SAVED_ROWS]:
            still_read = set(walk(replace(value, {saved: const(0), **dict.fromkeys(saves, const(0))})))
            free = next((row for row in rows if row not in still_read and row not in saves.values()), None)
            if free is None and len(rows) < _MAX_SAVED_ROWS and (free := new_row()):
                rows.append(free)
            if free:
                saves[saved] = free
        point.values[result] = _reduce_row(builder, point, node, saves)
        value = replace(value, saves)
    return value


def _needed_later(node: Reduce, rest: Expr) -> list[Expr]:
    computed = {part for part in walk(node.body) if isinstance(part, Op) and node.over in part.variables}
    return [part for part in walk(rest, opaque=computed.__contains__) if part in computed and part.dtype == "f32"]


def _spread(builder: Builder, point: Point, column: Var, start: Index, size: int) -> list[Point]:
    return [point.at(column, start + offset, lanes) for offset, lanes in builder.pieces(size)]


def _reduce_row(builder: Builder, point: Point, node: Reduce, saves: dict[Expr, Load]) -> Value:
    over, lanes = node.over, builder.target.lanes
    hoist(builder, [point], node.body, over)
    is_extreme = math.isinf(IDENTITIES[node.combiner])
    left, right = (load(Tensor(1, "f32"), Index.of(0)) for _ in range(2))
    combiner = (
        vector_math.quick_extreme(node.combiner, right, left) if is_extreme else apply(node.combiner, left, right)
    )

    def combine(total: Value, term: Value) -> Value:
        return evaluate(builder, [Point({}, None, {left: total, right: term})], combiner)[0]

    def terms(start: Index, size: int) -> list[Value]:
        points = _spread(builder, point, over, start, size)
        values = evaluate(builder, points, node.body)
        for saved, row in saves.items():
            for piece in points:
                store(builder, piece, piece.values[saved], row.tensor, row.offset)
        return [builder.broadcast(v, p.lanes) for v, p in zip(values, points, strict=True)]

    def merged(values: Sequence[Value]) -> Value:
        """Unlike `combine`, this keeps a NaN on either side."""
        return functools.reduce(lambda a, b: builder.op(node.combiner, a, b), values)

    def add(start: Index, totals: list[Value]) -> list[Value]:
        new = terms(start, step)
        sums = [combine(total, term) for total, term in zip(totals, new, strict=False)]
        if not is_extreme:
            return sums
        # The quick maximum drops a NaN term, so those are gathered apart, two vectors to a test.
        flags = totals[-1]
        for pair in zip(new[::2], new[1::2], strict=True):
            unordered = builder.op("arith.cmpf", *pair, dtype="i1", attributes="predicate = 14")
            flags = builder.op("arith.ori", flags, builder.op("arith.extsi", unordered, dtype="i32"))
        return [*sums, flags]

    def add_chunk(chunk: Index, total: list[Value]) -> list[Value]:
        first, count = builder.block(chunk, SUM_CHUNK, steps)
        no_flags = [builder.broadcast(builder.constant(const(0, "i32")), lanes)] if is_extreme else []
        sums = builder.fold(count, [identity] * INTERLEAVE + no_flags, lambda i, t: add((first + i) * step, t))
        result = functools.reduce(combine, sums[:INTERLEAVE])
        if is_extreme:  # All bits set is a NaN.
            bits = builder.op("arith.ori", builder.op("arith.bitcast", result, dtype="i32"), sums[-1])
            result = builder.op("arith.bitcast", bits, dtype="f32")
        return [result if steps <= SUM_CHUNK else merged([total[0], result])]

    step = lanes * INTERLEAVE
    steps = over.size // step
    identity = builder.broadcast(builder.constant(const(IDENTITIES[node.combiner])), lanes)
    parts = builder.fold(ceil_div(steps, SUM_CHUNK), [identity], add_chunk) if steps else []
    parts += terms(Index.of(steps * step), over.size % step) if over.size % step else []
    full = [part for part in parts if part.lanes == lanes]
    vectors = ([merged(full)] if full else []) + [part for part in parts if part.lanes != lanes]
    return merged([builder.across_lanes(node.combiner, vector) for vector in vectors])
