"""The expression for one result of a linalg op."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg

from shark.graph.expr import (
    IDENTITIES,
    TO_BF16,
    Const,
    Dot,
    Expr,
    Gather,
    Op,
    Position,
    Reduce,
    Tensor,
    apply,
    const,
    load,
    through_views,
    walk,
)
from shark.graph.index import Index, Var, ravel, strides_of, unravel, weighted_sum
from shark.graph.matmuls import Axes
from shark.graph.shapes import Shape, Shapes
from shark.graph.sizes import Size, example, product

DTYPES = {"f32", "i1", "i8", "i16", "i32", "i64", "index"}

# Integer division is absent because it can trap, and lanes are computed whether they are selected or not.
ELEMENTWISE_OPS = {
    *(f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg", "maximum", "minimum", "cmp")),
    *(f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "maxs", "mins", "cmp", "trunc")),
    *(f"arith.{name}" for name in ("select", "extui", "extsi", "sitofp", "uitofp", "fptosi", "index_cast")),
    *(f"math.{name}" for name in ("exp", "erf", "tanh", "log", "sqrt", "rsqrt", "absf", "floor", "ceil", "fma")),
}
_EXACT_OPS = {"arith.select", "arith.negf", "arith.maximumf", "arith.minimumf", "math.absf"}


class Unreadable(Exception):
    """The op is outside what expressions describe, and stays with IREE's own codegen."""


def computed_type(value: ir.Value, widens: bool) -> str:
    """Of a scalar, or of a tensor's elements. `widens` computes bf16 in f32, and rounds after each op."""
    name = str(getattr(value.type, "element_type", value.type))
    return "f32" if widens and name == "bf16" else name


def constant_of(attribute: ir.Attribute, dtype: str) -> Const:
    if dtype not in DTYPES:
        raise Unreadable
    return const(attribute.value if dtype == "f32" else int(attribute.value), dtype)


def elementwise(op: ir.Operation, operands: Sequence[Expr], dtype: str) -> Expr:
    is_cast = op.name in ("arith.extf", "arith.truncf") and dtype == operands[0].dtype == "f32"
    value = operands[0] if is_cast else _unrounded(op, operands, dtype)
    return value if op.name in _EXACT_OPS else _rounded(value, op.result)


def _rounded(value: Expr, result: ir.Value) -> Expr:
    return apply(TO_BF16, value) if computed_type(result, widens=False) == "bf16" else value


def _unrounded(op: ir.Operation, operands: Sequence[Expr], dtype: str) -> Expr:
    if op.name in ("math.powf", "math.fpowi") and isinstance(power := through_views(operands[1]), Const):
        if power.number not in (1, 2, 3, 4):
            raise Unreadable
        total = operands[0]
        for _ in range(int(power.number) - 1):
            total = apply("arith.mulf", total, operands[0])
        return total
    if op.name not in ELEMENTWISE_OPS or not {dtype, *(operand.dtype for operand in operands)} <= DTYPES:
        raise Unreadable
    predicate = op.attributes["predicate"].value if "predicate" in op.attributes else None
    return Op(dtype, op.name, tuple(operands), predicate)


class Loops:
    """A linalg op's loop nest, seen from one element of one result."""

    def __init__(
        self,
        op: ir.Operation,
        result: int,
        position: Var,
        tensor_of: Callable[[ir.Value], Tensor],
        shapes: Shapes,
        widens: bool,
    ):
        attribute = linalg.get_indexing_maps(op) if op.regions and op.regions[0].blocks else None
        if attribute is None:
            raise Unreadable
        self._tensor_of, self._shapes, self._widens = tensor_of, shapes, widens
        self._operands = list(op.operands)
        self._block = op.regions[0].blocks[0]
        self._output = len(self._operands) - len(op.results) + result
        self._result = result
        self._steps = [[_steps(expr) for expr in entry.value.results] for entry in attribute]
        self._maps = [[_only_loop(steps) for steps in dimensions] for dimensions in self._steps]
        # In a convolution or a pooling, a dimension is addressed by a place and an offset in a window.
        self.has_window = any(steps and _only_loop(steps) is None for each in self._steps for steps in each)
        self.sizes: dict[int, Size] = {}
        for operand, axes in zip(self._operands, self._maps, strict=True):
            for axis, size in zip(axes, self._shape(operand) if axes else (), strict=True):
                # Sizes that may differ at run time are left to IREE, which checks them.
                if axis is not None and self.sizes.setdefault(axis, size) != size:
                    raise Unreadable
        outer = self._maps[self._output]
        used = {loop for dimensions in self._steps for steps in dimensions for loop in steps}
        if used - self.sizes.keys() or any(steps and _only_loop(steps) is None for steps in self._steps[self._output]):
            raise Unreadable
        kept = [axis for axis in outer if axis is not None]
        if len(set(kept)) < len(kept) or product(self.sizes[axis] for axis in kept) != position.size:
            raise Unreadable
        self._reduced = [axis for axis in self.sizes if axis not in outer]
        self._coordinates = dict(zip(kept, unravel(position.index, (self.sizes[a] for a in kept)), strict=True))
        self._values: dict[ir.Value, Expr] = {}

    def definition(self, serial: int) -> Expr:
        """`serial` is the number that the op has if it is a matmul."""
        yielded = self._yielded()
        if not self._reduced:
            # A copy of any type is a view.
            is_copy = (
                isinstance(yielded, ir.BlockArgument)
                and yielded.owner == self._block
                and self._maps[yielded.arg_number]
            )
            return self._load(yielded.arg_number) if is_copy else self._read(yielded)
        combiner, term = self._accumulation(yielded)
        if combiner not in IDENTITIES or self._type(yielded) != "f32":
            raise Unreadable
        value: Expr
        if dot := self.product(serial):
            value = dot
        else:
            over = self._reduce_over("r")
            value = Reduce("f32", combiner, over, self._read(term))
        value = value if self.starts_at(IDENTITIES[combiner]) else apply(combiner, value, self._load(self._output))
        return value if combiner in _EXACT_OPS else _rounded(value, yielded)

    def starts_at(self, number: float) -> bool:
        """Whether the op's result is filled with `number` beforehand."""
        start = through_views(self._load(self._output))
        if isinstance(start, Const):
            return start.number == number
        # Expressions do not describe a fill of every type.
        filler = self._operands[self._output].owner
        filled = number_of(filler.operands[0]) if getattr(filler, "name", "") == "linalg.fill" else None
        return filled is not None and filled.value == number

    @property
    def stride(self) -> int:
        """Of a window, over the first operand."""
        return max((n for steps in self._steps[0] for loop, n in steps.items() if loop not in self._reduced), default=1)

    @property
    def axes(self) -> Axes:
        return Axes({axis: example(size) for axis, size in self.sizes.items()}, self._maps)

    def product(self, serial: int, any_type: bool = False) -> Dot | None:
        """The op as a sum of products of its two inputs, if it is a matmul."""
        if not self._reduced or len(self._operands) != 3:
            return None
        image, weights = (
            {loop for steps in each for loop in steps if self.sizes[loop] != 1} for each in self._steps[:2]
        )
        if self.has_window and weights <= image:
            return None  # A depthwise convolution has no matrix in it.
        combiner, term = self._accumulation(self._yielded())
        if combiner not in ("arith.addf", "arith.addi") or isinstance(term, ir.BlockArgument):
            return None
        if term.owner.name not in ("arith.mulf", "arith.muli"):
            return None
        narrow = [_before_widening(factor) for factor in term.owner.operands]
        factors = narrow if any_type or all(self._type(each) == "f32" for each in narrow) else term.owner.operands
        if set(factors) != set(self._block.arguments[:2]):
            return None
        over = self._reduce_over(f"k{serial}")
        return Dot(self._type(term), serial, over, self._load(0), self._load(1))

    def _type(self, value: ir.Value) -> str:
        return computed_type(value, self._widens)

    def _shape(self, value: ir.Value) -> Shape:
        if (shape := self._shapes.of(value)) is None:
            raise Unreadable
        return shape

    def _yielded(self) -> ir.Value:
        return self._block.operations[len(self._block.operations) - 1].operands[self._result]

    def _accumulation(self, yielded: ir.Value) -> tuple[str, ir.Value]:
        """The combiner, and the term that it joins to the running result."""
        running = self._block.arguments[self._output]
        terms = [] if isinstance(yielded, ir.BlockArgument) else list(yielded.owner.operands)
        if len(terms) != 2 or terms.count(running) != 1:
            raise Unreadable
        return yielded.owner.name, terms[1 - terms.index(running)]

    def _reduce_over(self, name: str) -> Var:
        sizes = [self.sizes[axis] for axis in self._reduced]
        over = Var(name, product(sizes))
        self._coordinates |= dict(zip(self._reduced, unravel(over.index, sizes), strict=True))
        return over

    def _load(self, operand: int) -> Expr:
        value = self._operands[operand]
        if not isinstance(value.type, ir.RankedTensorType):
            return self._read(value)
        coordinates = (
            weighted_sum((self._coordinates[loop], step) for loop, step in steps.items())
            for steps in self._steps[operand]
        )
        return load(self._tensor_of(value), ravel(coordinates, self._shape(value)))

    def _read(self, value: ir.Value) -> Expr:
        if value not in self._values:
            if len(self._values) > 200:
                raise Unreadable
            self._values[value] = const(0)  # Counts towards that limit while its operands are read.
            self._values[value] = self._read_new(value)
            if self._values[value].dtype not in DTYPES:
                raise Unreadable
        return self._values[value]

    def _read_new(self, value: ir.Value) -> Expr:
        if isinstance(value, ir.BlockArgument):
            is_running_result = value.arg_number >= self._output - self._result and self._reduced
            if value.owner != self._block or is_running_result:
                raise Unreadable
            return self._load(value.arg_number)
        op = value.owner.operation
        if op.name == "arith.constant":
            return constant_of(op.attributes["value"], self._type(value))
        if (size := self._shapes.scalar(value)) is not None:
            position = Position("index", Index.of(size))
            return (
                position if str(value.type) == "index" else apply("arith.index_cast", position, dtype=str(value.type))
            )
        if op.name == "linalg.index":
            return Position("index", self._coordinates[op.attributes["dim"].value])
        if op.name == "tensor.extract":
            return self._gather(op.operands[0], [self._read(index) for index in op.operands[1:]])
        # torch-mlir keeps Python's numbers in f64. It narrows them for arithmetic, and compares in f64.
        if op.name == "arith.truncf" and (number := number_of(op.operands[0])) is not None:
            return _rounded(constant_of(number, self._type(value)), value)
        if op.name not in ELEMENTWISE_OPS | {"math.powf", "math.fpowi", "arith.extf", "arith.truncf"}:
            raise Unreadable
        read = self._read_narrowed if op.name == "arith.cmpf" else self._read
        return elementwise(op, [read(operand) for operand in op.operands], self._type(value))

    def _read_narrowed(self, value: ir.Value) -> Expr:
        """An operand of a comparison in f32, where that changes nothing."""
        number = number_of(value)
        if number is not None and const(number.value).number == number.value:
            return const(number.value)
        return self._read(_before_widening(value))

    def _gather(self, source: ir.Value, coordinates: list[Expr]) -> Expr:
        shape = self._shape(source)
        known, from_data, axes = [], [], []
        for coordinate, size, stride in zip(coordinates, shape, strides_of(shape), strict=True):
            index = _as_index(coordinate)
            if index and index.is_within(0, size):
                known.append((index, stride))
            else:
                from_data.append(coordinate)
                axes.append((size, stride))
        tensor, offset = self._tensor_of(source), weighted_sum(known)
        return Gather(tensor.dtype, tensor, offset, tuple(from_data), tuple(axes)) if axes else load(tensor, offset)


def _steps(expr: ir.AffineExpr) -> dict[int, int]:
    """How far each loop moves along a dimension. It is empty where the dimension stays at 0."""
    if isinstance(expr, ir.AffineDimExpr):
        return {int(expr.position): 1}
    if isinstance(expr, ir.AffineConstantExpr) and expr.value == 0:
        return {}
    if isinstance(expr, ir.AffineMulExpr) and isinstance(expr.rhs, ir.AffineConstantExpr) and expr.rhs.value > 0:
        return {loop: step * expr.rhs.value for loop, step in _steps(expr.lhs).items()}
    if isinstance(expr, ir.AffineAddExpr) and (left := _steps(expr.lhs)).keys().isdisjoint(right := _steps(expr.rhs)):
        return left | right
    raise Unreadable


def _only_loop(steps: dict[int, int]) -> int | None:
    return next(iter(steps)) if list(steps.values()) == [1] else None


def number_of(value: ir.Value) -> ir.Attribute | None:
    is_constant = not isinstance(value, ir.BlockArgument) and value.owner.name == "arith.constant"
    return value.owner.attributes["value"] if is_constant else None


def _before_widening(value: ir.Value) -> ir.Value:
    is_widened = not isinstance(value, ir.BlockArgument) and value.owner.name.startswith("arith.ext")
    return value.owner.operands[0] if is_widened else value


def _as_index(root: Expr) -> Index | None:
    """Sums and differences of loop counters, as a flip or a shift has them."""
    found: dict[Expr, Index] = {}
    for node in walk(root):
        if isinstance(node, Position):
            found[node] = node.value
        elif isinstance(node, Const) and node.dtype == "index":
            found[node] = Index.of(int(node.literal))
        elif isinstance(node, Op) and node.name in ("arith.addi", "arith.subi"):
            left, right = (found[operand] for operand in node.operands)
            found[node] = left + right if node.name == "arith.addi" else left - right
        else:
            return None
    return found[root]
