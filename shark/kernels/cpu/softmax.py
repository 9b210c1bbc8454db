"""Attention's softmax in the CPU's cheapest instructions, and the keys that its mask hides."""

import math

from shark.graph.expr import Expr, Load, Op, Reduce, apply, const, replace, transform, walk
from shark.graph.index import Var
from shark.kernels import vector_math
from shark.kernels.softmax import Softmax, softmax_of


def quick_softmax_of(weight: Expr, key: Var) -> Softmax | None:
    if (plain := softmax_of(weight, key)) is None:
        return None
    # A NaN reaches the result through the sum, so the maximum need not keep it.
    largest = Reduce("f32", vector_math.MAXIMUM_OF_NUMBERS, key, plain.argument)
    shift = replace(plain.shift, {plain.largest: largest})
    powers = vector_math.exp_up_to_zero(apply("arith.subf", plain.argument, shift))
    divisor, total = (replace(part, {plain.powers: powers}) for part in (plain.divisor, plain.total))
    return Softmax(powers, divisor, total, plain.argument, largest, shift)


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
