"""Making XLA's StableHLO into a program that IREE accepts."""

import re

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from shark.errors import ModelError
from shark.frontends.calls import at
from shark.frontends.mlir_types import tensor_spec
from shark.iree_utils import location_names, operations, parse, source_line
from shark.program import load_weight
from shark.runtime.signature import IndexCheck
from shark.runtime.tensors import TensorSpec

# XLA prints a few ops in its own dialect, which IREE cannot even parse, so they are renamed in the text.
_RENAMED = {"mhlo.copy": "stablehlo.convert", "mhlo.erf": "math.erf"}


def parse_xla(text: str, lines: dict[str, tuple[str, int]]) -> ir.Module:
    """`lines` gives the model's line for TensorFlow's op names, which is all that XLA keeps."""
    text = re.sub(r"(?<== )mhlo\.\w+", lambda op: _RENAMED.get(op[0], op[0]), text)
    try:
        module = parse(text)
    except ir.MLIRError as error:
        reason = error.error_diagnostics[0].message
        raise ModelError(f"The model uses an op that IREE lacks: {reason}. Express it another way.") from error
    del module.operation.attributes["sym_name"]  # It holds a counter, which would defeat the compile cache.
    with module.context:
        PassManager.parse("builtin.module(inline{default-pipeline=})").run(module.operation)

        def relocate(op: ir.Operation) -> ir.WalkResult:
            for name in location_names(op.location)[:1]:
                place = lines.get(re.split(r"PartitionedCall(?:_\d+)?/", name)[-1])
                line = ir.Location.file(*place, 0) if place else ir.Location.unknown()
                op.location = ir.Location.name(name, line)
            return ir.WalkResult.ADVANCE

        module.operation.walk(relocate)
    return module


def _main(module: ir.Module) -> ir.Operation:
    return next(f for f in operations(module, "func.func") if f.attributes["sym_name"].value == "main")


def _retype(function: ir.Operation) -> None:
    block = function.regions[0].blocks[0]
    results = [value.type for value in block.operations[len(block.operations) - 1].operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(block.arguments.types, results))
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]


def result_specs(module: ir.Module) -> list[TensorSpec]:
    results = _main(module).attributes["function_type"].value.results
    return [tensor_spec(result, "The model's output") for result in results]


def bind_weights(module: ir.Module, names: list[str]) -> None:
    """Turns the last arguments of the entry point, which XLA gives to captured tensors, into weights."""
    function = _main(module)
    block = function.regions[0].blocks[0]
    with module.context, ir.Location.unknown():
        for name in reversed(names):
            last = len(block.arguments) - 1
            with ir.InsertionPoint.at_block_begin(block):
                block.arguments[last].replace_all_uses_with(load_weight(module, name, block.arguments[last].type))
            block.erase_argument(last)
        _retype(function)


def return_gather_indices(module: ir.Module) -> list[IndexCheck]:
    """XLA clamps the indices that TensorFlow rejects, so the program returns them for calls to check."""
    function = _main(module)
    block = function.regions[0].blocks[0]
    *body, terminator = list(block.operations)
    checks, checked = [], []
    for gather in (op.operation for op in body if op.operation.name == "stablehlo.gather"):
        source, indices = gather.operands
        # The bindings have no class for this attribute.
        numbers = re.search(r"start_index_map = \[([\d, ]+)\]", str(gather.attributes["dimension_numbers"]))
        axes = [int(axis) for axis in numbers[1].split(",")] if numbers else []
        slices = gather.attributes["slice_sizes"]
        sizes = tuple(source.type.shape[axis] - slices[axis] + 1 for axis in axes)
        spec = tensor_spec(indices.type, "An index")
        if len(sizes) == 1 or spec.shape[-1:] == (len(sizes),):
            checks.append(IndexCheck(spec, 0, sizes, f"tf.gather{at(source_line(gather.location))}"))
            checked.append(indices)
    with module.context, terminator.location, ir.InsertionPoint(terminator):
        ir.Operation.create("func.return", operands=[*terminator.operands, *checked])
        terminator.erase()
        _retype(function)
    return checks
