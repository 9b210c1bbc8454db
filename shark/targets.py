"""The hardware that shark builds for."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CpuTarget:
    """An instruction set. The kernel generator knows nothing else about a CPU."""

    arch: str
    lanes: int  # f32 values in a vector register
    registers: int
    machine: str  # LLVM's name for the CPU family
    llvm_cpu: str
    features: tuple[str, ...]  # what a host must have, by NumPy's names or, in lower case, by Linux's
    dots: tuple[str, ...] = ()  # its instructions for narrow formats: "pmadd", "vnni" and "bf16"
    llvm_features: str = ""  # beyond those of `llvm_cpu`
    device: str = "cpu"

    def has_registers_of(self, arch: str) -> bool:
        """Whether tiles that suit `arch` suit this too."""
        other = CPU_TARGETS.get(arch)
        return other is not None and (other.lanes, other.registers) == (self.lanes, self.registers)


@dataclass(frozen=True)
class GpuTarget:
    device: str  # "cuda" or "vulkan"
    arch: str
    subgroup_size: int  # threads in a warp
    shared_memory: int  # bytes for one work group
    matrix_types: tuple[str, ...] = ()  # operand types of the tensor cores or cooperative matrices
    max_threads: int = 1024
    vendor: int | None = None  # the PCI id of the only maker whose Vulkan devices run this target
    host_subgroup_size: int | None = None  # the default size that such a device must report
    triton_arch: int | None = None  # the compute capability that Triton builds for
    iree_arch: str | None = None  # what IREE's own kernels are built for, if it refuses `arch`


Target = CpuTarget | GpuTarget

# The scratch memory of each CPU worker. Its stack is too small for blocks of a matrix.
WORKER_SCRATCH_BYTES = 1 << 20

_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ")
_VNNI = (*_AVX512, "AVX512VNNI")
_FUSED = "+fast-dpwssd"  # Without this, LLVM takes VNNI's int16 instruction apart again.
_V3, _V4 = (8, 16, "x86_64", "x86-64-v3"), (16, 32, "x86_64", "x86-64-v4")

# Best first. Binaries are built for a level and not for one CPU model, so they move between machines.
CPU_TARGETS = {
    target.arch: target
    for target in (
        CpuTarget("avx512_bf16", *_V4, (*_VNNI, "avx512_bf16"), ("vnni", "bf16"), f"+avx512vnni,+avx512bf16,{_FUSED}"),
        CpuTarget("avx512_vnni", *_V4, _VNNI, ("vnni",), f"+avx512vnni,{_FUSED}"),
        CpuTarget("avx512", *_V4, _AVX512, ("pmadd",)),
        CpuTarget("avx2_vnni", *_V3, (*_AVX2, "avx_vnni"), ("vnni",), f"+avxvnni,{_FUSED}"),
        CpuTarget("avx2", *_V3, _AVX2, ("pmadd",)),
        CpuTarget("sse4", 4, 16, "x86_64", "x86-64-v2", ("SSE42", "POPCNT"), ("pmadd",)),
        CpuTarget("neon", 4, 32, "aarch64", "generic", ("ASIMD",)),
    )
}

_KB = 1024
_NVIDIA, _AMD = 0x10DE, 0x1002

# IREE refuses sm_90 and sm_100. Those GPUs run its PTX for sm_80, which their driver compiles at load.
# Triton's PTX for sm_90 has instructions that no other generation has.
CUDA_TARGETS = {
    target.arch: target
    for target in (
        GpuTarget("cuda", "sm_70", 32, 96 * _KB),
        GpuTarget("cuda", "sm_75", 32, 64 * _KB),
        GpuTarget("cuda", "sm_80", 32, 163 * _KB, ("f16", "bf16"), triton_arch=80),
        GpuTarget("cuda", "sm_86", 32, 99 * _KB, ("f16", "bf16"), triton_arch=80),
        GpuTarget("cuda", "sm_89", 32, 99 * _KB, ("f16", "bf16"), triton_arch=80),
        GpuTarget("cuda", "sm_90", 32, 227 * _KB, ("f16", "bf16"), triton_arch=90, iree_arch="sm_80"),
        GpuTarget("cuda", "sm_120", 32, 99 * _KB, ("f16", "bf16"), triton_arch=80),
        GpuTarget("cuda", "sm_121", 32, 99 * _KB, ("f16", "bf16"), triton_arch=80),
    )
}

# Best first. Reductions assume the target's subgroup size, and are wrong with any other.
VULKAN_TARGETS = {
    target.arch: target
    for target in (
        GpuTarget("vulkan", "ampere", 32, 48 * _KB, ("f16",), vendor=_NVIDIA, host_subgroup_size=32),
        GpuTarget("vulkan", "rdna3", 32, 32 * _KB, ("f16",), vendor=_AMD, host_subgroup_size=64),
        GpuTarget("vulkan", "rdna2", 32, 32 * _KB, vendor=_AMD, host_subgroup_size=64),
        GpuTarget("vulkan", "pascal", 32, 32 * _KB, host_subgroup_size=32),
        GpuTarget("vulkan", "llvmpipe", 8, 32 * _KB, host_subgroup_size=8),
        # This one uses no subgroup ops, so it runs anywhere. It has no 64-bit or 16-bit types.
        GpuTarget("vulkan", "vp_android_baseline_2022", 64, 16 * _KB, max_threads=128),
    )
}

TARGETS: dict[str, Mapping[str, Target]] = {"cpu": CPU_TARGETS, "cuda": CUDA_TARGETS, "vulkan": VULKAN_TARGETS}
GPU_KINDS = tuple(kind for kind in TARGETS if kind != "cpu")
ALIASES = {"a100": "sm_80", "h100": "sm_90", "sm_87": "sm_86", "sm_100": "sm_80"}


def for_iree(target: GpuTarget) -> GpuTarget:
    """The target of IREE's own codegen."""
    return CUDA_TARGETS[target.iree_arch] if target.iree_arch else target
