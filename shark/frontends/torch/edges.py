"""Takes empty tensors and scalars out of a graph's ops. torch-mlir mishandles both."""

import operator
from typing import Any

import torch

from shark.frontends.torch.rules import aten, is_static

# These return their first argument if they have nothing to write into it.
_WRITES = {aten.index_put.default: 2, aten.slice_scatter.default: 1, aten.select_scatter.default: 1}


def insert(before: Any, target: Any, *arguments: Any, **keywords: Any) -> Any:
    """A new node, which has the source line of `before`."""
    values = torch.fx.map_arg(arguments, lambda each: each.meta["val"])
    mode = torch._guards.detect_fake_mode((before.meta.get("val"), values))
    with before.graph.inserting_before(before), mode:
        made = before.graph.call_function(target, arguments, keywords)
        made.meta = {key: before.meta[key] for key in ("stack_trace", "user_line", "from_node") if key in before.meta}
        made.meta["val"] = target(*values, **keywords)
    return made


def is_empty(value: Any) -> bool:
    return torch.is_tensor(value) and any(is_static(size) and size == 0 for size in value.shape)


def reads_nothing(node: Any) -> bool:
    """Whether an op has an empty operand."""
    return any(is_empty(each.meta.get("val")) for each in node.all_input_nodes)


def simplify(graph: Any) -> None:
    for node in list(graph.nodes):
        if node.op == "call_function" and (simpler := _without_empties(node) or _without_scalars(node)):
            node.replace_all_uses_with(simpler)
    graph.eliminate_dead_code()


def _without_empties(node: Any) -> Any:
    value = node.meta.get("val")
    if not torch.is_tensor(value):
        return None
    source = node.args[0] if node.target == operator.getitem else node
    operands = [each.meta.get("val") for each in source.all_input_nodes]
    if is_empty(value) and is_static(*value.shape):
        if value.is_complex():
            parts = insert(node, aten.empty.memory_format, [*value.shape, 2], dtype=value.dtype.to_real())
            return insert(node, aten.view_as_complex.default, parts)
        return insert(node, aten.empty.memory_format, list(value.shape), dtype=value.dtype)
    if not reads_nothing(source):
        return None
    if node.target == aten.cat.default:
        node.update_arg(0, [part for part in node.args[0] if not is_empty(part.meta["val"])] or node.args[0])
    elif node.target in _WRITES and is_empty(node.args[_WRITES[node.target]].meta["val"]):
        return node.args[0]
    elif all(is_empty(operand) and is_static(*operand.shape) for operand in operands) and is_static(*value.shape):
        # There is no data, so the result is known now.
        args, kwargs = torch.fx.map_arg(
            (source.args, source.kwargs), lambda each: torch.zeros(each.meta["val"].shape, dtype=each.meta["val"].dtype)
        )
        result = source.target(*args, **kwargs)
        first, *others = (result if source is node else result[node.args[1]]).flatten().tolist()
        if all(repr(other) == repr(first) for other in others):
            return insert(node, aten.full.default, list(value.shape), first, dtype=value.dtype)
    return None


def _without_scalars(node: Any) -> Any:
    """An op along an axis of a scalar becomes one along a vector."""
    schema = getattr(node.target, "_schema", None)
    if not (schema and node.args and isinstance(node.args[0], torch.fx.Node)):
        return None
    scalars = (node.args[0].meta.get("val"), node.meta.get("val"))
    if not all(torch.is_tensor(value) and not value.dim() for value in scalars):
        return None
    if not {"dim", "dims"} & {argument.name for argument in schema.arguments}:
        return None
    if node.target in (
        aten.permute.default,
        aten.permute_copy.default,
        aten.squeeze.dim,
        aten.squeeze.dims,
        aten.flip.default,
    ):
        return node.args[0]
    vector = insert(node, aten.view.default, node.args[0], [1])
    return insert(node, aten.view.default, insert(node, node.target, vector, *node.args[1:], **node.kwargs), [])
