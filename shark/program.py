"""What every frontend returns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from shark.iree_utils import operations
from shark.runtime.signature import Dimension, Signature
from shark.runtime.tensors import Array
from shark.runtime.weights import SCOPE


@dataclass(frozen=True)
class Program:
    ir: bytes
    weights: dict[str, Array]  # These may share the model's memory. Compiling takes the snapshot.
    signature: Signature
    example: list[Array]
    reference: Callable[[list[Array]], list[Array]] | None = None  # runs the model in its framework
    returns: str = "numpy"  # the kind of tensor that the model gives for NumPy inputs
    flat_model: Any = None  # the framework's own model, with flat tensors in and out
    entry_point: str = "main"
    is_partial: bool = False  # A config may have entries for more than this program.
    # For a frontend with only static shapes: the dynamic dimensions, and the program for inputs of other sizes.
    dimensions: tuple[Dimension, ...] = ()
    specialize: Callable[[Sequence[Array]], "Program"] | None = None
    config: str | None = None  # the JSON that a saved model was built with
    is_rounded: bool = False  # A saved model may hold weights only in a narrow format.


def load_weight(module: ir.Module, name: str, tensor_type: ir.Type, declare: bool = True) -> ir.Value:
    """Loads the weight `name`, at the current insertion point. Weights stay out of the IR."""
    if declare:
        parameter = f'#flow.parameter.named<"{SCOPE}"::"{name}"> : {tensor_type}'
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get("private"),
            "type": ir.TypeAttr.get(tensor_type),
            "initial_value": ir.Attribute.parse(parameter),
        }
        ir.Operation.create("util.global", attributes=attributes, ip=ir.InsertionPoint.at_block_begin(module.body))
    load = {"global": ir.FlatSymbolRefAttr.get(name), "is_immutable": ir.UnitAttr.get()}
    return ir.Operation.create("util.global.load", results=[tensor_type], attributes=load).result


def weight_names(module: ir.Module) -> dict[str, str]:
    """The weight that each read-only global holds."""
    names = {}
    for variable in operations(module, "util.global"):
        attributes = variable.attributes
        if "initial_value" in attributes and "is_mutable" not in attributes:
            # The bindings have no class for a named parameter.
            found = re.match(rf'#\w+\.parameter\.named<"{SCOPE}"::"([^"]+)"', str(attributes["initial_value"]))
            if found:
                names[attributes["sym_name"].value] = found[1]
    return names
