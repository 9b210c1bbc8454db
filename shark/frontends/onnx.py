"""ONNX files, through torch-mlir's importer as IREE bundles it."""

import tempfile
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx
import onnxruntime
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

from shark.errors import InputError, ModelError
from shark.frontends.calls import FlatCall, framework_errors
from shark.frontends.functions import set_arguments
from shark.iree_utils import Compiler, serialize
from shark.program import Program
from shark.runtime.signature import Dimension, IndexCheck
from shark.runtime.tensors import Array, TensorSpec
from shark.runtime.tree import Fields

_MIN_OPSET = 17  # The importer knows only the later forms of many ops.
_MIN_WEIGHT_SIZE = 65  # Smaller tensors are often shapes, which the compiler must see.
_RANDOM_OPS = ("Random", "Multinomial", "Bernoulli")

onnxruntime.disable_telemetry_events()


def read(model: Any, inputs: object, dynamic_shapes: object, compiler: Compiler) -> Program:
    with framework_errors(f"Cannot read {model}", "Check it with onnx.checker.check_model."):
        proto = onnx.load(model)
        session = _session(str(model))
    if random := [node for node in proto.graph.node if node.op_type.startswith(_RANDOM_OPS)]:
        raise ModelError(f"The model draws random numbers ({random[0].op_type}). Pass the random values as an input.")
    names, results = ([value.name for value in values] for values in (session.get_inputs(), session.get_outputs()))

    def run(*args: Array, **kwargs: Array) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if len(args) > len(names) or given.keys() != set(names):
            raise InputError(f"The model takes the inputs {', '.join(names)}. Give each of them once.")
        outputs = session.run(None, given)
        return outputs[0] if len(outputs) == 1 else Fields(zip(results, outputs, strict=True))

    call = FlatCall(run, names, inputs, dynamic_shapes)

    def reference(arrays: list[Array]) -> list[Array]:
        with framework_errors("The model fails in ONNX Runtime", "Check the example inputs."):
            return call(*arrays)

    outputs = [TensorSpec.of(output) for output in reference(call.example)]
    with framework_errors(f"Cannot import {model}", "Export the model again, or compile it from its framework."):
        order = call.signature(outputs).input_names
        proto = _simplified(_with_shapes(proto, order, call.example, call.dimensions))
        checks = _guard_indices(proto.graph)
        weights = _make_inputs_of_weights(proto.graph)
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
        module = ir.Module.create(ir.Location.unknown(ir.Context()))
        onnx_importer.NodeImporter.define_function(
            onnx_importer.ModelInfo(proto).main_graph, module.operation
        ).import_all()
        set_arguments(module, range(len(order)), dict(enumerate(weights, start=len(order))))
    signature = call.signature(outputs, index_checks=tuple(checks), dimensions=tuple(call.dimensions))
    return Program(serialize(module), weights, signature, call.example, reference)


def _session(model: str | bytes, optimized_path: str | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if optimized_path else levels.ORT_DISABLE_ALL
    options.optimized_model_filepath = optimized_path or ""
    # These fusions make ops that only ONNX Runtime has, or that hide a matmul's shape.
    unwanted = ["MatMulAddFusion", "GeluFusionL1", "LayerNormFusionL1"]
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=unwanted)


def _with_shapes(proto: Any, order: Sequence[str], example: Sequence[Array], dimensions: Sequence[Dimension]) -> Any:
    """With the inputs in the order of the call, and sized as in the example unless they are dynamic."""
    graph = proto.graph
    shapes: list[list[int | str]] = [list(array.shape) for array in example]
    for dimension in dimensions:
        for place, axis in dimension.places:
            shapes[place][axis] = dimension.name
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    del graph.input[:], graph.value_info[:]
    graph.input.extend(onnx.helper.make_tensor_value_info(n, types[n], s) for n, s in zip(order, shapes, strict=True))
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    graph.name, proto.ir_version = "main", max(proto.ir_version, 7)
    opset = next(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    return onnx.version_converter.convert_version(proto, _MIN_OPSET) if opset < _MIN_OPSET else proto


def _simplified(proto: Any) -> Any:
    """ONNX computes shapes with tensors. Folding those leaves shapes that the compiler can see."""
    with tempfile.TemporaryDirectory() as folder:
        _session(proto.SerializeToString(), f"{folder}/model.onnx")
        return onnx.shape_inference.infer_shapes(onnx.load(f"{folder}/model.onnx"), data_prop=True)


def _guard_indices(graph: Any) -> list[IndexCheck]:
    """Clamps the indices of lookups, which IREE would follow out of bounds, and returns them for calls to check."""
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    constants = set(shapes)
    types = {value.name: value.type for value in [*graph.input, *graph.value_info, *graph.output]}
    shapes |= {name: [size.dim_value for size in each.tensor_type.shape.dim] for name, each in types.items()}
    checks: list[IndexCheck] = []
    nodes: list[Any] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"shark_{len(nodes)}"], **attributes))
        return f"shark_{len(nodes) - 1}"

    def constant(value: object) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    for node in graph.node:
        if node.op_type in ("Gather", "GatherElements", "ScatterElements"):
            source, index = node.input[:2]
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            size = shapes[source][axis] if shapes.get(source) else 0
            # ONNX Runtime has run a fixed index on a fixed axis. The first and the last always exist.
            values = next((onnx.numpy_helper.to_array(t) for t in graph.initializer if t.name == index), None)
            if index not in constants or not (size or np.isin(cast(Array, values), (0, -1)).all()):
                returned = wide = add("Cast", index, to=onnx.TensorProto.INT64)
                limit = constant(size) if size else add("Gather", add("Shape", source), constant(axis))
                if not size:
                    flat = (add("Reshape", part, constant([-1])) for part in (wide, limit))
                    returned = add("Concat", *flat, axis=0)
                node.input[1] = add("Max", add("Min", wide, add("Sub", limit, constant(1))), add("Neg", limit))
                graph.output.append(onnx.helper.make_tensor_value_info(returned, onnx.TensorProto.INT64, None))
                name = f"{node.op_type} {node.name}".strip()
                checks.append(IndexCheck(TensorSpec((), "int64"), True, (size,) if size else (), name))
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)
    return checks


def _make_inputs_of_weights(graph: Any) -> dict[str, Array]:
    weights: dict[str, Array] = {}
    for tensor in list(graph.initializer):
        if np.prod(tensor.dims) >= _MIN_WEIGHT_SIZE:
            weights[f"w{len(weights)}"] = onnx.numpy_helper.to_array(tensor)
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    large = {value.name for value in graph.input}
    for number in reversed(range(len(graph.initializer))):
        if graph.initializer[number].name in large:
            del graph.initializer[number]
    return weights
