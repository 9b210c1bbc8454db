"""Tensors of any framework as NumPy arrays, and back.

A framework's tensor can exist only once that framework is loaded, so nothing here imports one.
"""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
_NUMPY_TYPES = (np.ndarray, np.generic)
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(array: Array) -> "TensorSpec":
        return TensorSpec(array.shape, array.dtype.name)

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def framework_of(value: object) -> str | None:
    """'numpy', 'torch' or 'tensorflow', or None for what is not a tensor."""
    if isinstance(value, _NUMPY_TYPES):
        return "numpy"
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch"
    if (tf := sys.modules.get("tensorflow")) and isinstance(value, tf.Tensor | tf.Variable):
        return "tensorflow"
    return None


def to_numpy(tensor: Any) -> Array:
    """Shares the tensor's memory where it can."""
    if type(tensor) is np.ndarray:
        return tensor
    array: Array
    if framework_of(tensor) != "torch":
        array = np.asarray(tensor)
    elif tensor.dtype == (torch := sys.modules["torch"]).bfloat16:
        array = tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    else:
        array = tensor.numpy(force=True)
    return array


def from_numpy(array: Array, framework: str) -> Any:
    if framework == "numpy":
        return array
    module = sys.modules[framework]
    if framework == "tensorflow":
        return module.convert_to_tensor(array)
    if array.dtype == _BFLOAT16:
        return module.from_numpy(array.view(np.int16)).view(module.bfloat16)
    return module.from_numpy(array)


def aligned_bytes(count: int) -> Array:
    """Zeroed memory on the 64-byte boundary that IREE's kernels assume and its runtime does not check."""
    memory = np.zeros(count + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + count]
