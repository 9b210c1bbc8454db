"""A contraction's right operand in panels: [batch][panel][k][column], so that a kernel reads it in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shark.graph.expr import Load, Tensor, apply, const, load
from shark.graph.index import Index, Var, digits_of
from shark.graph.sizes import Size, ceil_div, example, floor_div, largest, typical
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder
from shark.kernels.cpu.evaluate import Point, evaluate, hoist
from shark.kernels.cpu.loops import Piece, block, loop, pieces, within
from shark.kernels.cpu.narrowing import low_bits, pad, scaling
from shark.kernels.cpu.rows import ELEMENTS_PER_WORK_GROUP
from shark.kernels.kernel import Kernel
from shark.runtime.formats import Format
from shark.runtime.packing import Matrices
from shark.targets import CpuTarget

# This becomes the maximum of a dynamic dimension that has none and that counts keys.
DEFAULT_MAX_KEYS = 8192


@dataclass(frozen=True)
class Operand:
    source: Load
    batch: Var
    k: Var
    n: Var

    @property
    def batches(self) -> Size:
        return self.batch.size if self.batch in self.source.variables else 1

    def as_matrices(self) -> Matrices | None:
        """The operand as a view of a weight, which can be packed once, ahead of any call."""
        offset, tensor = self.source.offset, self.source.tensor
        is_fixed = offset.is_fixed and isinstance(self.batches * self.k.size * self.n.size, int)
        if not (tensor.weight and tensor.dtype == "f32" and is_fixed):
            return None
        origin = dict.fromkeys((self.batch, self.k, self.n), 0)
        first, axes = offset.evaluate(origin), []
        for var in origin:
            digits = [] if var is self.batch and self.batches == 1 else digits_of(var, [offset])
            if digits is None:
                return None
            axes.append(
                tuple((example(size), offset.evaluate({**origin, var: example(low)}) - first) for size, low in digits)
            )
        return Matrices(
            tensor.weight,
            example(tensor.size),
            first,
            axes[0],
            axes[1],
            axes[2],
            "bfloat16" if tensor.is_bf16 else "float32",
        )


@dataclass(frozen=True)
class Panels:
    """One or more operands, side by side. Each is padded with zeros to whole panels."""

    tensor: Tensor
    batches: Size
    count: Size
    depth: Size  # in words
    columns: int
    format: Format

    @staticmethod
    def of(batches: Size, widths: Sequence[Size], k: Size, columns: int, format: Format) -> "Panels":
        count = sum(ceil_div(width, columns) for width in widths)
        depth = format.words(k) if isinstance(k, int) else ceil_div(k, format.group)
        tensor = Tensor(batches * count * (depth + format.footer) * columns, format.word_type)
        return Panels(tensor, batches, count, depth, columns, format)

    @property
    def pitch(self) -> Size:
        return (self.depth + self.format.footer) * self.columns

    def offset(self, batch: Index, panel: Index, k: Index) -> Index:
        return (batch * (0 if self.batches == 1 else self.count) + panel) * self.pitch + k * self.columns

    def footer(self, batch: Index, n: Index) -> list[Load]:
        """What follows the words of column `n`."""
        rows = (Index.of(self.depth + row) for row in range(self.format.footer))
        return [load(self.tensor, self.offset(batch, n // self.columns, k) + n % self.columns) for k in rows]


def panel_pieces(builder: Builder, panel: Index, columns: int, width: Size) -> Iterator[list[Piece]]:
    """The vectors of `panel` that lie inside `width`. Each kind of panel gets code of its own."""
    whole, start = floor_div(width, columns), panel * columns
    for _ in within(builder, panel, 0, whole):
        yield pieces(builder, start, columns)
    if isinstance(width, int):
        for _ in within(builder, panel, whole, ceil_div(width, columns)):
            yield pieces(builder, start, width % columns)
        return
    for _ in within(builder, panel, whole, whole + 1):
        for piece in pieces(builder, start, columns):
            for _ in within(builder, piece.start, 0, width):
                yield [Piece(piece.start, piece.lanes, may_overrun=True)]


def pack_kernel(operand: Operand, panels: Panels, target: CpuTarget) -> Kernel:
    """Packs an operand that is known only at run time."""
    builder = Builder(target, [panels.tensor])
    columns, width = panels.columns, operand.n.size
    share = max(1, ELEMENTS_PER_WORK_GROUP // (typical(panels.depth) * columns))
    first, count = block(builder, builder.work_group(ceil_div(panels.count, share)), share, panels.count)
    batch = builder.work_group(panels.batches)
    is_narrow, depth, lanes = panels.format.group > 1, operand.k.size, target.lanes
    # A narrow format needs each column's scale first, so it goes by way of scratch memory, a vector at a time.
    strip = builder.scratch((int(largest(depth, DEFAULT_MAX_KEYS)) + 1) * lanes) if is_narrow else None
    zeros = builder.broadcast(builder.constant(const(0, panels.tensor.dtype)), columns)

    def copy(span: list[Piece], destination: Tensor, place: Callable[[Index, Piece], Index]) -> None:
        for k in loop(builder, depth):
            points = [Point({operand.batch: batch, operand.k: k}).across(operand.n, piece) for piece in span]
            for piece, value in zip(span, evaluate(builder, points, operand.source), strict=True):
                builder.store(builder.broadcast(value, piece.lanes), destination, place(k, piece))

    def pack_panel(panel: Index) -> None:
        def in_panel(k: Index, piece: Piece) -> Index:
            return panels.offset(batch, panel, k) + piece.start - panel * columns

        for _ in within(builder, panel, floor_div(width, columns), panels.count):
            for k in loop(builder, panels.depth + panels.format.footer):
                builder.store(zeros, panels.tensor, panels.offset(batch, panel, k))
        for span in panel_pieces(builder, panel, columns, width):
            if strip is None:
                copy(span, panels.tensor, in_panel)
                continue
            for piece in span:
                copy([piece], strip, lambda k, _: k * lanes)
                _narrow_strip(builder, strip, depth, piece.lanes, panels, in_panel(Index.of(0), piece))

    for step in loop(builder, count):
        pack_panel(first + step)
    return builder.finish("pack")


def _narrow_strip(builder: Builder, strip: Tensor, depth: Size, width: int, panels: Panels, start: Index) -> None:
    """For the formats with two values in a word."""
    lanes, k, column = builder.target.lanes, Var("value", depth), Var("column", width)
    pad(builder, strip, Index.of(depth * lanes), lanes)
    point = Point({}).across(column, Piece(Index.of(0), width))
    safe, factor, scale = scaling(load(strip, k.index * lanes + column.index), k, panels.format)
    bits = vector_math.lower(low_bits(safe, panels.format, factor))
    hoist(builder, [point], bits, k)
    for word in loop(builder, panels.depth):
        low, high = evaluate(builder, [point.at(k, word * 2 + half) for half in range(2)], bits)
        low = builder.op("arith.andi", low, builder.constant(const(0xFFFF, "i32")))
        high = builder.op("arith.shli", high, builder.constant(const(16, "i32")))
        builder.store(builder.op("arith.ori", low, high), panels.tensor, start + word * panels.columns)
    if panels.format.is_integer:
        (scales,) = evaluate(builder, [point], vector_math.lower(apply("arith.bitcast", scale, dtype="i32")))
        builder.store(scales, panels.tensor, start + panels.depth * panels.columns)
