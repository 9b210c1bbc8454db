"""Tensors, and the scalar expressions that define their elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shark.graph.index import Index, Var
from shark.graph.interned import Interned
from shark.graph.sizes import Size

TO_BF16 = "arith.truncf"  # The one narrowing that expressions have. Its result is an f32 with fewer digits.


@dataclass(eq=False, repr=False)
class Tensor:
    """A flat array. A reshape of a tensor is the same tensor."""

    size: Size  # 0 if it is unknown
    dtype: str  # as MLIR spells it
    definition: Expr | None = None  # the element at `position`; None if shark cannot see inside
    value: Any = None  # where it is in the IR
    weight: str | None = None
    constant: bool = False  # does not depend on the inputs
    is_bf16: bool = False  # in memory. Its elements are read and computed as f32.

    @property
    def position(self) -> Var:
        return Var("p", self.size)


@dataclass(frozen=True, eq=False, repr=False)
class Expr(metaclass=Interned):
    dtype: str

    def __post_init__(self) -> None:
        # Computed now, while the operands' are at hand, so that deep expressions need no recursion.
        self.variables  # noqa: B018

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def index(self) -> Index | None:
        return None

    @property
    def bound(self) -> Var | None:
        """The variable that this expression runs over."""
        return None

    def rebuilt(self, operands: tuple[Expr, ...], index: Any) -> Expr:
        return self

    @cached_property
    def variables(self) -> frozenset[Var]:
        own = self.index.variables if self.index else frozenset()
        return own.union(*(operand.variables for operand in self.operands)) - {self.bound}


@dataclass(frozen=True, eq=False)
class Const(Expr):
    literal: str  # text, so that NaN equals itself and the two zeros differ

    @property
    def number(self) -> float:
        return float(self.literal)


def const(value: float, dtype: str = "f32") -> Const:
    with np.errstate(over="ignore"):
        return Const(dtype, repr(float(np.float32(value))) if dtype == "f32" else repr(value))


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index as a value."""

    value: Index

    @property
    def index(self) -> Index:
        return self.value

    def rebuilt(self, operands: tuple[Expr, ...], index: Index) -> Expr:
        return Position(self.dtype, index)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    tensor: Tensor
    offset: Index

    @property
    def index(self) -> Index:
        return self.offset

    def rebuilt(self, operands: tuple[Expr, ...], index: Index) -> Expr:
        return load(self.tensor, index)


def load(tensor: Tensor, offset: Index) -> Load:
    return Load(tensor.dtype, tensor, offset)


@dataclass(frozen=True, eq=False)
class Gather(Expr):
    """A load whose offset also has coordinates that come from data."""

    tensor: Tensor
    offset: Index
    coordinates: tuple[Expr, ...]
    axes: tuple[tuple[Size, Size], ...]  # the size and the stride of each coordinate's axis

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.coordinates

    @property
    def index(self) -> Index:
        return self.offset

    def rebuilt(self, operands: tuple[Expr, ...], index: Index) -> Expr:
        return Gather(self.dtype, self.tensor, index, operands, self.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Op(Expr):
    """An elementwise op of MLIR's arith or math dialect."""

    name: str
    arguments: tuple[Expr, ...]
    predicate: int | None  # of a comparison

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def rebuilt(self, operands: tuple[Expr, ...], index: None) -> Expr:
        return Op(self.dtype, self.name, operands, self.predicate)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.arguments))})"


def apply(name: str, *arguments: Expr | float, dtype: str | None = None) -> Op:
    """Numbers take the type of the last argument that is an expression, as does the result by default."""
    last = [argument.dtype for argument in arguments if isinstance(argument, Expr)][-1]
    operands = tuple(x if isinstance(x, Expr) else const(x, last) for x in arguments)
    return Op(dtype or last, name, operands, None)


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    combiner: str
    over: Var
    body: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def bound(self) -> Var:
        return self.over

    def rebuilt(self, operands: tuple[Expr, ...], index: None) -> Expr:
        return Reduce(self.dtype, self.combiner, self.over, *operands)


@dataclass(frozen=True, eq=False)
class Dot(Expr):
    """A sum of products: one element of the model's matmul number `serial`."""

    serial: int
    over: Var
    lhs: Expr
    rhs: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.lhs, self.rhs)

    @property
    def bound(self) -> Var:
        return self.over

    def rebuilt(self, operands: tuple[Expr, ...], index: None) -> Expr:
        return Dot(self.dtype, self.serial, self.over, *operands)


# The combiners that a reduction may have, and the value that each starts from.
IDENTITIES = {"arith.addf": 0.0, "arith.mulf": 1.0, "arith.maximumf": -math.inf, "arith.minimumf": math.inf}


def walk(*roots: Expr, opaque: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Each subexpression once, operands first. The operands of an `opaque` one are left out."""
    order: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, expanded = pending.pop()
        if node in order:
            continue
        if expanded or not node.operands or opaque(node):
            order[node] = None
        else:
            pending.append((node, True))
            pending.extend((operand, False) for operand in reversed(node.operands))
    return list(order)


def find(kind: type[Any] | Any, *roots: Expr) -> list[Any]:
    return [node for node in walk(*roots) if isinstance(node, kind)]


def tensors_read(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(node.tensor for node in find(Load | Gather, *roots)))


def indices_in(*roots: Expr) -> Iterable[Index]:
    return (node.index for node in walk(*roots) if node.index)


def transform(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every subexpression, operands first."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        operands = tuple(done[operand] for operand in node.operands)
        done[node] = rule(node if operands == node.operands else node.rebuilt(operands, node.index))
    return done[root]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    done = dict(replacements)
    for node in walk(root, opaque=replacements.__contains__):
        if node not in done:
            done[node] = node.rebuilt(tuple(done[operand] for operand in node.operands), node.index)
    return done[root]


def substitute(root: Expr, values: Mapping[Var, Index]) -> Expr:
    """Replaces variables, none of which may be bound inside `root`."""
    done: dict[Expr, Expr] = {}
    for node in walk(root, opaque=lambda node: node.variables.isdisjoint(values)):
        if node.variables.isdisjoint(values):
            done[node] = node
        else:
            operands = tuple(done[operand] for operand in node.operands)
            done[node] = node.rebuilt(operands, node.index and node.index.substitute(values))
    return done[root]


def inline(root: Expr, tensor: Tensor, definition: Expr) -> Expr:
    """Computes `tensor` by `definition` wherever `root` loads it."""
    loads = [node for node in find(Load, root) if node.tensor is tensor]
    return replace(root, {node: substitute(definition, {tensor.position: node.offset}) for node in loads})


def through_views(root: Expr) -> Expr:
    """`root` reading past transposes, slices and broadcasts, from the tensors behind them."""
    while views := [t for t in tensors_read(root) if isinstance(t.definition, Load | Const)]:
        before = root
        for view in views:
            assert view.definition
            root = inline(root, view, view.definition)
        if root is before:  # Only gathers read them.
            break
    return root
