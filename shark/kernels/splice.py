"""Putting generated kernels into a module, in place of the ops that they compute."""

from collections.abc import Iterator, Sequence

from iree.compiler import ir

from shark.graph.expr import Tensor
from shark.graph.read import FUNCTIONS, LOOPS, PURE_DIALECTS, Graph, blocks_of
from shark.graph.shapes import Shapes
from shark.graph.sizes import Size
from shark.iree_utils import operations
from shark.kernels.kernel import Kernel
from shark.program import load_weight


def splice(graph: Graph, kernels: Sequence[tuple[Kernel, str]]) -> None:
    """Each kernel comes after those whose outputs it reads, and has a label that its dispatch will carry."""
    module = graph.module
    with module.context, ir.Location.unknown():
        symbols = _add_executables(module, [kernel for kernel, _ in kernels])
        anchors = _anchors([kernel for kernel, _ in kernels])
        values: dict[Tensor, ir.Value] = {}
        declared: set[str] = set()
        for (kernel, label), symbol, anchor in zip(kernels, symbols, anchors, strict=True):
            with ir.InsertionPoint(anchor), ir.Location.name(label, anchor.location):
                for tensor in kernel.inputs:
                    if tensor.value is None and tensor.weight:
                        values[tensor] = load_weight(
                            module, tensor.weight, _type_of(tensor), tensor.weight not in declared
                        )
                        declared.add(tensor.weight)
                operands = [values.get(tensor) or tensor.value for tensor in kernel.inputs]
                # A matmul that now runs with an earlier one needs its constants earlier.
                for operand in operands:
                    move_before(operand, anchor)
                results = _dispatch(symbol, kernel, operands, graph.shapes)
            for tensor, result in zip(kernel.outputs, results, strict=True):
                values[tensor] = result
                if tensor.value is not None:
                    tensor.value.replace_all_uses_with(result)
    erase_unused(module)


def _add_executables(module: ir.Module, kernels: Sequence[Kernel]) -> list[str]:
    """Equal kernels, as the layers of a model have, are compiled once."""
    symbols: dict[str, str] = {}
    for kernel in kernels:
        if (key := kernel.executable("key")) not in symbols:
            symbols[key] = f"shark_{kernel.name}_{len(symbols)}"
            parsed = ir.Module.parse(kernel.executable(symbols[key]))
            module.body.append(parsed.body.operations[0])
    return [symbols[kernel.executable("key")] for kernel in kernels]


def _anchors(kernels: Sequence[Kernel]) -> list[ir.Operation]:
    """The op before which each kernel goes: the first that it replaces, or the first that needs it."""
    needed_by: dict[Tensor, ir.Operation] = {}
    anchors = []
    for kernel in reversed(kernels):
        first = kernel.outputs[0]
        anchors.append(needed_by[first] if first.value is None else first.value.owner.operation)
        for tensor in (each for each in kernel.inputs if each.value is None and not each.weight):
            # What is also needed after a loop must be made before it.
            later = [op.block for op in _enclosing(needed_by.get(tensor, anchors[-1]))]
            needed_by[tensor] = next(op for op in _enclosing(anchors[-1]) if op.block in later)
    return anchors[::-1]


def _enclosing(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op`, and the loops around it, from the inside out."""
    yield op
    if op.parent.name in LOOPS:
        yield from _enclosing(op.parent)


def _type_of(tensor: Tensor) -> ir.Type:
    return (
        ir.Type.parse(f"tensor<{tensor.size if isinstance(tensor.size, int) else '?'}x{tensor.dtype}>")
        if tensor.value is None
        else tensor.value.type
    )


def _dispatch(symbol: str, kernel: Kernel, tensors: list[ir.Value], shapes: Shapes) -> list[ir.Value]:
    def dynamic_sizes(tensor: Tensor) -> list[Size]:
        shape = (tensor.size,) if tensor.value is None else shapes.of(tensor.value) or ()
        return [size for size, fixed in zip(shape, _type_of(tensor).shape, strict=True) if fixed < 0]

    workload, symbols, input_sizes, output_sizes = (
        [shapes.materialize(size) for size in sizes]
        for sizes in (
            kernel.workload,
            [each.size for each in kernel.symbols],
            [size for tensor in kernel.inputs for size in dynamic_sizes(tensor)],
            [size for tensor in kernel.outputs for size in dynamic_sizes(tensor)],
        )
    )
    segments = [workload, tensors + symbols, input_sizes, output_sizes]
    attributes = {
        "entry_points": ir.ArrayAttr.get([ir.SymbolRefAttr.get([symbol, symbol])]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(segment) for segment in segments]),
    }
    operands = [operand for segment in segments for operand in segment]
    return list(ir.Operation.create("flow.dispatch", list(map(_type_of, kernel.outputs)), operands, attributes).results)


def move_before(value: ir.Value, anchor: ir.Operation) -> None:
    """Moves the ops that compute `value` to before `anchor`, unless they are there already."""
    if isinstance(value, ir.BlockArgument):
        return
    op = value.owner.operation
    if op.parent.name not in (*FUNCTIONS, *LOOPS):
        return
    beside = next((each for each in _enclosing(anchor) if each.block == op.block), None)
    if beside is None or beside.is_before_in_block(op):
        anchor = anchor if beside is None else beside
        for inner in operations(op):
            for operand in inner.operands:
                move_before(operand, anchor)
        op.move_before(anchor)


def erase_unused(module: ir.Module) -> None:
    """IREE would keep the replaced ops that hold assertions, and would load the weights that nothing reads."""
    for block in reversed(blocks_of(module)):
        for op in reversed([op.operation for op in block.operations]):
            is_pure = op.name.startswith(PURE_DIALECTS) or op.name == "util.global.load"
            if is_pure and len(op.results) and not any(next(iter(r.uses), None) for r in op.results):
                op.erase()
    accesses = operations(module, "util.global.load", "util.global.store", "util.global.address")
    used = {op.attributes["global"].value for op in accesses}
    for variable in operations(module, "util.global"):
        if variable.attributes["sym_name"].value not in used:
            variable.erase()
