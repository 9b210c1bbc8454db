"""Deciding which tensors are stored, and which are computed inside the kernels that read them."""

from collections import defaultdict
from collections.abc import Callable

from shark.graph.expr import (
    Const,
    Dot,
    Expr,
    Gather,
    Load,
    Op,
    Reduce,
    Tensor,
    find,
    inline,
    load,
    replace,
    substitute,
    tensors_read,
    walk,
)
from shark.graph.index import Var
from shark.graph.linalg import DTYPES
from shark.graph.ranges import is_concatenation
from shark.graph.read import Graph
from shark.graph.sizes import at_most, divides, quotient, typical
from shark.kernels.forms import Attention, Contraction, RowProgram, form_of
from shark.kernels.layout import channels_last

MAX_NODES = 256
MAX_INPUTS = 14  # With its outputs, a kernel then stays within every driver's limit on bindings.
_MAX_REPEATED_OPS = 8


def fuse(graph: Graph, keeps_together: Callable[[Attention], bool], reorders: bool = True) -> dict[Tensor, Expr]:
    """The tensors that generated kernels store, in program order, each with its whole expression.

    Going backwards, a tensor joins the kernel that reads it, if there is just one and it keeps its form.
    """
    fusion = _Fusion(graph)
    for tensor in reversed(graph.tensors):
        fusion.place(tensor)
    for tensor in list(fusion.kernels):
        if tensor in fusion.kernels:
            fusion.join_attention(tensor, keeps_together)
    copies = {t: value for t, value in fusion.kernels.items() if fusion.is_plain_copy(t, value)}
    kernels = {tensor: value for tensor, value in reversed(fusion.kernels.items()) if tensor not in copies}
    if not reorders:
        return kernels
    convolutions = {matmul.serial for matmul in graph.matmuls if matmul.shape.is_convolution}
    return channels_last(kernels, fusion.read_by_iree | set(tensors_read(*copies.values())), convolutions)


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.kernels: dict[Tensor, Expr] = {}
        self._graph = graph
        self._readers: defaultdict[Tensor, dict[Tensor, None]] = defaultdict(dict)
        self.read_by_iree = set(graph.outputs)
        self._repeatable = _repeatable(graph)

    def place(self, tensor: Tensor) -> None:
        readers, definition = self._readers[tensor], tensor.definition
        has_one_reader = len(readers) == 1 and tensor not in self.read_by_iree
        # Only a kernel of its own can read each part of a concatenation in whole vectors.
        is_inlined = has_one_reader and definition and not (tensor.constant or is_concatenation(definition))
        if definition and (tensor in self._repeatable or is_inlined):
            for reader in list(readers):
                if fused := self._absorbed(reader, tensor, definition):
                    self._define(reader, fused)
        if not readers and tensor not in self.read_by_iree:
            return
        if definition and tensor.dtype in DTYPES and not tensor.constant and form_of(tensor, definition):
            self._define(tensor, definition)
        else:
            # IREE computes what depends only on weights once, at load.
            self.read_by_iree.update(
                tensors_read(definition) if definition else self._graph.opaque_inputs.get(tensor, ())
            )

    def is_plain_copy(self, tensor: Tensor, value: Expr) -> bool:
        """IREE keeps these. A shuffle between two kernels is not one, since it would fix the order of both."""
        if not isinstance(value, Load):
            return isinstance(value, Const)
        is_shuffle = value.offset.stride(tensor.position) is None and value.tensor in self.kernels
        return tensor in self.read_by_iree or not is_shuffle

    def join_attention(self, output: Tensor, keeps_together: Callable[[Attention], bool]) -> None:
        value = self.kernels[output]
        for weights in self._private_inputs(output, *find(Dot, value)):
            form = form_of(weights, self.kernels[weights])
            if not (isinstance(form, RowProgram) and form.reduces_rows):
                continue
            for scores in self._private_inputs(weights, self.kernels[weights]):
                fused = inline(value, weights, inline(self.kernels[weights], scores, self.kernels[scores]))
                attention = form_of(output, fused) if _is_small(fused) else None
                if isinstance(attention, Attention) and keeps_together(attention):
                    self._define(output, fused)
                    self._define(weights, None)
                    self._define(scores, None)
                    return

    def _private_inputs(self, reader: Tensor, *values: Expr) -> list[Tensor]:
        gathered = {node.tensor for node in find(Gather, self.kernels[reader])}
        return [
            tensor
            for tensor in tensors_read(*values)
            if tensor in self.kernels and tensor not in self.read_by_iree and tensor not in gathered
            if list(self._readers[tensor]) == [reader]
        ]

    def _define(self, tensor: Tensor, value: Expr | None) -> None:
        for source in tensors_read(self.kernels[tensor]) if tensor in self.kernels else ():
            del self._readers[source][tensor]
        if value is None:
            del self.kernels[tensor]
            return
        self.kernels[tensor] = value
        for source in tensors_read(value):
            self._readers[source][tensor] = None

    def _absorbed(self, reader: Tensor, tensor: Tensor, definition: Expr) -> Expr | None:
        value = self.kernels[reader]
        if tensor not in self._repeatable and not _is_computed_once(reader, value, tensor, definition):
            return None
        fused = inline(value, tensor, definition)
        form = form_of(reader, fused) if _is_small(fused) else None
        if form is None or isinstance(form, Attention):
            return None
        # Such a transpose is better done by the store of the kernel before.
        if (
            isinstance(form, Contraction)
            and form.lhs.offset.stride(form.dot.over) is None
            and not find(Dot, definition)
        ):
            was = form_of(reader, value)
            return fused if isinstance(was, Contraction) and was.lhs.offset.stride(was.dot.over) is None else None
        return fused


def _is_small(value: Expr) -> bool:
    return len(walk(value)) <= MAX_NODES and len(tensors_read(value)) <= MAX_INPUTS


def _is_computed_once(reader: Tensor, value: Expr, tensor: Tensor, definition: Expr) -> bool:
    """Whether the kernel `value` would compute each element of `tensor` no more than once."""
    accesses = [node for node in find(Load | Gather, value) if node.tensor is tensor]
    if any(isinstance(node, Gather) for node in accesses):
        return False
    position = reader.position
    offsets = {node.offset for node in accesses}
    reductions: list[Reduce] = find(Reduce, value)
    share = quotient(reader.size, tensor.size) if divides(tensor.size, reader.size) else 0
    is_per_row = share != 0 and offsets == {position.index // share}
    is_outside_loops = all(offset.variables <= {position} for offset in offsets)
    if find(Dot, definition):
        return len(offsets) == 1 and is_outside_loops and tensor.size == reader.size and not find(Dot, value)
    if own := find(Reduce, definition):
        is_per_element = len(offsets) == 1 and is_outside_loops and at_most(reader.size, tensor.size)
        return is_per_element or (is_per_row and share == own[0].over.size)
    if is_per_row:
        return True
    if not reductions:
        return len(offsets) == 1 and at_most(reader.size, tensor.size)
    form = form_of(reader, value)
    assert isinstance(form, RowProgram)
    loads = [node for node in find(Load, form.value) if node.tensor is tensor]
    is_inside_reduction = not is_outside_loops and not form.reduces_rows
    return len(loads) == 1 and at_most(
        reader.size * (reductions[0].over.size if is_inside_reduction else 1), tensor.size
    )


def _repeatable(graph: Graph) -> set[Tensor]:
    """The tensors that are cheaper to compute in every reader than to store: views, and masks from vectors."""
    costs: dict[Tensor, tuple[int, int]] = {}  # elements read, and ops
    for tensor in graph.tensors:
        if tensor.definition is None or find(Reduce | Dot | Gather, tensor.definition):
            continue
        sources = [costs.get(source, (typical(source.size), 0)) for source in tensors_read(tensor.definition)]
        own: list[Op] = find(Op, tensor.definition)
        read, ops = sum(cost[0] for cost in sources), len(own) + sum(cost[1] for cost in sources)
        is_cheap = all(op.name.startswith("arith.") and op.name != "arith.divf" for op in own)
        if not own or (is_cheap and ops <= _MAX_REPEATED_OPS and read * 4 <= typical(tensor.size)):
            costs[tensor] = (min(read, typical(tensor.size)), ops)
    return set(costs)


def split_k(output: Tensor, value: Expr, parts: int) -> dict[Tensor, Expr]:
    """A contraction as a batch of `parts` partial sums, and a kernel that adds them before the epilogue."""
    (dot,) = find(Dot, value)
    partial = Tensor(parts * output.size, dot.dtype)
    k = Var(dot.over.name, quotient(dot.over.size, parts))
    place = partial.position.index
    shifted = {output.position: place % output.size, dot.over: place // output.size * k.size + k.index}
    part = Var("r", parts)
    total = Reduce(dot.dtype, "arith.addf", part, load(partial, part.index * output.size + output.position.index))
    return {
        partial: Dot(dot.dtype, dot.serial, k, *(substitute(side, shifted) for side in dot.operands)),
        output: replace(value, {dot: total}),
    }
