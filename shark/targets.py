"""The hardware that shark builds for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuTarget:
    """An instruction set. The kernel generator knows nothing else about a CPU."""

    arch: str
    lanes: int  # f32 values in a vector register
    registers: int
    machine: str  # LLVM's name for the CPU family
    llvm_cpu: str
    features: tuple[str, ...]  # what a host must have, by NumPy's names
    multiplies_by_lane: bool = False  # broadcast operands stay in registers, as on Arm
    device: str = "cpu"


Target = CpuTarget

# The scratch memory of each CPU worker. Its stack is too small for blocks of a matrix.
WORKER_SCRATCH_BYTES = 1 << 20

_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ")

# Best first. Binaries are built for a level and not for one CPU model, so they move between machines.
CPU_TARGETS = {
    target.arch: target
    for target in (
        CpuTarget("avx512", 16, 32, "x86_64", "x86-64-v4", _AVX512),
        CpuTarget("avx2", 8, 16, "x86_64", "x86-64-v3", _AVX2),
        CpuTarget("sse4", 4, 16, "x86_64", "x86-64-v2", ("SSE42", "POPCNT")),
        CpuTarget("neon", 4, 32, "aarch64", "generic", ("ASIMD",), multiplies_by_lane=True),
    )
}
