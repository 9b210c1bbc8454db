"""Reading a module of linalg ops into a graph."""

import contextlib
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from shark.graph.expr import (
    Dot,
    Expr,
    Gather,
    Op,
    Position,
    Tensor,
    apply,
    const,
    indices_in,
    load,
    tensors_read,
    through_views,
)
from shark.graph.index import Index, ravel, strides_of, unravel, weighted_sum
from shark.graph.linalg import DTYPES, Loops, Unreadable, computed_type, constant_of, elementwise, number_of
from shark.graph.matmuls import Matmul, shape_of
from shark.graph.ranges import UNSIGNED_LESS
from shark.graph.shapes import Shapes, input_sizes
from shark.graph.sizes import Size, as_one_term, product
from shark.iree_utils import operations, source_line
from shark.program import weight_names
from shark.runtime.signature import Signature

_RESHAPES = {"tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape", "tensor.cast"}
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


def read_graph(module: ir.Module, signature: Signature | None = None, widens: bool = False) -> Graph:
    """Without a `signature`, dynamic sizes are unknown. `widens` is for kernels that compute bf16 in f32."""
    reader = _Reader(module, Shapes(input_sizes(signature) if signature else {}), widens)
    for function in operations(module, "util.func", "func.func"):
        blocks = function.regions[0].blocks
        # Values that cross between blocks would need an analysis of the control flow.
        if len(blocks) == 1:
            for op in list(blocks[0].operations):
                reader.read(op.operation)
    graph = reader.graph
    graph.matmuls = _in_dependency_order(graph)
    return graph


class _Reader:
    def __init__(self, module: ir.Module, shapes: Shapes, widens: bool) -> None:
        self.graph, self._shapes, self._widens = Graph(module, shapes), shapes, widens
        self._tensors: dict[ir.Value, Tensor] = {}
        self._weights = weight_names(module)

    def read(self, op: ir.Operation) -> None:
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
            loops = Loops(op, number, tensor.position, self._tensor_of, self._shapes, self._widens)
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
                # As unsigned numbers, places before the start are past the end too.
                shifted.append(Position("index", place - low))
                is_before_end = Op("i1", "arith.cmpi", (shifted[-1], Position("index", Index.of(size))), UNSIGNED_LESS)
                inside = apply("arith.andi", inside, is_before_end)
                axes.append((size, stride))
        element = Gather("f32", self._tensor_of(op.operands[0]), weighted_sum(known), tuple(shifted), tuple(axes))
        return apply("arith.select", inside, element, constant_of(number, "f32"))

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
            dtype = computed_type(value, self._widens)
            is_bf16 = dtype != str(value.type.element_type)
            self._tensors[value] = Tensor(self._size(value), dtype, value=value, is_bf16=is_bf16)
        return self._tensors[value]

    def _tensors_used(self, op: ir.Operation) -> list[Tensor]:
        """The op's operands, and what the ops in its regions take from outside."""
        operands = (operand for inner in operations(op) for operand in inner.operands)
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
