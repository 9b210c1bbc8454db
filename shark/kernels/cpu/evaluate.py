"""Writing the vector code for an expression."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shark.graph.expr import IDENTITIES, Const, Expr, Gather, Load, Op, Position, Reduce, Tensor, const, load, walk
from shark.graph.index import Index, Var
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.loops import Piece, block, count_of, fold, within
from shark.kernels.vector_math import ROUNDED

# Longer sums restart their accumulators, so that rounding errors grow slowly.
SUM_CHUNK = 512
_MAX_UNROLLED_TERMS = 9  # The offsets in a small window are then constants.


@dataclass
class Point:
    """One place in a kernel's loops: a scalar, or a vector across `piece` of the variable `along`."""

    place: Mapping[Var, Index]
    along: Var | None = None
    piece: Piece | None = None
    values: dict[Expr, Value] = field(default_factory=dict)

    @property
    def lanes(self) -> int | None:
        return self.piece.lanes if self.piece else None

    def at(self, var: Var, index: Index) -> Point:
        return Point({**self.place, var: index}, self.along, self.piece, self._unaffected_by(var))

    def across(self, var: Var, piece: Piece) -> Point:
        return Point({**self.place, var: piece.start + _lane(piece).index}, var, piece, self._unaffected_by(var))

    def stride(self, index: Index) -> object:
        """How far `index` moves from one lane to the next, or None if that varies."""
        return index.substitute(self.place).stride(_lane(self.piece)) if self.piece else 0

    def in_lane(self, builder: Builder, index: Index, lane: int) -> Index:
        """A lane past the end of the row repeats the last one."""
        if not (self.piece and self.along):
            return index.substitute(self.place)
        position = self.piece.start + lane
        if self.piece.may_overrun and lane:
            position = builder.minimum(position, self.along.size - 1)
        return index.substitute({**self.place, self.along: position})

    def has_lane(self, builder: Builder, lane: int) -> Iterable[None]:
        """Runs the body unless the lane is past the end of the row."""
        if self.piece and self.along and self.piece.may_overrun:
            return within(builder, self.piece.start + lane, 0, self.along.size)
        return [None]

    def mask(self, builder: Builder) -> Value | None:
        if not (self.piece and self.along and self.piece.may_overrun):
            return None
        return builder.first_lanes_mask(self.piece.start * -1 + self.along.size, self.piece.lanes)

    def _unaffected_by(self, var: Var) -> dict[Expr, Value]:
        return {node: value for node, value in self.values.items() if var not in node.variables}


def placeholder(dtype: str = "f32") -> Load:
    """Stands in an expression for a value that a Point holds."""
    return load(Tensor(1, dtype), Index.of(0))


def _lane(piece: Piece) -> Var:
    return Var("lane", piece.lanes)


def evaluate(builder: Builder, points: Sequence[Point], root: Expr) -> list[Value]:
    """The value of `root` at each point. Going op by op through all of them hides each op's latency."""
    known = points[0].values
    for node in walk(root, opaque=lambda node: node in known or isinstance(node, Reduce)):
        if node not in known:
            if isinstance(node, Reduce):
                values = _reduce_in_each_lane(builder, points, node)
            else:
                values = [_evaluate_node(builder, point, node) for point in points]
            for point, value in zip(points, values, strict=True):
                point.values[node] = value
    return [point.values[root] for point in points]


def hoist(builder: Builder, points: Sequence[Point], root: Expr, var: Var) -> None:
    """Evaluates the parts of `root` that a loop over `var` does not change."""
    known = points[0].place.keys() - {var}
    for node in walk(root, opaque=lambda node: node.variables <= known):
        if node.variables <= known:
            evaluate(builder, points, node)


def store(builder: Builder, point: Point, value: Value, tensor: Tensor, index: Index) -> None:
    if point.stride(index) == 1:
        builder.store(
            builder.broadcast(value, point.lanes), tensor, point.in_lane(builder, index, 0), point.mask(builder)
        )
        return
    for lane in range(point.lanes or 1):
        for _ in point.has_lane(builder, lane):
            builder.store(builder.lane(value, lane), tensor, point.in_lane(builder, index, lane))


def _load(builder: Builder, point: Point, tensor: Tensor, index: Index) -> Value:
    stride, first = point.stride(index), point.in_lane(builder, index, 0)
    if stride in (0, 1):
        return builder.load(tensor, first, point.lanes, point.mask(builder)) if stride else builder.load(tensor, first)
    return builder.from_lanes([builder.load(tensor, point.in_lane(builder, index, i)) for i in range(point.lanes or 1)])


def _evaluate_node(builder: Builder, point: Point, node: Expr) -> Value:
    if isinstance(node, Const):
        return builder.constant(node)
    if isinstance(node, Load):
        return _load(builder, point, node.tensor, node.offset)
    if isinstance(node, Position):
        stride, lanes = point.stride(node.value), range(point.lanes or 1)
        if stride not in (0, 1):
            return builder.from_lanes([builder.index(point.in_lane(builder, node.value, lane)) for lane in lanes])
        first = builder.index(point.in_lane(builder, node.value, 0))
        return (
            builder.op("arith.addi", first, builder.from_lanes([builder.index(i) for i in lanes])) if stride else first
        )
    operands = [point.values[operand] for operand in node.operands]
    if isinstance(node, Gather):
        return _gather(builder, point, node, operands)
    assert isinstance(node, Op)
    if node.name == ROUNDED:
        return builder.intrinsic(ROUNDED, operands, node.dtype, operands[0].lanes)
    attributes = "" if node.predicate is None else f"predicate = {node.predicate}"
    return builder.op(node.name, *operands, dtype=node.dtype, attributes=attributes)


def _gather(builder: Builder, point: Point, node: Gather, coordinates: list[Value]) -> Value:
    def offset_in(lane: int) -> Index:
        offset = node.offset
        for coordinate, (size, stride) in zip(coordinates, node.axes, strict=True):
            # The frontends report a bad index. Here it must only not read stray memory.
            inside = builder.op("arith.minui", builder.lane(coordinate, lane), builder.index(size - 1))
            offset += builder.variable(inside, size) * stride
        return offset

    if all(coordinate.lanes is None for coordinate in coordinates):
        return _load(builder, point, node.tensor, offset_in(0))
    offsets = [point.in_lane(builder, offset_in(lane), lane) for lane in range(point.lanes or 1)]
    return builder.from_lanes([builder.load(node.tensor, offset) for offset in offsets])


def _reduce_in_each_lane(builder: Builder, points: Sequence[Point], node: Reduce) -> list[Value]:
    hoist(builder, points, node.body, node.over)
    identity = builder.constant(const(IDENTITIES[node.combiner]))
    start = [builder.broadcast(identity, point.lanes) for point in points]

    def combine(totals: list[Value], terms: list[Value]) -> list[Value]:
        return [builder.op(node.combiner, total, term) for total, term in zip(totals, terms, strict=True)]

    def add_chunk(chunk: Index, totals: list[Value]) -> list[Value]:
        first, length = block(builder, chunk, SUM_CHUNK, node.over.size)

        def add_term(step: Index, sums: list[Value]) -> list[Value]:
            return combine(sums, evaluate(builder, [p.at(node.over, first + step) for p in points], node.body))

        return combine(totals, fold(builder, length, start, add_term))

    if isinstance(node.over.size, int) and node.over.size <= _MAX_UNROLLED_TERMS:
        for step in range(node.over.size):
            start = combine(start, evaluate(builder, [p.at(node.over, Index.of(step)) for p in points], node.body))
        return start
    return fold(builder, count_of(node.over.size, SUM_CHUNK), start, add_chunk)
