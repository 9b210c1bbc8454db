"""A contraction's right operand in panels: [batch][panel][k][column], so that a kernel reads it in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shark.graph.expr import Load, Tensor, const
from shark.graph.index import Index, Var, digits_of
from shark.graph.sizes import Size, ceil_div, example, floor_div, typical
from shark.kernels.cpu.builder import Builder
from shark.kernels.cpu.evaluate import Point, evaluate
from shark.kernels.cpu.loops import Piece, block, loop, pieces, within
from shark.kernels.cpu.rows import ELEMENTS_PER_WORK_GROUP
from shark.kernels.kernel import Kernel
from shark.runtime.weights import Matrices
from shark.targets import CpuTarget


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
        if not (tensor.weight and offset.is_fixed and isinstance(self.batches * self.k.size * self.n.size, int)):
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
        return Matrices(tensor.weight, example(tensor.size), first, *axes)


@dataclass(frozen=True)
class Panels:
    """One or more operands, side by side. Each is padded with zeros to whole panels."""

    tensor: Tensor
    batches: Size
    count: Size
    depth: Size
    columns: int

    @staticmethod
    def for_operands(operands: Sequence[Operand], columns: int) -> "Panels":
        batches = next((operand.batches for operand in operands if operand.batches != 1), 1)
        count, depth = sum(ceil_div(operand.n.size, columns) for operand in operands), operands[0].k.size
        return Panels(Tensor(batches * count * depth * columns, "f32"), batches, count, depth, columns)

    def offset(self, batch: Index, panel: Index, k: Index) -> Index:
        return ((batch * (0 if self.batches == 1 else self.count) + panel) * self.depth + k) * self.columns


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
    zeros = builder.broadcast(builder.constant(const(0)), columns)
    for step in loop(builder, count):
        panel = first + step
        for _ in within(builder, panel, floor_div(width, columns), panels.count):
            for k in loop(builder, panels.depth):
                builder.store(zeros, panels.tensor, panels.offset(batch, panel, k))
        for span in panel_pieces(builder, panel, columns, width):
            for k in loop(builder, panels.depth):
                points = [Point({operand.batch: batch, operand.k: k}).across(operand.n, piece) for piece in span]
                for piece, value in zip(span, evaluate(builder, points, operand.source), strict=True):
                    place = panels.offset(batch, panel, k) + piece.start - panel * columns
                    builder.store(builder.broadcast(value, piece.lanes), panels.tensor, place)
    return builder.finish("pack")
