"""A model's matmuls: the ops that a config addresses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from iree.compiler import ir

from shark.graph.expr import Dot, Expr, Tensor, indices_in, substitute
from shark.graph.index import Index, Var, cuts, unravel, weighted_sum


@dataclass(frozen=True)
class MatmulShape:
    """The shape of the mathematics: a batch that shares one right operand counts towards M."""

    b: int
    m: int
    n: int
    k: int
    dtype: str = "f32"

    @property
    def op(self) -> str:
        return "batch_matmul" if self.b > 1 else "matmul"

    @property
    def dimensions(self) -> str:
        batch = f"{self.b} x " if self.b > 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k}" + ("" if self.dtype == "f32" else f" {self.dtype}")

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


def split_position(
    position: Var, sides: Sequence[Expr], roles: Mapping[tuple[bool, ...], str]
) -> tuple[dict[str, Var], Index] | None:
    """Sorts the digits of `position` by which of `sides` they move.

    `roles` names a variable for each combination. Returns those variables, and `position` in terms of them.
    """
    strides = cuts(position, indices_in(*sides))
    if strides is None:
        return None
    digits = [(Var(f"d{low}", high // low), low) for low, high in pairwise(strides)][::-1]
    in_digits = {position: weighted_sum((digit.index, stride) for digit, stride in digits)}
    moved = [substitute(side, in_digits).variables for side in sides]
    variables: dict[str, Var] = {}
    parts: list[tuple[Index, int]] = []
    for name in dict.fromkeys(roles.values()):
        own = [(digit, stride) for digit, stride in digits if roles[tuple(digit in v for v in moved)] == name]
        sizes = [digit.size for digit, _ in own]
        variables[name] = Var(name, math.prod(sizes))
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
    b, m, n = (split[0][name].size for name in "bmn")
    return MatmulShape(b, m, n, dot.over.size, dot.lhs.dtype)
