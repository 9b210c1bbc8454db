"""Reading a module of linalg ops into a graph."""

import contextlib
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from shark.graph.expr import (
    Dot,
    Expr,
    Gather,
    Position,
    Tensor,
    apply,
    const,
    indices_in,
    load,
    tensors_read,
    through_views,
)
from shark.graph.index import ravel, strides_of, unravel, weighted_sum
from shark.graph.linalg import DTYPES, Loops, Unreadable, computed_type, constant_of, elementwise, number_of
from shark.graph.matmuls import Matmul, shape_of
from shark.graph.ranges import in_range
from shark.graph.shapes import Shapes, input_sizes
from shark.graph.sizes import Size, as_one_term, product
from shark.iree_utils import operations, source_line
from shark.program import weight_names
from shark.runtime.signature import Signature

_RESHAPES = {"tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape", "tensor.cast"}
_MAX_PARTS = 12  # of a concatenation, each of which is an input of its kernel
FUNCTIONS, LOOPS = ("util.func", "func.func"), ("scf.for", "scf.while")
PURE_DIALECTS = ("linalg.", "tensor.", "arith.", "math.", "iree_linalg_ext.")


@dataclass
class Graph:
    module: ir.Module
    shapes: Shapes
    tensors: list[Tensor] = field(default_factory=list)  # in program order
    matmuls: list[Matmul] = field(default_factory=list)  # in the order of a positional config
    # For each tensor that expressions cannot describe, what its op reads.
    opaque_inputs: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)  # read by returns, and by other ops with effects


def read_graph(module: ir.Module, signature: Signature | None = None, for_cpu: bool = False) -> Graph:
    """Without a `signature`, dynamic sizes are unknown. The CPU's kernels also compute bf16, and run inside loops."""
    reader = _Reader(module, Shapes(input_sizes(signature) if signature else {}), for_cpu)
    for function in operations(module, *FUNCTIONS):
        reader.read_body(function)
    graph = reader.graph
    graph.matmuls = _in_dependency_order(graph)
    return graph


def blocks_of(module: ir.Module) -> list[ir.Block]:
    """Those of functions and loops, outermost first."""
    return [block for op in operations(module, *FUNCTIONS, *LOOPS) for region in op.regions for block in region.blocks]


class _Reader:
    def __init__(self, module: ir.Module, shapes: Shapes, for_cpu: bool) -> None:
        self.graph, self._shapes, self._for_cpu = Graph(module, shapes), shapes, for_cpu
        self._tensors: dict[ir.Value, Tensor] = {}
        self._weights = weight_names(module)

    def read_body(self, owner: ir.Operation) -> None:
        for region in owner.regions:
            # Values that cross between blocks would need an analysis of the control flow.
            for op in list(region.blocks[0].operations) if len(region.blocks) == 1 else ():
                self._read(op.operation)

    def _read(self, op: ir.Operation) -> None:
        results = [result for result in op.results if isinstance(result.type, ir.RankedTensorType)]
        self._shapes.follow(op)
        if op.name == "tensor.dim" and not any(op.result.uses):
            return
        if op.name in _RESHAPES and self._size(op.operands[0]) == self._size(op.result) != 0:
            self._tensors[op.result] = self._tensor_of(op.operands[0])
            return
        is_pure = op.name.startswith(PURE_DIALECTS)
        if not (is_pure and results and len(results) == len(op.results)):
            self.graph.outputs += self._tensors_used(op)
        if op.name in LOOPS and self._for_cpu:
            self.read_body(op)
        for number, result in enumerate(results):
            tensor = self._tensor_of(result)
            self.graph.tensors.append(tensor)
            if is_pure and tensor.size:
                with contextlib.suppress(Unreadable):
                    tensor.definition = self._definition(op, number, tensor)
            if tensor.definition:
                is_fixed = isinstance(tensor.size, int) and all(
                    index.is_fixed for index in indices_in(tensor.definition)
                )
                tensor.constant = is_fixed and all(source.constant for source in tensors_read(tensor.definition))
            elif op.name == "util.global.load":
                tensor.weight = self._weights.get(op.attributes["global"].value)
                tensor.constant = tensor.weight is not None
            else:
                sources = self.graph.opaque_inputs[tensor] = self._tensors_used(op)
                tensor.constant = is_pure and all(source.constant for source in sources) and _has_fixed_scalars(op)

    def _definition(self, op: ir.Operation, number: int, tensor: Tensor) -> Expr:
        if op.name.startswith("linalg."):
            loops = Loops(op, number, tensor.position, self._tensor_of, self._shapes, self._for_cpu)
            serial = len(self.graph.matmuls)
            if dot := loops.product(serial, any_type=True):
                self._add_matmul(op, loops, dot, tensor)
            return loops.definition(serial)
        if tensor.dtype not in DTYPES:
            raise Unreadable
        if op.name == "arith.constant":
            value = op.attributes["value"]
            if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
                raise Unreadable
            return constant_of(value.get_splat_value(), tensor.dtype)
        if op.name == "tensor.pad" and tensor.dtype == "f32":
            return self._padded(op, tensor)
        if op.name == "tensor.concat" and self._joins_channels(op, tensor):
            return self._concatenated(op, tensor)
        if op.name == "tensor.extract_slice":
            return self._slice(op, tensor)
        if not all(self._size(operand) == tensor.size for operand in op.operands):
            raise Unreadable
        return elementwise(op, [load(self._tensor_of(x), tensor.position.index) for x in op.operands], tensor.dtype)

    def _slice(self, op: ir.Operation, tensor: Tensor) -> Expr:
        window = [[size for size in part if size is not None] for part in self._shapes.slice_window(op)]
        source = self._shapes.of(op.operands[0])
        if source is None or any(len(part) < len(source) for part in window):
            raise Unreadable
        offsets, extents, steps = window
        inside = unravel(tensor.position.index, map(as_one_term, extents))
        coordinates = (index * step + offset for index, step, offset in zip(inside, steps, offsets, strict=True))
        return load(self._tensor_of(op.operands[0]), ravel(coordinates, source))

    def _padded(self, op: ir.Operation, tensor: Tensor) -> Expr:
        source, shape = self._shapes.of(op.operands[0]), self._shapes.of(op.result)
        filler = list(op.regions[0].blocks[0].operations)[-1].operands[0]
        if source is None or shape is None or len(op.operands) > 1 or (number := number_of(filler)) is None:
            raise Unreadable
        inside: Expr = const(1, "i1")
        known, shifted, axes = [], [], []
        places = zip(
            unravel(tensor.position.index, shape), op.attributes["static_low"], source, strides_of(source), strict=True
        )
        for place, low, size, stride in places:
            if (place - low).is_within(0, size):
                known.append((place - low, stride))
            else:
                shifted.append(Position("index", place - low))
                inside = apply("arith.andi", inside, in_range(place - low, size))
                axes.append((size, stride))
        element = Gather("f32", self._tensor_of(op.operands[0]), weighted_sum(known), tuple(shifted), tuple(axes))
        return apply("arith.select", inside, element, constant_of(number, "f32"))

    def _joins_channels(self, op: ir.Operation, tensor: Tensor) -> bool:
        """IREE concatenates without a copy, but only in the model's order, which a convolution's result leaves."""
        parts = [self._tensor_of(operand) for operand in op.operands]
        return (
            (tensor.dtype, op.attributes["dim"].value) == ("f32", 1)
            and op.result.type.rank > 2
            and op.result.type.shape[1] > 0
            and 1 < len(parts) <= _MAX_PARTS
            and all(part.size and not part.constant for part in parts)
            and any(matmul.shape.is_convolution for matmul in self.graph.matmuls)
        )

    def _concatenated(self, op: ir.Operation, tensor: Tensor) -> Expr:
        images, channels, *sides = self._shapes.of(op.result) or ()
        plane = product(sides)
        image, channel, place = unravel(tensor.position.index, (images, channels, plane))
        value: Expr | None = None
        start = op.result.type.shape[1]
        for operand in reversed(list(op.operands)):
            if (count := operand.type.shape[1]) < 0:
                raise Unreadable
            start -= count
            offset, own = image * (count * plane) + place, Position("index", channel - start)
            part = Gather("f32", self._tensor_of(operand), offset, (own,), ((count, plane),))
            value = part if value is None else apply("arith.select", in_range(own.value, count), part, value)
        assert value
        return value

    def _size(self, value: ir.Value) -> Size:
        shape = self._shapes.of(value)
        return 0 if shape is None else product(shape)

    def _add_matmul(self, op: ir.Operation, loops: Loops, dot: Dot, result: Tensor) -> None:
        written = shape_of(dot, result.position, dot.operands)
        assert written, "An op's own loops always split its result."
        shape = shape_of(dot, result.position, [through_views(side) for side in dot.operands]) or written
        if loops.has_window:
            shape = written = replace(written, is_convolution=True, stride=loops.stride)
        location = ":".join(map(str, source_line(op.location) or ()))
        self.graph.matmuls.append(
            Matmul(dot.serial, shape, written, loops.axes, loops.starts_at(0), location, result, op)
        )

    def _tensor_of(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            dtype = computed_type(value, self._for_cpu)
            is_bf16 = dtype != str(value.type.element_type)
            self._tensors[value] = Tensor(self._size(value), dtype, value=value, is_bf16=is_bf16)
        return self._tensors[value]

    def _tensors_used(self, op: ir.Operation) -> list[Tensor]:
        """The op's operands, and what the ops in its regions take from outside."""
        own = {result for inner in operations(op) for result in inner.results} if op.name in LOOPS else ()
        operands = (operand for inner in operations(op) for operand in inner.operands if operand not in own)
        return list(dict.fromkeys(self._tensor_of(x) for x in operands if isinstance(x.type, ir.RankedTensorType)))


def _has_fixed_scalars(op: ir.Operation) -> bool:
    scalars = (x for x in op.operands if not isinstance(x.type, ir.RankedTensorType))
    return all(not isinstance(x, ir.BlockArgument) and x.owner.name == "arith.constant" for x in scalars)


def _in_dependency_order(graph: Graph) -> list[Matmul]:
    """Depth first from the outputs, left operands first. Unlike program order, every frontend agrees on it."""
    matmuls = {matmul.result: matmul for matmul in graph.matmuls}
    order: dict[Tensor, None] = {}
    pending = [(tensor, False) for tensor in reversed(graph.outputs)]
    while pending:
        tensor, expanded = pending.pop()
        if expanded:
            order[tensor] = None
        elif tensor not in order:
            sources = tensors_read(tensor.definition) if tensor.definition else graph.opaque_inputs.get(tensor, [])
            pending += [(tensor, True), *((source, False) for source in reversed(sources))]
    listed = (matmuls[tensor] for tensor in order if tensor in matmuls and not tensor.constant)
    return [replace(matmul, index=index) for index, matmul in enumerate(listed)]
