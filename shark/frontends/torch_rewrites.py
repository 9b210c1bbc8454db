"""Rewrites of an exported graph, for ops that IREE would refuse or compute differently from PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from shark.frontends.calls import at
from shark.runtime.signature import IndexCheck
from shark.runtime.tensors import TensorSpec

aten = torch.ops.aten
Rule = Callable[..., Any]


def spec_of(node: Any) -> TensorSpec:
    value = node.meta["val"]
    return TensorSpec(
        tuple(size if isinstance(size, int) else size.node.hint for size in value.shape),
        str(value.dtype).removeprefix("torch."),
    )


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Two matmuls and a softmax, as TensorFlow gives it. IREE's own op gives NaN for a fully masked row."""
    dtype = query.dtype
    query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (query, key, value))
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        visible = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
        scores = torch.where(visible, scores, -math.inf)
    if attn_mask is not None:
        is_flag = attn_mask.dtype == torch.bool
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if is_flag else attn_mask)
    largest = scores.amax(-1, keepdim=True)
    weights = (scores - torch.where(largest == -math.inf, 0.0, largest)).exp()
    total = weights.sum(-1, keepdim=True)
    weights = weights / torch.where(total == 0, 1.0, total)
    return ((torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ value).to(dtype)


def _repeat_heads(x: Any, heads: int) -> Any:
    *batch, groups, length, size = x.shape
    return x.unsqueeze(-3).expand(*batch, groups, heads // groups, length, size).flatten(-4, -3)


def decompositions() -> dict[Any, Rule]:
    """The ops that import without complaint, and then fail or go wrong in IREE."""
    return {
        **get_decompositions([aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit]),
        aten.scaled_dot_product_attention.default: _attention,
        aten.__and__.Tensor: torch.bitwise_and,
        aten.__or__.Tensor: torch.bitwise_or,
    }


def decomposition_of(name: str) -> tuple[Any, Rule | None]:
    """PyTorch's own rule for an op that torch-mlir names like `torch.aten.lstm.input`."""
    _, namespace, op, *overload = name.split(".")
    target = getattr(getattr(getattr(torch.ops, namespace), op), overload[0] if overload else "default")
    core = torch.export.default_decompositions()
    return target, core[target] if target in core else get_decompositions([target]).get(target)


_COMPARISONS = {op.Scalar for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)}


def rewrite(exported: Any) -> list[IndexCheck]:
    """Applies the rewrites that come after decomposition. Returns the checks that calls must make."""
    _round_compared_numbers(exported.graph)
    return _guard_indices(exported)


def _round_compared_numbers(graph: Any) -> None:
    """PyTorch rounds a number to the tensor's type before it compares them, and torch-mlir does not."""
    for node in graph.nodes:
        if node.target in _COMPARISONS and isinstance(node.args[1], float):
            dtype = node.args[0].meta["val"].dtype
            if dtype.is_floating_point:
                node.update_arg(1, torch.tensor(node.args[1], dtype=torch.float64).to(dtype).item())


# The ops that take (tensor, dim, index, ...), none of which allows a negative index.
_ALONG_A_DIMENSION = {aten.gather, aten.index_select, aten.scatter, aten.scatter_add, aten.scatter_reduce}


def _guard_indices(exported: Any) -> list[IndexCheck]:
    """Clamps every index, which IREE would follow out of bounds, and returns it so that calls can check it."""
    graph = exported.graph
    checks, checked = [], []
    for node in list(graph.nodes):
        op = getattr(node.target, "overloadpacket", None)

        def call(target: Any, *arguments: Any, node: Any = node, **keywords: Any) -> Any:
            with graph.inserting_before(node), node.args[0].meta["val"].fake_mode:
                made = graph.call_function(target, arguments, keywords)
                made.meta["val"] = target(*torch.fx.map_arg(arguments, lambda each: each.meta["val"]), **keywords)
            return made

        def guard(index: Any, dim: int, wraps: bool, node: Any = node, op: Any = op) -> Any:
            size = node.args[0].meta["val"].shape[dim] if node.args[0].meta["val"].dim() else 1
            where = f"{op}{at(node.meta['user_line'])}"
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

        if op == aten.embedding:
            node.update_arg(1, guard(node.args[1], 0, wraps=False))
        elif op in _ALONG_A_DIMENSION:
            node.update_arg(2, guard(node.args[2], node.args[1], wraps=False))
        elif op in (aten.index, aten.index_put):
            indices, dim = [], 0
            for index in node.args[1]:
                is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
                indices.append(index if index is None or is_mask else guard(index, dim, wraps=True))
                dim += index.meta["val"].dim() if is_mask else 1
            node.update_arg(1, indices)
    output = graph.output_node()
    output.update_arg(0, (*output.args[0], *checked))
    exported.graph_signature.output_specs.extend(
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in checked
    )
    return checks
