"""A config entry as a schedule that a GPU target can run, and that as IREE's attribute.

IREE accepts several illegal schedules and computes wrong results with them, so they are refused here.
"""

import math
from dataclasses import dataclass

from shark.annotate.assign import Choice
from shark.graph.matmuls import MatmulShape
from shark.targets import GpuTarget, for_iree

ENOUGH_WORK_GROUPS = 128  # about one for each multiprocessor of a large GPU

_MATRIX_PIPELINES = ("GPU_TENSORCORE", "SPIRVCooperativeMatrixVectorize")
_ELEMENT_BYTES = {"f16": 2, "bf16": 2, "f32": 4}
_MAX_SUMS_PER_THREAD = 256  # a thread has no more registers than this
_MAX_UNROLLED_PRODUCTS = 8192  # beyond this, the compiler takes minutes
_MAX_WORK_GROUPS = 65535  # along a grid's y and z


@dataclass(frozen=True)
class Schedule:
    target: GpuTarget
    pipeline: str  # as in a config
    tile: tuple[int, int, int]
    threads: tuple[int, int, int]
    share: tuple[int, int]  # the rows and columns of each warp with matrix instructions, or else of each thread
    operand_type: str
    uses_matrices: bool
    stages_operands: bool  # through shared memory
    depth: int | None
    store_stage: int
    split_k: int
    notes: tuple[str, ...]

    def attribute(self, loops: str) -> str:
        """The compilation_info for an op whose loops are, in order, the letters of `loops`, such as "bmnk"."""
        (m, n, k), (rows, columns) = self.tile, self.share

        def per_loop(**sizes: int) -> list[int]:
            return [sizes.get(loop, 0) for loop in loops]

        def level(**sizes: int) -> list[int]:
            return per_loop(**sizes)[: len(loops.rstrip("k"))]

        translation = f"workgroup_size = {list(self.threads)}"
        if self.target.device == "cuda":
            inner = f"thread = {per_loop(b=1, m=rows, n=columns)}, reduction = {per_loop(k=k)}"
            if self.uses_matrices:
                mma = f"#iree_gpu.mma_layout<NV_MMA_SYNC_F32_16x8x16_{self.operand_type.upper()}>"
                inner = f"subgroup = {per_loop(b=1, m=rows // 16, n=columns // 8)}, reduction = {per_loop(k=k // 16)}"
                inner += f", mma_kind = {mma}, convert_acc_gemm"
            staging = ", promote_operands = [0, 1]" if self.stages_operands else ""
            lowering = f"#iree_gpu.lowering_config<{{workgroup = {per_loop(b=1, m=m, n=n)}, {inner}{staging}}}>"
            translation = f"#iree_gpu.pipeline<TileAndFuse> {translation} subgroup_size = 32"
        else:
            levels = [level(b=1, m=m, n=n), level(b=1, m=rows, n=columns), per_loop(k=k)]
            stages = f", {{pipeline_depth = {self.depth or 0} : i64, store_stage = {self.store_stage} : i64}}"
            if self.uses_matrices:
                name = "CooperativeMatrixVectorize"
                levels.append(per_loop(b=1, m=16, n=16, k=16))
                translation += f" subgroup_size = {self.target.subgroup_size}{stages}"
            elif self.stages_operands:
                name, levels = "MatmulPromoteVectorize", [per_loop(b=1, m=m, n=n, k=k)]
                translation += stages
            else:
                name = "BaseVectorize"
            lowering = f"#iree_codegen.lowering_config<tile_sizes = {levels}>"
            translation = f"#iree_gpu.spirv_pipeline<{name}> {translation}"
        return (
            f"#iree_codegen.compilation_info<lowering_config = {lowering}, "
            f"translation_info = #iree_codegen.translation_info<pipeline = {translation}>>"
        )


def schedule_for(choice: Choice, shape: MatmulShape, target: GpuTarget) -> Schedule:
    entry, notes, target = choice.entry, [], for_iree(target)
    if shape.dtype not in _ELEMENT_BYTES:
        raise choice.error("match", f"GPU entries are for {', '.join(_ELEMENT_BYTES)}, and this is {shape}. Remove it.")
    tile, threads = _tile(choice, shape), threads_of(choice, target)
    wants_matrices = entry.pipeline in _MATRIX_PIPELINES
    narrow_type = _operand_type(choice, shape)
    uses_matrices = wants_matrices and narrow_type in target.matrix_types
    if uses_matrices:
        share = _warp_share(choice, tile, threads, target)
        if narrow_type != shape.dtype:
            notes.append(f"operands narrowed to {narrow_type}")
    else:
        if wants_matrices:
            notes.append(f"no tensor cores for {entry.precision or shape.dtype} on {target.arch}")
        share = _thread_share(choice, tile, threads)
        laid_out = (tile[1] // share[1], tile[0] // share[0], 1)
        if laid_out != threads:
            notes.append(f"threads {'x'.join(map(str, threads))} rearranged to cover the tile")
        threads = laid_out
    sums = tile[0] * tile[1] // math.prod(threads)
    check_registers(choice, sums, 0 if uses_matrices else sums * tile[2])
    operand_type = narrow_type if uses_matrices else shape.dtype
    stage_bytes = _stage_bytes(tile, _ELEMENT_BYTES[operand_type])
    if stage_bytes > target.shared_memory:
        raise choice.error(
            "work_group_tile_sizes",
            f"needs {stage_bytes} bytes of shared memory, and {target.arch} has {target.shared_memory}. Shrink it.",
        )
    # On Vulkan a plain entry reads its operands where they are, which is faster on some devices.
    is_direct = target.device == "vulkan" and entry.pipeline == "GPU" and not entry.pipeline_depth
    stages_operands = not is_direct and _can_stage(tile, threads, uses_matrices, operand_type, target)
    depth, store_stage = None, None
    if target.device == "vulkan" and stages_operands:
        steps = shape.k // entry.split_k // tile[2]
        depth, store_stage = _pipelining(choice, target.shared_memory // stage_bytes, steps, uses_matrices)
    if (depth or 0) != (entry.pipeline_depth or 0):
        reason = "has no effect here" if depth is None else f"cut to {depth} to fit shared memory and the steps along K"
        notes.append(f"pipeline_depth {entry.pipeline_depth} {reason}")
    notes += _ignored_details(choice, share, uses_matrices, store_stage, target)
    return Schedule(
        target=target,
        pipeline=entry.pipeline if uses_matrices or not wants_matrices else "GPU",
        tile=tile,
        threads=threads,
        share=share,
        operand_type=operand_type,
        uses_matrices=uses_matrices,
        stages_operands=stages_operands,
        depth=depth,
        store_stage=1 if store_stage is None else store_stage,
        split_k=entry.split_k,
        notes=tuple(notes),
    )


def check_registers(choice: Choice, sums: int, products: int) -> None:
    """A thread holds `sums`, and computes `products` without tensor cores in one step along K."""
    if sums > _MAX_SUMS_PER_THREAD or products > _MAX_UNROLLED_PRODUCTS:
        raise choice.error(
            "work_group_tile_sizes", "is more than a thread's registers hold. Shrink it, or add threads."
        )


def _operand_type(choice: Choice, shape: MatmulShape) -> str:
    """What the entry asks for, whether or not the device has tensor cores for it."""
    pipeline, asked = choice.entry.pipeline, choice.entry.precision
    possible = [shape.dtype]  # the default first
    if shape.dtype == "f32" and pipeline in _MATRIX_PIPELINES:
        possible = ["f32"] * (pipeline != "GPU_TENSORCORE") + ["f16", "bf16"]
    if asked and asked not in possible:
        raise choice.error(
            "precision",
            f"{pipeline} computes {shape} in {' or '.join(possible)}, not in {asked}. Use that, or another pipeline.",
        )
    return asked or possible[0]


def asked_tile(choice: Choice) -> tuple[int, int, int] | None:
    if not choice.entry.work_group_tile_sizes:
        return None
    *batch, m, n, k = choice.entry.work_group_tile_sizes
    if any(size != 1 for size in batch):
        raise choice.error("work_group_tile_sizes", "a GPU work group takes one matrix of a batch. Start it with 1.")
    return m, n, k


def _tile(choice: Choice, shape: MatmulShape) -> tuple[int, int, int]:
    if not (tile := asked_tile(choice)):
        raise choice.error("work_group_tile_sizes", "missing. A GPU entry needs it, as [M, N, K].")
    entry, (m, n, k) = choice.entry, tile
    for name, size, extent in (("M", m, shape.m), ("N", n, shape.n), ("K", k, shape.k // entry.split_k)):
        if extent % size:
            split = " after the split" if name == "K" and entry.split_k > 1 else ""
            raise choice.error(
                "work_group_tile_sizes", f"{size} does not divide the {name} of {shape}{split}. Use a divisor."
            )
    if max(shape.m // m, shape.b * entry.split_k) > _MAX_WORK_GROUPS:
        raise choice.error("work_group_tile_sizes", f"gives {shape} more work groups than a grid has. Enlarge it.")
    return m, n, k


def threads_of(choice: Choice, target: GpuTarget) -> tuple[int, int, int]:
    if not choice.entry.work_group_sizes:
        raise choice.error("work_group_sizes", "missing. A GPU entry needs it, as threads in [x, y, z].")
    x, y, z = [*choice.entry.work_group_sizes, 1, 1][:3]
    if x * y * z > target.max_threads:
        raise choice.error(
            "work_group_sizes", f"{x * y * z} threads exceed {target.arch}'s {target.max_threads}. Use fewer."
        )
    if x * y * z % target.subgroup_size:
        raise choice.error(
            "work_group_sizes", f"{x * y * z} threads are not whole warps. Use a multiple of {target.subgroup_size}."
        )
    return x, y, z


def _warp_share(
    choice: Choice, tile: tuple[int, int, int], threads: tuple[int, int, int], target: GpuTarget
) -> tuple[int, int]:
    across, partial = divmod(threads[0], target.subgroup_size)
    if partial or threads[2] != 1:
        raise choice.error(
            "work_group_sizes", f"tensor cores need whole warps in x (a multiple of {target.subgroup_size}) and 1 in z."
        )
    if target.device == "vulkan" and math.prod(threads).bit_count() != 1:
        raise choice.error("work_group_sizes", "cooperative matrices need powers of two.")
    multiples = (16 * threads[1], (8 if target.device == "cuda" else 16) * across, 16)
    if any(size % multiple for size, multiple in zip(tile, multiples, strict=True)):
        raise choice.error(
            "work_group_tile_sizes", f"with these warps, tensor cores need multiples of {list(multiples)}."
        )
    return tile[0] // threads[1], tile[1] // across


def _thread_share(choice: Choice, tile: tuple[int, int, int], threads: tuple[int, int, int]) -> tuple[int, int]:
    count = math.prod(threads)
    # The entry's own layout if it covers the tile, and otherwise the one whose loads are widest.
    for across in (threads[0] * (threads[2] == 1), tile[1] // 4, tile[1] // 2, tile[1], *range(1, count + 1)):
        if across and tile[1] % across == 0 and count % across == 0 and tile[0] % (count // across) == 0:
            return tile[0] // (count // across), tile[1] // across
    raise choice.error(
        "work_group_sizes", f"{count} threads cannot share a {tile[0]}x{tile[1]} tile evenly. Use a divisor."
    )


def _stage_bytes(tile: tuple[int, int, int], element_bytes: int) -> int:
    """IREE pads each row by 16 bytes, against bank conflicts."""
    m, n, k = tile
    return m * (k * element_bytes + 16) + k * (n * element_bytes + 16)


def _can_stage(
    tile: tuple[int, int, int], threads: tuple[int, int, int], uses_matrices: bool, dtype: str, target: GpuTarget
) -> bool:
    if target.device == "cuda":
        return True
    if uses_matrices:  # A lone warp loads its matrices straight from global memory.
        return math.prod(threads) > target.subgroup_size
    if threads[0] == 1:  # IREE's staged pipeline would then look for the rows' threads in x.
        return False
    # Vulkan's copies into shared memory move 16 bytes in each thread.
    vector = 16 // _ELEMENT_BYTES[dtype]
    m, n, k = tile
    copies_evenly = all(size % (vector * math.prod(threads)) == 0 for size in (m * k, k * n))
    return copies_evenly and all(size.bit_count() == 1 for size in (*tile, *threads)) and min(k, n) >= vector


def _pipelining(choice: Choice, copies: int, steps: int, uses_matrices: bool) -> tuple[int, int]:
    """The depth and the store stage nearest to the entry's, with room for `copies` of the tiles in shared memory."""
    stores_early = choice.entry.store_stage == 0
    # Cooperative matrices keep a copy more than the depth. Otherwise an early store does, even at depth 0.
    if not uses_matrices and copies < 2:
        stores_early = False
    depth = min(choice.entry.pipeline_depth or 0, copies - (uses_matrices or stores_early), steps - 1)
    return depth, 0 if stores_early else 1


def _ignored_details(
    choice: Choice, share: tuple[int, int], uses_matrices: bool, store_stage: int | None, target: GpuTarget
) -> list[str]:
    entry = choice.entry
    instruction = [16, 8 if target.device == "cuda" else 16, 16] if uses_matrices else None
    compiled = {
        "parallel_tile_sizes": (entry.parallel_tile_sizes and entry.parallel_tile_sizes[-2:], list(share)),
        "vector_tile_sizes": (entry.vector_tile_sizes and entry.vector_tile_sizes[-3:], instruction),
        "subgroup_size": (entry.subgroup_size, target.subgroup_size),
        "store_stage": (entry.store_stage, store_stage),
    }
    ignored = [field for field, (asked, actual) in compiled.items() if asked is not None and asked != actual]
    return [f"{', '.join(ignored)} set by the device"] if ignored else []
