"""Rules for arithmetic that torch-mlir takes through floats, rounds differently, or lets trap."""

import math
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, promoted, require

RULES = Rules()


def _is_integer(dtype: Any) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _truncated(a: Any, b: Any) -> tuple[Any, Any]:
    """The quotient of integers towards zero, and the rest.

    The CPU's own division traps on zero, which IREE also puts in the unused lanes of a vector. This is long
    division, in which a float that falls just short gives each digit of 19 bits.
    """
    if torch.is_tensor(b) or b == 0:
        require(promoted(a, b)[1] != 0, "An integer is divided by zero")
    dtype = torch.result_type(a, b)
    a, b = (x.to(torch.promote_types(dtype, torch.int32)) for x in promoted(a, b))
    # Negative, because the least integer has no positive twin.
    rest, divisor = torch.where(a < 0, a, -a), torch.where(b < 0, b, -b).clamp(max=-1)
    quotient: Any = 0
    for _ in range(a.dtype.itemsize // 2):
        digit = (rest.float() / divisor.float() * (1 - 2**-20)).to(a.dtype)
        quotient, rest = digit + quotient, rest - digit * divisor
    quotient = quotient + (rest <= divisor).to(a.dtype)
    quotient = torch.where((a < 0) == (b < 0), quotient, -quotient)
    return quotient.to(dtype), (a - quotient * b).to(dtype)


def _overshoots(rest: Any, divisor: Any) -> Any:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@RULES.of(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(a: Any, b: Any) -> Any:
    if _is_integer(torch.result_type(a, b)):
        return _truncated(a, b)[1]
    a, b = promoted(a, b)
    return torch.copysign(torch.remainder(a.abs(), b.abs()), a)


@RULES.of(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(a: Any, b: Any) -> Any:
    if not _is_integer(torch.result_type(a, b)):
        return NotImplemented if torch.is_tensor(a) else torch.remainder(*promoted(a, b))
    rest, b = _truncated(a, b)[1], promoted(a, b)[1]
    return torch.where(_overshoots(rest, b), rest + b, rest)


@RULES.of(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(a: Any, b: Any) -> Any:
    if _is_integer(torch.result_type(a, b)):
        quotient, rest = _truncated(a, b)
        return quotient - _overshoots(rest, promoted(a, b)[1]).to(quotient.dtype)
    # The rounded quotient may be a whole number that the true one falls short of, as in 1 // 0.1.
    dtype = torch.result_type(a, b)
    a, b = promoted(a, b, dtype=torch.promote_types(dtype, torch.float32))
    rest = torch.fmod(a, b)
    quotient = ((a - rest) / b).round() - _overshoots(rest, b).to(a.dtype)
    return torch.where(b == 0, a / b, quotient).to(dtype)


@RULES.of(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return _truncated(a, b)[0] if _is_integer(torch.result_type(a, b)) else (a / b).trunc()


def _real_power(base: Any, exponent: Any) -> Any:
    """IREE takes a logarithm, which gives NaN for 0 ** 0 and the like."""
    if torch.result_type(base, exponent).is_complex:
        return NotImplemented
    if not torch.is_tensor(exponent):
        if not isinstance(exponent, float) or exponent.is_integer() or abs(exponent) == 0.5:
            return NotImplemented
        return torch.where(base == -math.inf, math.inf, base) ** exponent
    base, exponent = promoted(base, exponent)
    size = torch.where((exponent == 0) | (base.abs() == 1), 1, base.abs() ** exponent)
    is_whole = exponent == exponent.floor()
    size = torch.where(is_whole & (exponent / 2 != (exponent / 2).floor()) & base.signbit(), -size, size)
    return torch.where((base < 0) & (base > -math.inf) & ~is_whole, math.nan, size)


@RULES.of(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def _power(base: Any, exponent: Any) -> Any:
    if not _is_integer(torch.result_type(base, exponent)):
        return _real_power(base, exponent)
    bits = exponent.bit_length() if isinstance(exponent, int) else None
    base, exponent = promoted(base, exponent)
    total, square = torch.ones_like(base + exponent), base
    for bit in range(torch.iinfo(base.dtype).max.bit_length() if bits is None else bits):
        total, square = torch.where(exponent & (1 << bit) != 0, total * square, total), square * square
    return torch.where((exponent < 0) & (base != 1) & (base != -1), 0, total)


@RULES.of(aten.trunc.default)
def _trunc(x: Any) -> Any:
    return x.clone() if _is_integer(x.dtype) else torch.where(x < 0, x.ceil(), x.floor())


@RULES.of(aten.signbit.default)
def _signbit(x: Any) -> Any:
    return x < 0 if _is_integer(x.dtype) else (x < 0) | (x.reciprocal() < 0)


@RULES.of(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(a: Any, b: Any) -> Any:
    dtype = torch.result_type(a, b)
    a, b = promoted(a, b, dtype=torch.float32 if _is_integer(dtype) else dtype)
    return torch.where(b.signbit(), -a.abs(), a.abs())


@RULES.of(aten.fmax.default)
def _fmax(a: Any, b: Any) -> Any:
    return torch.where((a > b) | (b != b), a, b)


@RULES.of(aten.fmin.default)
def _fmin(a: Any, b: Any) -> Any:
    return torch.where((a < b) | (b != b), a, b)


@RULES.of(aten.hypot.default)
def _hypot(a: Any, b: Any) -> Any:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    length = large * (1 + (small / torch.where(large == 0, 1, large)).square()).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


@RULES.of(aten.angle.default)
def _angle(x: Any) -> Any:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    x = x * 1.0
    return torch.where(x != x, x, (x < 0).to(x.dtype) * math.pi)


@RULES.of(aten.log10.default)
def _log10(x: Any) -> Any:
    return x.log() / math.log(10)


@RULES.of(aten.nextafter.default)
def _nextafter(x: Any, towards: Any) -> Any:
    if not x.dtype == towards.dtype == torch.float32:
        return NotImplemented
    x, towards = torch.broadcast_tensors(x, towards)
    grows = (x == 0) | ((towards > x) == (x > 0))
    bits = x.abs().reshape(-1).view(torch.int32) + torch.where(grows, 1, -1).int().reshape(-1)
    moved = torch.copysign(bits.view(torch.float32).view(x.shape), torch.where(x == 0, towards, x))
    return torch.where(x == towards, towards, torch.where((x != x) | (towards != towards), math.nan, moved))


@RULES.of(aten.neg.default)
def _negate(x: Any) -> Any:
    return x * -1 if x.dtype in (torch.int32, torch.int64) else NotImplemented


@RULES.of(aten.eq.Tensor)
def _equal(a: Any, b: Any) -> Any:
    """torch-mlir takes x == x to be true, NaN or not."""
    return ~(a != b) if a.is_floating_point() else NotImplemented


@RULES.of(aten.maximum.default)
def _maximum(a: Any, b: Any) -> Any:
    return torch.where((a > b) | (a != a), a, b) if a.is_floating_point() else NotImplemented


@RULES.of(aten.minimum.default)
def _minimum(a: Any, b: Any) -> Any:
    return torch.where((a < b) | (a != a), a, b) if a.is_floating_point() else NotImplemented


@RULES.of(aten.clamp.default, aten.clamp.Tensor)
def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """NaN passes through."""
    if not x.is_floating_point():
        return NotImplemented
    for bound, limit in ((low, torch.maximum), (high, torch.minimum)):
        x = x if bound is None else limit(*promoted(x, bound))
    return x


@RULES.of(aten.hardtanh.default)
def _hardtanh(x: Any, low: Any = -1, high: Any = 1) -> Any:
    return x.clamp(low, high) if x.is_floating_point() else NotImplemented


@RULES.of(aten.sum.dim_IntList)
def _sum(x: Any, dims: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """torch-mlir adds up narrow integers in their own type."""
    dtype = dtype or (torch.int64 if _is_integer(x.dtype) else x.dtype)
    return NotImplemented if dtype == x.dtype else aten.sum.dim_IntList(x.to(dtype), dims, keepdim)
