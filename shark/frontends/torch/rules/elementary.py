"""Rules for the elementary functions whose versions in IREE lose digits or overflow early."""

import math
from typing import Any

import torch

from shark.frontends.torch.rules import Rules, aten, in_float32, polynomial

RULES = Rules()
_LARGE = 1e4  # Beyond this, adding 1 to a square changes nothing.


def _pieces(number: float, bits: int, count: int) -> list[float]:
    """Terms that sum to `number`. All but the last have so few bits that their multiples are exact."""
    pieces: list[float] = []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(number - sum(pieces))
        pieces.append(math.ldexp(round(fraction * 2**bits), exponent - bits))
    return [*pieces, number - sum(pieces)]


def _sine_and_cosine(x: Any) -> tuple[Any, Any]:
    """Precise to 200,000, and beyond that as precise as `x` itself."""
    quarters = (x * (2 / math.pi) + 0.5).floor()
    for piece in _pieces(math.pi / 2, bits=7, count=4):
        x = x - quarters * piece
    x = x.clamp(-1, 1)
    sine, cosine = (polynomial(-x * x, [1 / math.factorial(2 * k + odd) for k in range(6)]) for odd in (1, 0))
    sine, quarter = sine * x, quarters - (quarters * 0.25).floor() * 4
    is_odd = (quarter == 1) | (quarter == 3)
    sine, cosine = torch.where(is_odd, cosine, sine), torch.where(is_odd, -sine, cosine)
    return torch.where(quarter >= 2, -sine, sine), torch.where(quarter >= 2, -cosine, cosine)


RULES[aten.sin.default] = in_float32(lambda x: _sine_and_cosine(x)[0])
RULES[aten.cos.default] = in_float32(lambda x: _sine_and_cosine(x)[1])
RULES[aten.tan.default] = in_float32(lambda x: torch.div(*_sine_and_cosine(x)))


@RULES.of(aten.sinh.default)
@in_float32
def _sinh(x: Any) -> Any:
    root = (x / 2).exp()
    near = x * polynomial(x * x, [1 / math.factorial(2 * k + 1) for k in range(5)])
    return torch.where(x.abs() < 1, near, root / 2 * root - 0.5 / root / root)


@RULES.of(aten.asinh.default)
@in_float32
def _asinh(x: Any) -> Any:
    near = (x.abs() + x * x / (1 + (x * x + 1).sqrt())).log1p()
    return torch.copysign(torch.where(x.abs() > _LARGE, x.abs().log() + math.log(2), near), x)


@RULES.of(aten.acosh.default)
@in_float32
def _acosh(x: Any) -> Any:
    return torch.where(x > _LARGE, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@RULES.of(aten.atanh.default)
@in_float32
def _atanh(x: Any) -> Any:
    return (x.log1p() - (-x).log1p()) / 2


@RULES.of(aten.atan2.default)
@in_float32
def _atan2(y: Any, x: Any) -> Any:
    is_steep = y.abs() > x.abs()
    slope = torch.where(is_steep, x / y, y / x).abs()
    angle = torch.where(y.abs() == x.abs(), (y != 0) * (math.pi / 4), slope.atan())
    angle = torch.where(is_steep, math.pi / 2 - angle, angle)
    return torch.copysign(torch.where(x.signbit(), math.pi - angle, angle), y)
