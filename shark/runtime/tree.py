"""The nesting of a model's inputs or outputs, apart from the tensors in it."""

import dataclasses
import enum
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shark.errors import InputError
from shark.runtime.tensors import framework_of

MAX_DEPTH = 32

Kind = Literal["tensor", "constant", "sequence", "mapping", "object"]
_NEVER_OPENED = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


class Fields(dict[str, Any]):
    """Stands in for a framework's output class in a loaded model. It reads by name, attribute or place."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else object.__getattribute__(self, name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@dataclass(frozen=True, eq=False)
class Described:
    """Stands in for a constant that a saved model holds only as text."""

    text: str

    def __eq__(self, other: object) -> bool:
        return repr(other) == self.text

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Tree:
    kind: Kind
    children: dict[Any, "Tree"] = dataclasses.field(default_factory=dict)
    value: Any = None  # a constant itself, or a container's class

    @staticmethod
    def flatten(value: object) -> tuple["Tree", list[Any]]:
        tensors: list[Any] = []
        return _flatten(value, tensors, 0), tensors

    def build(self, tensors: Iterator[Any]) -> Any:
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return self.value
        items = {key: child.build(tensors) for key, child in self.children.items()}
        container = self.value
        if self.kind == "sequence":
            return container(*items.values()) if hasattr(container, "_fields") else container([*items.values()])
        if self.kind == "mapping":
            return container(**items) if container is not dict else items
        instance = container.__new__(container)
        vars(instance).update(items)
        return instance

    def paths(self, prefix: str) -> list[str]:
        """A name for each tensor, such as `masks[0]`."""
        if self.kind == "tensor":
            return [prefix]
        return [path for key, child in self.children.items() for path in child.paths(self._step(prefix, key))]

    def collect(self, value: object, path: str, tensors: list[Any], problems: list[str]) -> None:
        """Appends the tensors of `value` in this tree's order, or how its nesting differs."""
        kind, items = _open(value)
        if self.kind == "tensor" and kind == "tensor":
            tensors.append(value)
        elif self.kind == "constant":
            if kind == "tensor" or not (value is self.value or self.value == value):
                problems.append(f"{path}: expected {self.value!r}, which is compiled in, got {_brief(value)}")
        elif (kind != self.kind and {kind, self.kind} != {"mapping", "object"}) or items.keys() != self.children.keys():
            problems.append(f"{path}: expected {_outline(self.kind, self.children)}, got {_brief(value)}")
        else:
            for key, child in self.children.items():
                child.collect(items[key], self._step(path, key), tensors, problems)

    def _step(self, path: str, key: object) -> str:
        return f"{path}[{key}]" if self.kind == "sequence" else f"{path}.{key}".lstrip(".")


def _open(value: Any) -> tuple[Kind, Mapping[Any, Any]]:
    if framework_of(value):
        return "tensor", {}
    if isinstance(value, tuple | list):
        return "sequence", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "mapping", value
    if hasattr(value, "__dict__") and not isinstance(value, _NEVER_OPENED):
        return "object", vars(value)
    return "constant", {}


def _flatten(value: Any, tensors: list[Any], depth: int) -> Tree:
    if depth > MAX_DEPTH:
        raise InputError(f"Inputs and outputs may be nested {MAX_DEPTH} deep at most. Pass flatter ones.")
    kind, items = _open(value)
    if kind == "tensor":
        tensors.append(value)
        return Tree(kind)
    before = len(tensors)
    children = {key: _flatten(item, tensors, depth + 1) for key, item in items.items()}
    if kind == "constant" or (kind == "object" and len(tensors) == before):
        return Tree("constant", value=value)
    is_plain_mapping = kind == "mapping" and not (dataclasses.is_dataclass(value) or type(value) is Fields)
    return Tree(kind, children, dict if is_plain_mapping else type(value))


def _outline(kind: Kind, items: Mapping[Any, Any]) -> str:
    if kind == "tensor":
        return "a tensor"
    return f"a sequence of {len(items)}" if kind == "sequence" else f"the fields {list(items)}"


def _brief(value: object) -> str:
    kind, items = _open(value)
    return repr(value)[:80] if kind == "constant" else _outline(kind, items)
