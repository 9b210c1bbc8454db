"""A 3x3 convolution as three kernels: transform patches of the image, a batch of matmuls, and transform back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shark.graph.expr import Dot, Load, Reduce, Tensor, apply, const, load, replace
from shark.graph.index import Index, Var, digits_of, ravel, unravel
from shark.graph.sizes import Size, ceil_div, quotient
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import Point, evaluate, store
from shark.kernels.cpu.loops import block, loop, spans
from shark.kernels.cpu.rows import ELEMENTS_PER_WORK_GROUP, write_row
from shark.kernels.forms import Contraction
from shark.kernels.kernel import Kernel
from shark.runtime.tensors import Array
from shark.runtime.winograd import TILES, transforms
from shark.targets import CpuTarget

# In FMAs: reading a weight from memory, and transforming one value. Then the share of the direct cost to beat.
_WEIGHT_COST, _TRANSFORM_COST, _WORTHWHILE = 13, 12, 0.75
_MAX_CHANNELS = 8192  # A tile's outputs wait in scratch memory.
_GAP = 16  # between tiles, which keeps them from competing for one cache set


@dataclass(frozen=True)
class Convolution:
    """A contraction that slides a 3x3 window, one step at a time, over an image whose channels are last."""

    form: Contraction
    images: Size
    height: int  # of the result
    width: int
    channels: int
    filters: int

    @staticmethod
    def of(form: Contraction) -> "Convolution | None":
        depth, filters, digits = form.dot.over.size, form.n.size, digits_of(form.m, [form.lhs.offset]) or []
        if len(digits) < 2 or form.batch.size != 1 or not (isinstance(depth, int) and isinstance(filters, int)):
            return None
        (height, _), (width, _) = digits[-2:]
        if depth % 9 or filters > _MAX_CHANNELS or not (isinstance(height, int) and isinstance(width, int)):
            return None
        found = Convolution(form, quotient(form.m.size, height * width), height, width, depth // 9, filters)
        image, y, x, down, right, channel = map(Var, "abcdef", (found.images, height, width, 3, 3, found.channels))
        offset = form.lhs.offset.substitute(
            {
                form.m: ravel([image.index, y.index, x.index], [found.images, height, width]),
                form.dot.over: ravel([down.index, right.index, channel.index], [3, 3, found.channels]),
            }
        )
        slides = all(
            offset.stride(place) and offset.stride(place) == offset.stride(step)
            for place, step in ((y, down), (x, right))
        )
        return found if slides and offset.stride(channel) == 1 else None

    def best_tile(self) -> int:
        """0 if the direct way is about as fast."""
        weights = self.channels * self.filters
        images = self.images if isinstance(self.images, int) else 1

        def cost(tile: int) -> float:
            count = images * ceil_div(self.height, tile) * ceil_div(self.width, tile)
            return (tile + 2) ** 2 * (
                weights * max(count, _WEIGHT_COST) + count * (self.channels + self.filters) * _TRANSFORM_COST
            )

        best = min(TILES, key=cost)
        return (
            best if cost(best) < _WORTHWHILE * 9 * weights * max(images * self.height * self.width, _WEIGHT_COST) else 0
        )


class Winograd:
    """`product` is the batch of matmuls, from what `image_kernel` writes to what `output_kernel` reads."""

    def __init__(self, convolution: Convolution, tile: int) -> None:
        self._convolution, self.tile, form = convolution, tile, convolution.form
        self._grid = (convolution.images, ceil_div(convolution.height, tile), ceil_div(convolution.width, tile))
        self._count = self._grid[0] * self._grid[1] * self._grid[2]
        place, patch, k = Var("b", (tile + 2) ** 2), Var("m", self._count), Var("k", convolution.channels)

        def transformed(along: Var) -> Load:
            pitch = place.size * along.size + _GAP
            return load(
                Tensor(self._count * pitch, "f32"), patch.index * pitch + place.index * along.size + along.index
            )

        dot, self._sums = Dot("f32", form.dot.serial, k, transformed(k), form.rhs), transformed(form.n)
        self.product = Contraction(
            self._sums.tensor, place, patch, form.n, dot, dot, self._sums.offset, form.transposed
        )

    def image_kernel(self, target: CpuTarget) -> Kernel:
        convolution, product, side = self._convolution, self.product, self.tile + 2
        builder, form, channel = Builder(target, [product.lhs.tensor]), convolution.form, product.dot.over
        for patch, (image, top, left) in self._patches(builder, convolution.channels):
            # A patch that overhangs the image repeats its edge. Only results that are never stored depend on that.
            rows, columns = (
                [builder.minimum(first * self.tile + step, size + 1) for step in range(side)]
                for first, size in ((top, convolution.height), (left, convolution.width))
            )
            origin = {form.m: image * (convolution.height * convolution.width), form.dot.over: channel.index}
            corner, right, down = (
                form.lhs.offset.substitute({**origin, form.dot.over: channel.index + taps * convolution.channels})
                for taps in (0, 1, 3)
            )
            pixels = [
                load(form.lhs.tensor, corner + y * (down - corner).constant + x * (right - corner).constant)
                for y in rows
                for x in columns
            ]
            for (piece,) in spans(builder, Index.of(0), None, channel.size, target.lanes):
                point = Point({form.batch: Index.of(0), product.m: patch}).across(channel, piece)
                values = _both_ways(builder, point, transforms(self.tile).image, pixels)
                for place, value in enumerate(values):
                    store(
                        builder, point.at(product.batch, Index.of(place)), value, product.lhs.tensor, product.lhs.offset
                    )
        return builder.finish("winograd_image")

    def output_kernel(self, target: CpuTarget, weights: Load | None) -> Kernel:
        """The transforms spread a NaN or an infinity over the tile. With the plain `weights`, it is computed again."""
        convolution, product, tile, form = self._convolution, self.product, self.tile, self._convolution.form
        builder, filters = Builder(target, [form.output]), convolution.filters
        waiting = builder.scratch(tile * tile * filters)
        sums = [
            load(self._sums.tensor, self._sums.offset.substitute({product.batch: Index.of(place)}))
            for place in range((tile + 2) ** 2)
        ]
        for patch, (image, top, left) in self._patches(builder, filters):
            for (piece,) in spans(builder, Index.of(0), None, filters, target.lanes):
                point = Point({product.m: patch}).across(form.n, piece)
                total = builder.constant(const(0))
                for place, value in enumerate(_both_ways(builder, point, transforms(tile).output, sums)):
                    store(builder, point, value, waiting, form.n.index + place * filters)
                    total = builder.op("arith.addf", total, value)
                if weights:
                    for _ in _unless_finite(builder, total):
                        self._compute_directly(builder, point, (image, top, left), weights, waiting)
            (_, height), (_, width) = (
                block(builder, top, tile, convolution.height),
                block(builder, left, tile, convolution.width),
            )
            for down in loop(builder, height):
                for right in loop(builder, width):
                    y = builder.variable(builder.index(top * tile + down), convolution.height)
                    x = builder.variable(builder.index(left * tile + right), convolution.width)
                    m = ravel([image, y, x], [convolution.images, convolution.height, convolution.width])
                    result = load(waiting, (down * tile + right) * filters + form.n.index)
                    tail = vector_math.lower(replace(form.value, {form.dot: result}))
                    point = Point({form.batch: Index.of(0), form.m: m})
                    write_row(builder, point, tail, form.n, load(form.output, form.destination), Index.of(0), None)
        return builder.finish("winograd_output")

    def _compute_directly(
        self, builder: Builder, point: Point, patch: Sequence[Index], weights: Load, results: Tensor
    ) -> None:
        convolution, form, tile = self._convolution, self._convolution.form, self.tile
        (image, top, left), sides = patch, [convolution.images, convolution.height, convolution.width]
        total = Reduce("f32", "arith.addf", form.dot.over, apply("arith.mulf", form.lhs, weights))
        for down in loop(builder, tile):
            y = builder.least(top * tile + down, Index.of(convolution.height - 1), convolution.height)
            xs = [
                builder.least(left * tile + x, Index.of(convolution.width - 1), convolution.width) for x in range(tile)
            ]
            points = [point.at(form.batch, Index.of(0)).at(form.m, ravel([image, y, x], sides)) for x in xs]
            for right, value in enumerate(evaluate(builder, points, total)):
                store(builder, point, value, results, (down * tile + right) * convolution.filters + form.n.index)

    def _patches(self, builder: Builder, channels: int) -> Iterator[tuple[Index, list[Index]]]:
        """Each patch of this work group: its number, and its image, row and column."""
        share = max(1, 2 * ELEMENTS_PER_WORK_GROUP // (channels * (self.tile + 2) ** 2))
        first, count = block(builder, builder.work_group(ceil_div(self._count, share)), share, self._count)
        for step in loop(builder, count):
            places = unravel(first + step, self._grid)
            yield first + step, [builder.variable(builder.index(p), n) for p, n in zip(places, self._grid, strict=True)]


def _unless_finite(builder: Builder, vector: Value) -> Iterator[None]:
    zero_or_nan = builder.op("arith.subf", vector, vector)
    is_nan = builder.op("arith.cmpf", zero_or_nan, zero_or_nan, dtype="i1", attributes="predicate = 14")
    with builder.scope(f"scf.if {builder.across_lanes('arith.ori', is_nan).name}"):
        yield


def _both_ways(builder: Builder, point: Point, matrix: Array, square: Sequence[Load]) -> Iterator[Value]:
    """`matrix @ square @ matrix.T`, row by row."""
    side = matrix.shape[1]

    def times_matrix(values: Sequence[Value]) -> list[Value]:
        results = []
        for row in matrix:
            # The first term needs no multiply if its factor is 1.
            (factor, total), *terms = sorted(
                ((f, v) for f, v in zip(row, values, strict=True) if f), key=lambda t: t[0] != 1
            )
            total = total if factor == 1 else builder.op("arith.mulf", builder.constant(const(factor)), total)
            for factor, value in terms:
                total = builder.op(vector_math.FMA, builder.constant(const(factor)), value, total)
            results.append(total)
        return results

    columns = [times_matrix([evaluate(builder, [point], each)[0] for each in square[x::side]]) for x in range(side)]
    for row in zip(*columns, strict=True):
        yield from times_matrix(row)
