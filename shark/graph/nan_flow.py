"""Whether a NaN in some tensors is sure to show in the model's outputs."""

from collections.abc import Collection

from shark.graph.expr import Expr, Gather, Load, Op, Tensor, walk
from shark.graph.read import Graph

_NAN = "nan"
_FIRST_UNORDERED_PREDICATE = 8  # From here on, arith.cmpf is true of a NaN.
_MOVES_ONLY = ("tensor.", "hal.")


def hides_nan(graph: Graph, sources: Collection[Tensor]) -> bool:
    """True if a comparison, a cast to integers or an unknown op may turn that NaN into an ordinary value."""
    states: dict[Tensor, str | bool] = dict.fromkeys(sources, _NAN)
    for tensor in graph.tensors:
        if tensor in states or not any(tensor.value.uses):
            continue
        if tensor.definition is None:
            reached = [states[source] for source in graph.opaque_inputs.get(tensor, ()) if source in states]
            if reached and not (set(reached) == {_NAN} and tensor.value.owner.name.startswith(_MOVES_ONLY)):
                return True
            if reached:
                states[tensor] = _NAN
            continue
        known: dict[Expr, str | bool] = {}
        for node in walk(tensor.definition):
            if isinstance(node, Load | Gather) and node.tensor in states:
                known[node] = states[node.tensor]
            elif any(operand in known for operand in node.operands):
                if (state := _state_of(node, known)) is None:
                    return True
                known[node] = state
        if tensor.definition in known:
            states[tensor] = known[tensor.definition]
    return any(states.get(tensor, _NAN) != _NAN for tensor in graph.outputs)


def _state_of(node: Expr, known: dict[Expr, str | bool]) -> str | bool | None:
    """NaN, the outcome of a comparison with one, or None where it is lost."""
    if isinstance(node, Op) and node.name == "arith.cmpf":
        return (node.predicate or 0) >= _FIRST_UNORDERED_PREDICATE
    if isinstance(node, Op) and node.name == "arith.select" and node.arguments[0] in known:
        return known.get(node.arguments[1 if known[node.arguments[0]] else 2])
    from_numbers = all(known.get(operand, _NAN) == _NAN for operand in node.operands)
    return _NAN if node.dtype == "f32" and from_numbers else None
