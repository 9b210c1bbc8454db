"""Recognising a softmax in attention's row program, and the keys that its mask hides."""

import math
from dataclasses import dataclass

from shark.graph.expr import Const, Expr, Load, Op, Reduce, apply, const, find, replace, transform, walk
from shark.graph.index import Var
from shark.kernels import vector_math


@dataclass(frozen=True)
class Softmax:
    """The weights are `powers / divisor`. No power exceeds 1, and `total` is their sum."""

    powers: Expr
    divisor: Expr
    total: Expr
    argument: Expr


def softmax_of(weight: Expr, key: Var) -> Softmax | None:
    match weight:
        case Op(
            name="arith.divf",
            arguments=(
                Op(name="math.exp", arguments=(Op(name="arith.subf", arguments=(x, shift)),)) as powers,
                divisor,
            ),
        ):
            largest, total = Reduce("f32", "arith.maximumf", key, x), Reduce("f32", "arith.addf", key, powers)
            if set(find(Reduce, weight)) == {largest, total} and _is_just(shift, largest) and _is_just(divisor, total):
                # A NaN reaches the result through the sum, so the maximum need not keep it.
                quick = Reduce("f32", vector_math.MAXIMUM_OF_NUMBERS, key, x)
                below = apply("arith.subf", x, replace(shift, {largest: quick}))
                changes: dict[Expr, Expr] = {powers: vector_math.exp_up_to_zero(below)}
                return Softmax(replace(powers, changes), replace(divisor, changes), replace(total, changes), x)
    return None


def _is_just(value: Expr, reduction: Expr) -> bool:
    """Whether `value` is `reduction`, but for a guard against a row that is wholly masked."""
    match value:
        case Op(name="arith.select", arguments=(Op(name="arith.cmpf", predicate=1, arguments=tested), Const(), kept)):
            return _is_just(kept, reduction) and tested in ((kept, const(0)), (kept, const(-math.inf)))
        case Op(name="arith.maximumf", arguments=(kept, Const(literal="-inf")) | (Const(literal="-inf"), kept)):
            return _is_just(kept, reduction)
    return value is reduction


def mask_of(argument: Expr, score: Load) -> Expr | None:
    """An expression without the score that is minus infinity only where `argument` is, if there may be such keys."""

    def without_score(node: Expr) -> Expr:
        if score not in walk(node):
            return node
        match node:
            case Op(name="arith.addf", arguments=terms):
                return apply("arith.addf", *map(without_score, terms))
            case Op(name="arith.select", arguments=(test, *sides)) if score not in walk(test):
                return apply("arith.select", test, *map(without_score, sides))
        return const(0)

    mask = without_score(argument)
    may_hide = any(node is const(-math.inf) or (isinstance(node, Load) and node.dtype == "f32") for node in walk(mask))
    return mask if may_hide else None


def over_fewer(value: Expr, key: Var, shorter: Var) -> Expr:
    """`value` with its passes along `key` cut to `shorter`."""

    def renamed(node: Expr) -> Expr:
        if isinstance(node, Reduce):
            return Reduce(node.dtype, node.combiner, shorter, node.body)
        return node.rebuilt(node.operands, node.index.substitute({key: shorter.index})) if node.index else node

    return transform(value, renamed)
