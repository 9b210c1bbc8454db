"""exp, erf, tanh and their kin as multiplies and adds, and other rewrites of a kernel's arithmetic.

Each is accurate to a few units in the last place, and keeps NaN and the limits at infinity.
"""

import math
from collections import Counter
from collections.abc import Sequence

from shark.graph.expr import Const, Expr, Op, Reduce, apply, const, transform, walk

FMA = "llvm.intr.fmuladd"  # Unlike math.fma, it needs no library call on a CPU without the instruction.

ROUNDED = "llvm.arithmetic.fence"  # Its operand is not contracted with what follows.

MAXIMUM_OF_NUMBERS = "arith.maxnumf"  # A combiner that skips NaN, which is cheaper than keeping it.

_GREATER, _LESS, _UNORDERED = 2, 4, 14  # arith.cmpf's predicates

# Minimax fits, lowest power first. erf and tanh are x * P(x^2) / Q(x^2) up to a limit, where
# the fit is made to just exceed 1, so that clamping gives exactly 1 from there on.
_EXP = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983919, 0.00829022953)
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
_ERF = (
    4.0,
    (1.12837923, 0.192935348, 0.0530194826, 0.00385641865, 0.000283824163, 1.98989e-06),
    (1.0, 0.504317343, 0.115096271, 0.0151539361, 0.0011787595, 3.74130432e-05),
)
_TANH = (
    9.0,
    (1.0, 0.133839801, 0.00349899614, 2.0661264e-05, 1.342015e-08),
    (1.0, 0.46717301, 0.0258902069, 0.000329103845, 7.80473044e-07),
)
_LN2_HIGH = 0.693359375  # has few enough bits that its multiples are exact


def _compare(predicate: int, left: Expr, right: Expr) -> Expr:
    return Op("i1", "arith.cmpf", (left, right), predicate)


def quick_extreme(name: str, bound: Expr, x: Expr) -> Expr:
    """The maximum or minimum in one instruction. It is NaN where `x` is, and ignores a NaN `bound`."""
    return apply("arith.select", _compare(_GREATER if "max" in name else _LESS, bound, x), bound, x)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return quick_extreme("arith.minimumf", const(high), quick_extreme("arith.maximumf", const(low), x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = const(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = apply(FMA, total, x, coefficient)
    return total


def exp(x: Expr) -> Expr:
    # exp(x) = 2^(n-1) * 2 exp(r). Halving the power lets its exponent field reach both 0 and overflow.
    x = _clamp(x, -87.5, 89.0)
    # Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
    shift = 1.5 * 2**23 + 126
    shifted = apply(FMA, x, 1 / math.log(2), shift)
    n = apply("arith.subf", shifted, shift)
    r = apply(FMA, n, _LN2_HIGH - math.log(2), apply(FMA, n, -_LN2_HIGH, x))
    return apply("arith.mulf", _polynomial(r, [2 * c for c in _EXP]), _power_of_two(shifted))


def exp_up_to_zero(x: Expr) -> Expr:
    """For a softmax. Its error grows with -x, by 2e-8 for each unit, while the result soon stops mattering."""
    x, shift = quick_extreme("arith.maximumf", const(-88), x), 1.5 * 2**23 + 127
    shifted = apply(FMA, x, 1 / math.log(2), shift)
    r = apply(FMA, x, 1 / math.log(2), apply("arith.subf", shift, shifted))
    return apply("arith.mulf", _polynomial(r, _EXP2), _power_of_two(shifted))


def _power_of_two(shifted: Expr) -> Expr:
    return apply("arith.bitcast", apply("arith.shli", apply("arith.bitcast", shifted, dtype="i32"), 23), dtype="f32")


def _saturating(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    x = _clamp(divide_by_multiplying(x), -limit, limit)
    square = apply("arith.mulf", x, x)
    above = apply("arith.mulf", x, _polynomial(square, numerator))
    return _clamp(apply("arith.divf", above, _polynomial(square, denominator)), -1.0, 1.0)


def rounded_to_bf16(value: Expr) -> Expr:
    """To the nearest, ties to even, as an f32."""
    bits = apply("arith.bitcast", value, dtype="i32")
    half = apply("arith.addi", apply("arith.andi", apply("arith.shrui", bits, 16), 1), 0x7FFF)
    rounded = apply("arith.bitcast", apply("arith.andi", apply("arith.addi", bits, half), -0x10000), dtype="f32")
    return apply("arith.select", Op("i1", "arith.cmpf", (value, value), _UNORDERED), math.nan, rounded)


def divide_by_multiplying(node: Expr) -> Expr:
    """Changes the last bit, so it is only for values that no floor or comparison will see."""
    match node:
        case Op(name="arith.divf", arguments=(x, Const() as divisor)) if 1e-30 < abs(divisor.number) < 1e30:
            return apply("arith.mulf", x, 1 / divisor.number)
    return node


def _lower_op(node: Expr) -> Expr:
    match node:
        case Op(name="math.exp", arguments=(x,)):
            return exp(x)
        case Op(name="math.erf", arguments=(x,)):
            return _saturating(x, *_ERF)
        case Op(name="math.tanh", arguments=(x,)):
            return _saturating(x, *_TANH)
        case Op(name="arith.truncf", arguments=(x,)):
            return rounded_to_bf16(x)
        case Op(name="math.rsqrt", arguments=(x,)):
            return apply("arith.divf", 1.0, apply("math.sqrt", x))
        case Op(name="math.fma", arguments=arguments):
            return apply(FMA, *arguments)
        case Op(name="arith.maximumf" | "arith.minimumf", arguments=(Const() as bound, x) | (x, Const() as bound)):
            return node if math.isnan(bound.number) else quick_extreme(node.name, bound, x)
    return node


def lower(root: Expr) -> Expr:
    """`root` in instructions that every vector unit has."""
    uses = Counter(operand for node in walk(root) for operand in node.operands)
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        done[node] = node.rebuilt(tuple(done[operand] for operand in node.operands), node.index)
        if isinstance(node, Op) and node.name == "arith.addf":
            for product, other in (node.arguments, node.arguments[::-1]):
                # A product that is also used elsewhere must round the same way in both places.
                if isinstance(product, Op) and product.name == "arith.mulf" and uses[product] == 1:
                    done[node] = apply(FMA, *done[product].operands, done[other])
        if isinstance(node, Op) and node.name == "arith.subf" and _is_from_maximum(node.arguments[1]):
            # Unrounded, a large product could exceed its own maximum by enough for a softmax to overflow.
            done[node] = apply(node.name, apply(ROUNDED, done[node].operands[0]), done[node].operands[1])
    return transform(done[root], _lower_op)


def _is_from_maximum(value: Expr) -> bool:
    outermost = walk(value, opaque=lambda node: isinstance(node, Reduce))
    return any(isinstance(node, Reduce) and "max" in node.combiner for node in outermost)
