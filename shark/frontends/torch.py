"""PyTorch models, through torch.export and torch-mlir's importer as IREE bundles it."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter, FxImporterHooks

from shark.errors import ModelError
from shark.frontends import torch_rewrites
from shark.frontends.calls import FlatCall, at, framework_errors, parameter_names, user_line
from shark.iree_utils import Compiler, operations, serialize, source_line
from shark.program import Program, load_weight
from shark.runtime.signature import IndexCheck, by_name
from shark.runtime.tensors import Array, from_numpy, to_numpy

_CHECK_INPUTS = "Check that the model runs on these inputs, and that its control flow does not depend on data."

# Smaller tensors stay in the IR, where the compiler can fold them.
_MIN_WEIGHT_SIZE = 17


def read(model: Any, inputs: object, compiler: Compiler) -> Program:
    function = model
    if isinstance(model, Path):
        model, function, inputs = _load(model, inputs)
    call = FlatCall(function, parameter_names(model.forward), inputs)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # They are about torch's own internals.
        with framework_errors("PyTorch could not export the model", _CHECK_INPUTS):
            exported = torch.export.export(_Flat(model, call), _tensors(call.example))
        with framework_errors("Cannot import the model", "Express that part with other PyTorch ops."):
            exported, module, weights, checks = _import(exported)

    def reference(arrays: list[Array]) -> list[Array]:
        with torch.no_grad(), framework_errors("The model fails in PyTorch", "Check the example inputs."):
            return [to_numpy(output) for output in call(*_tensors(arrays))]

    results = exported.graph.output_node().args[0]
    outputs = [torch_rewrites.spec_of(node) for node in results[: len(results) - len(checks)]]
    return Program(serialize(module), weights, call.signature(outputs, checks), call.example, reference)


def _load(path: Path, inputs: object) -> tuple[Any, Callable[..., Any], object]:
    """The module in a .pt2 file, a way to call it, and the inputs, which the file may supply."""
    with framework_errors(f"Cannot load {path}", "Save it with torch.export.save."):
        saved = torch.export.load(path)
    model = saved.module()
    names = parameter_names(model.forward)
    positional = names[: saved.call_spec.in_spec.child(0).num_children]

    def function(*args: Any, **kwargs: Any) -> Any:
        # An exported module takes each argument only in the way that it was first given.
        named = by_name(names, args, kwargs)
        leading = [named.pop(name) for name in positional if name in named]
        return model(*leading, **named)

    if inputs is None and saved.example_inputs:
        inputs = by_name(names, *saved.example_inputs)
    return model, function, inputs


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, call: FlatCall) -> None:
        super().__init__()
        self.model = model  # Registers the parameters.
        self._call = call

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._call(*tensors))


def _tensors(arrays: list[Array]) -> tuple[Any, ...]:
    return tuple(from_numpy(array.copy(), "torch") for array in arrays)


def _import(exported: Any) -> tuple[Any, ir.Module, dict[str, Array], list[IndexCheck]]:
    """Decomposes the ops that torch-mlir does not know, until none is left."""
    table = torch_rewrites.decompositions()
    while True:
        decomposed = exported.run_decompositions(table)
        _keep_user_lines(decomposed.graph)
        _refuse_impure(decomposed)
        torch_rewrites.round_compared_numbers(decomposed.graph)
        checks = torch_rewrites.guard_indices(decomposed)
        hooks = _WeightHooks()
        importer = FxImporter(context=ir.Context(), hooks=hooks)
        hooks.module = importer.module
        importer.import_program(decomposed)
        unknown = {op.attributes["name"].value: op for op in operations(importer.module, "torch.operator")}
        if not unknown:
            return decomposed, importer.module, hooks.weights, checks
        for name, op in unknown.items():
            target, rule = torch_rewrites.decomposition_of(name)
            if rule is None or target in table:
                raise ModelError(
                    f"The op {name.removeprefix('torch.')}{at(source_line(op.location))} is not supported. "
                    "Express it with other PyTorch ops."
                )
            table[target] = rule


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


def _refuse_impure(exported: Any) -> None:
    for node in exported.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise ModelError(
                f"The model draws random numbers ({node.target}{at(node.meta['user_line'])}). "
                "Call model.eval() to turn dropout off, or pass the random values as an input."
            )
    signature = exported.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]
    if changed:
        raise ModelError(
            f"The model changes {changed[0].removeprefix('model.')} in place. "
            "Call model.eval() if it is in training mode, or return the new value instead."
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
        element = importer._cc.dtype_to_type(literal.dtype)
        if isinstance(element, ir.IntegerType):
            element = ir.IntegerType.get_signless(element.width)
        tensor_type = ir.RankedTensorType.get(list(literal.shape), element)
        value = load_weight(self.module, name, tensor_type, declare=name not in self.weights)
        self.weights[name] = to_numpy(literal)
        result = importer._cc.tensor_to_vtensor_type(literal)
        return ir.Operation.create("torch_c.from_builtin_tensor", results=[result], operands=[value]).result
