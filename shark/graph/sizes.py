"""Sizes that are known only at run time, as polynomials in the model's dynamic dimensions.

A fixed size is a plain int. Polynomials have no `<` or `%`, so code that forgets them fails loudly.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import overload

_TYPICAL = 192


@dataclass(frozen=True)
class Symbol:
    """A dimension of the inputs, or `dividend // divisor` of such."""

    name: str
    low: int
    high: int | None
    example: int
    dividend: Size | None = None
    divisor: int = 1

    @property
    def size(self) -> Size:
        return Polynomial((((self,), 1),))


Monomial = tuple[Symbol, ...]


@dataclass(frozen=True, repr=False)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *terms_of(other)]) if isinstance(other, int | Polynomial) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _sum((ours + theirs, a * b) for ours, a in self.terms for theirs, b in terms_of(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __repr__(self) -> str:
        factors = ([str(c)] * (c != 1 or not symbols) + [s.name for s in symbols] for symbols, c in self.terms)
        return "+".join("*".join(names) for names in factors)


Size = int | Polynomial


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for symbols, coefficient in terms:
        key = tuple(sorted(symbols, key=lambda symbol: symbol.name))
        total[key] = total.get(key, 0) + coefficient
    if not any(coefficient for symbols, coefficient in total.items() if symbols):
        return total.get((), 0)
    return Polynomial(tuple(sorted((t for t in total.items() if t[1]), key=lambda t: [s.name for s in t[0]])))


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def evaluate(size: Size, value_of: Callable[[Symbol], Size]) -> Size:
    total: Size = 0
    for symbols, coefficient in terms_of(size):
        total = total + product(map(value_of, symbols)) * coefficient
    return total


def example(size: Size) -> int:
    """The size for the example inputs."""
    return sum(c * math.prod(symbol.example for symbol in symbols) for symbols, c in terms_of(size))


def typical(size: Size) -> int:
    """A middling value, for choices that should not depend on the example inputs."""

    def value(symbol: Symbol) -> int:
        if symbol.dividend is not None:
            return max(1, typical(symbol.dividend) // symbol.divisor)
        return max(symbol.low, min(symbol.high or _TYPICAL, _TYPICAL))

    return max(1, example(evaluate(size, value)))


def spelt(*sizes: Size) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in sizes)


def input_symbols(size: Size) -> set[Symbol]:
    symbols = {symbol for monomial, _ in terms_of(size) for symbol in monomial}
    return set().union(*({s} if s.dividend is None else input_symbols(s.dividend) for s in symbols))


def largest(size: Size, cap: float = math.inf) -> float:
    """`cap` stands in for the maximum of a dimension that has none."""

    def high(symbol: Symbol) -> float:
        if symbol.dividend is None:
            return cap if symbol.high is None else symbol.high
        bound = largest(symbol.dividend, cap)
        return bound if bound == math.inf else bound // symbol.divisor

    return sum(c * math.prod(high(s) if c > 0 else s.low for s in symbols) for symbols, c in terms_of(size))


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` is certain."""
    return left <= right if isinstance(left, int) and isinstance(right, int) else _is_never_negative(right - left)


@functools.lru_cache(maxsize=4096)
def _is_never_negative(size: Size) -> bool:
    from_lowest = evaluate(size, lambda symbol: symbol.size + symbol.low)
    return all(coefficient >= 0 for _, coefficient in terms_of(from_lowest)) or largest(size * -1) <= 0


def split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`whole` and `rest` such that `size` is `whole * divisor + rest`, for a divisor of one term."""
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    ((needed, factor),) = terms_of(divisor)
    whole, rest = [], []
    for symbols, coefficient in terms_of(size):
        if Counter(needed) <= Counter(symbols) and (coefficient % factor == 0 or not symbols):
            whole.append((tuple((Counter(symbols) - Counter(needed)).elements()), coefficient // factor))
            coefficient %= factor
        rest.append((symbols, coefficient))
    return _sum(whole), _sum(rest)


def divides(divisor: Size, size: Size) -> bool:
    return split(size, divisor)[1] == 0


def quotient(size: Size, divisor: Size) -> Size:
    """For a divisor that divides."""
    return split(size, divisor)[0]


def gcd(*sizes: Size) -> Size:
    terms = [term for size in sizes for term in terms_of(size)]
    common = functools.reduce(Counter.__and__, (Counter(symbols) for symbols, _ in terms))
    return _sum([(tuple(common.elements()), math.gcd(*(coefficient for _, coefficient in terms)))])


def magnitude(size: Size) -> tuple[int, int]:
    """A key that sorts each size after those that divide it."""
    return max((len(symbols), coefficient) for symbols, coefficient in terms_of(size))


def floor_div(size: Size, divisor: int) -> Size:
    """For a size that is never negative."""
    if isinstance(size, int) or divides(divisor, size):
        return quotient(size, divisor)
    return _derived(size, divisor)


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: int) -> Size: ...
def ceil_div(size: Size, divisor: int) -> Size:
    return quotient(size, divisor) if divides(divisor, size) else floor_div(size + (divisor - 1), divisor)


def as_one_term(size: Size) -> Size:
    """The same size in a form that can divide others: a sum becomes a symbol of its own."""
    if len(terms_of(size)) == 1:
        return size
    common = gcd(size)
    return common * _derived(quotient(size, common), 1)


def expanded(size: Size) -> Size:
    """Undoes `as_one_term`."""
    return evaluate(size, lambda s: expanded(s.dividend) if s.dividend is not None and s.divisor == 1 else s.size)


def _derived(dividend: Size, divisor: int) -> Size:
    low, high = -largest(dividend * -1), largest(dividend)
    name = f"({dividend})" + (f"//{divisor}" if divisor > 1 else "")
    bounds = int(max(low, 0)) // divisor, None if high == math.inf else int(high) // divisor
    return Symbol(name, *bounds, example(dividend) // divisor, dividend, divisor).size
