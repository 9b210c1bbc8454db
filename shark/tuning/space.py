"""The legal candidates for a task."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence

from shark.annotate.assign import Choice
from shark.annotate.config import Entry
from shark.errors import ConfigError
from shark.graph.matmuls import MatmulShape
from shark.kernels.cpu.tiles import Problem, Tiles, best_register_tiles, entry_for, even_share
from shark.kernels.gpu.schedule import schedule_for
from shark.kernels.triton.candidates import has_triton, triton_entries
from shark.kernels.triton.settings import PRECISIONS, Settings
from shark.runtime.formats import F32, FORMATS, Format
from shark.targets import CpuTarget, GpuTarget, Target
from shark.tuning.tasks import Task

Candidate = str  # the JSON of one entry for each of the task's shapes, which is also its key in the database
UNTUNED: Candidate = "[]"

_REGISTER_TILES = 4  # of those that the cost model likes best
_SMALL_OUTPUT = 1 << 14  # With fewer sums than this, threads may have to share K.


def candidate_of(entries: Sequence[Entry]) -> Candidate:
    return json.dumps([entry.model_dump(exclude_defaults=True, exclude={"match"}) for entry in entries])


def entries_of(candidate: Candidate) -> list[Entry]:
    return [Entry.model_validate(entry) for entry in json.loads(candidate)]


def is_narrow(candidate: Candidate) -> bool:
    """Whether it would lower the precision of f32 operands."""
    return any(e.pipeline == "GPU_TENSORCORE" or e.precision not in (None, "f32") for e in entries_of(candidate))


def features(candidate: Candidate) -> set[str]:
    """What a candidate has in common with others, on this shape or another. Sizes are rounded for that."""
    found = set()
    for place, entry in enumerate(json.loads(candidate)):
        vector, tile, threads = (
            entry.get(f"{key}_sizes", []) for key in ("vector_tile", "work_group_tile", "work_group")
        )
        traits = {axis: round(math.log2(size) * 1.5) for axis, size in zip("mnk", tile[-3:], strict=False)}
        traits |= {"registers": vector[:2], "unroll": vector[2:], "inner loop": vector}
        traits |= {key: entry.get(key) for key in ("pipeline", "pipeline_depth", "split_k", "precision")}
        if tile and threads:
            traits |= {"threads": math.prod(threads), "rows": tile[-3] / threads[1], "columns": tile[-2] / threads[0]}
        found |= {f"{place} {trait} {value}" for trait, value in traits.items()}
    return found


def candidates(task: Task, target: Target, threads: int, tensor_cores: bool) -> list[Candidate]:
    """`tensor_cores` allows the candidates that narrow f32."""
    found: Iterator[list[Entry]]
    if isinstance(target, GpuTarget):
        found = _gpu_candidates(task, target, tensor_cores or bool(task.narrowed))
    elif task.op == "attention":
        found = _attention_entries(task, target)
    else:
        found = ([entry] for entry in _cpu_entries(task, target, threads))
    return list(dict.fromkeys(candidate_of(entries) for entries in found if keeps_formats(entries, task)))


def keeps_formats(entries: Sequence[Entry], task: Task) -> bool:
    """Whether `entries` are in the formats that were chosen for the task."""
    given = (e.precision or ("f16" if e.pipeline == "GPU_TENSORCORE" else "f32") for e in entries)
    chosen = ((e and e.precision) or "f32" for e in task.narrowed)
    return all(ours == theirs for ours, theirs in zip(given, chosen, strict=False))


def _format(task: Task, place: int) -> Format:
    entry = task.narrowed[place] if task.narrowed else None
    return FORMATS[(entry and entry.precision) or "f32"]


def _in_format(entry: Entry, format: Format) -> Entry:
    return entry if format is F32 else entry.model_copy(update={"precision": format.name})


def usual_gpu_candidates(target: Target) -> list[Candidate]:
    """IREE's own choice has no entry to start from. These have small, middling and large shares for each thread."""
    shapes = (([32, 32, 16], [8, 16, 1]), ([64, 64, 8], [8, 8, 1]), ([32, 64, 4], [8, 2, 1]))
    entries = [Entry(pipeline="GPU", work_group_tile_sizes=tile, work_group_sizes=threads) for tile, threads in shapes]
    if has_triton(target):
        entries += [
            Settings(64, 32, 32, 4, 3, precision).entry(MatmulShape(1, 1, 1, 1)) for precision in ("f32", "tf32")
        ]
    return [candidate_of([entry]) for entry in entries]


def starting_entries(shape: MatmulShape, target: GpuTarget) -> list[Entry]:
    """One legal entry of an ordinary size, if the shape has any."""

    def distance(entry: Entry) -> float:
        sizes = [*(entry.work_group_tile_sizes or ())[-3:], math.prod(entry.work_group_sizes or ()), entry.split_k]
        return sum(abs(math.log(size / usual)) for size, usual in zip(sizes, (64, 64, 16, 128, 1), strict=True))

    return sorted(_gpu_entries(shape, target, tensor_cores=False), key=distance)[:1]


def _cpu_entries(task: Task, target: CpuTarget, threads: int) -> Iterator[Entry]:
    shape, format = task.product or task.shapes[0], _format(task, 0)
    may_split = threads > 1 and not task.product and shape.b * shape.m * shape.n < _SMALL_OUTPUT
    for parts in (parts for parts in (1, 2, 4) if parts == 1 or (may_split and shape.k % (64 * parts) == 0)):
        problem = Problem.of(shape.b * parts, shape.m, task.widths, shape.k // parts, format)
        for (rows, columns), unroll, height, panels, depth in itertools.product(
            best_register_tiles(problem, target)[:_REGISTER_TILES],
            (1, 2, 4),
            (32, 64, 128, 512),
            (1, 2, 4, 8),
            (256, 768, 4096),
        ):
            m, k = even_share(problem.m, height, rows), even_share(problem.k, depth * format.group, 16 * format.group)
            n = even_share(problem.panels(columns), panels, 1) * columns
            yield _in_format(entry_for(Tiles(1, m, n, k, rows, columns, unroll), problem.batch > 1, parts), format)


def _attention_entries(task: Task, target: CpuTarget) -> Iterator[list[Entry]]:
    shapes, formats = task.shapes, [_format(task, place) for place in range(2)]
    choices = [
        best_register_tiles(Problem.of(shape.b, shape.m, (shape.n,), shape.k, format), target)[:_REGISTER_TILES]
        for shape, format in zip(shapes, formats, strict=True)
    ]
    for first, second, unroll, height in itertools.product(choices[0], choices[1], (2, 4, 8), (32, 64, 128)):
        registers = first, second
        if shapes[0] != shapes[1] or registers[0] == registers[1]:
            m = even_share(shapes[0].m, height, math.lcm(*(rows for rows, _ in registers)))
            yield [
                _in_format(entry_for(Tiles(1, m, shape.n, shape.k, rows, columns, unroll), shape.b > 1), format)
                for shape, (rows, columns), format in zip(shapes, registers, formats, strict=True)
            ]


def _gpu_candidates(task: Task, target: GpuTarget, tensor_cores: bool) -> Iterator[list[Entry]]:
    shape = task.shapes[0]
    if task.op != "attention":
        yield from ([entry] for entry in _gpu_entries(shape, target, tensor_cores))
    # Two winners on Triton would be fused into a kernel that no trial has checked.
    if has_triton(target) and shape.dtype == "f32" and not task.is_in_attention:
        yield from triton_entries(task.shapes, target, PRECISIONS if tensor_cores else ("f32",), _gpu_splits(shape))


def _gpu_splits(shape: MatmulShape) -> tuple[int, ...]:
    return (1, 4, 8) if shape.k >= 1024 else (1,)


def _gpu_entries(shape: MatmulShape, target: GpuTarget, tensor_cores: bool) -> Iterator[Entry]:
    def divisors(extent: int, sizes: Sequence[int]) -> list[int]:
        return [size for size in sizes if extent % size == 0][-4:] or [1]

    # Each layout is a pipeline, the rows and columns that a thread or a warp takes, and the threads in that unit.
    layouts = [("GPU", rows, columns, 1) for rows in (1, 2, 4, 8, 16) for columns in (1, 4, 8)]
    if (tensor_cores or shape.dtype != "f32") and target.matrix_types:
        layouts += [
            ("GPU_TENSORCORE", rows, columns, target.subgroup_size) for rows in (16, 32, 64) for columns in (16, 32, 64)
        ]
    splits = _gpu_splits(shape)
    sizes = (1, 2, 4, 8, 16, 32, 64, 128)
    depths = (None, 2) if target.device == "vulkan" else (None,)
    for m, n, k, (pipeline, rows, columns, unit), parts, depth in itertools.product(
        divisors(shape.m, sizes), divisors(shape.n, sizes), divisors(shape.k, sizes[:-2]), layouts, splits, depths
    ):
        if m % rows or n % columns or shape.k % parts or m // rows * n // columns * unit > 512:
            continue
        settings = {
            "pipeline": pipeline,
            "work_group_tile_sizes": [1] * (shape.b * parts > 1) + [m, n, k],
            "work_group_sizes": [n // columns * unit, m // rows, 1],
            "pipeline_depth": depth,
            "split_k": parts,
        }
        entry = Entry.model_validate(settings)
        try:
            schedule = schedule_for(Choice(0, entry, foreign=False), shape, target)
        except ConfigError:
            continue
        if (schedule.depth or None) == depth and schedule.pipeline == pipeline:
            yield entry
