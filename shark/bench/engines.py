"""The table of engines. A new one is one more entry.

`build` runs in one process and leaves a file. `load` runs in another, whose memory is only what serving needs.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from shark.bench.subject import Subject
from shark.runtime.saved import Source, read_model, write_model
from shark.runtime.tensors import from_numpy
from shark.targets import TARGETS
from shark.verify import allowed_error

Call = Callable[[], Sequence[Any]]
_ANY_ERROR = 1.0  # A peer that lowers precision promises none, so its error is only reported.


@dataclass(frozen=True)
class Built:
    binary_bytes: int | None = None
    dispatches: int | None = None
    allowed_error: float = 0.0  # beyond rounding in the model's own precision


@dataclass(frozen=True)
class Engine:
    load: Callable[[Subject, Path], Call]
    build: Callable[[Subject, Path], Built] | None = None
    package: str | None = None  # that must be installed
    frontends: tuple[str, ...] | None = None  # None for all
    devices: tuple[str, ...] = tuple(TARGETS)
    needs_config: bool = False
    is_default: bool = True  # Those that lower precision run only when they are named.

    def applies(self, frontend: str, device: str, has_config: bool) -> bool:
        is_installed = self.package is None or importlib.util.find_spec(self.package) is not None
        suits = (self.frontends is None or frontend in self.frontends) and device in self.devices
        return is_installed and suits and (has_config or not self.needs_config)


def _build_shark(subject: Subject, path: Path, kind: str) -> Built:
    from shark import pipeline
    from shark.frontends import read_model as read
    from shark.iree_utils import Compiler
    from shark.runner import checked_config

    compiler = Compiler(subject.device.target(subject.target))
    model = subject.torch_module() if subject.frontend == "torch" else subject.path
    axes = subject.laid_out(subject.dynamic_axes) if any(subject.dynamic_axes) else None
    program = read(model, subject.laid_out(subject.inputs), compiler, axes)
    linalg = pipeline.lower(program, compiler)
    if kind == "stock":
        planned = pipeline.unplanned(linalg, program)
    else:
        config = checked_config(subject.config if kind == "tuned" else None, compiler.target)
        planned = pipeline.plan(linalg, program, config, compiler.target, subject.device.threads)
    executable = pipeline.build(planned, program, compiler)
    write_model(path, executable, Source(b"", None))
    return Built(len(executable.binary), len(executable.dispatches), allowed_error(executable.dispatches))


def _load_shark(subject: Subject, path: Path) -> Call:
    from shark.runtime.compiled_model import CompiledModel
    from shark.runtime.tree import Tree

    executable, source = read_model(path)
    runner = CompiledModel(executable, source, subject.device)
    inputs = executable.signature.arguments.build(iter(subject.inputs))
    return lambda: Tree.flatten(runner.forward(inputs))[1]


def _load_framework(subject: Subject, path: Path, compiles: bool = False) -> Call:
    if subject.frontend == "tensorflow":
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(subject.device.threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        with tf.device("/CPU:0" if subject.device.kind == "cpu" else f"/GPU:{subject.device.index}"):
            function = subject.tf_function()
        return lambda: [output.numpy() for output in function(*subject.inputs)]
    import torch

    torch.set_num_threads(subject.device.threads)
    torch.set_grad_enabled(False)
    place = str(subject.device)
    model = subject.torch_module().to(place)
    # Freezing lets the compiler pack the weights, as the other engines do.
    model = torch.compile(model, options={"freezing": True}) if compiles else model
    tensors = [from_numpy(array, "torch") for array in subject.inputs]
    return lambda: [output.cpu() for output in model(*(tensor.to(place) for tensor in tensors))]


def _export_onnx(subject: Subject, path: Path) -> Built:
    if subject.frontend == "torch":
        import torch

        tensors = tuple(from_numpy(array, "torch") for array in subject.inputs)
        torch.onnx.export(subject.torch_module(), tensors, str(path), input_names=subject.names, dynamo=False)
    return Built()


def _quantize_onnx(subject: Subject, path: Path) -> Built:
    from onnxruntime import quantization

    _export_onnx(subject, wide := path.with_suffix(".onnx"))
    source = wide if subject.frontend == "torch" else subject.path
    # Without VNNI, its full range of weights saturates.
    halved = "vnni" not in getattr(subject.device.target(), "dots", ())
    quantization.quantize_dynamic(source, path, ["MatMul", "Gemm"], per_channel=True, reduce_range=halved)
    return Built(allowed_error=_ANY_ERROR)


def _load_onnx_runtime(subject: Subject, path: Path) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = subject.device.threads
    file = path if path.exists() else subject.path
    session = onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])
    used = {each.name for each in session.get_inputs()}
    feed = {name: array for name, array in zip(subject.names, subject.inputs, strict=True) if name in used}
    return lambda: session.run(None, feed)


def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then uses a stub that sends nothing.
    return importlib.import_module("openvino")


def _convert_openvino(subject: Subject, path: Path, precision: str = "f32") -> Built:
    """With static shapes, which OpenVINO runs fastest."""
    openvino, shapes = _openvino(), [array.shape for array in subject.inputs]
    if subject.frontend == "torch":
        tensors = tuple(from_numpy(array, "torch") for array in subject.inputs)
        converted = openvino.convert_model(subject.torch_module(), example_input=tensors, input=shapes)
    elif subject.frontend == "tensorflow":
        function = subject.tf_function()
        converted = openvino.convert_model(function.get_concrete_function())
    else:
        converted = openvino.convert_model(subject.path, input=dict(zip(subject.names, shapes, strict=True)))
    if precision == "int8":
        import nncf

        # Its setting for transformers smooths outliers, and leaves alone the ops that int8 would harm.
        is_transformer = any(
            "Softmax" in op.get_type_name() or "Attention" in op.get_type_name() for op in converted.get_ops()
        )
        samples = nncf.Dataset([subject.laid_out(arrays) for arrays in subject.samples])
        converted = nncf.quantize(converted, samples, model_type=nncf.ModelType.TRANSFORMER if is_transformer else None)
    openvino.save_model(converted, path.with_suffix(".xml"), compress_to_fp16=False)
    return Built(allowed_error=_ANY_ERROR * (precision != "f32"))


def _load_openvino(subject: Subject, path: Path, precision: str = "f32") -> Call:
    # Left alone, it would compute in bf16 on a CPU that has it.
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    compiled = (
        _openvino()
        .Core()
        .compile_model(path.with_suffix(".xml"), "CPU", settings | {"INFERENCE_NUM_THREADS": subject.device.threads})
    )
    request = compiled.create_infer_request()
    inputs = subject.laid_out(subject.inputs)
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


_ONNX_RUNTIME = Engine(_load_onnx_runtime, _export_onnx, "onnxruntime", ("torch", "onnx"), ("cpu",))
_OPENVINO = Engine(_load_openvino, _convert_openvino, "openvino", ("torch", "tensorflow", "onnx"), ("cpu",))

ENGINES = {
    "framework": Engine(_load_framework, frontends=("torch", "tensorflow"), devices=("cpu", "cuda")),
    "stock IREE": Engine(_load_shark, partial(_build_shark, kind="stock")),
    "untuned": Engine(_load_shark, partial(_build_shark, kind="untuned")),
    "tuned": Engine(_load_shark, partial(_build_shark, kind="tuned"), needs_config=True),
    "torch.compile": Engine(partial(_load_framework, compiles=True), frontends=("torch",), devices=("cpu", "cuda")),
    "ONNX Runtime": _ONNX_RUNTIME,
    "OpenVINO": _OPENVINO,
    "ONNX Runtime int8": replace(_ONNX_RUNTIME, build=_quantize_onnx, is_default=False),
    "OpenVINO bf16": replace(
        _OPENVINO,
        load=partial(_load_openvino, precision="bf16"),
        build=partial(_convert_openvino, precision="bf16"),
        is_default=False,
    ),
    "OpenVINO int8": replace(
        _OPENVINO, build=partial(_convert_openvino, precision="int8"), package="nncf", is_default=False
    ),
}
