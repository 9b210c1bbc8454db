"""What this machine's CPU can run, and how much of it this process may use."""

import functools
import math
import os
import platform
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from shark.targets import CPU_TARGETS, CpuTarget


def runs(target: CpuTarget) -> bool:
    return all(__cpu_features__.get(name) or name in _described().get("flags", "").split() for name in target.features)


def supported_targets() -> list[CpuTarget]:
    """Best first."""
    return [target for target in CPU_TARGETS.values() if runs(target)]


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs in the affinity mask, or fewer under a container's quota, which IREE does not read."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroups / file).exists() for file in files):
            quota, period = " ".join((cgroups / file).read_text() for file in files).split()
            if quota.isdigit():
                count = min(count, math.ceil(int(quota) / int(period)))
    return count


def model_name() -> str:
    """Virtual machines give one name to several generations, so the family and the model are part of it."""
    fields = _described()
    numbers = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    return ", ".join([fields.get("model name") or platform.processor() or platform.machine(), *numbers])


@functools.cache
def _described() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in info.read_text().splitlines()) if info.exists() else ()
    return {key.strip(): value.strip() for key, _, value in lines}
