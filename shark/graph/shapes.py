"""The dynamic shapes in a function, in terms of the dimensions of its inputs.

Shape arithmetic is followed symbolically. Where it cannot be, the shape is unknown and the op stays with IREE.
"""

from collections.abc import Callable, Mapping, Sequence

from iree.compiler import ir

from shark.graph import sizes
from shark.graph.sizes import Size, Symbol, at_most
from shark.runtime.signature import Signature

Shape = tuple[Size, ...]
Known = Size | None
_NO_LIMIT = 1 << 31  # A slice that runs to the end names an enormous one.
_AFFINE_OPS = {
    ir.AffineAddExpr: "addi",
    ir.AffineMulExpr: "muli",
    ir.AffineFloorDivExpr: "floordivsi",
    ir.AffineCeilDivExpr: "ceildivsi",
}
_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "util.assume.int")


def input_sizes(signature: Signature) -> dict[tuple[int, int], Size]:
    """The size of each dynamic (argument, axis) of the entry point."""
    known: dict[str, Size] = {}
    found: dict[tuple[int, int], Size] = {}
    for dimension in signature.dimensions:
        place, axis = dimension.places[0]
        if dimension.terms:
            size = sum((known[name] * factor for name, factor in dimension.terms), dimension.offset)
        else:
            size = Symbol(dimension.name, dimension.low, dimension.high, signature.inputs[place].shape[axis]).size
        known[dimension.name] = size
        found |= {(len(signature.state) + place, axis): size for place, axis in dimension.places}
    return found


class Shapes:
    def __init__(self, inputs: Mapping[tuple[int, int], Size]) -> None:
        """`inputs` has the size for each dynamic (argument, axis) of the entry point."""
        self._inputs = inputs
        # A slice of a table of positions stops at its end. With these maxima, its size would be known.
        self.wanted_limits: dict[str, int] = {}
        self._tensors: dict[ir.Value, Sequence[Known]] = {}
        self._scalars: dict[ir.Value, Size] = {}
        self._lists: dict[ir.Value, list[Known]] = {}
        self._origins: dict[Symbol, ir.Value] = {}

    def of(self, value: ir.Value) -> Shape | None:
        """None unless the value is a tensor whose shape is known and never empty."""
        if not isinstance(value.type, ir.RankedTensorType):
            return None
        known = [size for size in self._partly(value) if size is not None and at_most(1, size)]
        return tuple(map(sizes.as_one_term, known)) if len(known) == value.type.rank else None

    def scalar(self, value: ir.Value) -> Known:
        return self._scalars.get(value)

    def mixed(self, op: ir.Operation, attribute: str, operands: Sequence[ir.Value]) -> list[Known]:
        """A list of numbers whose dynamic ones are `operands`."""
        dynamic = iter(operands)
        return [self.scalar(next(dynamic)) if ir.ShapedType.is_dynamic_size(n) else n for n in op.attributes[attribute]]

    def slice_window(self, op: ir.Operation) -> list[list[Known]]:
        """The offsets, sizes and strides of a tensor.extract_slice."""
        operands, window = list(op.operands)[1:], []
        for name, count in zip(
            ("offsets", "sizes", "strides"), list(op.attributes["operandSegmentSizes"])[1:], strict=True
        ):
            window.append(self.mixed(op, f"static_{name}", operands[:count]))
            operands = operands[count:]
        return window

    def follow(self, op: ir.Operation) -> None:
        """Takes the ops of a block in order."""
        if not self._inputs and op.name != "arith.constant":
            return
        for number, result in enumerate(op.results):
            if op.name == "tensor.from_elements":
                self._lists[result] = [self.scalar(operand) for operand in op.operands]
            elif isinstance(result.type, ir.RankedTensorType) and not result.type.has_static_shape:
                self._tensors[result] = self._shape(op, number) or [None] * result.type.rank
            elif (
                isinstance(result.type, ir.IndexType | ir.IntegerType)
                and (size := self._number(op, number)) is not None
            ):
                self._scalars[result] = size
                if op.name == "tensor.dim":  # Asking a tensor for its size would keep it in memory.
                    with op.context, op.location, ir.InsertionPoint(op):
                        self._scalars[computed := self.materialize(size)] = size
                    result.replace_all_uses_with(computed)

    def materialize(self, size: Size) -> ir.Value:
        """Computes `size` at the current insertion point."""
        index = ir.IndexType.get()

        def constant(number: int) -> ir.Value:
            return ir.Operation.create(
                "arith.constant", [index], attributes={"value": ir.IntegerAttr.get(index, number)}
            ).result

        def apply(name: str, *operands: ir.Value) -> ir.Value:
            return ir.Operation.create(name, [index], list(operands)).result

        total = constant(0)
        for symbols, coefficient in sizes.terms_of(size):
            term = constant(coefficient)
            for symbol in symbols:
                if symbol.dividend is None:
                    factor = self._origins[symbol]
                else:
                    factor = apply("arith.divui", self.materialize(symbol.dividend), constant(symbol.divisor))
                term = apply("arith.muli", term, factor)
            total = apply("arith.addi", total, term)
        return total

    def _partly(self, value: ir.Value) -> list[Known]:
        found = self._tensors.get(value, [None] * value.type.rank)
        return [fixed if fixed >= 0 else size for fixed, size in zip(value.type.shape, found, strict=True)]

    def _shape(self, op: ir.Operation, number: int) -> Sequence[Known] | None:
        operands, rank = list(op.operands), op.results[number].type.rank
        if op.name in ("tensor.empty", "tensor.splat", "hal.tensor.import"):
            given = iter(self.scalar(operand) for operand in operands if isinstance(operand.type, ir.IndexType))
            return [size if size >= 0 else next(given) for size in op.result.type.shape]
        if op.name in ("tensor.cast", "flow.tensor.tie_shape", "hal.tensor.barrier"):
            return self._partly(operands[number])
        if op.name == "tensor.insert_slice":
            return self._partly(operands[1])
        if op.name == "tensor.expand_shape":
            return self.mixed(op, "static_output_shape", operands[1:])
        if op.name == "tensor.reshape":
            return self._lists.get(operands[1])
        if op.name == "tensor.collapse_shape":
            source = self._partly(operands[0])
            return [
                _all(sizes.product, [source[axis.value] for axis in group]) for group in op.attributes["reassociation"]
            ]
        if op.name == "tensor.extract_slice":
            extents = self.slice_window(op)[1]
            while len(extents) > rank and 1 in extents:
                extents.remove(1)
            return extents if [e == 1 for e in extents] == [e == 1 for e in op.result.type.shape] else None
        if op.name == "tensor.concat":
            axis, parts = op.attributes["dim"].value, [self._partly(operand) for operand in operands]
            return [
                _all(sum, column) if place == axis else column[0]
                for place, column in enumerate(zip(*parts, strict=True))
            ]
        if op.name == "tensor.pad":
            lows = list(op.attributes["operandSegmentSizes"])[1]
            low, high = self.mixed(op, "static_low", operands[1:]), self.mixed(op, "static_high", operands[1 + lows :])
            return [_all(sum, parts) for parts in zip(self._partly(operands[0]), low, high, strict=True)]
        if op.name.startswith(("linalg.", "iree_linalg_ext.")):
            return self._partly(operands[len(operands) - len(op.results) + number])
        return None

    def _number(self, op: ir.Operation, number: int) -> Known:
        name, values = op.name, [self.scalar(operand) for operand in op.operands]
        if name == "arith.constant":
            return int(op.attributes["value"].value)
        if name == "hal.buffer_view.dim" and isinstance(op.operands[0], ir.BlockArgument):
            size = self._inputs.get((op.operands[0].arg_number, op.attributes["index"].value))
            match sizes.terms_of(size or 0):
                case (((symbol,), 1),):
                    self._origins.setdefault(symbol, op.result)
            return size
        if name == "tensor.dim":
            return self._partly(op.operands[0])[values[1]] if isinstance(values[1], int) else None
        if name == "affine.apply":
            affine = op.attributes["map"].value
            return _affine(affine.results[0], values[: affine.n_dims], values[affine.n_dims :])
        if name in _CASTS:
            return values[number]
        if name == "arith.select" and isinstance(values[0], int):
            return values[1 if values[0] else 2]
        if len(values) != 2 or values[0] is None or values[1] is None:
            return None
        if name == "arith.cmpi":
            return _compare(op.attributes["predicate"].value, values[0], values[1])
        if name == "arith.minsi":
            self._want_limit(*values)
        return _arithmetic(name.removeprefix("arith."), values[0], values[1])

    def _want_limit(self, *operands: Known) -> None:
        for size, limit in (operands, operands[::-1]):
            match sizes.terms_of(size or 0):
                case (((symbol,), 1),) if isinstance(limit, int) and symbol.dividend is None and symbol.high is None:
                    if symbol.example <= limit < _NO_LIMIT:
                        self.wanted_limits[symbol.name] = min(limit, self.wanted_limits.get(symbol.name, limit))


def _all(combine: Callable[[list[Size]], Size], parts: Sequence[Known]) -> Known:
    known = [part for part in parts if part is not None]
    return combine(known) if len(known) == len(parts) else None


def _affine(expr: ir.AffineExpr, dimensions: Sequence[Known], symbols: Sequence[Known]) -> Known:
    if isinstance(expr, ir.AffineConstantExpr):
        return int(expr.value)
    if isinstance(expr, ir.AffineDimExpr | ir.AffineSymbolExpr):
        return (dimensions if isinstance(expr, ir.AffineDimExpr) else symbols)[int(expr.position)]
    left, right = (_affine(side, dimensions, symbols) for side in (expr.lhs, expr.rhs))
    return None if left is None or right is None else _arithmetic(_AFFINE_OPS.get(type(expr), ""), left, right)


def _compare(predicate: int, left: Size, right: Size) -> Known:
    less, greater = at_most(left + 1, right), at_most(right + 1, left)
    # For each of arith.cmpi's signed predicates: when it surely holds, and when it surely does not.
    outcomes = [(left == right, less or greater), (less, at_most(right, left)), (at_most(left, right), greater)]
    table = {
        0: outcomes[0],
        1: outcomes[0][::-1],
        2: outcomes[1],
        3: outcomes[2],
        4: outcomes[2][::-1],
        5: outcomes[1][::-1],
    }
    holds, fails = table.get(predicate, (False, False))
    return 1 if holds else 0 if fails else None


def _arithmetic(name: str, left: Size, right: Size) -> Known:
    if name in ("addi", "subi", "muli"):
        return left + right if name == "addi" else left - right if name == "subi" else left * right
    if name in ("andi", "ori") and {left, right} <= {0, 1}:
        return int(bool(left and right if name == "andi" else left or right))
    if name == "minsi" and isinstance(right, int) and right >= _NO_LIMIT - 1 and not isinstance(left, int):
        return left
    if "ui" in name and not (at_most(0, left) and at_most(0, right)):
        return None
    if name in ("minsi", "minui", "maxsi", "maxui") and (at_most(left, right) or at_most(right, left)):
        return left if at_most(left, right) == name.startswith("min") else right
    if name in ("divsi", "divui", "floordivsi", "ceildivsi") and at_most(0, left) and at_most(1, right):
        dividend, divisor = sizes.as_one_term(left), sizes.as_one_term(right)
        if sizes.divides(divisor, dividend):
            return sizes.expanded(sizes.quotient(dividend, divisor))
        if isinstance(right, int):
            return sizes.ceil_div(left, right) if name == "ceildivsi" else sizes.floor_div(left, right)
    return None
