"""Storing a matmul's weights with K innermost, the only order in which tensor cores load TF32 at full width."""

from iree.compiler import ir

from shark.graph.expr import Dot, Expr, Load, Tensor, find, load, replace
from shark.kernels.forms import Contraction, form_of
from shark.kernels.gpu import canonical


def with_k_innermost(output: Tensor, value: Expr, matmul: ir.Operation) -> Expr:
    """The contraction `value`, reading transposed weights. IREE computes those once, at load."""
    (dot,) = find(Dot, value)
    for side in dot.operands:
        assert isinstance(side, Load)
        size, columns = side.tensor.size, side.offset.stride(dot.over)
        if side.tensor.constant and isinstance(size, int) and isinstance(columns, int) and columns > 1:
            rows, rest = divmod(size, columns)
            moved = Tensor(size, side.dtype, constant=True)
            offset = side.offset % columns * rows + side.offset // columns
            changed = replace(value, {side: load(moved, offset)})
            if not rest and offset.stride(dot.over) == 1 and isinstance(form_of(output, changed), Contraction):
                moved.value = canonical.transposed(side.tensor.value, rows, columns, matmul)
                return changed
    return value
