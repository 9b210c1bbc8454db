"""Changing the arguments and results of a module's entry point."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir

from shark.frontends.mlir_types import builtin_type
from shark.iree_utils import operations
from shark.program import load_weight


def entry_block(module: ir.Module) -> ir.Block:
    function = next(f for f in operations(module, "func.func") if f.attributes["sym_name"].value == "main")
    return function.regions[0].blocks[0]


def results_of(module: ir.Module) -> list[ir.Value]:
    return list(list(entry_block(module).operations)[-1].operands)


def set_results(module: ir.Module, results: Sequence[ir.Value]) -> None:
    block = entry_block(module)
    terminator, function = list(block.operations)[-1], block.owner
    with module.context, terminator.location:
        ir.Operation.create("func.return", operands=list(results), ip=ir.InsertionPoint(terminator))
        terminator.erase()
        signature = ir.FunctionType.get(block.arguments.types, [result.type for result in results])
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]


def set_arguments(module: ir.Module, kept: Sequence[int], weights: Mapping[int, str]) -> None:
    """Leaves the arguments at the places `kept`, in that order. Those in `weights` become weights."""
    block = entry_block(module)
    old = list(block.arguments)
    with module.context, ir.Location.unknown(), ir.InsertionPoint.at_block_begin(block):
        for place in kept:
            old[place].replace_all_uses_with(block.add_argument(old[place].type, ir.Location.unknown()))
        for place, name in weights.items():
            old[place].replace_all_uses_with(weight_as(module, name, old[place].type))
    for _ in old:
        block.erase_argument(0)
    set_results(module, results_of(module))


def weight_as(module: ir.Module, name: str, tensor_type: ir.Type, declare: bool = True) -> ir.Value:
    """Loads a weight as a builtin tensor, or as one of the torch dialect's."""
    if isinstance(tensor_type, ir.RankedTensorType):
        return load_weight(module, name, tensor_type, declare)
    value = load_weight(module, name, builtin_type(tensor_type), declare)
    return ir.Operation.create("torch_c.from_builtin_tensor", results=[tensor_type], operands=[value]).result
