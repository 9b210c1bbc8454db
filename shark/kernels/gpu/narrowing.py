"""Entries that put an f32 matmul on a GPU's tensor cores, for when no config has chosen its tiles."""

import contextlib
import itertools

from shark.annotate.assign import Choice
from shark.annotate.config import Entry
from shark.errors import ConfigError
from shark.graph.matmuls import Matmul, MatmulShape
from shark.kernels.gpu.canonical import compiled_shape
from shark.kernels.gpu.schedule import ENOUGH_WORK_GROUPS, schedule_for
from shark.targets import GpuTarget

_BY_ACCURACY = ("f16", "bf16")


def narrow_entries(matmul: Matmul, target: GpuTarget) -> list[Entry]:
    """Most accurate first. Empty if the target has no tensor cores, or whole instructions do not cover the op."""
    shape = compiled_shape(matmul)
    if shape.dtype != "f32" or shape.dynamic or shape.is_convolution:
        return []
    found = (_entry(shape, target, precision) for precision in _BY_ACCURACY if precision in target.matrix_types)
    return [entry for entry in found if entry]


def _entry(shape: MatmulShape, target: GpuTarget, precision: str) -> Entry | None:
    def preference(tile: tuple[int, int, int]) -> tuple[int, ...]:
        """Larger tiles load less, as long as there are enough of them to fill the GPU."""
        m, n, k = tile
        return min(shape.b * (shape.m // m) * (shape.n // n), ENOUGH_WORK_GROUPS), m * n, n, k

    tiles = itertools.product((16, 32, 64), (16, 32, 64), (16, 32))
    for m, n, k in sorted(tiles, key=preference, reverse=True):
        entry = Entry.model_validate(
            {
                "pipeline": "GPU_TENSORCORE",
                "work_group_tile_sizes": [1] * (shape.b > 1) + [m, n, k],
                "work_group_sizes": [target.subgroup_size * min(2, n // 16), min(2, m // 16), 1],
                "precision": precision,
            }
        )
        with contextlib.suppress(ConfigError):
            schedule_for(Choice(0, entry, foreign=False), shape, target)
            return entry
    return None
