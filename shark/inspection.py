"""`shark inspect`: a model's tunable ops, and its current choices as a config to edit."""

from collections import Counter

from shark import pipeline
from shark.annotate.config import Config
from shark.runtime.dispatches import Dispatches
from shark.tables import Table
from shark.targets import GpuTarget, Target
from shark.tuning.space import starting_entries

_MAX_INDICES = 8


def device_for(config: Config) -> tuple[str, str] | None:
    """A device and a target on which a GPU's config can be read. Nothing runs, so they need not be present."""
    pipelines = {entry.pipeline for entry in config.options} - {"CPU"}
    if not pipelines:
        return None
    return ("vulkan", "rdna3") if any(name.startswith("SPIRV") for name in pipelines) else ("cuda", "sm_80")


def describe_ops(planned: pipeline.Planned) -> str:
    shapes, rows = [matmul.shape for matmul in planned.matmuls], []
    for shape, count in Counter(shapes).items():
        places = [str(place) for place, other in enumerate(shapes) if other == shape]
        listed = ", ".join(places[:_MAX_INDICES]) + ", ..." * (count > _MAX_INDICES)
        rows.append([str(count), shape.op, shape.dimensions, listed])
    kernels = Dispatches(row for row in planned.plan.rows.values() if row.matmuls)
    return f"{Table(['count', 'op', 'shape (MxNxK)', 'indices'], rows)}\n\nThey run as:\n{kernels}"


def editable_config(planned: pipeline.Planned, config: Config | None, target: Target) -> Config:
    """On a GPU, IREE's own choice has no entries, so legal ones to start from stand in for it."""
    if config and any(entry.match and entry.match.index is not None for entry in config.options):
        return config
    entries = planned.plan.entries
    if isinstance(target, GpuTarget) and not config:
        shapes = dict.fromkeys(matmul.shape for matmul in planned.matmuls if not matmul.shape.is_convolution)
        entries = {shape: starting_entries(shape, target) for shape in shapes}
    return Config.keyed({shape: own for shape, own in entries.items() if own}, target)
