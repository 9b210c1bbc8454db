"""Whether a NaN in some tensors is sure to show in the model's outputs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from shark.graph.expr import Expr, Gather, Load, Op, Reduce, Tensor, walk
from shark.graph.read import Graph

_FIRST_UNORDERED_PREDICATE = 8  # From here on, arith.cmpf is true of a NaN.
_MOVES_ONLY = ("tensor.", "hal.")
_SKIP_NAN = ("arith.maximumf", "arith.minimumf")  # as reductions, across a GPU's warp


@dataclass(frozen=True)
class _Trace:
    """What a NaN in each source does to a value."""

    changed_by: frozenset[Tensor] = frozenset()
    marked_by: frozenset[Tensor] = frozenset()  # These make it NaN, or give a comparison its `outcome`.
    outcome: bool | None = None


def hides_nan(graph: Graph, sources: Collection[Tensor]) -> bool:
    """True if a comparison, a maximum, a cast to integers or an unknown op may turn that NaN into an ordinary value."""
    traces: dict[Tensor, _Trace] = {}
    for tensor in graph.tensors:
        if not any(tensor.value.uses):
            continue
        trace: _Trace | None = None
        if tensor.definition is not None:
            known = _follow(tensor.definition, traces)
            if known is None:
                return True
            trace = known.get(tensor.definition)
        elif reached := [traces[source] for source in graph.opaque_inputs.get(tensor, ()) if source in traces]:
            keeps_nan = tensor in sources or tensor.value.owner.name.startswith(_MOVES_ONLY)
            if not keeps_nan or any(each.outcome is not None for each in reached):
                return True
            trace = _joined(reached)
        if tensor in sources:
            trace = _joined([trace or _Trace(), _Trace(frozenset([tensor]), frozenset([tensor]))])
        if trace:
            traces[tensor] = trace
    outputs = [traces[tensor] for tensor in graph.outputs if tensor in traces]
    return any(trace.outcome is not None or trace.changed_by != trace.marked_by for trace in outputs)


def _follow(root: Expr, traces: Mapping[Tensor, _Trace]) -> dict[Expr, _Trace] | None:
    """The traces of the subexpressions that a NaN reaches, or None if one of them loses it."""
    known: dict[Expr, _Trace] = {}
    for node in walk(root):
        if any(operand in known for operand in node.operands):
            if (trace := _trace_of(node, known)) is None:
                return None
            known[node] = trace
        elif isinstance(node, Load | Gather) and node.tensor in traces:
            known[node] = traces[node.tensor]
    return known


def _trace_of(node: Expr, known: Mapping[Expr, _Trace]) -> _Trace | None:
    operands = [known.get(operand, _Trace()) for operand in node.operands]
    trace = _joined(operands)
    if isinstance(node, Op) and node.name == "arith.cmpf":
        return replace(trace, outcome=(node.predicate or 0) >= _FIRST_UNORDERED_PREDICATE)
    if node.dtype != "f32":
        return None
    if isinstance(node, Op) and node.name == "arith.select" and node.arguments[0] in known:
        condition, *branches = operands
        chosen = branches[0 if condition.outcome else 1]
        if not condition.marked_by <= chosen.marked_by:
            return None
        return replace(trace, marked_by=condition.marked_by | (_joined(branches).marked_by - condition.changed_by))
    if isinstance(node, Reduce) and node.combiner in _SKIP_NAN:
        return _Trace(trace.changed_by)
    return trace if all(operand.outcome is None for operand in operands) else None


def _joined(traces: Iterable[_Trace]) -> _Trace:
    joined = _Trace()
    for trace in traces:
        joined = _Trace(joined.changed_by | trace.changed_by, joined.marked_by | trace.marked_by)
    return joined
