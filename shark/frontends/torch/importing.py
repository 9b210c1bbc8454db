"""An exported program in the torch dialect, through torch-mlir's importer as IREE bundles it."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import SYMBOLIC_TORCH_OPS, ContextCache, FxImporter, FxImporterHooks
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

from shark.errors import CompileError, ModelError
from shark.frontends.functions import weight_as
from shark.frontends.torch import edges, indices, locations, rewrites, shapes, state
from shark.iree_utils import Compiler, serialize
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
    table, tried = rewrites.decompositions(), set[Any]()
    while True:
        decomposed = _remove_effect_tokens(exported.run_decompositions(table))
        graph = decomposed.graph
        locations.keep_user_lines(graph)
        shapes.drop_assertions(graph)
        _refuse_unpredictable(graph)
        changed, written = state.expose_mutations(decomposed)
        outputs = [indices.spec_of(node) for node in graph.output_node().args[0][len(changed) + len(written) :]]
        rewrites.rewrite(decomposed)
        checks = indices.guard_indices(decomposed)
        hooks = _WeightHooks()
        failing = [node for node in graph.nodes if _is_unknown(node.target)]
        failing = failing or _curable([node for node in graph.nodes if edges.reads_nothing(node)], tried)
        if not failing:
            importer = FxImporter(context=ir.Context(), hooks=hooks)
            hooks.module = importer.module
            importer._cc = _Contexts(importer._c, py_attr_tracker=importer._py_attr_tracker)
            importer.import_program(decomposed)
            source = serialize(importer.module)
            failing = _unlowered(graph, source, compiler, tried)
        if not failing:
            held = {f"state{number}": tensor for number, tensor in enumerate(changed.values())}
            weights = hooks.weights | {name: to_numpy(tensor) for name, tensor in held.items()}
            return Imported(source, weights, held, written, outputs, checks)
        for node in failing:
            if not _curable([node], tried):
                raise ModelError(
                    f"The op {indices.origin(node)} is not supported{_detail(node)}. Express it with other PyTorch ops."
                )
        for op in {node.target for node in failing}:
            table[op] = rewrites.with_fallback(op, table.get(op))
            tried.add(op)


def _curable(nodes: list[Any], tried: set[Any]) -> list[Any]:
    return [node for node in nodes if node.target not in tried and rewrites.fallback(node.target)]


def _detail(node: Any) -> str:
    values = (each.meta.get("val") for each in node.all_input_nodes)
    operands = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in values if torch.is_tensor(x)]
    return f": it needs {node.target} of {', '.join(operands) or 'constants'}"


@functools.cache
def _is_unknown(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op in SYMBOLIC_TORCH_OPS:
        return False
    if op.namespace == "prims" or op == torch.ops.aten.as_strided.default:
        return True
    return not FxImporter().module.context.is_registered_operation(_name_of(op))


def _name_of(op: Any) -> str:
    return f"torch.{op}".removesuffix(".default")


def _unlowered(graph: Any, source: bytes, compiler: Compiler, tried: set[Any]) -> list[Any]:
    """Lowers on trial. The compile cache keeps a success, and a failure without a cure is met again later."""
    try:
        dataclasses.replace(compiler, reproduces=False).advance(source, None, "input")
    except CompileError as error:
        # Many errors name only a constant of the op that is left, and then all unusual ops are suspects.
        named = [node for node in graph.nodes if f"'{_name_of(node.target)}'" in str(error)]
        suspects = _curable(
            [node for node in graph.nodes if torch.Tag.core not in getattr(node.target, "tags", ())], tried
        )
        return named or [node for node in suspects if node.target.overloadpacket not in rewrites.KEPT] or suspects
    return []


def _refuse_unpredictable(graph: Any) -> None:
    for node in graph.nodes:
        where = indices.origin(node)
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


class _Contexts(ContextCache):  # type: ignore[misc]
    def get_node_location(self, node: Any) -> ir.Location:
        return locations.location_of(node, self._c)


class _WeightHooks(FxImporterHooks):  # type: ignore[misc]
    """Imports parameters, buffers and constants as IREE parameters."""

    def __init__(self) -> None:
        self.module: ir.Module = None
        self.weights: dict[str, Array] = {}
        self._names: dict[object, str] = {}

    def resolve_input(self, importer: Any, value: Any, info: Any) -> ir.Value | None:
        return self.resolve_literal(importer, value)

    def resolve_literal(self, importer: Any, literal: Any, info: Any = None) -> ir.Value | None:
        if not isinstance(literal, torch.Tensor):
            return None
        # IREE's CPU codegen fails on a bf16 constant that has several values.
        if literal.numel() < (2 if literal.dtype == torch.bfloat16 else _MIN_WEIGHT_SIZE):
            return None
        identity = (literal.data_ptr(), literal.shape, literal.stride(), literal.dtype)  # finds tied weights
        name = self._names.setdefault(identity, f"w{len(self._names)}")
        is_new, self.weights[name] = name not in self.weights, to_numpy(literal)
        return weight_as(self.module, name, importer._cc.tensor_to_vtensor_type(literal), declare=is_new)
