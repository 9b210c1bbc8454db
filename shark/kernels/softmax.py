"""Recognising a softmax in attention's row program."""

import math
from dataclasses import dataclass

from shark.graph.expr import Const, Expr, Op, Reduce, const, find
from shark.graph.index import Var


@dataclass(frozen=True)
class Softmax:
    """The weights are `powers / divisor`. No power exceeds 1, and `total` is their sum."""

    powers: Expr
    divisor: Expr
    total: Expr
    argument: Expr
    largest: Expr  # of the arguments
    shift: Expr  # what is subtracted from each argument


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
                return Softmax(powers, divisor, total, x, largest, shift)
    return None


def _is_just(value: Expr, reduction: Expr) -> bool:
    """Whether `value` is `reduction`, but for a guard against a row that is wholly masked."""
    match value:
        case Op(name="arith.select", arguments=(Op(name="arith.cmpf", predicate=1, arguments=tested), Const(), kept)):
            return _is_just(kept, reduction) and tested in ((kept, const(0)), (kept, const(-math.inf)))
        case Op(name="arith.maximumf", arguments=(kept, Const(literal="-inf")) | (Const(literal="-inf"), kept)):
            return _is_just(kept, reduction)
    return value is reduction
