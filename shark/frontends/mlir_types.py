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


def _shape_and_element(tensor_type: ir.Type) -> tuple[list[int], str]:
    if isinstance(tensor_type, ir.RankedTensorType):
        return tensor_type.shape, str(tensor_type.element_type)
    # The bindings have no classes for the torch dialect's types.
    parts = re.fullmatch(r"!torch\.vtensor<\[([\d,?]*)\],(.+)>", str(tensor_type))
    return ([-1 if size == "?" else int(size) for size in parts[1].split(",") if size], parts[2]) if parts else ([], "")


def builtin_type(torch_type: ir.Type) -> ir.Type:
    shape, element = _shape_and_element(torch_type)
    return ir.RankedTensorType.get(shape, ir.Type.parse(re.sub(r"^[su]i", "i", element)))


def tensor_spec(tensor_type: ir.Type, what: str) -> TensorSpec:
    """`what` names the value in an error."""
    shape, element = _shape_and_element(tensor_type)
    if element not in _DTYPES:
        raise ModelError(f"{what} has the type {tensor_type}. Use a ranked tensor of numbers or booleans.")
    if any(size < 0 for size in shape):
        raise ModelError(f"{what} has the type {tensor_type}, whose size is not fixed. Give it a static shape.")
    return TensorSpec(tuple(shape), _DTYPES[element])
