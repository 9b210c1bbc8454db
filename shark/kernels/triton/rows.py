"""Row programs: elementwise ops, and reductions such as softmax, layer norm and the sum of a split K."""

from shark.graph.expr import IDENTITIES, Op, Reduce, const, find
from shark.graph.sizes import example
from shark.kernels.forms import RowProgram
from shark.kernels.triton import ops
from shark.kernels.triton.builder import ACROSS, DOWN, Block, Builder, blocks, covering
from shark.kernels.triton.kernel import WARP, TritonKernel

_ELEMENTS_PER_WORK_GROUP = 1024
_ELEMENTS_PER_THREAD = 8
_MAX_WARPS = 16
_MAX_ROW = 8192  # A row stays in the registers of one work group.
_MAX_SERIAL_TERMS = 64  # that one thread adds up alone


def suits_triton(form: RowProgram) -> bool:
    """IREE's own codegen is left the reductions that are too long for this kernel's ways."""
    over = form.over
    return over is None or _holds_rows(form) or (not form.reduces_rows and example(over.size) <= _MAX_SERIAL_TERMS)


def row_kernel(form: RowProgram) -> TritonKernel:
    builder, row, column = Builder({form.output: form.value}), form.row, form.column
    over, holds_rows = form.over, _holds_rows(form)
    along = over if over and holds_rows else column
    width = covering(along.size) if holds_rows else min(covering(column.size), _ELEMENTS_PER_WORK_GROUP)
    height = min(covering(row.size), max(1, _ELEMENTS_PER_WORK_GROUP // width))
    down, across = builder.work_group(blocks(row, height), blocks(along, width))
    rows = builder.span(Block().at(column, across), row, f"{down} * {height}", height, DOWN)
    block = builder.span(rows, along, f"{across} * {width}", width, ACROSS)
    for node in find(Reduce, form.value):
        reduce = _reduce_across if holds_rows else _reduce_in_each_lane
        block.values[node] = reduce(builder, block, node, (height, width))
    builder.store(block, form.value, form.output, row.index * column.size + column.index, (row, column))
    warps = min(max(1, height * width // (WARP * _ELEMENTS_PER_THREAD)), _MAX_WARPS)
    return builder.finish("rows" if over else "elementwise", warps, stages=1)


def _holds_rows(form: RowProgram) -> bool:
    over = form.over
    return over is not None and (form.reduces_rows or form.column.size == 1) and example(over.size) <= _MAX_ROW


def _reduce_across(builder: Builder, block: Block, node: Reduce, shape: tuple[int, int]) -> str:
    terms = f"tl.broadcast_to({builder.evaluate(block, node.body)}, {shape})"
    if mask := block.masks.get(node.over):
        terms = f"tl.where({mask}, {terms}, {ops.constant(const(IDENTITIES[node.combiner]))})"
    return builder.define(f"tl.reduce({terms}, 1, {node.combiner.removeprefix('arith.')}, keep_dims=True)")


def _reduce_in_each_lane(builder: Builder, block: Block, node: Reduce, shape: tuple[int, int]) -> str:
    identity = const(IDENTITIES[node.combiner])
    total = builder.define(f"tl.broadcast_to({ops.constant(identity)}, {shape})", "total")
    with builder.loop(node.over, 1) as step:
        term = builder.evaluate(block.at(node.over, step), node.body)
        combined = Op("f32", node.combiner, (node, node.body), None)
        builder.line(f"{total} = {ops.elementwise(combined, [total, term])}")
    return total
