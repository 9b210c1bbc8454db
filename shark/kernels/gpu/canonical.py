"""Rewriting a matmul as plain [batch x] M x K times K x N, whose loops a schedule can then name.

Narrowing and split_k are part of the same rewrite.
"""

import math
from collections.abc import Sequence

from iree.compiler import ir

from shark.graph.matmuls import Matmul, MatmulShape
from shark.iree_utils import operations
from shark.kernels.gpu.schedule import Schedule
from shark.runtime.executable import OVERFLOW_FUNCTION

F16_OVERFLOW = 65520.0  # the least value that rounds to infinity
_FLAG = "shark_overflow"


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
    text = _Text(axes.sizes, [operand.type for operand in op.operands])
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
    op.result.replace_all_uses_with(_insert(op, op.operands, text.function(result), label))


def scan_operands(matmul: Matmul, places: Sequence[int]) -> None:
    """Raises the overflow flag for operands that a generated kernel narrows."""
    text = _Text(matmul.axes.sizes, [operand.type for operand in matmul.op.operands])
    for place in places:
        text.raise_flag(text.arguments[place])
    _insert(matmul.op, matmul.op.operands, text.function(text.arguments[0]))


def transposed(value: ir.Value, rows: int, columns: int, before: ir.Operation) -> ir.Value:
    """The transpose of `value`, taken as a matrix."""
    text = _Text({}, [value.type])
    return _insert(
        before, [value], text.function(text.transposed(text.reshaped(text.arguments[0], [rows, columns]), [1, 0]))
    )


def declare_overflow_flag(module: ir.Module) -> None:
    declarations = f"""
    util.global private mutable @{_FLAG} = dense<0.0> : tensor<f32>
    util.func public @{OVERFLOW_FUNCTION}() -> tensor<f32> {{
      %flag = util.global.load @{_FLAG} : tensor<f32>
      %clear = arith.constant dense<0.0> : tensor<f32>
      util.global.store %clear, @{_FLAG} : tensor<f32>
      util.return %flag : tensor<f32>
    }}"""
    parsed = ir.Module.parse(declarations, module.context)  # Its ops die with it, so it needs a name.
    first = module.body.operations[0]
    for op in list(parsed.body.operations):
        op.move_before(first)  # IREE cannot lower a store to a global that is declared after it.


def _insert(op: ir.Operation, operands: Sequence[ir.Value], function: str, label: str = "") -> ir.Value:
    """Puts the function's body before `op`, on `operands`, and returns its result."""
    with op.context:
        snippet = ir.Module.parse(f"util.global private mutable @{_FLAG} : tensor<f32>\n{function}")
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


class _Value:
    def __init__(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self.name, self.shape, self.dtype = name, list(shape), dtype
        self.type = f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>"

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


class _Text:
    """Writes one function of linalg ops."""

    def __init__(self, sizes: dict[int, int], types: Sequence[ir.RankedTensorType]) -> None:
        self._sizes = sizes
        self._lines: list[str] = []
        self.arguments = [_Value(f"%argument{i}", t.shape, str(t.element_type)) for i, t in enumerate(types)]

    def function(self, result: _Value) -> str:
        arguments = ", ".join(map(str, self.arguments))
        return "\n".join(
            [f"util.func @matmul({arguments}) -> {result.type} {{", *self._lines, f"util.return {result} }}"]
        )

    def first_along(self, x: _Value, chosen: Sequence[bool]) -> _Value:
        shape = [1 if is_chosen else size for size, is_chosen in zip(x.shape, chosen, strict=True)]
        window = f"{[0] * len(shape)} {shape} {[1] * len(shape)}"
        return self._add(f"tensor.extract_slice {x.name}{window} : {x.type} to {{}}", shape, x.dtype)

    def reshaped(self, x: _Value, shape: Sequence[int]) -> _Value:
        # Unlike tensor's reshapes, IREE does not move this one through the matmul, which would change its loops.
        return self._add(f"flow.tensor.reshape {x} -> {{}}", shape, x.dtype)

    def transposed(self, x: _Value, order: list[int]) -> _Value:
        empty = self._add("tensor.empty() : {}", [x.shape[axis] for axis in order], x.dtype)
        return self._add(f"linalg.transpose ins({x}) outs({empty}) permutation = {order}", empty.shape, x.dtype)

    def arranged(
        self, x: _Value, axes: Sequence[int | None], order: Sequence[int | None], dtype: str, reports_overflow: bool
    ) -> _Value:
        """`x`, whose dimensions are the loops `axes`, with them in `order` and in the type `dtype`."""
        body = _converted("%in0", x.dtype, dtype)
        if (x.dtype, dtype) == ("f32", "f16"):
            # Infinity would come out of a tanh or a softmax looking like an answer. NaN does not.
            body = f"""{_OVERFLOWS}
                %nan = arith.constant 0x7FC00000 : f32
                %marked = arith.select %overflows, %nan, %in0 : f32
                {_converted("%marked", x.dtype, dtype)}"""
            if reports_overflow:
                self.raise_flag(x)
        empty = self._add("tensor.empty() : {}", [self._sizes[axis] for axis in order if axis is not None], dtype)
        return self._generic(order, [(x, axes), (empty, order)], body)

    def matmul(self, a: _Value, b: _Value, shape: Sequence[int], alone: bool) -> _Value:
        """`alone` keeps IREE from fusing anything into the matmul's kernel."""
        if alone:
            region = self._add("flow.dispatch.region -> ({}) {{", shape, "f32")
            self._lines.append(f"flow.return {self.matmul(a, b, shape, alone=False)} }}")
            return region
        name, operands = "batch_matmul" if len(shape) == 3 else "matmul", f"{a.name}, {b.name} : {a.type}, {b.type}"
        return self._add(f"linalg.{name} ins({operands}) outs({self._zeros(shape)}) -> {{}}", shape, "f32")

    def summed(self, x: _Value, axis: int) -> _Value:
        shape = [size for place, size in enumerate(x.shape) if place != axis]
        return self._add(
            f"linalg.reduce {{{{ arith.addf }}}} ins({x}) outs({self._zeros(shape)}) dimensions = [{axis}]",
            shape,
            "f32",
        )

    def result(
        self, x: _Value, order: Sequence[int | None], initial: _Value, axes: Sequence[int | None], adds: bool
    ) -> _Value:
        empty = self._add("tensor.empty() : {}", initial.shape, initial.dtype)
        body = _converted("%in0", x.dtype, initial.dtype)
        value = self._generic(order, [(x, order), (empty, axes)], body)
        if not adds:
            return value
        return self._generic(
            order, [(value, axes), (initial, axes), (empty, axes)], f"%value = arith.addf %in0, %in1 : {initial.dtype}"
        )

    def raise_flag(self, x: _Value) -> None:
        """Counts by rows first, which spreads the work over the GPU, and which for a weight is done once, at load."""
        rows = self.reshaped(x, [math.prod(x.shape[:-1]), x.shape[-1]])
        body = f"{_OVERFLOWS}\n%one = arith.uitofp %overflows : i1 to f32\n%value = arith.addf %one, %in1 : f32"
        counts = self._generic([0, 1], [(rows, [0, 1]), (self._zeros(rows.shape[:1]), [0])], body)
        flag = self._add(f"util.global.load @{_FLAG} : {{}}", [], "f32")
        total = self._generic([0], [(counts, [0]), (flag, [])], "%value = arith.addf %in0, %in1 : f32")
        self._lines.append(f"util.global.store {total.name}, @{_FLAG} : {flag.type}")

    def _zeros(self, shape: Sequence[int]) -> _Value:
        empty = self._add("tensor.empty() : {}", shape, "f32")
        zero = self._add("arith.constant 0.0 : f32", [], "f32")
        return self._add(f"linalg.fill ins({zero.name} : f32) outs({empty}) -> {{}}", shape, "f32")

    def _generic(
        self, loops: Sequence[int | None], operands: Sequence[tuple[_Value, Sequence[int | None]]], body: str
    ) -> _Value:
        """The last operand is the output. `body` reads %in0 and up, and defines %value."""

        def dimensions(axes: Sequence[int | None]) -> str:
            return ", ".join("0" if axis is None else f"d{axis}" for axis in axes)

        *inputs, output = [value for value, _ in operands]
        maps = ", ".join(f"affine_map<({dimensions(loops)}) -> ({dimensions(axes)})>" for _, axes in operands)
        kinds = ", ".join('"parallel"' if loop in operands[-1][1] else '"reduction"' for loop in loops)
        scalars = ", ".join(f"%in{i}: {value.dtype}" for i, (value, _) in enumerate(operands))
        ins = f"{', '.join(x.name for x in inputs)} : {', '.join(x.type for x in inputs)}"
        result = _Value(f"%t{len(self._lines)}", output.shape, output.dtype)
        self._lines.append(
            f"{result.name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} ins({ins}) "
            f"outs({output}) {{ ^bb0({scalars}):\n{body}\nlinalg.yield %value : {output.dtype} }} -> {output.type}"
        )
        return result

    def _add(self, op: str, shape: Sequence[int], dtype: str) -> _Value:
        """`{}` in `op` stands for the result's type."""
        value = _Value(f"%t{len(self._lines)}", shape, dtype)
        self._lines.append(f"{value.name} = {op.format(value.type)}")
        return value


_OVERFLOWS = f"""%size = math.absf %in0 : f32
    %limit = arith.constant {F16_OVERFLOW} : f32
    %infinity = arith.constant 0x7F800000 : f32
    %large = arith.cmpf oge, %size, %limit : f32
    %finite = arith.cmpf olt, %size, %infinity : f32
    %overflows = arith.andi %large, %finite : i1"""


def _converted(name: str, source: str, destination: str) -> str:
    op = "bitcast" if source == destination else "extf" if destination == "f32" else "truncf"
    return f"%value = arith.{op} {name} : {source} to {destination}"
