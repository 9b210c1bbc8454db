"""Which GPUs this machine has, and which targets each of them runs correctly."""

import ctypes
import functools
import re
from dataclasses import dataclass

import iree.runtime as rt

from shark.targets import CUDA_TARGETS, VULKAN_TARGETS, GpuTarget


@dataclass(frozen=True)
class Gpu:
    name: str
    path: str  # as IREE's tools address it
    targets: tuple[GpuTarget, ...]  # best first


def cuda_targets(major: int, minor: int) -> tuple[GpuTarget, ...]:
    """PTX runs on its own generation and on all later ones, but for Hopper's."""
    capability = major * 10 + minor
    older = [target for target in reversed(CUDA_TARGETS.values()) if int(target.arch[3:]) <= capability]
    older = [target for target in older if target.arch != "sm_90" or capability == 90]
    # On data-centre GPUs that IREE does not know, sm_80 comes nearer to their shared memory than later targets do.
    return tuple(sorted(older, key=lambda target: not (major in (9, 10) and target.arch in ("sm_90", "sm_80"))))


def vulkan_targets(description: str) -> tuple[GpuTarget, ...]:
    """`description` is what IREE's driver says of the device."""

    def number(key: str) -> int:
        found = re.search(rf"\b{key}(\w+)", description)
        return int(found[1], 0) if found else 0

    sizes = range(number("minSubgroupSize="), number("maxSubgroupSize=") + 1)
    return tuple(
        target
        for target in VULKAN_TARGETS.values()
        if target.vendor in (None, number("vendor_id: "))
        and (not target.matrix_types or "cooperativeMatrix=yes" in description)
        and (
            target.host_subgroup_size is None
            or (target.host_subgroup_size == number("subgroup: size=") and target.subgroup_size in sizes)
        )
    )


def _cuda_capability(index: int) -> tuple[int, int]:
    # IREE has loaded and initialised this library, but does not report the capability.
    cuda = ctypes.CDLL("libcuda.so.1")
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), 75, device)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
    return major.value, minor.value


@functools.cache
def find_gpus(kind: str) -> tuple[Gpu, ...]:
    try:
        driver = rt.get_driver(kind)
        found = driver.query_available_devices()
    except (RuntimeError, ValueError):  # The system has no such driver.
        return ()
    return tuple(
        Gpu(
            entry["name"],
            entry["path"],
            cuda_targets(*_cuda_capability(index))
            if kind == "cuda"
            else vulkan_targets(driver.dump_device_info(entry["device_id"])),
        )
        for index, entry in enumerate(found)
    )
