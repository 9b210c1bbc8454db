"""Contraction, row program, contraction. A few rows of scores at a time stay in the first-level cache."""

import math

from shark.graph.expr import Expr, Load, Op, apply, const, load, replace, transform
from shark.graph.index import Index, Var, ceil_div
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import Point, evaluate
from shark.kernels.cpu.matmul import Epilogue, multiply, tile_places, zero_sums
from shark.kernels.cpu.packing import Panels
from shark.kernels.cpu.rows import run_reductions, write_row
from shark.kernels.cpu.tiles import Tiles
from shark.kernels.forms import Attention
from shark.kernels.kernel import Kernel
from shark.targets import WORKER_SCRATCH_BYTES, CpuTarget

_MAX_ROWS = 16
# Beside the rows of scores, the row program may save a few of its own.
MAX_KEYS = WORKER_SCRATCH_BYTES // 4 // (_MAX_ROWS + 8) - 256


def rows_at_once(first: Tiles, second: Tiles) -> int:
    common = math.lcm(first.rows, second.rows)
    return common if common <= _MAX_ROWS else max(first.rows, second.rows)


def attention_kernel(
    form: Attention, keys: Panels, values: Panels, first: Tiles, second: Tiles, target: CpuTarget
) -> Kernel:
    mix, key = form.mix, form.mix.dot.over
    builder = Builder(target, [mix.output])
    height = rows_at_once(first, second)
    # The extra cache line keeps the rows from competing for one cache set.
    pitch = keys.count * keys.columns + 16
    scores, scales = builder.scratch(height * pitch), builder.scratch(height)
    row = Var("row", height)
    score = load(scores, row.index * pitch + key.index)
    weight, divisor = _without_divisor(replace(mix.dot.lhs, {form.scores: score}), key)
    weight, divisor = (transform(part, vector_math.divide_by_multiplying) for part in (weight, divisor))
    # One expression, so that both parts share their passes over the row.
    program = vector_math.lower(Op("f32", "pair", (weight, apply("arith.divf", 1.0, divisor)), None))
    scale = Var("m_in_scratch", height)
    epilogue = Epilogue(mix, lambda total: apply("arith.mulf", total, load(scales, mix.m.index - scale.index)))
    row_block = builder.work_group(ceil_div(mix.m.size, first.m))
    batch_block = builder.work_group(ceil_div(mix.batch.size, first.batch))
    first_batch, batches = builder.block(batch_block, first.batch, mix.batch.size)

    def score_tile(batch: Index, panel: Index, m: Index, top: Index, rows: int) -> None:
        def query(offset: int, k: Index) -> Value:
            place = {mix.batch: batch, mix.m: m + top + offset, form.scores.over: k}
            return evaluate(builder, [Point(place)], form.scores.lhs)[0]

        start, sums = keys.offset(batch, panel, Index.of(0)), zero_sums(builder, rows, keys.columns)
        sums = multiply(builder, sums, query, keys, start, Index.of(keys.depth), first.unroll)
        for offset, column, total in tile_places(builder, sums, keys.columns):
            builder.store(total, scores, (top + offset) * pitch + panel * keys.columns + column)

    def weigh_row(batch: Index, m: Index, offset: Index) -> None:
        def new_row() -> Load:
            return load(builder.scratch(key.size), key.index)

        point = Point({mix.batch: batch, mix.m: m + offset, row: offset})
        weights, factor = run_reductions(builder, point, program, new_row, [score]).operands
        builder.store(evaluate(builder, [point], factor)[0], scales, offset)
        if weights is not score:
            write_row(builder, point, weights, key, scores, score.offset)

    def mix_tile(batch: Index, panel: Index, m: Index, top: Index, rows: int) -> None:
        def weight_at(offset: int, k: Index) -> Value:
            return builder.load(scores, (top + offset) * pitch + k)

        start, sums = values.offset(batch, panel, Index.of(0)), zero_sums(builder, rows, values.columns)
        sums = multiply(builder, sums, weight_at, values, start, Index.of(key.size), second.unroll)
        epilogue.write(builder, sums, Point({mix.batch: batch, scale: m}), m + top, panel, values.columns)

    for step in builder.loop(batches):
        for m, count in builder.tiles(row_block, first.m, mix.m.size, height):
            for panel in builder.loop(keys.count):
                for top, rows in builder.tiles(Index.of(0), count, count, first.rows):
                    score_tile(first_batch + step, panel, m, top, rows)
            for offset in builder.loop(count):
                weigh_row(first_batch + step, m, offset)
            for panel in builder.loop(values.count):
                for top, rows in builder.tiles(Index.of(0), count, count, second.rows):
                    mix_tile(first_batch + step, panel, m, top, rows)
    return builder.finish("attention")


def _without_divisor(weight: Expr, key: Var) -> tuple[Expr, Expr]:
    """A softmax's division by its sum is cheaper after the second contraction, where rows are shorter."""
    match weight:
        case Op(name="arith.divf", arguments=(Op(name="math.exp") as powers, total)) if key not in total.variables:
            return powers, total
    return weight, const(1)
