"""Integer arithmetic on positions in tensors.

A reshape or a transpose is division and remainder on a flat position. Simplifying those
against the known ranges of the variables is what turns a chain of them into plain strides.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from shark.graph import sizes
from shark.graph.interned import Interned
from shark.graph.sizes import Size, at_most, divides, quotient


@dataclass(frozen=True, eq=False, repr=False)
class Var(metaclass=Interned):
    """Ranges over [0, size)."""

    name: str
    size: Size

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Digit(metaclass=Interned):
    """`base // divisor % modulus`, for a base that is never negative."""

    base: Index
    divisor: Size
    modulus: Size | None

    @cached_property
    def size(self) -> Size:
        reach = self.base.upper + 1
        if self.modulus or divides(self.divisor, reach):
            return self.modulus or quotient(reach, self.divisor)
        return sizes.ceil_div(reach, self.divisor) if isinstance(self.divisor, int) else reach

    @cached_property
    def name(self) -> str:
        return f"(({self.base}) // {self.divisor}{f' % {self.modulus}' if self.modulus else ''})"

    def __repr__(self) -> str:
        return self.name


Atom = Var | Digit


@dataclass(frozen=True, eq=False, repr=False)
class Index(metaclass=Interned):
    """A constant plus a weighted sum of atoms."""

    terms: tuple[tuple[Atom, Size], ...]
    constant: Size

    @staticmethod
    def of(value: Index | Size) -> Index:
        return value if isinstance(value, Index) else Index((), value)

    @cached_property
    def lower(self) -> Size:
        return sum((weight * (atom.size - 1) for atom, weight in self.terms if not at_most(0, weight)), self.constant)

    @cached_property
    def upper(self) -> Size:
        return sum((weight * (atom.size - 1) for atom, weight in self.terms if at_most(0, weight)), self.constant)

    def is_within(self, low: Size, high: Size) -> bool:
        """Whether `low <= self < high` is certain."""
        return at_most(low, self.lower) and at_most(self.upper + 1, high)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*({a} if isinstance(a, Var) else a.base.variables for a, _ in self.terms))

    @cached_property
    def is_fixed(self) -> bool:
        """Whether no dynamic size enters its value."""
        digits = [atom for atom, _ in self.terms if isinstance(atom, Digit)]
        numbers = [
            self.constant,
            *(w for _, w in self.terms),
            *(n for d in digits for n in (d.divisor, d.modulus or 1)),
        ]
        return all(isinstance(number, int) for number in numbers) and all(digit.base.is_fixed for digit in digits)

    def stride(self, var: Var) -> Size | None:
        """How far one step of `var` moves this index, or None if that varies."""
        if any(isinstance(atom, Digit) and var in atom.base.variables for atom, _ in self.terms):
            return None
        return dict(self.terms).get(var, 0)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        own = frozenset((var, values[var]) for var in self.variables if var in values)
        return _substituted(self, own) if own else self

    def evaluate(self, values: Mapping[Var, int]) -> int:
        """With dynamic sizes as they are for the example inputs."""
        total = sizes.example(self.constant)
        for atom, weight in self.terms:
            if isinstance(atom, Var):
                value = values[atom]
            else:
                value = atom.base.evaluate(values) // sizes.example(atom.divisor)
                value = value % sizes.example(atom.modulus) if atom.modulus else value
            total += value * sizes.example(weight)
        return total

    def digit(self, divisor: Size, modulus: Size | None) -> Index:
        return self // divisor % modulus if modulus else self // divisor

    def __add__(self, other: Index | Size) -> Index:
        if isinstance(other, Index):
            return weighted_sum([(self, 1), (other, 1)])
        return Index(self.terms, self.constant + other)

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, factor: Size) -> Index:
        return weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: Size) -> Index:
        whole, rest = self._split(divisor)
        if not at_most(0, rest.lower):
            return _digit(self, divisor, None)
        if rest.is_within(0, divisor):
            return whole
        if factor := rest._factor_without_carry(divisor):
            return whole + rest._split(factor)[0] // quotient(divisor, factor)
        if (only := rest._only_digit()) and divides(divisor, only.modulus or divisor):
            return whole + only.base.digit(only.divisor * divisor, only.modulus and quotient(only.modulus, divisor))
        return whole + _digit(rest, divisor, None)

    def __mod__(self, modulus: Size) -> Index:
        _, rest = self._split(modulus)
        if not at_most(0, rest.lower):
            return _digit(self, 1, modulus)
        if rest.is_within(0, modulus):
            return rest
        if factor := rest._factor_without_carry(modulus):
            high, low = rest._split(factor)
            return high % quotient(modulus, factor) * factor + low
        if (only := rest._only_digit()) and divides(modulus, only.modulus or modulus):
            return _digit(only.base, only.divisor, modulus)
        return _digit(rest, 1, modulus)

    def _split(self, divisor: Size) -> tuple[Index, Index]:
        """`whole` and `rest` such that self is `whole * divisor + rest`."""
        whole = tuple((atom, quotient(weight, divisor)) for atom, weight in self.terms if divides(divisor, weight))
        rest = tuple((atom, weight) for atom, weight in self.terms if not divides(divisor, weight))
        constants = sizes.split(self.constant, divisor)
        return Index(whole, constants[0]), Index(rest, constants[1])

    def _factor_without_carry(self, divisor: Size) -> Size | None:
        """A factor of `divisor` that the small terms together never reach."""
        factors = dict.fromkeys(sizes.gcd(weight, divisor) for _, weight in self.terms)
        for factor in sorted(factors, key=sizes.magnitude, reverse=True):
            if factor != 1 and self._split(factor)[1].is_within(0, factor):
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


@lru_cache(maxsize=1 << 13)  # The layers of a model repeat the same few.
def _substituted(index: Index, pairs: frozenset[tuple[Var, Index]]) -> Index:
    values = dict(pairs)

    def replaced(atom: Atom) -> Index:
        if isinstance(atom, Var):
            return values.get(atom, atom.index)
        return atom.base.substitute(values).digit(atom.divisor, atom.modulus)

    return weighted_sum(((replaced(atom), weight) for atom, weight in index.terms), index.constant)


def weighted_sum(parts: Iterable[tuple[Index, Size]], constant: Size = 0) -> Index:
    weights: dict[Atom, Size] = {}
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
    terms = sorted((item for item in weights.items() if item[1]), key=lambda item: (item[0].name, str(item[0].size)))
    return Index(tuple(terms), constant)


def _digit(base: Index, divisor: Size, modulus: Size | None) -> Index:
    if modulus and at_most(base.upper + 1, divisor * modulus):
        modulus = None
    return base if divisor == 1 and not modulus else Index(((Digit(base, divisor, modulus), 1),), 0)


def strides_of(shape: Iterable[Size]) -> list[Size]:
    extents = list(shape)
    return [sizes.product(extents[axis + 1 :]) for axis in range(len(extents))]


def unravel(position: Index, shape: Iterable[Size]) -> tuple[Index, ...]:
    return _unravelled(position, tuple(shape))


@lru_cache(maxsize=1 << 10)
def _unravelled(position: Index, shape: tuple[Size, ...]) -> tuple[Index, ...]:
    return tuple(position.digit(stride, size) for stride, size in zip(strides_of(shape), shape, strict=True))


def ravel(coordinates: Iterable[Index], shape: Iterable[Size]) -> Index:
    return weighted_sum(zip(coordinates, strides_of(shape), strict=True))


def digits_of(position: Var, indices: Iterable[Index]) -> list[tuple[Size, Size]] | None:
    """The size and the stride of each digit that `indices` split `position` into, outermost first.

    None if there is no such split: the digits overlap, or mix `position` with something else.
    """
    cuts: dict[Size, None] = {1: None, position.size: None}
    for index in indices:
        for atom, _ in index.terms:
            if isinstance(atom, Digit) and position in atom.base.variables:
                if atom.base is not position.index:
                    return None
                cuts |= dict.fromkeys([atom.divisor, atom.divisor * (atom.modulus or 1)])
    pairs = list(pairwise(sorted(cuts, key=sizes.magnitude)))
    return (
        [(quotient(high, low), low) for low, high in reversed(pairs)] if all(divides(*pair) for pair in pairs) else None
    )
