"""A model and its inputs in a form that another process can open, with flat tensors in and out."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shark.runtime.devices import Device
from shark.runtime.tensors import Array


@dataclass(frozen=True)
class Subject:
    frontend: str
    path: Path  # a pickled module, a SavedModel, or the user's own file
    inputs: list[Array]
    names: list[str]  # of the inputs
    expected: list[Array] | None  # None for a file that has no framework
    device: Device
    target: str
    config: Path | None
    dynamic_axes: list[dict[int, str]]  # of each input, for shark's engines
    samples: list[list[Array]]  # for engines that calibrate

    def torch_module(self) -> Any:
        return pickle.loads(self.path.read_bytes())

    def tf_function(self) -> Any:
        import tensorflow as tf

        loaded = tf.saved_model.load(str(self.path))
        loaded.forward.keeps_variables_alive = loaded
        return loaded.forward

    def laid_out(self, values: Sequence[Any]) -> Any:
        """One value for each input, as the model's file takes them."""
        return dict(zip(self.names, values, strict=True)) if self.frontend == "onnx" else tuple(values)
