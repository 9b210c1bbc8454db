"""The user's `dynamic_shapes`, as dimensions of the flat inputs."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shark.errors import InputError
from shark.runtime.signature import Dimension, as_arguments
from shark.runtime.tensors import Array
from shark.runtime.tree import Tree

_CURE = 'Lay it out like the inputs, as in ({0: "batch", 1: "seq"}, None).'


def requested_dimensions(dynamic_shapes: object, arguments: Tree, example: Sequence[Array]) -> list[Dimension]:
    if dynamic_shapes is None:
        return []
    if not isinstance(dynamic_shapes, Mapping | tuple | list):
        raise InputError(f"dynamic_shapes is a {type(dynamic_shapes).__name__}. {_CURE}")
    if _is_axes(dynamic_shapes) and len(arguments.children) == 1:
        dynamic_shapes = (dynamic_shapes,)
    args, kwargs = as_arguments(dynamic_shapes)
    named = {**dict(zip(arguments.children, args, strict=False)), **kwargs}
    if len(args) > len(arguments.children) or not named.keys() <= arguments.children.keys():
        raise InputError(f"dynamic_shapes does not fit the inputs {list(arguments.children)}. {_CURE}")
    found: dict[str, Dimension] = {}
    for place, (name, axes) in enumerate(zip(arguments.paths(""), _per_tensor(arguments, named), strict=True)):
        shape = example[place].shape
        for axis, label in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise InputError(f"dynamic_shapes names axis {axis} of {name}, which has {len(shape)}. Correct it.")
            if new := _dimension(label, f"{name}.shape[{axis}]", (place, axis % len(shape))):
                old = found.setdefault(new.name, dataclasses.replace(new, places=()))
                found[new.name] = dataclasses.replace(old, places=old.places + new.places)
    for dimension in found.values():
        sizes = sorted({example[place].shape[axis] for place, axis in dimension.places})
        if len(sizes) > 1 or not dimension.low <= sizes[0] <= (dimension.high or sizes[0]):
            raise InputError(
                f"The example inputs give {dimension.name} the size {' and '.join(map(str, sizes))}. "
                f"It needs one size, from {dimension.low}{f' to {dimension.high}' if dimension.high else ' up'}."
            )
    return list(found.values())


def resized(example: Sequence[Array], dimensions: Sequence[Dimension], sizes: Mapping[str, int]) -> list[Array]:
    """The example, cut or repeated along the dimensions in `sizes`."""
    arrays, sizes = list(example), dict(sizes)
    current = {d.name: example[d.places[0][0]].shape[d.places[0][1]] for d in dimensions}
    for dimension in dimensions:
        if dimension.terms:
            sizes[dimension.name] = dimension.offset + sum(
                (current | sizes)[name] * factor for name, factor in dimension.terms
            )
        for place, axis in dimension.places if dimension.name in sizes else ():
            arrays[place] = arrays[place].take(range(sizes[dimension.name]), axis, mode="wrap")
    return arrays


def _is_axes(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(type(key) is int for key in value)


def _per_tensor(tree: Tree, layout: Any) -> Iterator[Mapping[int, object]]:
    """Axes that are given for a container, such as a cache, apply to each tensor in it."""
    if layout is None or layout == {} or _is_axes(layout):
        yield from [layout or {}] * len(tree.paths(""))
    elif not isinstance(layout, Mapping | tuple | list):
        raise InputError(f"dynamic_shapes has {layout!r} where a dict of axes belongs. {_CURE}")
    elif tree.kind == "tensor" and not isinstance(layout, Mapping):
        yield dict(enumerate(layout))
    else:
        parts = layout if isinstance(layout, Mapping) else dict(enumerate(layout))
        if not parts.keys() <= tree.children.keys():
            raise InputError(f"dynamic_shapes has the keys {list(parts)} where the inputs do not. {_CURE}")
        for key, child in tree.children.items():
            yield from _per_tensor(child, parts.get(key))


def _dimension(label: Any, own_name: str, place: tuple[int, int]) -> Dimension | None:
    """A label is a name, or one of torch.export's Dim objects."""
    if isinstance(label, str):
        return Dimension(label, (place,))
    hint = getattr(getattr(label, "type", None), "name", None)
    if label is None or type(label) is int or hint == "STATIC":
        return None
    if not (hasattr(label, "min") and hasattr(label, "max")):
        raise InputError(f"dynamic_shapes has {label!r} for {own_name}. Use a name, a torch.export.Dim, or None.")
    high = label.max if isinstance(label.max, int) and label.max < sys.maxsize - 1 else None
    return Dimension(own_name if hint else label.__name__, (place,), max(1, int(label.min or 1)), high)
