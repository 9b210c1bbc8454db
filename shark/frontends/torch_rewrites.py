"""Rewrites of an exported graph, for ops that IREE would refuse or compute differently from PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten
Rule = Callable[..., Any]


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


def rewrite(exported: Any) -> None:
    """The rewrites that come after decomposition."""
    _round_compared_numbers(exported.graph)


def _round_compared_numbers(graph: Any) -> None:
    """PyTorch rounds a number to the tensor's type before it compares them, and torch-mlir does not."""
    for node in graph.nodes:
        if node.target in _COMPARISONS and isinstance(node.args[1], float):
            dtype = node.args[0].meta["val"].dtype
            if dtype.is_floating_point:
                node.update_arg(1, torch.tensor(node.args[1], dtype=torch.float64).to(dtype).item())
