"""Writing a function of linalg ops, with static shapes, as text."""

import math
from collections.abc import Sequence

from iree.compiler import ir

F16_OVERFLOW = 65520.0  # the least value that rounds to infinity
FLAG = "shark_overflow"  # the global that counts such values


class _Value:
    def __init__(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self.name, self.shape, self.dtype = name, list(shape), dtype
        self.type = f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>"

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


class Function:
    def __init__(self, sizes: dict[int, int], types: Sequence[ir.RankedTensorType]) -> None:
        self._sizes = sizes
        self._lines: list[str] = []
        self.arguments = [_Value(f"%argument{i}", t.shape, str(t.element_type)) for i, t in enumerate(types)]

    def finish(self, result: _Value) -> str:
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
        flag = self._add(f"util.global.load @{FLAG} : {{}}", [], "f32")
        total = self._generic([0], [(counts, [0]), (flag, [])], "%value = arith.addf %in0, %in1 : f32")
        self._lines.append(f"util.global.store {total.name}, @{FLAG} : {flag.type}")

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
