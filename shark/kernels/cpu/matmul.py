"""Contractions with an epilogue."""

import dataclasses
from collections.abc import Callable, Sequence

from shark.graph.expr import Expr, Tensor, const, replace
from shark.graph.index import Index
from shark.graph.sizes import Size, ceil_div, example
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.dots import multiply_add
from shark.kernels.cpu.evaluate import Point, evaluate, placeholder, store
from shark.kernels.cpu.loops import block, choose, count_of, fold, loop, row_tiles, within
from shark.kernels.cpu.packing import Panels, panel_pieces
from shark.kernels.cpu.rows import INTERLEAVE
from shark.kernels.cpu.tiles import Tiles
from shark.kernels.forms import Contraction
from shark.kernels.kernel import Kernel
from shark.targets import CpuTarget

_FLOATS_PER_CACHE_LINE = 16
_MAX_UNROLLED_RUN = 7


def zero_sums(builder: Builder, rows: int, panels: Panels) -> list[Value]:
    """A register tile, row by row."""
    lanes = builder.target.lanes
    return [builder.broadcast(builder.constant(const(0, panels.format.sum_type)), lanes)] * (
        rows * panels.columns // lanes
    )


def tile_offsets(builder: Builder, rows: int, columns: int, pitch: int) -> list[int]:
    """Where each vector of a register tile goes, in memory whose rows are `pitch` apart."""
    return [row * pitch + column for row in range(rows) for column in range(0, columns, builder.target.lanes)]


def multiply(
    builder: Builder,
    sums: list[Value],
    lhs: Callable[[int, Index], Value],
    panels: Panels,
    start: Index,
    depth: Index,
    unroll: int,
    each_step: Callable[[Index], None] = lambda step: None,
    streams: bool = False,
) -> list[Value]:
    """Adds `lhs(row, k)` times the panel at `start` to a register tile, for `k` below `depth`.

    With `streams`, the unrolled steps lie far apart. Memory delivers several streams much faster than one.
    """
    lanes = builder.target.lanes

    def add(k: Index, sums: list[Value]) -> list[Value]:
        first = start + k * panels.columns
        rhs = [builder.load(panels.tensor, first + column, lanes) for column in range(0, panels.columns, lanes)]
        updated = []
        for row in range(len(sums) // len(rhs)):
            scalar = lhs(row, k)
            updated += [
                multiply_add(builder, panels.format, scalar, v, sums[row * len(rhs) + i]) for i, v in enumerate(rhs)
            ]
        return updated

    def add_several(step: Index, sums: list[Value]) -> list[Value]:
        each_step(step)
        for k in range(unroll):
            sums = add(step + depth // unroll * k if streams else step * unroll + k, sums)
        return sums

    sums = fold(builder, depth // unroll, sums, add_several)
    return fold(builder, depth % unroll, sums, lambda k, sums: add(depth // unroll * unroll + k, sums))


class Epilogue:
    """Computes a contraction's elementwise tail on its sums, while they are still in registers."""

    def __init__(
        self, form: Contraction, on_sum: Callable[[Expr], Expr] = lambda total: total, dtype: str | None = None
    ) -> None:
        self._form = form
        self._sum = placeholder(dtype or form.dot.dtype)
        self._value = vector_math.lower(replace(form.value, {form.dot: on_sum(self._sum)}))

    def write(self, builder: Builder, sums: list[Value], rows: Sequence[Point], panel: Index, columns: int) -> None:
        form, lanes = self._form, builder.target.lanes
        for span in panel_pieces(builder, panel, columns, form.n.size):
            points = []
            for number, row in enumerate(rows):
                for piece in span:
                    column = example((piece.start - panel * columns).constant)
                    points.append(row.across(form.n, piece))
                    points[-1].values[self._sum] = builder.first_lanes(
                        sums[(number * columns + column) // lanes], piece.lanes
                    )
            for start in range(0, len(points), INTERLEAVE):
                group = points[start : start + INTERLEAVE]
                for point, value in zip(group, evaluate(builder, group, self._value), strict=True):
                    store(builder, point, value, form.output, form.destination)


def matmul_kernel(
    forms: Sequence[Contraction], panels: Panels, tiles: Tiles, target: CpuTarget, backwards: bool = False
) -> Kernel:
    """`forms` share their left operand, and their right operands lie side by side in `panels`."""
    tiles = dataclasses.replace(tiles, k=ceil_div(tiles.k, panels.format.group))
    builder = Builder(target, [form.output for form in forms])
    form, columns, share = forms[0], tiles.columns, tiles.n // tiles.columns
    is_one_block = not isinstance(panels.depth, int) or tiles.k >= panels.depth
    depth_blocks = 1 if is_one_block else example(ceil_div(panels.depth, tiles.k))
    column_block = builder.work_group(blocks := ceil_div(panels.count, share))
    if backwards:
        column_block = builder.variable(builder.index(column_block * -1 + blocks - 1), blocks)
    first_panel, panel_count = block(builder, column_block, share, panels.count)
    row_block = builder.work_group(ceil_div(form.m.size, tiles.m))
    batch_block = builder.work_group(ceil_div(form.batch.size, tiles.batch))
    first_batch, batches = block(builder, batch_block, tiles.batch, form.batch.size)
    # Sums wait here for the next block of K. A short last tile may be padded.
    pitch = (tiles.m + tiles.rows) * columns
    waiting = Tensor(0, "f32") if is_one_block else builder.scratch(share * pitch, form.dot.dtype)
    epilogues = [Epilogue(each) for each in forms]
    prefetcher = _Prefetcher(builder, panels, tiles, block(builder, row_block, tiles.m, form.m.size)[1], form.m.size)

    def register_tile(batch: Index, depth_block: Index, panel_in_block: Index, rows: list[Index]) -> None:
        panel, m_in_block = first_panel + panel_in_block, rows[0] - row_block * tiles.m
        first_k, depth = (
            (Index.of(0), Index.of(panels.depth))
            if is_one_block
            else block(builder, depth_block, tiles.k, panels.depth)
        )
        start = panels.offset(batch, panel, first_k)
        points = [Point({form.batch: batch, form.m: row}) for row in rows]
        parked = panel_in_block * pitch + m_in_block * columns
        places = [parked + offset for offset in tile_offsets(builder, len(rows), columns, columns)]
        # Where this tile alone reads the panel, nothing can fetch it ahead. A dynamic M's lowest tile may be alone.
        streams = len(rows) == form.m.size or (not isinstance(form.m.size, int) and len(rows) <= tiles.rows // 2)
        unroll = form.run if form.run and form.run <= _MAX_UNROLLED_RUN else tiles.unroll

        def add_run(number: Index, sums: list[Value]) -> list[Value]:
            before, length = number * (form.run or 0), Index.of(form.run) if form.run else depth

            def lhs(row: int, k: Index) -> Value:
                return evaluate(builder, [points[row].at(form.dot.over, first_k + before + k)], form.lhs)[0]

            def prefetch(step: Index) -> None:
                if not streams:
                    prefetcher.fetch(start, m_in_block, before + step * unroll)

            return multiply(builder, sums, lhs, panels, start + before * columns, length, unroll, prefetch, streams)

        own = fold(builder, depth // form.run if form.run else 1, zero_sums(builder, len(rows), panels), add_run)

        def with_waiting() -> list[Value]:
            """Each block of K is summed apart, so that rounding errors grow slowly."""
            add = "arith.addi" if panels.format.is_integer else "arith.addf"
            return [
                builder.op(add, x, builder.load(waiting, p, target.lanes)) for p, x in zip(places, own, strict=True)
            ]

        sums = choose(builder, depth_block, lambda: own, with_waiting, own)
        for _ in within(builder, depth_block, 0, depth_blocks - 1):
            for place, total in zip(places, sums, strict=True):
                builder.store(total, waiting, place)
        for _ in within(builder, depth_block, depth_blocks - 1, depth_blocks):
            before: Size = 0
            for each, epilogue in zip(forms, epilogues, strict=True):
                count = ceil_div(each.n.size, columns)
                for _ in within(builder, panel, before, before + count) if len(forms) > 1 else [None]:
                    epilogue.write(
                        builder, sums, points, builder.variable(builder.index(panel - before), count), columns
                    )
                before += count

    for batch in loop(builder, batches):
        for depth_block in loop(builder, depth_blocks):
            for panel in loop(builder, panel_count):
                for rows in row_tiles(builder, row_block, tiles.m, form.m.size, tiles.rows):
                    register_tile(first_batch + batch, depth_block, panel, rows)
    return builder.finish("matmul")


class _Prefetcher:
    """While the tiles of a block use one panel, each fetches its part of the next."""

    def __init__(self, builder: Builder, panels: Panels, tiles: Tiles, block_rows: Index, m: Size) -> None:
        self._builder, self._panels, self._tiles = builder, panels, tiles
        sharing = count_of(min(tiles.m, m) if isinstance(m, int) else block_rows, tiles.rows)
        self._part = builder.op("arith.ceildivui", builder.index(tiles.columns), builder.index(sharing))
        # With a dynamic height, three tiles are assumed to share at least. Fewer leave gaps to the hardware.
        widest = ceil_div(tiles.columns, example(sharing.constant) if isinstance(m, int) else 3)
        self._lines = range(0, widest * tiles.unroll, _FLOATS_PER_CACHE_LINE)

    def fetch(self, start: Index, m_in_block: Index, k: Index) -> None:
        builder, panels, tiles = self._builder, self._panels, self._tiles
        steps_before = m_in_block // tiles.rows * tiles.k + k
        distance = builder.variable(
            builder.op("arith.muli", builder.index(steps_before), self._part), panels.tensor.size
        )
        for line in self._lines:
            builder.prefetch(panels.tensor, start + panels.pitch + distance + line)
