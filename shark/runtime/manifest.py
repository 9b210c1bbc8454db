"""An executable's description as JSON, for saved models and bundles. Nothing is pickled."""

import collections
import dataclasses
from typing import Any

from shark.errors import DeviceError
from shark.runtime.dispatches import Dispatch, Dispatches
from shark.runtime.executable import Executable
from shark.runtime.packing import Matrices, Packing
from shark.runtime.signature import Dimension, IndexCheck, Signature
from shark.runtime.tensors import Array, TensorSpec
from shark.runtime.tree import Described, Fields, Tree
from shark.runtime.weights import Weights
from shark.targets import TARGETS

Json = dict[str, Any]


def describe(executable: Executable) -> Json:
    """All but the binary and the weights' memory."""
    return {
        "entry_point": executable.entry_point,
        "target": {"device": executable.target.device, "arch": executable.target.arch},
        "signature": _plain(executable.signature),
        "weights": executable.weights.spans,
        "packings": _plain(executable.weights.packings),
        "dispatches": _plain(executable.dispatches),
        "cuda_graphs": executable.cuda_graphs,
    }


def restore(description: Json, binary: bytes, memory: Array) -> Executable:
    signature, target = _tuples(description["signature"]), description["target"]
    if target["arch"] not in TARGETS.get(target["device"], {}):
        raise DeviceError(f"This shark does not know the target {target['arch']} of {target['device']}. Upgrade it.")
    packings = {
        name: Packing(**{**packing, "parts": tuple(Matrices(**part) for part in packing["parts"])})
        for name, packing in _tuples(description["packings"]).items()
    }
    return Executable(
        binary,
        description["entry_point"],
        Weights(memory, _tuples(description["weights"]), packings),
        Signature(
            **{
                **signature,
                "arguments": _tree(signature["arguments"]),
                "results": _tree(signature["results"]),
                "dimensions": tuple(Dimension(**dimension) for dimension in signature["dimensions"]),
                "state": tuple((name, TensorSpec(**spec)) for name, spec in signature["state"]),
                "inputs": tuple(TensorSpec(**spec) for spec in signature["inputs"]),
                "outputs": tuple(TensorSpec(**spec) for spec in signature["outputs"]),
                "index_checks": tuple(
                    IndexCheck(**{**c, "spec": TensorSpec(**c["spec"])}) for c in signature["index_checks"]
                ),
            }
        ),
        TARGETS[target["device"]][target["arch"]],
        Dispatches(Dispatch(**row) for row in _tuples(description["dispatches"])),
        description.get("cuda_graphs", False),
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Tree):
        return _describe_tree(value)
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _describe_tree(tree: Tree) -> Json:
    if tree.kind == "constant":
        is_json = tree.value is None or type(tree.value) in (bool, int, float, str)
        return (
            {"kind": "constant", "value": tree.value} if is_json else {"kind": "described", "value": repr(tree.value)}
        )
    kind: str = tree.kind
    keys = [key if isinstance(key, int | str) else str(key) for key in tree.children]
    if tree.kind == "sequence":
        keys = list(getattr(tree.value, "_fields", keys))
        kind = "namedtuple" if hasattr(tree.value, "_fields") else "list" if issubclass(tree.value, list) else "tuple"
    elif tree.kind != "tensor":
        kind = "dict" if tree.value is dict else "fields"
    return {"kind": kind, "keys": keys, "children": [_describe_tree(child) for child in tree.children.values()]}


def _tree(description: Json) -> Tree:
    """The framework's own classes may be absent, so plain ones that read the same way stand in."""
    kind = description["kind"]
    if kind in ("constant", "described"):
        return Tree("constant", value=description["value"] if kind == "constant" else Described(description["value"]))
    keys, children = description["keys"], [_tree(child) for child in description["children"]]
    if kind in ("dict", "fields"):
        return Tree("mapping", dict(zip(keys, children, strict=True)), dict if kind == "dict" else Fields)
    if kind == "namedtuple":
        return Tree("sequence", dict(enumerate(children)), collections.namedtuple("Outputs", keys, rename=True))
    return (
        Tree("tensor")
        if kind == "tensor"
        else Tree("sequence", dict(enumerate(children)), {"list": list, "tuple": tuple}[kind])
    )
