"""What torch.export learnt about the dynamic dimensions, as rules that each call can be checked against."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from shark.errors import ModelError
from shark.runtime.signature import Dimension

_ASSERTIONS = {
    "aten._assert_scalar.default",
    "aten.sym_constrain_range_for_size.default",
    "aten._assert_tensor_metadata.default",
}
_PROBES = 12  # sizes from each end of a range, at which the trace's assumptions are tried


def export_axes(dimensions: Sequence[Dimension], count: int) -> tuple[dict[int, Any], ...]:
    axes: tuple[dict[int, Any], ...] = tuple({} for _ in range(count))
    for dimension in dimensions:
        for place, axis in dimension.places:
            axes[place][axis] = torch.export.Dim.DYNAMIC(min=max(2, dimension.low), max=dimension.high)
    return axes


def tie(dimensions: Sequence[Dimension], tensors: Sequence[Any]) -> None:
    """Tells the tracer which axes are one dimension."""
    for dimension in dimensions:
        first, *others = (tensors[place].shape[axis] for place, axis in dimension.places)
        for other in others:
            torch._check(other == first)


def learnt_dimensions(exported: Any, requested: Sequence[Dimension]) -> list[Dimension]:
    """`requested`, with the ranges and the relations that the model needs. Derived dimensions come last."""
    if not requested:
        return []
    names = set(exported.graph_signature.user_inputs)
    values = [node.meta["val"] for node in exported.graph.nodes if node.name in names]
    sizes = {dimension: values[dimension.places[0][0]].shape[dimension.places[0][1]] for dimension in requested}
    if fixed := [dimension.name for dimension, size in sizes.items() if isinstance(size, int)]:
        raise ModelError(f"The model works for only one size of {fixed[0]}. Take it out of dynamic_shapes.")
    environment = next(iter(sizes.values())).node.shape_env
    free: dict[Any, Dimension] = {}
    derived = []
    for dimension, size in sorted(sizes.items(), key=lambda item: not item[1].node.expr.is_Symbol):
        expression = size.node.expr
        if expression.is_Symbol and expression not in free:
            bounds = environment.var_to_range[expression]
            # The tracer assumes 2 or more. Whether 1 works too is tried when the runner is built.
            low = int(bounds.lower) if bounds.lower > 2 else dimension.low
            free[expression] = dataclasses.replace(
                dimension, low=low, high=int(bounds.upper) if bounds.upper.is_Integer else None
            )
            continue
        parts = expression.as_coefficients_dict()
        if not all(part == 1 or part in free for part in parts):
            raise ModelError(f"The model needs {dimension.name} to be {_in_words(expression, free)}. Make it static.")
        terms = tuple((free[part].name, int(factor)) for part, factor in parts.items() if part != 1)
        derived.append(dataclasses.replace(dimension, terms=terms, offset=int(parts.get(1, 0))))
    _check_assumptions(environment, free)
    return [*free.values(), *derived]


def drop_assertions(graph: Any) -> None:
    """They repeat what calls are checked for. One that depends on data is left, and is then refused."""
    for node in reversed(graph.nodes):
        condition = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], torch.fx.Node) else None
        is_about_data = isinstance(condition, torch.SymBool | torch.SymInt) and not condition.node.has_hint()
        is_unused_size = isinstance(node.meta.get("val"), torch.SymBool | torch.SymInt) and not node.users
        if node.op == "call_function" and (is_unused_size or (str(node.target) in _ASSERTIONS and not is_about_data)):
            graph.erase_node(node)


def _check_assumptions(environment: Any, free: dict[Any, Dimension]) -> None:
    """A trace takes one path through the model, which must be the path for every allowed size."""
    assertions = [each.expr for group in environment.deferred_runtime_asserts.values() for each in group]
    for assumption in {environment.replace(each) for each in [*(g.expr for g in environment.guards), *assertions]}:
        symbols = list(assumption.free_symbols)
        if not symbols or not all(symbol in free for symbol in symbols):
            continue
        named = [int(number) + step for number in assumption.atoms() if number.is_Integer for step in (-1, 0, 1)]
        for sizes in itertools.islice(itertools.product(*(_probes(free[s], named) for s in symbols)), 2000):
            if not assumption.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True))):
                given = ", ".join(f"{free[symbol].name} = {size}" for symbol, size in zip(symbols, sizes, strict=True))
                raise ModelError(
                    f"The model's code takes this path only where {_in_words(assumption, free)}, and not for {given}. "
                    "Narrow the range with torch.export.Dim(min=..., max=...), or make that dimension static."
                )


def _probes(dimension: Dimension, named: Sequence[int]) -> list[int]:
    low, high = max(2, dimension.low), dimension.high or 1 << 14
    sizes = {*range(low, low + _PROBES), *range(high - _PROBES // 4, high + 1), *named}
    return sorted(size for size in sizes if low <= size <= high)


def _in_words(expression: Any, free: dict[Any, Dimension]) -> str:
    return str(expression.xreplace({symbol: type(symbol)(dimension.name) for symbol, dimension in free.items()}))
