"""Contraction, row program, contraction. A few rows of scores at a time stay in the first-level cache."""

import math
from collections.abc import Iterable

from shark.graph.expr import Expr, Load, Op, apply, const, load, replace, transform, walk
from shark.graph.index import Index, Var
from shark.graph.ranges import settled
from shark.graph.sizes import Size, ceil_div, example, largest
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import Point, evaluate, placeholder
from shark.kernels.cpu.loops import Piece, block, choose, count_of, fold, loop, row_tiles, tiles
from shark.kernels.cpu.matmul import Epilogue, multiply, tile_offsets, zero_sums
from shark.kernels.cpu.narrowing import NarrowRows, low_bits, pad, widened
from shark.kernels.cpu.packing import DEFAULT_MAX_KEYS, Panels
from shark.kernels.cpu.rows import INTERLEAVE, MAX_SAVED_ROWS, run_reductions, write_row
from shark.kernels.cpu.softmax import mask_of, over_fewer, quick_softmax_of
from shark.kernels.cpu.tiles import MAX_ROWS, Tiles
from shark.kernels.forms import Attention
from shark.kernels.kernel import Kernel
from shark.runtime.formats import INT16_ROW_NORM
from shark.targets import WORKER_SCRATCH_BYTES, CpuTarget

# The rows of scores, and those that the row program saves, must fit in scratch memory.
MAX_KEYS = WORKER_SCRATCH_BYTES // 4 // (MAX_ROWS + MAX_SAVED_ROWS) - 256
MAX_NARROW_KEYS, MAX_NARROW_HEAD = DEFAULT_MAX_KEYS, 512  # Narrowed rows need scratch memory too.
_NOT_EQUAL = 13  # arith.cmpf's predicate, which a NaN meets


def rows_at_once(first: Tiles, second: Tiles) -> int:
    common = math.lcm(first.rows, second.rows)
    return common if common <= MAX_ROWS else max(first.rows, second.rows)


def attention_kernel(
    form: Attention, keys: Panels, values: Panels, first: Tiles, second: Tiles, target: CpuTarget
) -> Kernel:
    mix, builder = form.mix, Builder(target, [form.output])
    writer = _Writer(builder, form, keys, values, first, second)
    row_block = builder.work_group(ceil_div(mix.m.size, first.m))
    batch_block = builder.work_group(ceil_div(mix.batch.size, first.batch))
    first_batch, batches = block(builder, batch_block, first.batch, mix.batch.size)
    for step in loop(builder, batches):
        writer.attend(
            first_batch + step, row_tiles(builder, row_block, first.m, mix.m.size, rows_at_once(first, second))
        )
    return builder.finish("attention")


class _Writer:
    def __init__(
        self, builder: Builder, form: Attention, keys: Panels, values: Panels, first: Tiles, second: Tiles
    ) -> None:
        self._builder, self._form, self._keys, self._values = builder, form, keys, values
        self._first, self._second, self._key = first, second, form.mix.dot.over
        height, self._longest = rows_at_once(first, second), int(largest(self._key.size, DEFAULT_MAX_KEYS))
        # The extra cache line keeps the rows from competing for one cache set.
        self._pitch = ceil_div(self._longest, keys.columns) * keys.columns + 16
        self._row = Var("row", height)
        self._score = load(builder.scratch(height * self._pitch), self._row.index * self._pitch + self._key.index)
        self._factor = load(builder.scratch(height), self._row.index)
        self._spare_rows: list[Load] = []
        weight = settled(replace(form.mix.dot.lhs, {form.scores: self._score}))
        original = quick_softmax_of(weight, self._key)
        self._mask = original and mask_of(original.argument, self._score)
        # What is the same for every row, as a padding mask is, is computed once.
        shared = walk(original.argument, opaque=self._is_shared) if original else []
        self._shared: dict[Expr, Load] = {
            node: load(builder.scratch(self._pitch), self._key.index)
            for node in list(filter(self._is_shared, shared))[:1]
        }
        self._weight = replace(weight, self._shared)
        self._softmax = quick_softmax_of(self._weight, self._key)
        depth = form.scores.over.size
        self._queries, self._weights = (
            NarrowRows.in_scratch(builder, height, longest, size, panels.format) if panels.format.group > 1 else None
            for longest, size, panels in ((example(depth), depth, keys), (self._longest, self._key.size, values))
        )

    def _is_shared(self, node: Expr) -> bool:
        is_by_key = self._key in node.variables and node.variables <= {self._key, self._form.mix.batch}
        return is_by_key and isinstance(node, Op) and node.dtype == "f32"

    def attend(self, batch: Index, row_tiles: Iterable[list[Index]]) -> None:
        point, mix = Point({self._form.mix.batch: batch}), self._form.mix
        for node, row in self._shared.items():
            write_row(self._builder, point, vector_math.lower(node), self._key, row, Index.of(0), None)
        seen = None if self._mask and mix.m in self._mask.variables else self._keys_seen([point])
        for rows in row_tiles:
            self._attend_rows(batch, rows, seen)

    def _attend_rows(self, batch: Index, rows: list[Index], keys: Size | None) -> None:
        builder, mix, zero = self._builder, self._form.mix, Index.of(0)

        def at(offset: Index) -> Point:
            # Of a dynamic height, the last tile repeats its last row.
            is_padded = rows[-1] is not rows[0] + (len(rows) - 1)
            m = builder.least(rows[0] + offset, rows[-1], mix.m.size) if is_padded else rows[0] + offset
            return Point({mix.batch: batch, mix.m: m, self._row: offset})

        seen = Var(self._key.name, keys or self._keys_seen([at(Index.of(offset)) for offset in range(len(rows))]))
        if self._queries:
            assert isinstance(self._form.scores.lhs, Load)
            for offset in loop(builder, len(rows)):
                self._queries.write(builder, at(offset), offset, self._form.scores.lhs, self._form.scores.over)
        for panel in loop(builder, count_of(seen.size, self._keys.columns)):
            for top, count in tiles(builder, zero, len(rows), len(rows), self._first.rows):
                self._score_tile(batch, panel, [at(top + offset) for offset in range(count)], top)
        for offset in loop(builder, len(rows)):
            self._weigh_row(at(offset), offset, seen)
        for panel in loop(builder, self._values.count):
            for top, count in tiles(builder, zero, len(rows), len(rows), self._second.rows):
                self._mix_tile(batch, panel, [at(top + offset) for offset in range(count)], top, seen.size)

    def _keys_seen(self, points: list[Point]) -> Size:
        """The keys up to the last block that some row's mask leaves visible. Those after it have no weight."""
        builder, key, lanes = self._builder, self._key, self._builder.target.lanes
        mask, step = self._mask, lanes * INTERLEAVE
        if not mask or key not in mask.variables or self._longest <= step:
            return key.size
        blocks, is_even = count_of(key.size, step), Index.of(key.size) % step is Index.of(0)
        test = vector_math.lower(Op("i1", "arith.cmpf", (mask, const(-math.inf)), _NOT_EQUAL))

        def look(number: Index) -> list[Value]:
            """`number + 1` if the block has a visible key, and otherwise 0."""
            found = builder.broadcast(builder.constant(const(0, "i1")), lanes)
            for vector in range(INTERLEAVE):
                start = number * step + vector * lanes
                piece = Piece(start if is_even else builder.minimum(start, key.size - 1), lanes, not is_even)
                for point in points:
                    across = point.across(key, piece)
                    visible, inside = evaluate(builder, [across], test)[0], across.mask(builder)
                    found = builder.op(
                        "arith.ori", found, builder.op("arith.andi", visible, inside) if inside else visible
                    )
            is_any = builder.across_lanes("arith.ori", found)
            return [builder.op("arith.select", is_any, builder.index(number + 1), builder.index(0))]

        def until_found(back: Index, found: list[Value]) -> list[Value]:
            number = builder.variable(builder.index(blocks - back - 1), blocks.upper)
            return choose(
                builder, builder.variable(found[0], blocks.upper + 1), lambda: look(number), lambda: found, found
            )

        # The first block always counts, so that a wholly masked row is computed as the model says.
        (count,) = fold(builder, blocks - 1, [builder.index(0)], until_found)
        count = builder.op("arith.maxui", count, builder.index(1))
        if is_even:
            return builder.size(count, ceil_div(self._longest, step)) * step
        end = builder.op("arith.minui", builder.op("arith.muli", count, builder.index(step)), builder.index(key.size))
        return builder.size(end, self._longest)

    def _score_tile(self, batch: Index, panel: Index, points: list[Point], top: Index) -> None:
        builder, keys, scores, queries = self._builder, self._keys, self._form.scores, self._queries

        def query(offset: int, k: Index) -> Value:
            value = queries.word(top + offset, k) if queries else scores.lhs
            return evaluate(builder, [points[offset].at(scores.over, k)], value)[0]

        start, sums = keys.offset(batch, panel, Index.of(0)), zero_sums(builder, len(points), keys)
        sums = multiply(builder, sums, query, keys, start, Index.of(keys.depth), self._first.unroll)
        column, total = Var("column", keys.columns), placeholder(keys.format.sum_type)
        for offset, raw in zip(tile_offsets(builder, len(points), keys.columns, self._pitch), sums, strict=True):
            row, first = divmod(offset, self._pitch)
            point = Point({}, values={total: raw}).across(column, Piece(Index.of(first), builder.target.lanes))
            footer = keys.footer(batch, panel * keys.columns + column.index)
            (score,) = evaluate(
                builder, [point], widened(total, queries.scale(top + row), footer) if queries else total
            )
            builder.store(score, self._score.tensor, top * self._pitch + panel * keys.columns + offset)

    def _weigh_row(self, point: Point, offset: Index, seen: Var) -> None:
        """A softmax's division by its sum is cheaper after the second contraction, where rows are shorter."""
        builder, softmax, narrow = self._builder, self._softmax, self._weights
        parts = (softmax.powers, softmax.divisor, softmax.total) if softmax else (self._weight, const(1), const(1))
        # One expression, so that all parts share their passes over the row.
        program = transform(Op("f32", "tuple", parts, None), vector_math.divide_by_multiplying)
        program, score, *spare = (
            over_fewer(each, self._key, seen) for each in (vector_math.lower(program), self._score, *self._spare_rows)
        )
        rows = [row for row in (score, *spare) if isinstance(row, Load)]

        def new_row() -> Load:
            self._spare_rows.append(load(builder.scratch(self._pitch), self._key.index))
            return load(self._spare_rows[-1].tensor, seen.index)

        weights, divisor, total = run_reductions(builder, point, program, new_row, rows).operands
        if weights is not score:
            write_row(builder, point, weights, seen, rows[0], Index.of(0), None)
        scale: Expr = const(1)
        if narrow and softmax:
            # No power exceeds 1, so the root of their sum bounds their norm, and that needs no further pass.
            if narrow.format.is_integer:
                scale = apply("arith.mulf", apply("math.sqrt", apply("arith.maximumf", total, 1.0)), 1 / INT16_ROW_NORM)
            pad(builder, rows[0].tensor, offset * self._pitch + seen.size)
            bits = low_bits(score, narrow.format, apply("arith.divf", 1.0, scale))
            narrow.store(builder, point, offset, vector_math.lower(bits), seen)
        elif narrow:
            narrow.write(builder, point, offset, rows[0], seen)
            scale = narrow.scale(offset)
        (factor,) = evaluate(builder, [point], vector_math.lower(apply("arith.divf", scale, divisor)))
        builder.store(factor, self._factor.tensor, offset)

    def _mix_tile(self, batch: Index, panel: Index, points: list[Point], top: Index, keys: Size) -> None:
        builder, values, narrow, mix = self._builder, self._values, self._weights, self._form.mix

        def weight_at(offset: int, k: Index) -> Value:
            tensor, pitch = (narrow.tensor, narrow.pitch) if narrow else (self._score.tensor, self._pitch)
            return builder.load(tensor, (top + offset) * pitch + k)

        def scaled(total: Expr) -> Expr:
            footer = values.footer(mix.batch.index, mix.n.index)
            return widened(total, self._factor, footer) if footer else apply("arith.mulf", total, self._factor)

        start, sums = values.offset(batch, panel, Index.of(0)), zero_sums(builder, len(points), values)
        sums = multiply(
            builder, sums, weight_at, values, start, count_of(keys, values.format.group), self._second.unroll
        )
        Epilogue(mix, scaled, values.format.sum_type).write(builder, sums, points, panel, values.columns)
