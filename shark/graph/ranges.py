"""Folding the comparisons that the ranges of loops settle, as in paddings and masks."""

from itertools import pairwise

from shark.graph.expr import Const, Expr, Gather, Op, Position, const, load, transform, walk
from shark.graph.index import Index, Var
from shark.graph.sizes import Size, at_most

_UNSIGNED_LESS, _SIGNED_AT_LEAST = 6, 5  # arith.cmpi's predicates
_YES, _NO = const(1, "i1"), const(0, "i1")


def in_range(place: Index, size: Size) -> Expr:
    # As unsigned numbers, places before the start are past the end too.
    return Op("i1", "arith.cmpi", (Position("index", place), Position("index", Index.of(size))), _UNSIGNED_LESS)


def is_concatenation(value: Expr) -> bool:
    match value:
        case Op(name="arith.select", arguments=(_, Gather(coordinates=(Position(),)), rest)):
            return isinstance(rest, Gather) or is_concatenation(rest)
    return False


def stretches(value: Expr, var: Var) -> list[range]:
    """The parts of the range of `var` between the places where a padding or a concatenated part begins or ends."""
    assert isinstance(var.size, int)
    cuts = {0, var.size}
    for node in walk(value):
        match node:
            case Op(
                name="arith.cmpi",
                arguments=(Position(value=place), Position(value=Index(terms=(), constant=int(size)))),
            ) if place.terms == ((var, 1),) and isinstance(place.constant, int):
                cuts |= {-place.constant, size - place.constant}
    return [range(*ends) for ends in pairwise(sorted(cut for cut in cuts if 0 <= cut <= var.size))]


def settled(root: Expr) -> Expr:
    return transform(root, _settled)


def _settled(node: Expr) -> Expr:
    match node:
        case Const(dtype="i1"):
            return _YES if int(node.literal) & 1 else _NO
        case Op(name="arith.cmpi", arguments=(Position(value=place), Position(value=Index(terms=(), constant=size)))):
            if node.predicate == _UNSIGNED_LESS:
                is_outside = at_most(place.upper, -1) or at_most(size, place.lower)
                return _YES if place.is_within(0, size) else _NO if is_outside else node
        case Op(
            name="arith.cmpi",
            arguments=(
                Op(name="arith.index_cast", dtype="i64", arguments=(Position(value=place),)),
                Const(literal="0"),
            ),
        ):
            return _YES if node.predicate == _SIGNED_AT_LEAST and at_most(0, place.lower) else node
        case Op(name="arith.andi", arguments=(left, right)) if {left, right} & {_YES, _NO}:
            return _NO if _NO in (left, right) else right if left is _YES else left
        case Op(name="arith.select", arguments=(test, chosen, other)) if test in (_YES, _NO):
            return chosen if test is _YES else other
        case Gather():
            offset, unknown = node.offset, []
            for each, (size, stride) in zip(node.coordinates, node.axes, strict=True):
                if isinstance(each, Position) and each.value.is_within(0, size):
                    offset += each.value * stride
                else:
                    unknown.append((each, (size, stride)))
            if not unknown:
                return load(node.tensor, offset)
            return Gather(node.dtype, node.tensor, offset, *zip(*unknown, strict=True))
    return node
