"""Lookups in an MLIR file. Out of range they are undefined, and IREE would follow them into stray memory."""

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from shark.iree_utils import operations


def guard_lookups(module: ir.Module) -> None:
    """An index that comes from data is clamped, and a float that is looked up out of range becomes NaN."""
    for lookup in operations(module, "tensor.extract"):
        table, *indices = lookup.operands
        for axis, index in enumerate(indices):
            if _comes_from_data(index):
                with module.context, lookup.location:
                    _guard(lookup, table, axis)


def _guard(lookup: ir.Operation, table: ir.Value, axis: int) -> None:
    index, element = lookup.operands[1 + axis], lookup.result.type
    with ir.InsertionPoint(lookup):
        size = table.type.shape[axis]
        end = arith.constant(index.type, size) if size >= 0 else tensor.dim(table, arith.constant(index.type, axis))
        inside = arith.cmpi(arith.CmpIPredicate.ult, index, end)
        lookup.operands[1 + axis] = arith.select(inside, index, arith.constant(index.type, 0))
    if isinstance(element, ir.FloatType):
        with ir.InsertionPoint.after(lookup):
            marked = arith.select(inside, lookup.result, arith.constant(element, float("nan")))
        lookup.result.replace_all_uses_except(marked, marked.owner.operation)


def _comes_from_data(index: ir.Value) -> bool:
    pending, seen = [index], {index}
    while pending:
        value = pending.pop()
        if isinstance(value, ir.BlockArgument) or value.owner.name == "tensor.extract":
            return True
        pending += [operand for operand in value.owner.operands if operand not in seen]
        seen.update(pending)
    return False
