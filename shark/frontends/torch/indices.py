"""Indices that come from data. IREE would follow a bad one out of bounds, where PyTorch raises."""

import functools
from typing import Any

import torch
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx.experimental.symbolic_shapes import statically_known_true

from shark.errors import ModelError
from shark.frontends.calls import at
from shark.frontends.torch.edges import insert, is_empty
from shark.frontends.torch.rules import aten
from shark.frontends.torch.rules.scatters import MASKS
from shark.runtime.signature import IndexCheck
from shark.runtime.tensors import TensorSpec

# These return some of their first argument's values.
_SELECTIONS = {
    aten.view,
    aten.unsqueeze,
    aten.expand,
    aten.slice,
    aten.select,
    aten.clone,
    aten.alias,
    aten.gather,
    aten.reshape,
    aten.flatten,
}


def spec_of(node: Any) -> TensorSpec:
    value = node.meta["val"]
    return TensorSpec(
        tuple(size if isinstance(size, int) else size.node.hint for size in value.shape),
        str(value.dtype).removeprefix("torch."),
    )


def origin(node: Any) -> str:
    """The op that the model called, of which `node` may be only a part, and its line."""
    sources = node.meta.get("from_node")
    return f"{sources[0].target if sources else node.target}{at(node.meta.get('user_line'))}"


# The ops that take (tensor, dim, index, ...), none of which allows a negative index.
_ALONG_A_DIMENSION = {aten.gather, aten.index_select, aten.scatter, aten.scatter_add, aten.scatter_reduce}


def guard_indices(exported: Any) -> list[IndexCheck]:
    """Clamps every index, which IREE would follow out of bounds, and returns it so that calls can check it."""
    graph = exported.graph
    held = {**exported.constants, **exported.state_dict}
    constants = {spec.arg.name: held[spec.target] for spec in exported.graph_signature.input_specs if spec.target}
    checks, checked = [], []
    for node in list(graph.nodes):
        op = getattr(node.target, "overloadpacket", None)
        call = functools.partial(insert, node)

        def guard(index: Any, dim: int, wraps: bool, node: Any = node, call: Any = call) -> Any:
            size = node.args[0].meta["val"].shape[dim] if node.args[0].meta["val"].dim() else 1
            bounds = _bounds(index, constants)
            if bounds and statically_known_true(bounds[0] >= 0) and statically_known_true(bounds[1] < size):
                return index
            where = origin(node)
            if isinstance(size, int):
                checked.append(call(aten.clone.default, index))
                checks.append(IndexCheck(spec_of(index), wraps, (size,), where))
                return call(aten.clamp.default, index, -size * wraps, size - 1)
            dtype = index.meta["val"].dtype
            limit = call(aten.full.default, [1], call(aten.sym_size.int, node.args[0], dim), dtype=dtype)
            checked.append(call(aten.cat.default, [call(aten.reshape.default, index, [-1]), limit]))
            checks.append(IndexCheck(spec_of(checked[-1]), wraps, (), where))
            limit = call(aten.view.default, limit, [])
            lowest = call(aten.mul.Tensor, limit, -wraps)
            return call(
                aten.maximum.default, call(aten.minimum.default, index, call(aten.sub.Tensor, limit, 1)), lowest
            )

        if op in (aten._assert_async, aten._linalg_check_errors):
            if op == aten._assert_async:
                compare, problem = aten.eq.Scalar, [*node.args, "An assertion fails"][1]
            else:
                compare, problem = aten.ne.Scalar, "A matrix cannot be factored"
            if not is_empty(node.args[0].meta["val"]):
                checked.append(call(aten._to_copy.default, call(compare, node.args[0], 0), dtype=torch.int32))
                checks.append(IndexCheck(spec_of(checked[-1]), False, (1,), origin(node), problem))
            graph.erase_node(node)
        elif op == aten.embedding:
            node.update_arg(1, guard(node.args[1], 0, wraps=False))
        elif op in _ALONG_A_DIMENSION:
            node.update_arg(2, guard(node.args[2], node.args[1], wraps=False))
        elif op in (aten.index, aten.index_put):
            indices = []
            for dim, index in enumerate(node.args[1]):
                if index is not None and index.meta["val"].dtype in MASKS:
                    raise ModelError(f"The op {origin(node)} cannot take this mask. Express it with torch.where.")
                indices.append(index if index is None else guard(index, dim, wraps=True))
            node.update_arg(1, indices)
    output = graph.output_node()
    output.update_arg(0, (*output.args[0], *checked))
    exported.graph_signature.output_specs[:] = [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in output.args[0]
    ]
    return checks


def _bounds(node: Any, constants: dict[str, Any]) -> tuple[Any, Any] | None:
    """The least and the greatest value of an index that does not depend on the inputs' values."""
    while getattr(node.target, "overloadpacket", None) in _SELECTIONS:
        node = node.args[0]
    if node.name in constants and constants[node.name].numel():
        return int(constants[node.name].min()), int(constants[node.name].max())
    if node.target == aten.arange.default:
        return 0, node.meta["val"].shape[0] - 1
    if node.target == aten.clamp.default and [type(bound) for bound in node.args[1:]] == [int, int]:
        return min(node.args[1:]), node.args[2]
    if node.target == aten.add.Tensor and type(node.args[1]) is int and not node.kwargs:
        bounds = _bounds(node.args[0], constants)
        return bounds and (bounds[0] + node.args[1], bounds[1] + node.args[1])
    return None
