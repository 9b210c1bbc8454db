"""TensorFlow and Keras models, through the StableHLO that XLA makes of them."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from shark.errors import InputError, ModelError
from shark.frontends import stablehlo
from shark.frontends.calls import FlatCall, at, framework_errors, parameter_names, user_line
from shark.frontends.functions import results_of, set_arguments, set_results
from shark.frontends.mlir_types import tensor_spec
from shark.iree_utils import Compiler, serialize
from shark.program import Program
from shark.runtime.signature import as_arguments
from shark.runtime.tensors import Array, TensorSpec, to_numpy

_CHECK_INPUTS = "Check that the model runs on these inputs under tf.function(jit_compile=True)."
_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial", "Stateful", "Rng", "ParameterizedTruncatedNormal")
_STARTING = threading.Lock()


def read(model: Any, inputs: object, dynamic_shapes: object, compiler: Compiler) -> Program:
    if isinstance(model, Path):
        with framework_errors(f"Cannot load {model}", "Save it again with this version of TensorFlow."):
            model = tf.saved_model.load(str(model)) if model.is_dir() else tf.keras.models.load_model(model)
    with _STARTING:
        _start_xla()
    call = FlatCall(*_entry_point(model, inputs), inputs, dynamic_shapes)
    names: dict[object, str] = {}  # Each variable keeps its name in every trace.

    def trace(example: Sequence[Array], model: Any = model) -> Program:
        # The default argument keeps a loaded model, and so its variables, alive.
        return _trace(call, list(example), names)

    program = trace(call.example)
    if not call.dimensions:
        return program
    if program.signature.state:
        raise ModelError("A TensorFlow model that assigns to variables cannot have dynamic_shapes. Leave them out.")
    return dataclasses.replace(program, specialize=trace, dimensions=tuple(call.dimensions))


@functools.cache
def _start_xla() -> None:
    """XLA announces its first use on standard error, and its log level is fixed once TensorFlow is imported."""
    # This op is lowered through MLIR, which has an announcement of its own.
    first = tf.function(lambda x: tf.abs(x), jit_compile=True, autograph=False)
    with Path(os.devnull).open("wb") as sink:
        stderr = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            first.experimental_get_compiler_ir(tf.TensorSpec([]))(stage="stablehlo")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _trace(call: FlatCall, example: list[Array], names: dict[object, str]) -> Program:
    specs = [tf.TensorSpec(array.shape, array.dtype) for array in example]
    with framework_errors("TensorFlow could not trace the model", _CHECK_INPUTS):
        function = tf.function(lambda *tensors: call(*tensors), jit_compile=True, autograph=False)
        concrete = function.get_concrete_function(*specs)
        lines = _user_lines(concrete.graph)
        text = function.experimental_get_compiler_ir(*specs)(stage="stablehlo")
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captured = dict(enumerate((variables.get(id(each), each) for each in concrete.captured_inputs), start=len(specs)))
    places = {place: names.setdefault(source.ref(), f"w{len(names)}") for place, source in captured.items()}
    module = stablehlo.parse_xla(text, lines)
    # XLA returns the new values of variables after the outputs.
    results, count, assigned = results_of(module), len(concrete.structured_outputs), stablehlo.assigned_arguments(text)
    if len(results) != count + len(assigned):
        raise ModelError("Cannot tell which variables the model assigns to. Return the new values instead.")
    outputs = [
        TensorSpec(tensor_spec(result.type, "The model's output").shape, output.dtype.name)
        for result, output in zip(results, concrete.structured_outputs, strict=False)
    ]
    set_results(module, [*results[count:], *results[:count]])
    set_arguments(module, [*assigned, *range(len(specs))], {p: name for p, name in places.items() if p not in assigned})
    checks = stablehlo.return_gather_indices(module)
    weights = {places[place]: _values(tf.convert_to_tensor(source)) for place, source in captured.items()}

    def reference(arrays: list[Array]) -> list[Array]:
        before = [captured[place].numpy() for place in assigned]
        try:
            with framework_errors("The model fails in TensorFlow", "Check the example inputs."):
                return [to_numpy(output) for output in call(*map(tf.convert_to_tensor, arrays))]
        finally:
            for place, value in zip(assigned, before, strict=True):
                captured[place].assign(value)

    state = tuple((places[place], TensorSpec.of(weights[places[place]])) for place in assigned)
    signature = call.signature(outputs, index_checks=tuple(checks), state=state)
    signature = dataclasses.replace(signature, inputs=tuple(map(TensorSpec.of, example)))
    return Program(serialize(module), weights, signature, example, reference, returns="tensorflow", flat_model=call)


def _values(tensor: Any) -> Array:
    """A view where TensorFlow offers one, because its own `numpy()` copies."""
    if tensor.dtype == tf.float32 and tensor.shape.num_elements():
        return np.asarray(memoryview(tensor))
    return to_numpy(tensor)


def _entry_point(model: Any, inputs: object) -> tuple[Callable[..., Any], list[str]]:
    """The function to trace, and the names of its positional parameters."""
    if isinstance(model, tf.keras.layers.Layer):
        return _keras_entry_point(model)
    for candidate in (getattr(model, "forward", None), getattr(model, "serve", None), model):
        if callable(candidate):
            return _function_entry_point(candidate, inputs)
    signatures = getattr(model, "signatures", {})
    if "serving_default" in signatures or len(signatures) == 1:
        name = "serving_default" if "serving_default" in signatures else next(iter(signatures))
        return _function_entry_point(signatures[name], inputs)
    raise ModelError("The model has no `forward`, `__call__` or default signature. Pass the tf.function itself.")


def _function_entry_point(function: Any, inputs: object) -> tuple[Callable[..., Any], list[str]]:
    positional, keywords = getattr(function, "structured_input_signature", None) or ((), {})
    if positional or not keywords:
        return function, parameter_names(function)
    # A SavedModel's signature has names and no order.
    if len(keywords) > 1 and as_arguments(inputs)[0]:
        raise InputError(f"This signature takes its inputs by name. Pass a dict with {', '.join(keywords)}.")
    names = list(keywords)[:1] if len(keywords) == 1 else []
    return lambda *args, **kwargs: function(**dict(zip(names, args, strict=False)), **kwargs), names


def _keras_entry_point(model: Any) -> tuple[Callable[..., Any], list[str]]:
    expected = getattr(model, "input", None) if isinstance(model, tf.keras.Model) else None
    if expected is None:
        return model, parameter_names(model.call)
    # A functional model takes all its inputs as one argument.
    names = list(expected) if isinstance(expected, dict) else [x.name for x in tf.nest.flatten(expected)]

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], dict | list | tuple):
            return model(args[0], **kwargs)
        given = [*args, *(kwargs.pop(name) for name in names[len(args) :] if name in kwargs)]
        if len(given) != len(names):
            raise InputError(f"The model takes {len(names)} inputs ({', '.join(names)}), not {len(given)}.")
        if isinstance(expected, dict):
            return model(dict(zip(names, given, strict=True)), **kwargs)
        return model(tf.nest.pack_sequence_as(expected, given), **kwargs)

    return call, names


def _user_lines(graph: Any) -> dict[str, tuple[str, int]]:
    """The model's own line for each op, by its name. Refuses random ops, whose seed XLA would fix."""
    lines: dict[str, tuple[str, int]] = {}
    pending, seen = [graph], set()
    while pending:
        graph = pending.pop()
        for op in graph.get_operations():
            place = user_line((frame.filename, frame.lineno) for frame in op.traceback or ())
            if op.type.startswith(_RANDOM_OPS) and op.type != "StatefulPartitionedCall":
                raise ModelError(
                    f"The model draws random numbers ({op.type}{at(place)}). "
                    "Call it with training=False, or pass the random values as an input."
                )
            if place:
                lines.setdefault(op.name, place)
        for name, function in graph._functions.items():
            if name not in seen and function.graph is not None:
                seen.add(name)
                pending.append(function.graph)
    return lines
