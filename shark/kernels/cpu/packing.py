"""A contraction's right operand in panels: [batch][panel][k][column], so that a kernel reads it in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from shark.graph.expr import Load, Tensor, const
from shark.graph.index import Index, Var, ceil_div, cuts
from shark.kernels.cpu.builder import Builder
from shark.kernels.cpu.evaluate import Point, evaluate
from shark.kernels.kernel import Kernel
from shark.runtime.weights import Matrices
from shark.targets import CpuTarget

_ELEMENTS_PER_WORK_GROUP = 8192


@dataclass(frozen=True)
class Operand:
    source: Load
    batch: Var
    k: Var
    n: Var

    @property
    def batches(self) -> int:
        return self.batch.size if self.batch in self.source.variables else 1

    def as_matrices(self) -> Matrices | None:
        """The operand as a view of a weight, which can be packed once, ahead of any call."""
        offset, weight = self.source.offset, self.source.tensor.weight
        axes = []
        for var in (self.batch, self.k, self.n):
            strides = cuts(var, [offset]) if var is not self.batch or self.batches > 1 else [1]
            if weight is None or strides is None:
                return None
            origin = dict.fromkeys((self.batch, self.k, self.n), 0)
            first = offset.evaluate(origin)
            digits = [(high // low, offset.evaluate({**origin, var: low}) - first) for low, high in pairwise(strides)]
            axes.append(tuple(reversed(digits)))
        return Matrices(str(weight), self.source.tensor.size, first, *axes)


@dataclass(frozen=True)
class Panels:
    """One or more operands, side by side. Each is padded with zeros to whole panels."""

    tensor: Tensor
    batches: int
    count: int
    depth: int
    columns: int

    @staticmethod
    def for_operands(operands: Sequence[Operand], columns: int) -> "Panels":
        batches, depth = max(operand.batches for operand in operands), operands[0].k.size
        count = sum(ceil_div(operand.n.size, columns) for operand in operands)
        return Panels(Tensor(batches * count * depth * columns, "f32"), batches, count, depth, columns)

    def offset(self, batch: Index, panel: Index, k: Index) -> Index:
        return ((batch * (self.count if self.batches > 1 else 0) + panel) * self.depth + k) * self.columns


def pack_kernel(operand: Operand, panels: Panels, target: CpuTarget) -> Kernel:
    """Packs an operand that is known only at run time."""
    builder = Builder(target, [panels.tensor])
    columns, width = panels.columns, operand.n.size
    share = min(panels.count, max(1, _ELEMENTS_PER_WORK_GROUP // (panels.depth * columns)))
    block = builder.work_group(ceil_div(panels.count, share))
    batch = builder.work_group(panels.batches)
    zeros = builder.broadcast(builder.constant(const(0)), columns)
    for start, size in builder.tiles(block, share * columns, width, columns):
        for k in builder.loop(panels.depth):
            place = panels.offset(batch, start // columns, k)
            if size < columns:
                builder.store(zeros, panels.tensor, place)
            row = Point({operand.batch: batch, operand.k: k})
            for offset, lanes in builder.pieces(size):
                (value,) = evaluate(builder, [row.at(operand.n, start + offset, lanes)], operand.source)
                builder.store(builder.broadcast(value, lanes), panels.tensor, place + offset)
    return builder.finish("pack")
