"""Rewriting a matmul as plain [batch x] M x K times K x N, whose loops a schedule can then name.

Narrowing and split_k are part of the same rewrite.
"""

from collections.abc import Sequence

from iree.compiler import ir

from shark.graph.matmuls import Matmul, MatmulShape
from shark.iree_utils import operations
from shark.kernels.gpu.function import FLAG, Function
from shark.kernels.gpu.schedule import Schedule
from shark.runtime.executable import OVERFLOW_FUNCTION


def compiled_shape(matmul: Matmul) -> MatmulShape:
    """A batch is folded into M where all of it shares the right operand, and is otherwise left as written."""
    shape, written = matmul.shape, matmul.written
    return shape if shape.m == written.b * written.m else written


def rewrite(matmul: Matmul, label: str, schedule: Schedule, reports_overflow: bool) -> None:
    """`label` goes into the new op's location, by which it is found again."""
    op, axes, shape = matmul.op, matmul.axes, compiled_shape(matmul)
    operand_type, parts = schedule.operand_type, schedule.split_k
    lhs, rhs, start = axes.operands
    batch = [axis for axis in start if axis in lhs and axis in rhs and axis is not None]
    m, n = ([axis for axis in start if axis in own and axis not in other] for own, other in ((lhs, rhs), (rhs, lhs)))
    k = [axis for axis in lhs if axis in rhs and axis not in start and axis is not None]
    shared = batch if shape.b < matmul.written.b else []
    outer = [shape.b * parts] if batch or parts > 1 else []
    text = Function(axes.sizes, [operand.type for operand in op.operands])
    a, b, initial = text.arguments
    b = text.first_along(b, [axis in shared for axis in rhs])
    a = text.arranged(a, lhs, [*batch, *m, *k], operand_type, reports_overflow)
    b = text.arranged(
        b,
        [None if axis in shared else axis for axis in rhs],
        [*batch[len(shared) :], *k, *n],
        operand_type,
        reports_overflow,
    )
    if parts > 1:
        a = text.transposed(text.reshaped(a, [shape.b, shape.m, parts, shape.k // parts]), [0, 2, 1, 3])
    a = text.reshaped(a, [*outer, shape.m, shape.k // parts])
    b = text.reshaped(b, [*outer, shape.k // parts, shape.n])
    # Cooperative matrices take neither a transposed operand nor most epilogues.
    alone = schedule.uses_matrices and schedule.target.device == "vulkan"
    product = text.matmul(a, b, [*outer, shape.m, shape.n], alone)
    if parts > 1:
        product = text.summed(text.reshaped(product, [shape.b, parts, shape.m, shape.n]), axis=1)
    order = [*batch, *m, *n]
    product = text.reshaped(product, [axes.sizes[axis] for axis in order if axis is not None])
    result = text.result(product, order, initial, start, adds=not matmul.starts_at_zero)
    op.result.replace_all_uses_with(_insert(op, op.operands, text.finish(result), label))


def scan_operands(matmul: Matmul, places: Sequence[int]) -> None:
    """Raises the overflow flag for operands that a generated kernel narrows."""
    text = Function(matmul.axes.sizes, [operand.type for operand in matmul.op.operands])
    for place in places:
        text.raise_flag(text.arguments[place])
    _insert(matmul.op, matmul.op.operands, text.finish(text.arguments[0]))


def transposed(value: ir.Value, rows: int, columns: int, before: ir.Operation) -> ir.Value:
    """The transpose of `value`, taken as a matrix."""
    text = Function({}, [value.type])
    return _insert(
        before, [value], text.finish(text.transposed(text.reshaped(text.arguments[0], [rows, columns]), [1, 0]))
    )


def declare_overflow_flag(module: ir.Module) -> None:
    declarations = f"""
    util.global private mutable @{FLAG} = dense<0.0> : tensor<f32>
    util.func public @{OVERFLOW_FUNCTION}() -> tensor<f32> {{
      %flag = util.global.load @{FLAG} : tensor<f32>
      %clear = arith.constant dense<0.0> : tensor<f32>
      util.global.store %clear, @{FLAG} : tensor<f32>
      util.return %flag : tensor<f32>
    }}"""
    parsed = ir.Module.parse(declarations, module.context)  # Its ops die with it, so it needs a name.
    first = module.body.operations[0]
    for op in list(parsed.body.operations):
        op.move_before(first)  # IREE cannot lower a store to a global that is declared after it.


def _insert(op: ir.Operation, operands: Sequence[ir.Value], function: str, label: str = "") -> ir.Value:
    """Puts the function's body before `op`, on `operands`, and returns its result."""
    with op.context:
        snippet = ir.Module.parse(f"util.global private mutable @{FLAG} : tensor<f32>\n{function}")
        block = snippet.body.operations[1].regions[0].blocks[0]
        for argument, operand in zip(block.arguments, operands, strict=True):
            argument.replace_all_uses_with(operand)
        *body, terminator = [inner.operation for inner in block.operations]
        for inner in body:
            for nested in operations(inner):
                is_matmul = nested.name.endswith(("matmul", "dispatch.region"))
                nested.location = ir.Location.name(label, op.location) if is_matmul else op.location
            inner.move_before(op)
        result = terminator.operands[0]
        terminator.erase()
    return result
