"""Rewrites of an exported graph, for ops that IREE would refuse or compute differently from PyTorch."""

import functools
import math
from typing import Any

import torch
from torch._decomp import get_decompositions

from shark.frontends.torch import edges
from shark.frontends.torch.rules import (
    Rule,
    arithmetic,
    aten,
    convolutions,
    elementary,
    fourier,
    linalg,
    ordering,
    pooling,
    scatters,
    shaping,
    special,
)

# torch-mlir lowers these to the forms that the generated kernels match, or with fewer views of dynamic sizes.
KEPT = {
    *(aten.linear, aten.matmul, aten.layer_norm, aten.gelu, aten.softmax, aten.log_softmax, aten.embedding),
    *(aten.reshape, aten.flatten, aten.unflatten, aten.transpose, aten.t, aten.arange),
}

_RULE_MODULES = (
    arithmetic,
    convolutions,
    elementary,
    fourier,
    linalg,
    ordering,
    pooling,
    scatters,
    shaping,
    special,
)

# These import without complaint, and then fail or go wrong in IREE.
_MISCOMPUTED = [
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit,
    aten.linalg_vector_norm,
    aten.upsample_bilinear2d,
]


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
    """Takes every op that is not kept to PyTorch's core set, which is the part that torch-mlir lowers best."""
    table = {op: rule for op, rule in _core().items() if op.overloadpacket not in KEPT}
    table |= get_decompositions(_MISCOMPUTED)
    table[aten.scaled_dot_product_attention.default] = _attention
    entered: set[Rule] = set()
    for module in _RULE_MODULES:
        table |= {op: _outermost(rule, entered, skips_empty=True) for op, rule in module.RULES.items()}
    return table


@functools.cache
def _core() -> dict[Any, Rule]:
    return {op: rule for op, rule in torch.export.default_decompositions().items() if hasattr(op, "overloadpacket")}


def _outermost(rule: Rule, entered: set[Rule], skips_empty: bool = False) -> Rule:
    """Leaves an op alone inside its own rule, and where `edges` removes it."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if rule in entered or (skips_empty and edges.is_empty(args[0])):
            return NotImplemented
        entered.add(rule)
        try:
            return rule(*args, **kwargs)
        finally:
            entered.remove(rule)

    return guarded


def fallback(op: Any) -> Rule | None:
    """PyTorch's own rule for an op. These lead to its primitives, which lead back to the simplest ops."""
    if not isinstance(op, torch._ops.OpOverload):
        return None
    rule: Rule | None = getattr(op, "impl_aten", None) or _core().get(op) or get_decompositions([op]).get(op)
    return rule


def with_fallback(op: Any, first: Rule | None) -> Rule:
    second = fallback(op)
    assert second
    last = _outermost(second, set())

    def rule(*args: Any, **kwargs: Any) -> Any:
        result = first(*args, **kwargs) if first else NotImplemented
        return last(*args, **kwargs) if result is NotImplemented else result

    return rule


_COMPARISONS = {op.Scalar for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)}


def rewrite(exported: Any) -> None:
    """The rewrites that come after decomposition."""
    edges.simplify(exported.graph)
    _convert_numbers(exported.graph)


def _convert_numbers(graph: Any) -> None:
    """PyTorch gives a number and a tensor one type before it compares or fills, and torch-mlir does not."""
    for node in graph.nodes:
        if node.target in _COMPARISONS and isinstance(node.args[1], int | float):
            values = node.args[0].meta["val"]
            dtype = torch.result_type(values, node.args[1])
            if dtype != values.dtype:
                node.update_arg(0, edges.insert(node, aten._to_copy.default, node.args[0], dtype=dtype))
        elif node.target in (aten.full.default, aten.full_like.default) and isinstance(node.args[1], int | float):
            dtype = node.meta["val"].dtype
        else:
            continue
        if dtype.is_floating_point or dtype == torch.bool:
            node.update_arg(1, torch.tensor(node.args[1], dtype=torch.float64).to(dtype).item())
