"""Contraction, row program, contraction. A few rows of scores at a time stay in the first-level cache."""

import math

from shark.graph.expr import Expr, Load, Op, apply, const, load, replace, transform
from shark.graph.index import Index, Var
from shark.graph.sizes import ceil_div, largest
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import Point, evaluate
from shark.kernels.cpu.loops import block, loop, row_tiles, tiles
from shark.kernels.cpu.matmul import Epilogue, multiply, tile_offsets, zero_sums
from shark.kernels.cpu.packing import Panels
from shark.kernels.cpu.rows import MAX_SAVED_ROWS, run_reductions, write_row
from shark.kernels.cpu.tiles import MAX_ROWS, Tiles
from shark.kernels.forms import Attention
from shark.kernels.kernel import Kernel
from shark.targets import WORKER_SCRATCH_BYTES, CpuTarget

# The rows of scores, and those that the row program saves, must fit in scratch memory.
MAX_KEYS = WORKER_SCRATCH_BYTES // 4 // (MAX_ROWS + MAX_SAVED_ROWS) - 256
# This becomes the maximum of a dynamic dimension that has none and that counts keys.
DEFAULT_MAX_KEYS = 8192


def rows_at_once(first: Tiles, second: Tiles) -> int:
    common = math.lcm(first.rows, second.rows)
    return common if common <= MAX_ROWS else max(first.rows, second.rows)


def attention_kernel(
    form: Attention, keys: Panels, values: Panels, first: Tiles, second: Tiles, target: CpuTarget
) -> Kernel:
    mix, key, zero = form.mix, form.mix.dot.over, Index.of(0)
    builder = Builder(target, [mix.output])
    height = rows_at_once(first, second)
    # The extra cache line keeps the rows from competing for one cache set.
    pitch = int(largest(keys.count, DEFAULT_MAX_KEYS)) * keys.columns + 16
    scores, scales = builder.scratch(height * pitch), builder.scratch(height)
    row = Var("row", height)
    score, spare_rows = load(scores, row.index * pitch + key.index), []
    weight, divisor = _without_divisor(replace(mix.dot.lhs, {form.scores: score}), key)
    weight, divisor = (transform(part, vector_math.divide_by_multiplying) for part in (weight, divisor))
    # One expression, so that both parts share their passes over the row.
    program = vector_math.lower(Op("f32", "pair", (weight, apply("arith.divf", 1.0, divisor)), None))
    epilogue = Epilogue(mix, lambda total: apply("arith.mulf", total, load(scales, row.index)))
    row_block = builder.work_group(ceil_div(mix.m.size, first.m))
    batch_block = builder.work_group(ceil_div(mix.batch.size, first.batch))
    first_batch, batches = block(builder, batch_block, first.batch, mix.batch.size)

    def at(batch: Index, rows: list[Index], offset: Index) -> Point:
        # Of a dynamic height, the last tile repeats its last row.
        is_padded = rows[-1] is not rows[0] + (len(rows) - 1)
        m = builder.least(rows[0] + offset, rows[-1], mix.m.size) if is_padded else rows[0] + offset
        return Point({mix.batch: batch, mix.m: m, row: offset})

    def score_tile(batch: Index, panel: Index, points: list[Point], top: Index) -> None:
        def query(offset: int, k: Index) -> Value:
            return evaluate(builder, [points[offset].at(form.scores.over, k)], form.scores.lhs)[0]

        sums = zero_sums(builder, len(points), keys.columns)
        sums = multiply(builder, sums, query, keys, keys.offset(batch, panel, zero), Index.of(keys.depth), first.unroll)
        for offset, total in zip(tile_offsets(builder, len(points), keys.columns, pitch), sums, strict=True):
            builder.store(total, scores, top * pitch + panel * keys.columns + offset)

    def new_row() -> Load:
        spare_rows.append(load(builder.scratch(pitch), key.index))
        return spare_rows[-1]

    def weigh_row(point: Point) -> None:
        weights, factor = run_reductions(builder, point, program, new_row, [score, *spare_rows]).operands
        builder.store(evaluate(builder, [point], factor)[0], scales, point.place[row])
        if weights is not score:
            write_row(builder, point, weights, key, score, zero, None)

    def mix_tile(batch: Index, panel: Index, points: list[Point], top: Index) -> None:
        def weight_at(offset: int, k: Index) -> Value:
            return builder.load(scores, (top + offset) * pitch + k)

        start, sums = values.offset(batch, panel, zero), zero_sums(builder, len(points), values.columns)
        sums = multiply(builder, sums, weight_at, values, start, Index.of(key.size), second.unroll)
        epilogue.write(builder, sums, points, panel, values.columns)

    for step in loop(builder, batches):
        batch = first_batch + step
        for rows in row_tiles(builder, row_block, first.m, mix.m.size, height):
            for panel in loop(builder, keys.count):
                for top, count in tiles(builder, zero, len(rows), len(rows), first.rows):
                    score_tile(batch, panel, [at(batch, rows, top + offset) for offset in range(count)], top)
            for offset in loop(builder, len(rows)):
                weigh_row(at(batch, rows, offset))
            for panel in loop(builder, values.count):
                for top, count in tiles(builder, zero, len(rows), len(rows), second.rows):
                    mix_tile(batch, panel, [at(batch, rows, top + offset) for offset in range(count)], top)
    return builder.finish("attention")


def _without_divisor(weight: Expr, key: Var) -> tuple[Expr, Expr]:
    """A softmax's division by its sum is cheaper after the second contraction, where rows are shorter."""
    match weight:
        case Op(name="arith.divf", arguments=(Op(name="math.exp") as powers, total)) if key not in total.variables:
            return powers, total
    return weight, const(1)
