"""Reading models. Each frontend is a module whose `read` returns a Program."""

import importlib
import os
import sys
from pathlib import Path

from shark.errors import ModelError
from shark.iree_utils import Compiler
from shark.program import Program

_SUFFIXES = {
    ".mlir": "mlir",
    ".mlirbc": "mlir",
    ".keras": "tensorflow",
    ".pt2": "torch",
    ".onnx": "onnx",
    ".shark": "saved",
}
_EXTRAS = {"torch": "torch", "tensorflow": "tf", "onnx": "onnx"}
_ACCEPTED = (
    "shark takes a torch.nn.Module, a tf.Module, a tf.function, a Keras model, "
    f"a SavedModel folder, or a file that ends in {', '.join(_SUFFIXES)}."
)


def frontend_of(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
            raise ModelError(f"There is no model at {str(path)[:200]}. {_ACCEPTED}")
        if (path / "saved_model.pb").exists():
            return "tensorflow"
        if path.is_file() and path.suffix.lower() in _SUFFIXES:
            return _SUFFIXES[path.suffix.lower()]
        raise ModelError(f"Cannot tell what kind of model {path} is. {_ACCEPTED}")
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        return "torch"
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if packages & {"tensorflow", "keras"}:
        return "tensorflow"
    raise ModelError(f"Cannot compile a {type(model).__name__}. {_ACCEPTED}")


def read_model(model: object, inputs: object, compiler: Compiler, dynamic_shapes: object = None) -> Program:
    name = frontend_of(model)
    if name == "tensorflow" and name not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # It reads this on import, and then keeps only warnings.
    try:
        frontend = importlib.import_module(f"shark.frontends.{name}")
    except ModuleNotFoundError as error:
        if name not in _EXTRAS:
            raise
        raise ModelError(
            f"This model needs {error.name}, which is not installed. Install shark's `{_EXTRAS[name]}` extra."
        ) from error
    source = Path(model).expanduser() if isinstance(model, str | os.PathLike) else model
    program: Program = frontend.read(source, inputs, dynamic_shapes, compiler)
    return program
