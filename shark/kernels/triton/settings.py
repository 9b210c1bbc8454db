"""A config entry as the parameters of a Triton kernel. What it leaves out is chosen here."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from shark.annotate.assign import Choice
from shark.annotate.config import Entry
from shark.graph.matmuls import MatmulShape
from shark.graph.sizes import Size, ceil_div
from shark.kernels.gpu.schedule import ENOUGH_WORK_GROUPS, asked_tile, check_registers, threads_of
from shark.kernels.triton.builder import covering
from shark.kernels.triton.kernel import WARP
from shark.targets import GpuTarget

PIPELINE: Final = "GPU_TRITON"
PRECISIONS = ("f32", "tf32", "f16", "bf16")
MAX_HEAD = 256  # the depth of attention's queries, and the width of its values, which a work group holds whole

_MIN_SIDE = 16  # of a tensor-core instruction
_DEFAULT_STAGES = 3
_FROM_THE_FIRST = ("work_group_sizes", "pipeline_depth")  # of attention's two entries
_OTHER_PIPELINES_FIELDS = ("vector_tile_sizes", "parallel_tile_sizes", "subgroup_size", "store_stage")


@dataclass(frozen=True)
class Settings:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    precision: str
    notes: tuple[str, ...] = ()

    def transposed(self) -> "Settings":
        return dataclasses.replace(self, m=self.n, n=self.m)

    def entry(self, shape: MatmulShape, parts: int = 1) -> Entry:
        return Entry.model_validate(
            {
                "pipeline": PIPELINE,
                "work_group_tile_sizes": [1] * (shape.b * parts > 1) + [self.m, self.n, self.k],
                "work_group_sizes": [self.warps * WARP, 1, 1],
                "pipeline_depth": self.stages,
                "split_k": parts,
                "precision": None if self.precision == "f32" else self.precision,
            }
        )


def side_for(size: Size) -> int:
    return max(covering(size), _MIN_SIDE)


def precision_of(choice: Choice, target: GpuTarget) -> str:
    """Also refuses what no op could make legal."""
    if not target.triton_arch:
        raise choice.error("pipeline", f"{PIPELINE} needs CUDA from sm_80 on, and this is {target.arch}. Use GPU.")
    for name in _OTHER_PIPELINES_FIELDS:
        if getattr(choice.entry, name) is not None:
            raise choice.error(name, f"means nothing to {PIPELINE}. Remove it.")
    precision = choice.entry.precision or "f32"
    if precision not in PRECISIONS:
        raise choice.error("precision", f"{PIPELINE} does not compute in {precision}. Use {', '.join(PRECISIONS)}.")
    return precision


def matmul_settings(choice: Choice, shape: MatmulShape, target: GpuTarget) -> Settings:
    precision, parts = precision_of(choice, target), choice.entry.split_k
    # The largest tile of which there are enough to fill the GPU. Without tensor cores, large ones spill.
    tiles = [(128, 128), (128, 64)] * (precision != "f32") + [(64, 64), (64, 32)]
    counts = {(m, n): shape.b * parts * ceil_div(shape.m, m) * ceil_div(shape.n, n) for m, n in tiles}
    usual = next((tile for tile in tiles if counts[tile] >= ENOUGH_WORK_GROUPS), tiles[-1])
    asked = _asked_tile(choice)
    m, n, k = map(min, asked or (*usual, 16 if precision == "f32" else 32), _whole(shape, parts))
    notes = [f"tile {'x'.join(map(str, asked))} cut to the op"] if asked and asked != (m, n, k) else []
    settings = Settings(m, n, k, _warps(choice, m * n, target), 1, precision, tuple(notes))
    return _staged(choice, settings, m * n, m * n * k, (m + n) * k, target)


def attention_settings(first: Choice, second: Choice, shapes: Sequence[MatmulShape], target: GpuTarget) -> Settings:
    """M queries for a work group and N keys for a step, from the first matmul's entry. A head is taken whole."""
    precision, width = precision_of(first, target), side_for(shapes[1].n)
    rows, keys, depth = _whole(shapes[0], 1)
    head = max(depth, width) * (2 if "f32" in (precision, precision_of(second, target)) else 1)
    usual = (64, 64) if head <= 32 else (64, 32) if head <= 64 else (32, 32) if head <= 128 else (16, 16)
    m, n = map(min, _asked_tile(first) or usual, (rows, keys))
    settings = Settings(m, n, depth, _warps(first, m * max(n, width), target), 1, precision)
    settings = _staged(first, settings, m * (n + width), m * n * (depth + width), n * (depth + width), target)
    notes = []
    if _asked_tile(first) not in (None, (m, n, depth)) or _asked_tile(second) not in (None, (m, width, n)):
        notes.append("fused attention takes M and N from its first entry, cut to the op, and a head whole")
    if any(getattr(second.entry, name) not in (None, getattr(first.entry, name)) for name in _FROM_THE_FIRST):
        notes.append("fused attention takes threads and depth from its first entry")
    return dataclasses.replace(settings, notes=tuple(notes))


def _whole(shape: MatmulShape, parts: int) -> tuple[int, int, int]:
    return side_for(shape.m), side_for(shape.n), side_for(shape.k // parts)


def _asked_tile(choice: Choice) -> tuple[int, int, int] | None:
    if (tile := asked_tile(choice)) and any(size != side_for(size) for size in tile):
        raise choice.error(
            "work_group_tile_sizes",
            f"{PIPELINE} needs powers of two from {_MIN_SIDE} on. Use {[side_for(size) for size in tile]}: "
            "they need not divide the op.",
        )
    return tile


def _warps(choice: Choice, sums: int, target: GpuTarget) -> int:
    if not choice.entry.work_group_sizes:
        return 8 if sums >= 128 * 128 else 4
    threads = math.prod(threads_of(choice, target))
    if threads.bit_count() != 1:
        raise choice.error("work_group_sizes", f"{PIPELINE} needs a power of two, and these are {threads} threads.")
    return threads // WARP


def _staged(choice: Choice, settings: Settings, sums: int, products: int, loads: int, target: GpuTarget) -> Settings:
    """With as many of the entry's stages as can fit. A work group holds `sums`; the other counts are of one step."""
    threads = settings.warps * WARP
    check_registers(choice, sums // threads, products // threads if settings.precision == "f32" else 0)
    copies = target.shared_memory // (loads * 4)
    if not copies:
        raise choice.error(
            "work_group_tile_sizes",
            f"needs {loads * 4} bytes of shared memory, and {target.arch} has {target.shared_memory}. Shrink it.",
        )
    asked = choice.entry.pipeline_depth
    stages = min(_DEFAULT_STAGES if asked is None else max(asked, 1), copies)
    return dataclasses.replace(settings, stages=stages)
