"""Reading models. Each frontend is a module whose `read` returns a Program."""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from shark.errors import ModelError
from shark.iree_utils import Compiler
from shark.program import Program
from shark.runtime.saved import SUFFIX


@dataclass(frozen=True)
class Frontend:
    suffixes: tuple[str, ...]
    modules: tuple[str, ...] = ()  # that define the base classes of its models
    marker: str | None = None  # a file that its folders hold
    extra: str | None = None  # of shark, which installs its framework
    aliases: tuple[str, ...] = ()  # SHARK's names for it


# By the name of the module.
FRONTENDS = {
    "torch": Frontend((".pt2",), ("torch.nn.modules",), extra="torch", aliases=("pytorch",)),
    "tensorflow": Frontend((".keras",), ("tensorflow", "keras"), "saved_model.pb", "tf", ("tf", "keras")),
    "onnx": Frontend((".onnx",), extra="onnx"),
    "mlir": Frontend((".mlir", ".mlirbc"), aliases=("linalg", "stablehlo", "mhlo")),
    "saved": Frontend((SUFFIX,)),
}
MODEL_FILES = "a SavedModel folder, or a file that ends in " + ", ".join(
    suffix for each in FRONTENDS.values() for suffix in each.suffixes
)
_ACCEPTED = f"shark takes a torch.nn.Module, a tf.Module, a tf.function, a Keras model, {MODEL_FILES}."


def frontend_of(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
            raise ModelError(f"There is no model at {str(path)[:200]}. {_ACCEPTED}")
        for name, each in FRONTENDS.items():
            if (
                path.suffix.lower() in each.suffixes
                if path.is_file()
                else each.marker and (path / each.marker).exists()
            ):
                return name
        raise ModelError(f"Cannot tell what kind of model {path} is. {_ACCEPTED}")
    for name, each in FRONTENDS.items():
        if any(f"{cls.__module__}.".startswith(f"{own}.") for cls in type(model).__mro__ for own in each.modules):
            return name
    raise ModelError(f"Cannot compile a {type(model).__name__}. {_ACCEPTED}")


def read_model(model: object, inputs: object, compiler: Compiler, dynamic_shapes: object = None) -> Program:
    name = frontend_of(model)
    if name == "tensorflow" and name not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # It reads this on import, and then keeps only warnings.
    try:
        frontend = importlib.import_module(f"shark.frontends.{name}")
    except ModuleNotFoundError as error:
        if not (extra := FRONTENDS[name].extra):
            raise
        raise ModelError(
            f"This model needs {error.name}, which is not installed. Install shark's `{extra}` extra."
        ) from error
    source = Path(model).expanduser() if isinstance(model, str | os.PathLike) else model
    program: Program = frontend.read(source, inputs, dynamic_shapes, compiler)
    return program
