"""The GPU_TRITON entries that are worth a trial."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from shark.annotate.assign import Choice
from shark.annotate.config import Entry
from shark.errors import ConfigError
from shark.graph.matmuls import MatmulShape
from shark.kernels.triton.kernel import WARP
from shark.kernels.triton.ptx import triton_version
from shark.kernels.triton.settings import PIPELINE, Settings, attention_settings, matmul_settings, side_for
from shark.targets import GpuTarget, Target

_SIDES = (16, 32, 64, 128)
_WARPS = (2, 4, 8)
_STAGES = (2, 3, 4)
_SUMS_PER_THREAD = range(2, 129)  # Fewer leave threads idle, and more spill.


def has_triton(target: Target) -> bool:
    return isinstance(target, GpuTarget) and target.triton_arch is not None and triton_version() is not None


def triton_entries(
    shapes: Sequence[MatmulShape], target: GpuTarget, precisions: Sequence[str], splits: Sequence[int]
) -> Iterator[list[Entry]]:
    """One entry for each of `shapes`, which are a matmul's, or the two of attention. None needs adapting."""
    first, is_attention = shapes[0], len(shapes) > 1
    depths, splits = ((side_for(first.k),), (1,)) if is_attention else (_SIDES[:-1], splits)
    for m, n, k, warps, stages, precision, parts in itertools.product(
        _SIDES, _SIDES, depths, _WARPS, _STAGES, precisions, splits
    ):
        if first.k % parts or m * n // (warps * WARP) not in _SUMS_PER_THREAD:
            continue
        asked = Settings(m, n, k, warps, stages, precision)
        entries = [asked.entry(first, parts)]
        if is_attention:  # The first entry says all, and matmuls of one shape share it.
            entries.append(
                entries[0] if shapes[1] == first else Entry(pipeline=PIPELINE, precision=entries[0].precision)
            )
        choices = [Choice(0, entry, foreign=False) for entry in entries]
        with contextlib.suppress(ConfigError):
            if is_attention:
                fitted = attention_settings(choices[0], choices[1], shapes, target)
            else:
                fitted = matmul_settings(choices[0], first, target)
            if fitted.entry(first, parts) == entries[0]:
                yield entries
