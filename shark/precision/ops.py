"""The ops that take a format together, and the config that gives each its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shark.annotate.config import Config, Entry, Hardware, Match
from shark.graph.expr import Dot, find, tensors_read, through_views
from shark.graph.matmuls import Matmul
from shark.kernels.cpu.dots import has_instruction
from shark.kernels.gpu.narrowing import narrow_entries
from shark.runtime.dispatches import Dispatch
from shark.runtime.formats import FORMATS
from shark.targets import CpuTarget, Target

# Each format's error in an op, roughly, against the finest one's.
COARSENESS = {"int16": 1, "f16": 1, "bf16": 8, "int8": 40}


@dataclass(frozen=True)
class Op:
    """The matmuls of one kernel."""

    indices: tuple[int, ...]
    weights: frozenset[str]
    entries: Mapping[str, Sequence[Entry]]  # for each format that the device has for it, one for each matmul


def find_ops(matmuls: Sequence[Matmul], rows: Sequence[Dispatch], target: Target) -> dict[tuple[int, ...], Op]:
    ops = {}
    for row in rows:
        own = [matmuls[index] for index in row.indices]
        if row.matmuls and own and all(matmul.shape.dtype == "f32" for matmul in own):
            weights = frozenset(name for matmul in own for name in _weights_of(matmul))
            each = [_entries(index, matmuls[index], bool(weights), target) for index in row.indices]
            ops[row.indices] = Op(row.indices, weights, {name: [e[name] for e in each] for name in each[0]})
    return ops


def _weights_of(matmul: Matmul) -> list[str]:
    dots = find(Dot, matmul.result.definition) if matmul.result.definition else []
    return [tensor.weight for dot in dots for tensor in tensors_read(through_views(dot)) if tensor.weight]


def _entries(index: int, matmul: Matmul, has_weights: bool, target: Target) -> dict[str, Entry]:
    match = Match.exactly(matmul.shape).model_copy(update={"index": index})
    if not isinstance(target, CpuTarget):
        return {str(e.precision): e.model_copy(update={"match": match}) for e in narrow_entries(matmul, target)}
    # A CPU entry without tiles suits any input size, so only the weight's sizes must match.
    match = match.model_copy(update=dict.fromkeys(["b", "m", "dtype"] + ["n", "k"] * (not has_weights)))
    match = match if matmul.shape.is_convolution else match.model_copy(update={"op": None})
    # No layer has normalised what a first convolution reads, so samples say little of its error on a dull picture.
    reads_input = index == 0 and matmul.shape.is_convolution
    names = [name for name in ("int16", "bf16", "int8") if has_instruction(FORMATS[name], target)]
    return {
        name: Entry.model_validate({"match": match, "pipeline": "CPU", "precision": name})
        for name in names
        if name != "int8" or (has_weights and not reads_input)
    }


def config_for(
    formats: Mapping[tuple[int, ...], str],
    ops: Mapping[tuple[int, ...], Op],
    base: Config | None,
    target: Target,
    tolerance: float,
) -> Config:
    """`base` keeps its entries for the ops that `formats` leaves out."""
    own = [entry for key, name in sorted(formats.items()) for entry in ops[key].entries[name]]
    taken = {index for key in formats for index in key}
    kept = [entry for entry in (base.options if base else ()) if not (entry.match and entry.match.index in taken)]
    hardware = base.target if base else Hardware.of(target)
    return Config(target=hardware, tolerance=tolerance if own else None, options=[*kept, *own])
