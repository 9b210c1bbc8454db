"""The forms that a fused kernel can take, and how an expression is recognised as one.

Each form restates the expression for an element of `output` over that form's own loops.
"""

from dataclasses import dataclass

from shark.graph.expr import Dot, Expr, Load, Reduce, Tensor, find, indices_in, replace, substitute, walk
from shark.graph.index import Digit, Index, Var, digits_of, unravel, weighted_sum
from shark.graph.matmuls import MATMUL_ROLES, split_position
from shark.graph.sizes import Size, divides, example, gcd, quotient, spelt

_MIN_ROW = 10  # Shorter reductions are better done for many outputs at once.


@dataclass(frozen=True)
class RowProgram:
    """Elementwise ops and reductions. `value` goes to `row * column.size + column`."""

    output: Tensor
    row: Var
    column: Var
    value: Expr

    @property
    def over(self) -> Var | None:
        """The variable that all of its reductions share."""
        return next((node.over for node in find(Reduce, self.value)), None)

    @property
    def reduces_rows(self) -> bool:
        """Whether reductions run along the row and are shared by it, as in a softmax or a norm."""
        return self.over is self.column

    @property
    def terms(self) -> Size | None:
        """The length of a reduction that each element has to itself, as in pooling."""
        over = self.over
        return over.size if over and over is not self.column else None

    @property
    def dimensions(self) -> str:
        sizes = (self.output.size, terms) if (terms := self.terms) else (self.row.size, self.column.size)
        return spelt(*sizes)


@dataclass(frozen=True)
class Contraction:
    """A matmul, `dot`, inside an elementwise epilogue, `value`. Vectors run along n."""

    output: Tensor
    batch: Var
    m: Var
    n: Var
    dot: Dot
    value: Expr
    destination: Index
    transposed: bool  # computed as the transpose of the model's matmul

    @property
    def lhs(self) -> Load:
        assert isinstance(self.dot.lhs, Load)
        return self.dot.lhs

    @property
    def rhs(self) -> Load:
        assert isinstance(self.dot.rhs, Load)
        return self.dot.rhs

    @property
    def is_stored_by_columns(self) -> bool:
        origin = dict.fromkeys((self.batch, self.m, self.n), Index.of(0))
        down, across = (self.destination.substitute({**origin, var: Index.of(1)}) for var in (self.m, self.n))
        return down is Index.of(1) and across is not Index.of(1)

    @property
    def run(self) -> int | None:
        """In a convolution, how many steps along K the left operand keeps one stride for."""
        digits = digits_of(self.dot.over, [self.lhs.offset]) or []
        return (
            digits[-1][0]
            if len(digits) > 1 and isinstance(digits[-1][0], int) and isinstance(self.dot.over.size, int)
            else None
        )


@dataclass(frozen=True)
class Attention:
    """Contraction, row program, contraction. `mix.dot.lhs` is the row program over `scores`."""

    scores: Dot
    mix: Contraction

    @property
    def output(self) -> Tensor:
        return self.mix.output


Form = RowProgram | Contraction | Attention


def form_of(output: Tensor, value: Expr) -> Form | None:
    dots: list[Dot] = find(Dot, value)
    if not dots:
        return _row_program(output, value)
    if len(dots) == 1:
        is_plain = all(isinstance(side, Load) for side in dots[0].operands) and not find(Reduce, value)
        return _contraction(output, value, dots[0]) if is_plain else None
    return _attention(output, value, dots[-1])


def _row_program(output: Tensor, value: Expr) -> RowProgram | None:
    def with_width(column: Var) -> RowProgram:
        row = Var("row", quotient(output.size, column.size))
        in_rows = substitute(value, {output.position: row.index * column.size + column.index})
        return RowProgram(output, row, column, in_rows)

    reductions: list[Reduce] = find(Reduce, value)
    if len({node.over for node in reductions}) > 1:
        return None
    if reductions:
        over = reductions[0].over
        if divides(over.size, output.size):
            trial = with_width(Var("column", over.size))
            shared = {trial.column not in node.variables for node in find(Reduce, trial.value)}
            if len(shared) > 1:
                return None
            if shared == {True}:
                return RowProgram(output, trial.row, over, substitute(trial.value, {trial.column: over.index}))
        # How weights lie does not count, since they can be laid out again.
        varying = (node for node in walk(value) if not (isinstance(node, Load) and node.tensor.weight))
        strides = [node.index.stride(over) for node in varying if node.index]
        is_short = isinstance(over.size, int) and over.size < _MIN_ROW
        if (1 in strides and not is_short) or output.size == 1:
            return with_width(Var("column", 1))
    # The longest run of elements over which every access keeps one stride.
    width = output.size
    for index in indices_in(value):
        for atom, _ in index.terms:
            if isinstance(atom, Digit) and atom.base is output.position.index:
                width = gcd(width, atom.size if atom.divisor == 1 else atom.divisor)
    return with_width(Var("column", width))


def _contraction(output: Tensor, value: Expr, dot: Dot) -> Contraction | None:
    straight = _oriented(output, value, dot, transposed=False)
    if straight is None:
        return None
    fixed = [side.tensor.constant for side in (straight.lhs, straight.rhs)]
    # Weights belong on the right, where they are packed once. Otherwise the stores should be contiguous.
    transpose = fixed[0] if fixed[0] != fixed[1] else straight.is_stored_by_columns
    return _oriented(output, value, dot, transposed=True) if transpose else straight


def _oriented(output: Tensor, value: Expr, dot: Dot, transposed: bool) -> Contraction | None:
    sides = dot.operands[::-1] if transposed else dot.operands
    split = split_position(output.position, sides, MATMUL_ROLES)
    if split is None:
        return None
    variables, destination = split
    k = Var("k", dot.over.size)
    renamed = Dot(
        dot.dtype,
        dot.serial,
        k,
        *(substitute(side, {dot.over: _in_memory_order(k, dot.over, sides[0])}) for side in sides),
    )
    in_loops = {output.position: destination}
    product = substitute(renamed, in_loops)
    assert isinstance(product, Dot)
    epilogue = substitute(replace(value, {dot: renamed}), in_loops)
    return Contraction(
        output, variables["b"], variables["m"], variables["n"], product, epilogue, destination, transposed
    )


def _in_memory_order(k: Var, over: Var, lhs: Expr) -> Index:
    """`over` in terms of `k`, such that the left operand is read with its shortest strides innermost."""
    digits = digits_of(over, indices_in(lhs)) or [(over.size, 1)]
    if len(digits) > 1 and lhs.index:
        offset, origin = lhs.index, dict.fromkeys(lhs.variables, 0)
        digits.sort(
            key=lambda digit: -abs(offset.evaluate({**origin, over: example(digit[1])}) - offset.evaluate(origin))
        )
    return weighted_sum(
        zip(unravel(k.index, (size for size, _ in digits)), (stride for _, stride in digits), strict=True)
    )


def _attention(output: Tensor, value: Expr, dot: Dot) -> Attention | None:
    transposed = isinstance(dot.lhs, Load)
    weights, values = dot.operands[::-1] if transposed else dot.operands
    reductions: list[Reduce] = find(Reduce, weights)
    outside = walk(value, opaque=lambda node: node is dot)
    if (
        not isinstance(values, Load)
        or any(isinstance(node, Reduce | Dot) and node is not dot for node in outside)
        or any(node.over.size != dot.over.size or dot.over in node.variables for node in reductions)
    ):
        return None
    # Sharing the reductions' variable makes the scores one expression in every pass over the row.
    key = Var("r", dot.over.size)
    inner: list[Dot] = find(Dot, substitute(weights, {dot.over: key.index}))
    if len(inner) != 1 or not all(isinstance(side, Load) for side in inner[0].operands):
        return None
    queries, keys = sorted(inner[0].operands, key=lambda side: key in side.variables)
    if key in queries.variables:
        return None
    roles: dict[tuple[bool, ...], str] = {
        (row, by_keys, by_values): ("b" if by_keys or by_values else "m") if row else ("n" if by_values else "m")
        for row in (True, False)
        for by_keys in (True, False)
        for by_values in (True, False)
    }
    split = split_position(output.position, (weights, keys, values), roles)
    if split is None:
        return None
    variables, destination = split
    ordered = Dot(inner[0].dtype, inner[0].serial, inner[0].over, queries, keys)
    weights = replace(substitute(weights, {dot.over: key.index}), {inner[0]: ordered})
    renamed = Dot(dot.dtype, dot.serial, key, weights, substitute(values, {dot.over: key.index}))
    epilogue = substitute(replace(value, {dot: renamed}), {output.position: destination})
    scores, product = find(Dot, epilogue)
    mix = Contraction(
        output, variables["b"], variables["m"], variables["n"], product, epilogue, destination, transposed
    )
    return Attention(scores, mix)
