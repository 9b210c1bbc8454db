"""Folding the comparisons that the ranges of loops settle, as in paddings and masks."""

from shark.graph.expr import Const, Expr, Gather, Op, Position, const, load, transform
from shark.graph.index import Index, weighted_sum
from shark.graph.sizes import at_most

UNSIGNED_LESS, _SIGNED_AT_LEAST = 6, 5  # arith.cmpi's predicates
_YES, _NO = const(1, "i1"), const(0, "i1")


def settled(root: Expr) -> Expr:
    return transform(root, _settled)


def _settled(node: Expr) -> Expr:
    match node:
        case Const(dtype="i1"):
            return _YES if int(node.literal) & 1 else _NO
        case Op(name="arith.cmpi", arguments=(Position(value=place), Position(value=Index(terms=(), constant=size)))):
            if node.predicate == UNSIGNED_LESS:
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
            places = [
                (each.value, stride)
                for each, (size, stride) in zip(node.coordinates, node.axes, strict=True)
                if isinstance(each, Position) and each.value.is_within(0, size)
            ]
            return load(node.tensor, node.offset + weighted_sum(places)) if len(places) == len(node.axes) else node
    return node
