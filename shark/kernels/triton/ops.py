"""Constants and elementwise ops in Triton's language, with the meaning that MLIR gives them."""

import math
from collections.abc import Sequence

from shark.graph.expr import Const, Op

# Triton's own maximum and minimum skip a NaN.
PRELUDE = """import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def addf(a, b):
    return a + b


@triton.jit
def mulf(a, b):
    return a * b


@triton.jit
def maximumf(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimumf(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
"""

# Triton's `/` and `sqrt` are approximate, which a floor or a comparison would show.
_TEMPLATES = {
    **{f"arith.add{kind}": "{0} + {1}" for kind in "fi"},
    **{f"arith.sub{kind}": "{0} - {1}" for kind in "fi"},
    **{f"arith.mul{kind}": "{0} * {1}" for kind in "fi"},
    **{f"math.{name}": f"tl.{name}({{0}})" for name in ("exp", "erf", "log", "floor", "ceil")},
    "arith.divf": "tl.div_rn({0}, {1})",
    "arith.negf": "{0} * -1.0",
    "arith.maximumf": "maximumf({0}, {1})",
    "arith.minimumf": "minimumf({0}, {1})",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.select": "tl.where({0}, {1}, {2})",
    "math.absf": "tl.abs({0})",
    "math.fma": "tl.fma({0}, {1}, {2})",
    "math.rsqrt": "tl.div_rn(1.0, tl.sqrt_rn({0}))",
    "math.sqrt": "tl.sqrt_rn({0})",
    "math.tanh": "libdevice.tanh({0})",
}
_EXTREMES = {"arith.maxsi": "tl.maximum", "arith.minsi": "tl.minimum"}
_UNSIGNED_CASTS = ("arith.extui", "arith.uitofp")
_SIGNED_CASTS = ("arith.extsi", "arith.sitofp", "arith.fptosi", "arith.trunci", "arith.index_cast")
OPS = {*_TEMPLATES, *_EXTREMES, *_UNSIGNED_CASTS, *_SIGNED_CASTS, "arith.cmpf", "arith.cmpi"}

# By predicate. The integer tests from _FIRST_UNSIGNED on are unsigned.
_INTEGER_TESTS = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
_FIRST_UNSIGNED = 6
_ORDERED_TESTS = (
    "{0} < {0}",  # never
    *(f"{{0}} {test} {{1}}" for test in ("==", ">", ">=", "<", "<=")),
    "({0} < {1}) | ({0} > {1})",
    "({0} == {0}) & ({1} == {1})",
)
_OPPOSITES = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}  # of the tests that are true of a NaN


def type_of(dtype: str) -> str:
    return {"f32": "tl.float32", "index": "tl.int64"}.get(dtype) or f"tl.int{dtype[1:]}"


def constant(node: Const) -> str:
    if node.dtype != "f32":
        number = int(node.literal)
        return f"tl.full((), {number & 1 if node.dtype == 'i1' else number}, {type_of(node.dtype)})"
    if node.number == 0 and math.copysign(1, node.number) < 0:  # Triton drops the sign of a zero literal.
        return "tl.full((), 1 << 31, tl.uint32).to(tl.float32, bitcast=True)"
    return f"tl.full((), {node.number if math.isfinite(node.number) else f'float({str(node.number)!r})'}, tl.float32)"


def elementwise(node: Op, operands: Sequence[str]) -> str:
    dtype, predicate = node.arguments[0].dtype, node.predicate or 0
    if node.name in _TEMPLATES:
        return _TEMPLATES[node.name].format(*operands)
    if node.name == "arith.cmpf":
        test = _ORDERED_TESTS[_OPPOSITES.get(predicate, predicate)].format(*operands)
        return f"~({test})" if predicate in _OPPOSITES else test
    is_unsigned = node.name in _UNSIGNED_CASTS or (node.name == "arith.cmpi" and predicate >= _FIRST_UNSIGNED)
    numbers = [(unsigned if is_unsigned else _signed)(operand, dtype) for operand in operands]
    if node.name == "arith.cmpi":
        return f" {_INTEGER_TESTS[predicate]} ".join(numbers)
    value = f"{_EXTREMES[node.name]}({', '.join(numbers)})" if node.name in _EXTREMES else numbers[0]
    # MLIR keeps the lowest bit, where Triton would compare with zero.
    return f"({value}.to(tl.int32) & 1) != 0" if node.dtype == "i1" else f"{value}.to({type_of(node.dtype)})"


def unsigned(value: str, dtype: str) -> str:
    return f"{value}.to({'tl.uint8' if dtype == 'i1' else type_of(dtype).replace('int', 'uint')})"


def _signed(value: str, dtype: str) -> str:
    return f"(-{value}.to(tl.int8))" if dtype == "i1" else value
