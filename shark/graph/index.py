"""Integer arithmetic on positions in tensors.

A reshape or a transpose is division and remainder on a flat position. Simplifying those
against the known ranges of the variables is what turns a chain of them into plain strides.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from shark.graph.interned import Interned


@dataclass(frozen=True, eq=False, repr=False)
class Var(metaclass=Interned):
    """Ranges over [0, size)."""

    name: str
    size: int

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Digit(metaclass=Interned):
    """`base // divisor % modulus`, for a base that is never negative."""

    base: Index
    divisor: int
    modulus: int | None

    @cached_property
    def size(self) -> int:
        return self.modulus or self.base.upper // self.divisor + 1

    @cached_property
    def name(self) -> str:
        return f"(({self.base}) // {self.divisor}{f' % {self.modulus}' if self.modulus else ''})"

    def __repr__(self) -> str:
        return self.name


Atom = Var | Digit


@dataclass(frozen=True, eq=False, repr=False)
class Index(metaclass=Interned):
    """A constant plus a weighted sum of atoms."""

    terms: tuple[tuple[Atom, int], ...]
    constant: int

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index((), value)

    @cached_property
    def lower(self) -> int:
        return self.constant + sum(weight * (atom.size - 1) for atom, weight in self.terms if weight < 0)

    @cached_property
    def upper(self) -> int:
        return self.constant + sum(weight * (atom.size - 1) for atom, weight in self.terms if weight > 0)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*({a} if isinstance(a, Var) else a.base.variables for a, _ in self.terms))

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves this index, or None if that varies."""
        if any(isinstance(atom, Digit) and var in atom.base.variables for atom, _ in self.terms):
            return None
        return dict(self.terms).get(var, 0)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.variables.isdisjoint(values):
            return self

        def replaced(atom: Atom) -> Index:
            if isinstance(atom, Var):
                return values.get(atom, atom.index)
            return atom.base.substitute(values).digit(atom.divisor, atom.modulus)

        return weighted_sum(((replaced(atom), weight) for atom, weight in self.terms), self.constant)

    def evaluate(self, values: Mapping[Var, int]) -> int:
        total = self.constant
        for atom, weight in self.terms:
            value = values[atom] if isinstance(atom, Var) else atom.base.evaluate(values) // atom.divisor % atom.size
            total = total + value * weight
        return total

    def digit(self, divisor: int, modulus: int | None) -> Index:
        return self // divisor % modulus if modulus else self // divisor

    def __add__(self, other: Index | int) -> Index:
        return weighted_sum([(self, 1), (Index.of(other), 1)])

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.lower < 0:
            return _digit(self, divisor, None)
        if rest.upper < divisor:
            return whole
        if factor := rest._factor_without_carry(divisor):
            return whole + rest._split(factor)[0] // (divisor // factor)
        if (only := rest._only_digit()) and (only.modulus or divisor) % divisor == 0:
            return whole + only.base.digit(only.divisor * divisor, only.modulus and only.modulus // divisor)
        return whole + _digit(rest, divisor, None)

    def __mod__(self, modulus: int) -> Index:
        _, rest = self._split(modulus)
        if rest.lower < 0:
            return _digit(self, 1, modulus)
        if rest.upper < modulus:
            return rest
        if factor := rest._factor_without_carry(modulus):
            high, low = rest._split(factor)
            return high % (modulus // factor) * factor + low
        if (only := rest._only_digit()) and (only.modulus or modulus) % modulus == 0:
            return _digit(only.base, only.divisor, modulus)
        return _digit(rest, 1, modulus)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` such that self is `whole * divisor + rest`."""
        whole = tuple((atom, weight // divisor) for atom, weight in self.terms if weight % divisor == 0)
        rest = tuple((atom, weight) for atom, weight in self.terms if weight % divisor)
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def _factor_without_carry(self, divisor: int) -> int | None:
        """A factor of `divisor` that the small terms together never reach."""
        for factor in sorted({math.gcd(weight, divisor) for _, weight in self.terms} - {1}, reverse=True):
            low = self._split(factor)[1]
            if low.lower >= 0 and low.upper < factor:
                return factor
        return None

    def _only_digit(self) -> Digit | None:
        match self.terms, self.constant:
            case ((Digit() as digit, 1),), 0:
                return digit
        return None

    def __repr__(self) -> str:
        terms = [atom.name if weight == 1 else f"{atom.name} * {weight}" for atom, weight in self.terms]
        return " + ".join([*terms, str(self.constant)] if self.constant or not terms else terms)


def weighted_sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    weights: dict[Atom, int] = {}
    for index, factor in parts:
        constant += index.constant * factor
        for atom, weight in index.terms:
            weights[atom] = weights.get(atom, 0) + weight * factor
    digits = [atom for atom, weight in weights.items() if weight and isinstance(atom, Digit)]
    for low in digits:
        for high in digits:
            # Neighbouring digits with their natural weights are one wider digit.
            if (
                low.modulus
                and high.base is low.base
                and high.divisor == low.divisor * low.modulus
                and weights[high] == weights[low] * low.modulus
            ):
                joined = low.base.digit(low.divisor, high.modulus and high.modulus * low.modulus)
                others = Index(tuple(item for item in weights.items() if item[0] not in (low, high)), 0)
                return weighted_sum([(others, 1), (joined, weights[low])], constant)
    terms = sorted((item for item in weights.items() if item[1]), key=lambda item: (item[0].name, item[0].size))
    return Index(tuple(terms), constant)


def _digit(base: Index, divisor: int, modulus: int | None) -> Index:
    if modulus and base.upper // divisor < modulus:
        modulus = None
    return base if divisor == 1 and not modulus else Index(((Digit(base, divisor, modulus), 1),), 0)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def strides_of(shape: Iterable[int]) -> list[int]:
    sizes = list(shape)
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def unravel(position: Index, shape: Iterable[int]) -> list[Index]:
    sizes = list(shape)
    return [position.digit(stride, size) for stride, size in zip(strides_of(sizes), sizes, strict=True)]


def ravel(coordinates: Iterable[Index], shape: Iterable[int]) -> Index:
    return weighted_sum(zip(coordinates, strides_of(shape), strict=True))


def cuts(position: Var, indices: Iterable[Index]) -> list[int] | None:
    """The strides at which `indices` split `position` into digits, from 1 up to its size.

    None if there is no such split: the digits overlap, or mix `position` with something else.
    """
    found = {1, position.size}
    for index in indices:
        for atom, _ in index.terms:
            if isinstance(atom, Digit) and position in atom.base.variables:
                if atom.base is not position.index:
                    return None
                found |= {atom.divisor, min(atom.divisor * atom.size, position.size)}
    ordered = sorted(found)
    return None if any(high % low for low, high in pairwise(ordered)) else ordered
