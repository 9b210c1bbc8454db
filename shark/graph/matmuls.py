"""A model's matmuls: the ops that a config addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from iree.compiler import ir

from shark.graph.expr import Dot, Expr, Tensor, indices_in, substitute
from shark.graph.index import Index, Var, digits_of, unravel, weighted_sum
from shark.graph.sizes import Size, example, product


@dataclass(frozen=True)
class MatmulShape:
    """The shape of the mathematics: a batch that shares one right operand counts towards M."""

    b: int
    m: int
    n: int
    k: int
    dtype: str = "f32"
    dynamic: str = ""  # the letters of the sizes that vary, which hold their values for the example inputs
    is_convolution: bool = False  # M counts places, N output channels, K a window's inputs, and b groups
    stride: int = 1  # a convolution's longest step from one place to the next

    @property
    def is_batched(self) -> bool:
        return self.b > 1 or "b" in self.dynamic

    @property
    def flops(self) -> int:
        return 2 * self.b * self.m * self.n * self.k

    @property
    def op(self) -> str:
        return "conv" if self.is_convolution else "batch_matmul" if self.is_batched else "matmul"

    @property
    def dimensions(self) -> str:
        b, m, n, k = ("?" if axis in self.dynamic else getattr(self, axis) for axis in "bmnk")
        details = f" stride {self.stride}" * (self.stride > 1) + f" {self.dtype}" * (self.dtype != "f32")
        return f"{b} x " * self.is_batched + f"{m}x{n}x{k}{details}"

    def __str__(self) -> str:
        return f"{self.op} {self.dimensions}"


@dataclass(frozen=True)
class Axes:
    """A linalg op's loops: their sizes, and which of them addresses each dimension of each operand."""

    sizes: dict[int, int]
    operands: list[list[int | None]]  # None where a dimension stays at 0


@dataclass(frozen=True)
class Matmul:
    serial: int  # counts in program order
    shape: MatmulShape
    written: MatmulShape  # as the op has it, whatever its operands repeat
    axes: Axes
    starts_at_zero: bool
    location: str
    result: Tensor = field(repr=False)
    op: ir.Operation = field(repr=False)
    index: int = 0  # its place in the order of a config


def split_position(
    position: Var, sides: Sequence[Expr], roles: Mapping[tuple[bool, ...], str]
) -> tuple[dict[str, Var], Index] | None:
    """Sorts the digits of `position` by which of `sides` they move.

    `roles` names a variable for each combination. Returns those variables, and `position` in terms of them.
    """
    found = digits_of(position, indices_in(*sides))
    if found is None:
        return None
    digits = [(Var(f"d{number}", size), stride) for number, (size, stride) in enumerate(found)]
    in_digits = {position: weighted_sum((digit.index, stride) for digit, stride in digits)}
    moved = [substitute(side, in_digits).variables for side in sides]
    variables: dict[str, Var] = {}
    parts: list[tuple[Index, Size]] = []
    for name in dict.fromkeys(roles.values()):
        own = [(digit, stride) for digit, stride in digits if roles[tuple(digit in v for v in moved)] == name]
        sizes = [digit.size for digit, _ in own]
        variables[name] = Var(name, product(sizes))
        parts += zip(unravel(variables[name].index, sizes), (stride for _, stride in own), strict=True)
    return variables, weighted_sum(parts)


MATMUL_ROLES: dict[tuple[bool, ...], str] = {
    (True, True): "b",
    (True, False): "m",
    (False, False): "m",
    (False, True): "n",
}


def shape_of(dot: Dot, position: Var, sides: Sequence[Expr]) -> MatmulShape | None:
    split = split_position(position, sides, MATMUL_ROLES)
    if split is None:
        return None
    sizes = {**{name: split[0][name].size for name in "bmn"}, "k": dot.over.size}
    b, m, n, k = map(example, sizes.values())
    return MatmulShape(b, m, n, k, dot.lhs.dtype, "".join(axis for axis in sizes if not isinstance(sizes[axis], int)))
