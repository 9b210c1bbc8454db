"""Writing a model where other processes can open it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shark.bench.subject import Subject
from shark.errors import SharkError
from shark.frontends import frontend_of, read_model
from shark.iree_utils import Compiler
from shark.precision.samples import read_samples
from shark.runtime.devices import Device
from shark.runtime.tensors import Array
from shark.targets import Target


def capture(
    model: object,
    inputs: object,
    device: Device,
    target: Target,
    folder: Path,
    dynamic_shapes: object = None,
    calibration_inputs: object = None,
) -> Subject:
    frontend = frontend_of(model)
    program = read_model(model, inputs, Compiler(target), dynamic_shapes)
    if program.signature.state or program.signature.written:
        raise SharkError("A model with state gives another answer on each call, so engines cannot be compared on it.")
    path = folder / "model"
    if frontend == "torch":
        _save_torch(program.flat_model, path)
    elif frontend == "tensorflow":
        _save_tensorflow(program.flat_model, program.example, path)
    else:
        assert isinstance(model, str | os.PathLike)
        path = Path(model).expanduser().resolve()
    expected = program.reference(program.example) if program.reference else None
    signature, axes = program.signature, [dict[int, str]() for _ in program.example]
    for dimension in signature.dimensions:
        for place, axis in dimension.places:
            axes[place][axis] = dimension.name
    samples = [program.example] if calibration_inputs is None else read_samples(program, signature, calibration_inputs)
    return Subject(
        frontend, path, program.example, signature.input_names, expected, device, target.arch, None, axes, samples
    )


def _save_torch(model: object, path: Path) -> None:
    import cloudpickle  # Unlike pickle, it carries classes that were defined in a notebook.
    import torch
    from torch.nn.utils import parametrize

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """A layer with a parametrization, such as weight norm, refuses to be pickled. It goes as a plain one."""
            if not (isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value)):
                return super().reducer_override(value)
            computed = {name: torch.nn.Parameter(getattr(value, name).detach()) for name in value.parametrizations}
            children = {name: child for name, child in value.named_children() if name != "parametrizations"}
            state = vars(value) | {"_parameters": value._parameters | computed, "_modules": children}
            return object.__new__, (parametrize.type_before_parametrizations(value),), state

    with path.open("wb") as stream:
        Pickler(stream).dump(model)


def _save_tensorflow(call: Callable[..., Any], example: list[Array], path: Path) -> None:
    tf = sys.modules["tensorflow"]
    module = tf.Module()
    specs = [tf.TensorSpec(array.shape, array.dtype) for array in example]
    module.forward = tf.function(lambda *tensors: call(*tensors), input_signature=specs, autograph=False)
    module.held = list(module.forward.get_concrete_function().variables)
    tf.saved_model.save(module, str(path))
