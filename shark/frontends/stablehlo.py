"""Making XLA's StableHLO into a program that IREE accepts."""

import re

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from shark.errors import ModelError
from shark.frontends.calls import at
from shark.frontends.functions import entry_block, results_of, set_results
from shark.frontends.mlir_types import tensor_spec
from shark.iree_utils import location_names, parse, source_line
from shark.runtime.signature import IndexCheck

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


def return_gather_indices(module: ir.Module) -> list[IndexCheck]:
    """XLA clamps the indices that TensorFlow rejects, so the program returns them for calls to check."""
    body = list(entry_block(module).operations)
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
            checks.append(IndexCheck(spec, False, sizes, f"tf.gather{at(source_line(gather.location))}"))
            checked.append(indices)
    set_results(module, [*results_of(module), *checked])
    return checks


def assigned_arguments(text: str) -> list[int]:
    """The arguments that are variables whose new values are returned, in the order of those results."""
    aliases = re.findall(r"alias = \{kind = \"\w+\", parameter_index = array<i64>, parameter_number = (\d+)", text)
    return [int(number) for number in aliases]
