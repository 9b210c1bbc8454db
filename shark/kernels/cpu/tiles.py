"""How a contraction is cut up on a CPU: the untuned choice, and fitting a config's choice to the registers."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from shark.annotate.config import MAX_TILE, Entry
from shark.graph.sizes import Size, ceil_div, spelt, typical
from shark.kernels.cpu.dots import registers_for_sums
from shark.runtime.formats import F32, Format
from shark.targets import WORKER_SCRATCH_BYTES, CpuTarget

MAX_UNROLL = 16
MAX_ROWS = 16
_MAX_NARROW_ROWS = 8  # With more, LLVM loads the broadcasts ahead and spills sums.
_FMA_LATENCY = 4.5  # in practice, in cycles that each start two FMAs and two loads
_LOAD_CYCLES = 0.6  # Loads never quite reach two a cycle beside the arithmetic.
_PANEL_CYCLES = 0.15  # for a word of the right operand, which comes from the second-level cache
_LHS_BLOCK_BYTES = 256 << 10  # stays in any recent core's second-level cache
_MAX_DEPTH = 1536
_STREAMS = 4  # that a lone register tile reads its weights in
_DYNAMIC_ROWS = 192  # a multiple of most register tiles
_WORK_GROUP_FMAS = 4096  # what starting a work group costs
_RUN_LENGTH = 8  # IREE's threads claim this many work groups at a time, once there are enough for all to do so


@dataclass(frozen=True)
class Problem:
    """One kernel's loops. Matmuls that share their left operand lie side by side along N."""

    batch: int
    m: int
    widths: tuple[int, ...]
    k: int
    dynamic: str = ""  # the letters of the sizes that vary, which hold typical values
    format: Format = F32

    @staticmethod
    def of(batch: Size, m: Size, widths: Sequence[Size], k: Size, format: Format = F32) -> "Problem":
        sizes = {"b": batch, "m": m, "n": sum(widths), "k": k}
        dynamic = "".join(axis for axis, size in sizes.items() if not isinstance(size, int))
        # A dynamic batch or M may be small, and the work must be shared out well even then.
        rows = m if isinstance(m, int) else min(typical(m), _DYNAMIC_ROWS)
        depth = format.words(k) * format.group if isinstance(k, int) else typical(k)
        return Problem(
            batch if isinstance(batch, int) else 1, rows, tuple(map(typical, widths)), depth, dynamic, format
        )

    def limit(self, axis: str, size: int) -> int:
        """The largest useful tile along `axis`."""
        return MAX_TILE if axis in self.dynamic else size

    def panels(self, columns: int) -> int:
        return sum(ceil_div(width, columns) for width in self.widths)


@dataclass(frozen=True)
class Tiles:
    batch: int  # these four are a work group's share
    m: int
    n: int
    k: int
    rows: int  # these two are the register tile
    columns: int
    unroll: int


def register_tiles(target: CpuTarget, format: Format = F32) -> list[tuple[int, int]]:
    """Every tile whose sums fit in registers, beside one row of the right operand and one broadcast."""
    return [
        (rows, vectors * target.lanes)
        for vectors in range(1, 9)
        for rows in range(1, MAX_ROWS + 1)
        if (rows + 1) * vectors + 1 <= registers_for_sums(format, target)
    ]


def _cycles_per_step(problem: Problem, rows: int, columns: int, target: CpuTarget) -> float:
    """An estimate for one step along K of the whole problem."""
    vectors = columns // target.lanes

    def tile(height: int) -> float:
        # Loads mostly overlap the arithmetic. What they still cost favours square tiles.
        return (
            max(height * vectors / 2, (height + vectors) * _LOAD_CYCLES, columns * _PANEL_CYCLES, _FMA_LATENCY)
            + (height + vectors) / 20
        )

    last = tile(problem.m % rows) if problem.m % rows else 0
    return (problem.m // rows * tile(rows) + last) * problem.panels(columns)


def best_register_tiles(problem: Problem, target: CpuTarget, columns: int | None = None) -> list[tuple[int, int]]:
    """Best first, of all widths or of one."""
    tallest = min(problem.m, MAX_ROWS if problem.format is F32 else _MAX_NARROW_ROWS)
    fitting = [
        tile for tile in register_tiles(target, problem.format) if tile[0] <= tallest and columns in (None, tile[1])
    ]
    return sorted(fitting, key=lambda tile: _cycles_per_step(problem, tile[0], tile[1], target))


def finish_time(work_groups: int, fmas_each: int, threads: int) -> float:
    """An estimate, in FMAs, of when the last thread finishes."""
    threads = max(threads, 2)  # A saved model may run on more threads than it was built for.
    run = _RUN_LENGTH if work_groups >= _RUN_LENGTH * threads else 1
    rounds, rest = divmod(work_groups, run * threads)
    # Threads never keep quite in step, so long runs also lose a part of one.
    return (rounds * run + min(rest, run) + run / 8) * (fmas_each + _WORK_GROUP_FMAS)


def untuned_tiles(problem: Problem, target: CpuTarget, threads: int, registers: tuple[int, int] | None = None) -> Tiles:
    rows, columns = registers or best_register_tiles(problem, target)[0]
    rows = min(rows, problem.m)
    group = problem.format.group
    k = even_share(problem.k, _MAX_DEPTH * group, 16 * group)
    m = even_share(problem.m, min(max(_LHS_BLOCK_BYTES * group // (4 * k), 64), 256), rows)
    panels = problem.panels(columns)
    heights = (
        [m] if "m" in problem.dynamic else {even_share(problem.m, max(rows, m // cut), rows) for cut in (1, 2, 4, 8)}
    )
    batches = [1] if "b" in problem.dynamic else {even_share(problem.batch, size, 1) for size in (1, 4, 16, 64, 256)}

    def cost(choice: tuple[int, int, int]) -> float:
        batch, height, share = choice
        across = ceil_div(problem.batch, batch) * ceil_div(panels, share)
        # Each block reads the right operand again, which costs about as much as one more row.
        fmas = batch * (height + 1) * share * columns * problem.k // group
        if "m" in problem.dynamic:  # Any number of blocks must be shared out well.
            return sum(finish_time(across * blocks, fmas, threads) / blocks for blocks in (1, 2, 3))
        return finish_time(across * ceil_div(problem.m, height), fmas, threads)

    shares = {even_share(panels, share, 1) for share in range(1, 17)}
    batch, m, share = min(itertools.product(sorted(batches), sorted(heights), sorted(shares)), key=cost)
    n = share * columns
    return within_scratch(Tiles(batch, m, n, k, rows, columns, _STREAMS if rows == problem.m else 2), problem)


def fitted_tiles(
    entry: Entry, problem: Problem, target: CpuTarget, threads: int, *, transposed: bool, foreign: bool
) -> tuple[Tiles, list[str]]:
    """The entry's tiles as this CPU can run them, and what had to change.

    `foreign` says that the entry was tuned on another instruction set.
    """
    notes = []
    registers = None
    vector = _last(entry.vector_tile_sizes, 3)
    if vector:
        rows, columns = vector[0], ceil_div(vector[1], target.lanes) * target.lanes
        if not foreign and (min(rows, problem.m), columns) in register_tiles(target, problem.format):
            registers = (rows, columns)
    tiles = untuned_tiles(problem, target, threads, registers)
    if len(vector) == 3:
        tiles = dataclasses.replace(tiles, unroll=min(vector[2], MAX_UNROLL))
    if vector != (tiles.rows, tiles.columns, tiles.unroll)[: len(vector)]:
        notes.append(f"vector tile {spelt(*vector)} refitted to {target.arch}")
    if entry.work_group_tile_sizes:
        asked = batch, m, n, k = (1, *entry.work_group_tile_sizes)[-4:]
        if transposed:
            asked = batch, m, n, k = batch, n, m, k
            notes.append("computed transposed, so M and N are exchanged")
        if foreign:
            m = ceil_div(m, tiles.rows) * tiles.rows
        n = min(ceil_div(n, tiles.columns), problem.limit("n", problem.panels(tiles.columns))) * tiles.columns
        batch, m = min(batch, problem.limit("b", problem.batch)), min(m, problem.limit("m", problem.m))
        tiles = dataclasses.replace(
            tiles, batch=batch, m=m, n=n, k=problem.k if "k" in problem.dynamic else min(k, problem.k)
        )
        tiles = within_scratch(tiles, problem)
        if asked != (tiles.batch, tiles.m, tiles.n, tiles.k):
            notes.append(f"tile {spelt(*entry.work_group_tile_sizes)} fitted to the op and the vector tile")
    return tiles, notes


def entry_for(tiles: Tiles, is_batched: bool, split_k: int = 1, transposed: bool = False) -> Entry:
    """The entry that asks for `tiles`."""
    m, n = (tiles.n, tiles.m) if transposed else (tiles.m, tiles.n)
    return Entry(
        pipeline="CPU",
        work_group_tile_sizes=[min(size, MAX_TILE) for size in [tiles.batch] * is_batched + [m, n, tiles.k]],
        vector_tile_sizes=[tiles.rows, tiles.columns, tiles.unroll],
        split_k=split_k,
    )


def within_scratch(tiles: Tiles, problem: Problem) -> Tiles:
    """Sums that wait for the next block of K are kept in the worker's scratch memory."""
    capacity = WORKER_SCRATCH_BYTES // 8
    if tiles.k >= problem.k or (tiles.m + tiles.rows) * tiles.n <= capacity:
        return tiles
    m = min(tiles.m, math.isqrt(capacity) // tiles.rows * tiles.rows)
    return dataclasses.replace(
        tiles, m=m, n=min(tiles.n, capacity // (m + tiles.rows) // tiles.columns * tiles.columns)
    )


def even_share(extent: int, limit: int, multiple: int) -> int:
    """A block size near `limit` that leaves no small last block."""
    return min(extent, ceil_div(ceil_div(extent, ceil_div(extent, limit)), multiple) * multiple)


def _last(sizes: Sequence[int] | None, count: int) -> tuple[int, ...]:
    return tuple(sizes or ())[-count:]
