"""An exported program in the torch dialect, through torch-mlir's importer as IREE bundles it."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter, FxImporterHooks

from shark.errors import CompileError, ModelError
from shark.frontends import torch_indices, torch_rewrites, torch_shapes, torch_state
from shark.frontends.calls import at, user_line
from shark.frontends.functions import weight_as
from shark.iree_utils import Compiler, operations, serialize, source_line
from shark.runtime.signature import IndexCheck
from shark.runtime.tensors import Array, TensorSpec, to_numpy

# Smaller tensors stay in the IR, where the compiler can fold them.
_MIN_WEIGHT_SIZE = 17


@dataclass(frozen=True)
class Imported:
    ir: bytes
    weights: dict[str, Array]
    state: dict[str, Any]  # the model's own tensors, by the names of their weights
    written: list[int]
    outputs: list[TensorSpec]
    checks: list[IndexCheck]


def import_exported(exported: Any, compiler: Compiler) -> Imported:
    """Decomposes the ops that torch-mlir does not know or cannot lower, until none is left."""
    table = torch_rewrites.decompositions()
    while True:
        decomposed = exported.run_decompositions(table)
        graph = decomposed.graph
        _keep_user_lines(graph)
        torch_shapes.drop_assertions(graph)
        _refuse_unpredictable(graph)
        changed, written = torch_state.expose_mutations(decomposed)
        outputs = [torch_indices.spec_of(node) for node in graph.output_node().args[0][len(changed) + len(written) :]]
        torch_rewrites.rewrite(decomposed)
        checks = torch_indices.guard_indices(decomposed)
        hooks = _WeightHooks()
        importer = FxImporter(context=ir.Context(), hooks=hooks)
        hooks.module = importer.module
        importer.import_program(decomposed)
        unknown = {op.attributes["name"].value: op for op in operations(importer.module, "torch.operator")}
        if not unknown:
            source = serialize(importer.module)
            if rules := _rules_for_unlowered(source, compiler, table):
                table |= rules
                continue
            state = {f"state{number}": tensor for number, tensor in enumerate(changed.values())}
            weights = hooks.weights | {name: to_numpy(tensor) for name, tensor in state.items()}
            return Imported(source, weights, state, written, outputs, checks)
        for name, op in unknown.items():
            target, rule = torch_rewrites.decomposition_of(name)
            if rule is None or target in table:
                raise ModelError(
                    f"The op {name.removeprefix('torch.')}{at(source_line(op.location))} is not supported. "
                    "Express it with other PyTorch ops."
                )
            table[target] = rule


def _rules_for_unlowered(source: bytes, compiler: Compiler, table: dict[Any, Any]) -> dict[Any, Any]:
    """Lowers on trial. The compile cache keeps a success, and a failure without a cure is met again later."""
    try:
        dataclasses.replace(compiler, reproduces=False).advance(source, None, "input")
    except CompileError as error:
        found = (torch_rewrites.decomposition_of(name) for name in re.findall(r"'(torch\.aten\.[\w.]+)'", str(error)))
        return {target: rule for target, rule in found if rule and target not in table}
    return {}


def _keep_user_lines(graph: Any) -> None:
    """The importer locates an op at the first frame of its trace, which should be the model's own line."""
    lines: dict[str, tuple[str, int] | None] = {}
    for node in graph.nodes:
        trace = node.meta.pop("stack_trace", None) or ""
        if trace not in lines:
            frames = re.findall(r'File "([^"]+)", line (\d+)', trace)
            lines[trace] = user_line((file, int(line)) for file, line in frames)
        node.meta["user_line"] = place = lines[trace]
        if place:
            node.meta["stack_trace"] = f'File "{place[0]}", line {place[1]}, in forward'


def _refuse_unpredictable(graph: Any) -> None:
    for node in graph.nodes:
        where = f"{node.target}{at(node.meta['user_line'])}"
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise ModelError(
                f"The model draws random numbers ({where}). "
                "Call model.eval() to turn dropout off, or pass the random values as an input."
            )
        if node.meta.get("unbacked_bindings"):
            raise ModelError(
                f"The model takes a size or a Python number from its data ({where}). "
                "Keep it in a tensor of a fixed shape, with torch.where for example."
            )


class _WeightHooks(FxImporterHooks):  # type: ignore[misc]
    """Imports parameters, buffers and constants as IREE parameters."""

    def __init__(self) -> None:
        self.module: ir.Module = None
        self.weights: dict[str, Array] = {}
        self._names: dict[object, str] = {}

    def resolve_input(self, importer: Any, value: Any, info: Any) -> ir.Value | None:
        return self.resolve_literal(importer, value)

    def resolve_literal(self, importer: Any, literal: Any, info: Any = None) -> ir.Value | None:
        if not isinstance(literal, torch.Tensor) or literal.numel() < _MIN_WEIGHT_SIZE:
            return None
        identity = (literal.data_ptr(), literal.shape, literal.stride(), literal.dtype)  # finds tied weights
        name = self._names.setdefault(identity, f"w{len(self._names)}")
        is_new, self.weights[name] = name not in self.weights, to_numpy(literal)
        return weight_as(self.module, name, importer._cc.tensor_to_vtensor_type(literal), declare=is_new)
