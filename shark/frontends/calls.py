"""A model's call as a function from flat tensors to flat tensors, which is what tracers want."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shark.errors import InputError, ModelError, SharkError
from shark.frontends.dimensions import requested_dimensions
from shark.runtime.signature import Signature, as_arguments, by_name
from shark.runtime.tensors import Array, TensorSpec, to_numpy
from shark.runtime.transfers import DTYPES
from shark.runtime.tree import Tree

_LIBRARIES = {"torch", "tensorflow", "keras", "onnx", "onnxruntime", "iree"}
_OWN_FOLDER = Path(__file__).parent


class FlatCall:
    def __init__(
        self, function: Callable[..., Any], parameters: Sequence[str], inputs: object, dynamic_shapes: object
    ) -> None:
        if inputs is None:
            raise InputError("This model needs example inputs. Pass a tuple, or a dict of keyword inputs.")
        args, kwargs = as_arguments(inputs)
        self._function = function
        self._positional = len(args)
        self._parameters = tuple(parameters)
        self._arguments, tensors = Tree.flatten(by_name(parameters, args, kwargs))
        self._results = Tree("constant")
        self.example = [_example(*pair) for pair in zip(self._arguments.paths(""), tensors, strict=True)]
        self.dimensions = requested_dimensions(dynamic_shapes, self._arguments, self.example)

    def __call__(self, *tensors: Any) -> list[Any]:
        arguments = list(self._arguments.build(iter(tensors)).items())
        args = [value for _, value in arguments[: self._positional]]
        self._results, outputs = Tree.flatten(self._function(*args, **dict(arguments[self._positional :])))
        if not outputs:
            raise ModelError("The model returns no tensor, so there is nothing to compile. Return its result.")
        return outputs

    def signature(self, outputs: Iterable[TensorSpec], **rest: Any) -> Signature:
        """Valid once the call has been traced."""
        inputs = tuple(map(TensorSpec.of, self.example))
        signature = Signature(self._parameters, self._arguments, inputs, self._results, tuple(outputs), **rest)
        for name, spec in zip(signature.output_names, signature.outputs, strict=True):
            if spec.dtype not in DTYPES:
                raise ModelError(f"{name} has the type {spec.dtype}. Return one of {', '.join(DTYPES)}.")
        return signature


def _example(name: str, tensor: Any) -> Array:
    try:
        array = to_numpy(tensor)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a dense tensor with values: {error}") from error
    if array.dtype.name not in DTYPES:
        raise InputError(f"{name} has the type {array.dtype}. Convert it to one of {', '.join(DTYPES)}.")
    return array.astype(array.dtype.name, order="C")


def example_for(signature: Signature, inputs: object, dynamic_shapes: object) -> list[Array]:
    """For a file that fixes its own signature, example inputs are optional."""
    if dynamic_shapes is not None:
        raise InputError("This kind of file fixes its own shapes. Leave dynamic_shapes out.")
    if inputs is None:
        return [np.zeros(spec.shape, spec.numpy_dtype) for spec in signature.inputs]
    return signature.arrays(signature.tensors(*as_arguments(inputs)))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that can be given by position."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def user_line(frames: Iterable[tuple[str, int | None]]) -> tuple[str, int] | None:
    """The innermost frame that is the model's own code. `frames` go from the outermost inwards.

    It goes into saved models, so it leaves out the folder, which may name a person or a project.
    """
    found = None
    for file, line in frames:
        path = Path(file)
        if path.is_relative_to(_OWN_FOLDER):
            found = None  # What came before is the code that called shark.
        elif line and not _LIBRARIES & set(path.parts) and path.is_file() and path.name != "contextlib.py":
            found = (path.name, line)
    return found


def at(place: tuple[str, int] | None) -> str:
    return f" at {place[0]}:{place[1]}" if place else ""


@contextmanager
def framework_errors(what: str, cure: str) -> Iterator[None]:
    """Frameworks raise errors of every class, so all are caught, and the model's line is found."""
    try:
        yield
    except SharkError:
        raise
    except Exception as error:
        frames = ((frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__))
        summary = "\n".join(line[:400] for line in str(error).strip().splitlines()[:12])
        raise ModelError(f"{what}{at(user_line(frames))}: {type(error).__name__}: {summary}\n{cure}") from error
