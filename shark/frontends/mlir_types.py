"""MLIR's tensor types as shapes and NumPy types."""

import re

from iree.compiler import ir

from shark.errors import ModelError
from shark.runtime.tensors import TensorSpec

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def tensor_spec(tensor_type: ir.Type, what: str) -> TensorSpec:
    """`what` names the value in an error."""
    shape: list[int] = []
    element = ""
    if isinstance(tensor_type, ir.RankedTensorType):
        shape, element = tensor_type.shape, str(tensor_type.element_type)
    elif parts := re.fullmatch(r"!torch\.vtensor<\[([\d,?]*)\],(.+)>", str(tensor_type)):
        # The bindings have no classes for the torch dialect's types.
        shape, element = [-1 if size == "?" else int(size) for size in parts[1].split(",") if size], parts[2]
    if element not in _DTYPES:
        raise ModelError(f"{what} has the type {tensor_type}. Use a ranked tensor of numbers or booleans.")
    if any(size < 0 for size in shape):
        raise ModelError(f"{what} has the type {tensor_type}, whose size is not fixed. Give it a static shape.")
    return TensorSpec(tuple(shape), _DTYPES[element])
