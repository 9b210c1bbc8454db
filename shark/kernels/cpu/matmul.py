"""Contractions with an epilogue."""

from collections.abc import Callable, Iterator, Sequence

from shark.graph.expr import Expr, Tensor, const, load, replace
from shark.graph.index import Index, ceil_div
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import Point, evaluate, store
from shark.kernels.cpu.packing import Panels
from shark.kernels.cpu.rows import INTERLEAVE
from shark.kernels.cpu.tiles import Tiles
from shark.kernels.forms import Contraction
from shark.kernels.kernel import Kernel
from shark.targets import CpuTarget

_FLOATS_PER_CACHE_LINE = 16


def zero_sums(builder: Builder, rows: int, columns: int) -> list[Value]:
    zeros = builder.broadcast(builder.constant(const(0)), builder.target.lanes)
    return [zeros] * (rows * len(builder.pieces(columns)))


def multiply(
    builder: Builder,
    sums: list[Value],
    lhs: Callable[[int, Index], Value],
    panels: Panels,
    start: Index,
    depth: Index,
    unroll: int,
    each_step: Callable[[Index], None] = lambda step: None,
) -> list[Value]:
    """Adds `lhs(row, k)` times the panel at `start` to a register tile, for `k` below `depth`."""
    pieces = builder.pieces(panels.columns)

    def add(k: Index, sums: list[Value]) -> list[Value]:
        rhs = [builder.load(panels.tensor, start + k * panels.columns + offset, lanes) for offset, lanes in pieces]
        updated = []
        for row in range(len(sums) // len(rhs)):
            scalar = lhs(row, k)
            updated += [builder.op(vector_math.FMA, scalar, v, sums[row * len(rhs) + i]) for i, v in enumerate(rhs)]
        return updated

    def add_several(step: Index, sums: list[Value]) -> list[Value]:
        each_step(step)
        for k in range(unroll):
            sums = add(step * unroll + k, sums)
        return sums

    sums = builder.fold(depth // unroll, sums, add_several)
    return builder.fold(depth % unroll, sums, lambda k, sums: add(depth // unroll * unroll + k, sums))


def tile_places(builder: Builder, sums: list[Value], columns: int) -> Iterator[tuple[int, int, Value]]:
    """The row and the first column of each vector in a register tile."""
    pieces = builder.pieces(columns)
    for number, value in enumerate(sums):
        yield number // len(pieces), pieces[number % len(pieces)][0], value


class Epilogue:
    """Computes a contraction's elementwise tail on its sums, while they are still in registers."""

    def __init__(self, form: Contraction, on_sum: Callable[[Expr], Expr] = lambda total: total) -> None:
        self._form = form
        self._sum = load(Tensor(1, "f32"), Index.of(0))
        self._value = vector_math.lower(replace(form.value, {form.dot: on_sum(self._sum)}))

    def write(self, builder: Builder, sums: list[Value], origin: Point, m: Index, panel: Index, columns: int) -> None:
        form = self._form
        whole, rest = divmod(form.n.size, columns)
        for first, last, width in ((0, whole, columns), (whole, whole + bool(rest), rest)):
            for _ in builder.within(panel, first, last):
                points = []
                for row, column, total in tile_places(builder, sums, columns):
                    if (lanes := min(builder.target.lanes, width - column)) > 0:
                        point = origin.at(form.m, m + row).at(form.n, panel * columns + column, lanes)
                        point.values[self._sum] = builder.first_lanes(total, lanes)
                        points.append(point)
                for start in range(0, len(points), INTERLEAVE):
                    group = points[start : start + INTERLEAVE]
                    for point, value in zip(group, evaluate(builder, group, self._value), strict=True):
                        store(builder, point, value, form.output, form.destination)


def matmul_kernel(forms: Sequence[Contraction], panels: Panels, tiles: Tiles, target: CpuTarget) -> Kernel:
    """`forms` share their left operand, and their right operands lie side by side in `panels`."""
    builder = Builder(target, [form.output for form in forms])
    form, columns, share = forms[0], tiles.columns, tiles.n // tiles.columns
    depth_blocks = ceil_div(panels.depth, tiles.k)
    first_panel, panel_count = builder.block(builder.work_group(ceil_div(panels.count, share)), share, panels.count)
    row_block = builder.work_group(ceil_div(form.m.size, tiles.m))
    batch_block = builder.work_group(ceil_div(form.batch.size, tiles.batch))
    first_batch, batches = builder.block(batch_block, tiles.batch, form.batch.size)
    waiting = builder.scratch(tiles.m * tiles.n) if depth_blocks > 1 else Tensor(0, "f32")
    epilogues = [Epilogue(each) for each in forms]
    # While the tiles of a block use one panel, each fetches its part of the next.
    part = ceil_div(columns, ceil_div(tiles.m, tiles.rows))

    def register_tile(batch: Index, depth_block: Index, panel_in_block: Index, m: Index, rows: int) -> None:
        panel, m_in_block = first_panel + panel_in_block, m - row_block * tiles.m
        first_k, depth = builder.block(depth_block, tiles.k, panels.depth)
        start, origin = panels.offset(batch, panel, first_k), Point({form.batch: batch})
        parked = (panel_in_block * tiles.m + m_in_block) * columns

        def lhs(row: int, k: Index) -> Value:
            return evaluate(builder, [origin.at(form.m, m + row).at(form.dot.over, first_k + k)], form.lhs)[0]

        def prefetch(step: Index) -> None:
            ahead = start + panels.depth * columns + (m_in_block // tiles.rows * tiles.k + step * tiles.unroll) * part
            for line in range(0, part * tiles.unroll, _FLOATS_PER_CACHE_LINE):
                builder.prefetch(panels.tensor, ahead + line)

        zeros = zero_sums(builder, rows, columns)
        places = [parked + row * columns + column for row, column, _ in tile_places(builder, zeros, columns)]
        sums = builder.choose(depth_block, zeros, lambda: [builder.load(waiting, p, target.lanes) for p in places])
        sums = multiply(builder, sums, lhs, panels, start, depth, tiles.unroll, prefetch)
        for _ in builder.within(depth_block, 0, depth_blocks - 1):
            for place, total in zip(places, sums, strict=True):
                builder.store(total, waiting, place)
        for _ in builder.within(depth_block, depth_blocks - 1, depth_blocks):
            before = 0
            for each, epilogue in zip(forms, epilogues, strict=True):
                count = ceil_div(each.n.size, columns)
                for _ in builder.within(panel, before, before + count):
                    own = builder.variable(builder.index(panel - before), count)
                    epilogue.write(builder, sums, origin, m, own, columns)
                before += count

    for batch in builder.loop(batches):
        for depth_block in builder.loop(depth_blocks):
            for panel in builder.loop(panel_count):
                for m, rows in builder.tiles(row_block, tiles.m, form.m.size, tiles.rows):
                    register_tile(first_batch + batch, depth_block, panel, m, rows)
    return builder.finish("matmul")
