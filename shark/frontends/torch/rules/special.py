"""Rules for special functions, from their series, recurrences and asymptotic expansions."""

import math
from typing import Any

import torch

from shark.frontends.torch.rules import Rule, Rules, aten, in_float32, polynomial

RULES = Rules()

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)  # B2, B4, ...
_SHIFT = 6  # steps of a recurrence, after which an asymptotic series is precise enough


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (x == x.floor())


def _half_turns(x: Any) -> Any:
    """Pi times x, less whole multiples of pi."""
    return math.pi * (x - x.round())


@RULES.of(aten.lgamma.default)
@in_float32
def _lgamma(x: Any) -> Any:
    y = torch.where(x < 0, 1 - x, x)
    near = y.clamp(max=_SHIFT)
    z = torch.where(y < _SHIFT, y + _SHIFT, y)
    series = polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    stirling = (z - 0.5) * (z.log() - 1) + (math.log(math.tau) - 1) / 2 + series
    value = stirling - torch.where(y < _SHIFT, math.prod(near + k for k in range(_SHIFT)), 1).log()
    value = torch.where(x < 0, (math.pi / _half_turns(x).sin().abs()).log() - value, value)
    return torch.where(x.isinf() | _is_pole(x), math.inf, torch.where((x == 1) | (x == 2), 0, value))


@RULES.of(aten.digamma.default)
@in_float32
def _digamma(x: Any) -> Any:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = polynomial(1 / (z * z), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = z.log() - 0.5 / z - series - sum(1 / (y + k) if k else 1 / y for k in range(_SHIFT))
    return torch.where(x < 0, torch.where(_is_pole(x), math.nan, value - math.pi / _half_turns(x).tan()), value)


def _hurwitz(s: Any, q: Any) -> Any:
    """The sum of (q + k) ** -s over all k, for a positive q, by Euler and Maclaurin's formula."""
    z = q + _SHIFT
    tail, factor = z / (s - 1) + 0.5, s / z
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * ((s + 2 * k - 1) / z) * ((s + 2 * k) / z)
    last = z**-s
    return sum((q + k) ** -s for k in range(_SHIFT)) + torch.where(last == 0, z ** (1 - s) / (s - 1), last * tail)


@RULES.of(aten.polygamma.default)
def _polygamma(order: int, x: Any) -> Any:
    def function(x: Any) -> Any:
        s = torch.full((), order + 1.0)
        # Below zero, the sum is one from the fraction upwards, and a finite one of negative bases.
        above, below = x - x.floor(), x.ceil() - x
        reflected = _hurwitz(s, above) + (-1) ** (order + 1) * (_hurwitz(s, below) - _hurwitz(s, 1 - x))
        total = torch.where(_is_pole(x), math.inf, torch.where(x < 0, reflected, _hurwitz(s, x)))
        return total * float((-1) ** (order + 1) * math.factorial(order))

    return in_float32(function)(x) if order else _digamma(x)


@RULES.of(aten.special_erfcx.default)
@in_float32
def _erfcx(x: Any) -> Any:
    far = x.abs().clamp(min=1.5)
    fraction = far
    for k in range(24, 0, -1):  # Laplace's continued fraction
        fraction = far + (k / 2) / fraction
    return torch.where(x < 1.5, (x * x).exp() * (1 - x.erf()), 1 / math.sqrt(math.pi) / fraction)


@RULES.of(aten.erfc.default)
@in_float32
def _erfc(x: Any) -> Any:
    return torch.where(x < 1.5, 1 - x.erf(), (-x * x).exp() * _erfcx(x))


def _inverse_erfc(tail: Any, rest: Any) -> Any:
    """For `tail` in [0, 1] and `rest` = 1 - tail. Newton's method on the logarithm, from Winitzki's estimate."""
    spread = (tail * (1 + rest)).log()
    middle = 2 / (math.pi * 0.147) + spread / 2
    x = ((middle * middle - spread / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(2):
        scaled = _erfcx(x)
        x = x + (scaled.log() - x * x - tail.log()) * scaled * (math.sqrt(math.pi) / 2)
    y = rest * (math.sqrt(math.pi) / 2)
    series = y * polynomial(y * y, [1, 1 / 3, 7 / 30, 127 / 630])
    return torch.where(tail == 0, math.inf, torch.where(rest < 0.2, series, x))


@RULES.of(aten.erfinv.default)
@in_float32
def _erfinv(x: Any) -> Any:
    return torch.copysign(_inverse_erfc(1 - x.abs(), x.abs()), x)


@RULES.of(aten.special_ndtri.default)
@in_float32
def _ndtri(p: Any) -> Any:
    return torch.copysign(_inverse_erfc(2 * torch.minimum(p, 1 - p), (2 * p - 1).abs()), p - 0.5) * math.sqrt(2)


def _hankel(order: int, count: int) -> list[float]:
    """The coefficients of 1 / x ** k in the expansions of Bessel functions for a large x."""
    return [math.prod((4 * order**2 - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1)) for k in range(count)]


def _bessel_i(order: int, scaled: bool) -> Rule:
    def function(x: Any) -> Any:
        size = x.abs()
        terms = [4.0**k / (math.factorial(k) * math.factorial(k + order)) for k in range(18)]
        near = polynomial(x * x / 16, terms) * (size / 2 if order else 1)
        far = polynomial(-1 / size, _hankel(order, 8)) / (math.tau * size).sqrt()
        value = (
            torch.where(size < 9, near * (-size).exp(), far)
            if scaled
            else torch.where(size < 9, near, far * size.exp())
        )
        return torch.copysign(value, x) if order else value

    return in_float32(function)


def _bessel_k(order: int, scaled: bool) -> Rule:
    def function(x: Any) -> Any:
        """The trapezoid rule on the integral of exp(-x cosh t) cosh(order t), as far as that matters."""
        half = (10 / x).sqrt()
        step = 2 * torch.where(half < 0.1, half, (half + (half * half + 1).sqrt()).log()) / 96
        t = step.unsqueeze(-1) * (torch.arange(96) + 0.5)
        sinh = (t / 2).tanh() * ((t / 2).exp() + (-t / 2).exp()) / 2
        heights = (-2 * x.unsqueeze(-1) * sinh * sinh).exp() * (1 + 2 * sinh * sinh if order else 1)
        value = torch.where(x == 0, math.inf, torch.where(x == math.inf, 0, heights.sum(-1) * step))
        return value if scaled else value * (-x).exp()

    return in_float32(function)


def _bessel_j(order: int) -> Rule:
    def function(x: Any) -> Any:
        """Bessel's integral by the midpoint rule, or Hankel's expansion."""
        angles = (torch.arange(16) + 0.5) * (math.pi / 16)
        phases = x.unsqueeze(-1) * angles.sin()
        near = (phases.sin() * angles.sin() if order else phases.cos()).mean(-1)
        size, terms = x.abs(), _hankel(order, 8)
        even, odd = polynomial(-1 / (x * x), terms[::2]), polynomial(-1 / (x * x), terms[1::2]) / size
        plus, minus = size.sin() + size.cos(), size.sin() - size.cos()
        far = ((even * minus + odd * plus) * x.sign() if order else even * plus - odd * minus) / (math.pi * size).sqrt()
        return torch.where(size < 12, near, far)

    return in_float32(function)


@RULES.of(aten.special_spherical_bessel_j0.default)
@in_float32
def _spherical_bessel(x: Any) -> Any:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


for _order in (0, 1):
    for _name, _rule in {
        "special_i1" if _order else "i0": _bessel_i(_order, scaled=False),
        f"special_modified_bessel_i{_order}": _bessel_i(_order, scaled=False),
        f"special_i{_order}e": _bessel_i(_order, scaled=True),
        f"special_modified_bessel_k{_order}": _bessel_k(_order, scaled=False),
        f"special_scaled_modified_bessel_k{_order}": _bessel_k(_order, scaled=True),
        f"special_bessel_j{_order}": _bessel_j(_order),
    }.items():
        RULES[getattr(aten, _name).default] = _rule
