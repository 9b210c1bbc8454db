"""Writing the vector code for an expression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shark.graph.expr import IDENTITIES, Const, Expr, Gather, Load, Op, Position, Reduce, Tensor, const, walk
from shark.graph.index import Index, Var, ceil_div
from shark.kernels.cpu.builder import Builder, Value

# Longer sums restart their accumulators, so that rounding errors grow slowly.
SUM_CHUNK = 512


@dataclass
class Point:
    """One place in a kernel's loops: a scalar, or a vector whose `lane` appears in `place`."""

    place: Mapping[Var, Index]
    lane: Var | None = None
    values: dict[Expr, Value] = field(default_factory=dict)

    @property
    def lanes(self) -> int | None:
        return self.lane.size if self.lane else None

    def at(self, var: Var, index: Index, lanes: int | None = None) -> Point:
        """This point with `var` at `index`, or across the `lanes` places from there."""
        lane = Var("lane", lanes) if lanes else self.lane
        place = {**self.place, var: index + lane.index if lanes and lane else index}
        return Point(place, lane, {node: value for node, value in self.values.items() if var not in node.variables})

    def offsets(self, index: Index) -> tuple[int | None, list[Index]]:
        """The stride of `index` across the lanes, and its value in the first, or in each if that is not 0 or 1."""
        index = index.substitute(self.place)
        if self.lane is None:
            return 0, [index]
        stride = index.stride(self.lane)
        lanes = range(1 if stride in (0, 1) else self.lane.size)
        return stride, [index.substitute({self.lane: Index.of(lane)}) for lane in lanes]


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
    for node in walk(root, opaque=lambda node: var not in node.variables):
        if var not in node.variables:
            evaluate(builder, points, node)


def store(builder: Builder, point: Point, value: Value, tensor: Tensor, index: Index) -> None:
    stride, offsets = point.offsets(index)
    if stride == 1 and point.lane:
        builder.store(builder.broadcast(value, point.lane.size), tensor, offsets[0])
    else:
        for lane, offset in enumerate(offsets):
            builder.store(builder.lane(value, lane), tensor, offset)


def _load(builder: Builder, point: Point, tensor: Tensor, index: Index) -> Value:
    stride, offsets = point.offsets(index)
    if stride == 1 and point.lane:
        return builder.load(tensor, offsets[0], point.lane.size)
    scalars = [builder.load(tensor, offset) for offset in offsets]
    return scalars[0] if stride == 0 else builder.from_lanes(scalars)


def _evaluate_node(builder: Builder, point: Point, node: Expr) -> Value:
    if isinstance(node, Const):
        return builder.constant(node)
    if isinstance(node, Load):
        return _load(builder, point, node.tensor, node.offset)
    if isinstance(node, Position):
        stride, offsets = point.offsets(node.value)
        if stride == 1 and point.lane:
            steps = builder.from_lanes([builder.index(lane) for lane in range(point.lane.size)])
            return builder.op("arith.addi", builder.index(offsets[0]), steps)
        scalars = [builder.index(offset) for offset in offsets]
        return scalars[0] if stride == 0 else builder.from_lanes(scalars)
    operands = [point.values[operand] for operand in node.operands]
    if isinstance(node, Gather):
        return _gather(builder, point, node, operands)
    assert isinstance(node, Op)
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

    if point.lane is None or all(coordinate.lanes is None for coordinate in coordinates):
        return _load(builder, point, node.tensor, offset_in(0))
    lane = point.lane
    offsets = [offset_in(i).substitute(point.place).substitute({lane: Index.of(i)}) for i in range(lane.size)]
    return builder.from_lanes([builder.load(node.tensor, offset) for offset in offsets])


def _reduce_in_each_lane(builder: Builder, points: Sequence[Point], node: Reduce) -> list[Value]:
    hoist(builder, points, node.body, node.over)
    identity = builder.constant(const(IDENTITIES[node.combiner]))
    start = [builder.broadcast(identity, point.lanes) for point in points]

    def combine(totals: list[Value], terms: list[Value]) -> list[Value]:
        return [builder.op(node.combiner, total, term) for total, term in zip(totals, terms, strict=True)]

    def add_chunk(chunk: Index, totals: list[Value]) -> list[Value]:
        first, length = builder.block(chunk, SUM_CHUNK, node.over.size)

        def add_term(step: Index, sums: list[Value]) -> list[Value]:
            return combine(sums, evaluate(builder, [p.at(node.over, first + step) for p in points], node.body))

        return combine(totals, builder.fold(length, start, add_term))

    return builder.fold(ceil_div(node.over.size, SUM_CHUNK), start, add_chunk)
