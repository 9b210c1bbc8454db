"""Choosing a device, and opening it."""

import ctypes
import os
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import iree.runtime as rt
from iree.runtime._binding import create_hal_driver, disable_leak_checker

from shark.errors import DeviceError
from shark.runtime import cpu, gpus
from shark.targets import ALIASES, GPU_KINDS, TARGETS, WORKER_SCRATCH_BYTES, Target

# Devices stay open on purpose, as do runners that a daemon thread holds. Neither is worth a report at exit.
disable_leak_checker()

MAX_THREADS = 64  # IREE's limit for one executor


@dataclass(frozen=True)
class Device:
    """Where and how a program runs: the one definition for runners, tuning and benchmarks."""

    kind: str
    index: int = 0
    threads: int = 1
    cuda_graphs: bool = False
    caches_buffers: bool = True

    @staticmethod
    def parse(name: str, threads: int | None = None) -> "Device":
        parts = re.fullmatch(rf"cpu|(gpu|{'|'.join(GPU_KINDS)})(?::(\d{{1,4}}))?", str(name).strip().lower())
        if not parts:
            numbered = ", ".join(f"{kind}, {kind}:N" for kind in GPU_KINDS)
            raise DeviceError(f"Unknown device {name!r}. Use cpu, {numbered}, or gpu, which is cuda.")
        if threads is not None and (isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1):
            raise DeviceError(f"threads must be a whole number of at least 1, not {threads!r}.")
        if parts[1]:
            return Device(parts[1].replace("gpu", "cuda"), int(parts[2] or 0))
        return Device("cpu", threads=min(int(threads or cpu.usable_cpus()), MAX_THREADS))

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"

    @property
    def driver(self) -> str:
        return self.kind if self.kind != "cpu" else "local-sync" if self.threads == 1 else "local-task"

    @property
    def allocators(self) -> list[str]:
        # Vulkan's driver pools memory itself, and cannot load weights through the caching allocator.
        return ["caching"] if self.caches_buffers and self.kind != "vulkan" else []

    @property
    def runtime_flags(self) -> list[str]:
        if self.driver == "local-task":
            # Unlike a plain group count, a maximum keeps workers inside the affinity mask.
            return [
                f"--task_topology_max_group_count={self.threads}",
                f"--task_worker_local_memory={WORKER_SCRATCH_BYTES}",
            ]
        return [f"--cuda_use_streams={str(not self.cuda_graphs).lower()}"] if self.kind == "cuda" else []

    @property
    def tool_flags(self) -> list[str]:
        """The same settings for IREE's own tools."""
        uri = self.driver if self.kind == "cpu" else f"{self.driver}://{self._gpu().path}"
        return [f"--device={uri}", *(f"--device_allocator={name}" for name in self.allocators), *self.runtime_flags]

    @property
    def hardware(self) -> str:
        """The name of the processor, which timings belong to."""
        return cpu.model_name() if self.kind == "cpu" else self._gpu().name

    def target(self, arch: str | None = None) -> Target:
        """The target named `arch`, or the best one for this device."""
        known = TARGETS[self.kind]
        if arch is None:
            if not (supported := self._supported_targets()):
                raise DeviceError(f"{self.hardware} runs none of the targets {', '.join(known)}. Use another device.")
            return supported[0]
        name = ALIASES.get(str(arch).lower(), str(arch).lower())
        if name not in known:
            others = [f"That is a target of the device {kind!r}. " for kind in TARGETS if name in TARGETS[kind]]
            raise DeviceError(
                f"Unknown target {arch!r} for {self.kind}. {''.join(others)}Use one of {', '.join(known)}."
            )
        return known[name]

    def require(self, target: Target) -> None:
        """Refuses a target whose binaries this device would run wrongly, or not at all."""
        supported = self._supported_targets()
        if target not in supported:
            raise DeviceError(
                f"{self} ({self.hardware}) cannot run {target.arch} code for {target.device}. "
                f"Build for one of: {', '.join(each.arch for each in supported)}."
            )

    def open(self) -> rt.HalDevice:
        # Flags are global and read when a driver is made. Devices are never closed,
        # because a buffer that outlives its device crashes the process.
        with _opening:
            if self not in _open_devices:
                rt.flags.parse_flags(*self.runtime_flags)
                try:
                    driver = create_hal_driver(self.driver)
                    chosen = driver.query_available_devices()[self.index]["device_id"]
                    _open_devices[self] = (driver, driver.create_device(chosen, allocators=self.allocators))
                    keep_forever(_open_devices[self])
                except (RuntimeError, ValueError) as error:
                    raise DeviceError(f"Cannot open {self}: {error}") from error
            return _open_devices[self][1]

    def _supported_targets(self) -> Sequence[Target]:
        return cpu.supported_targets() if self.kind == "cpu" else self._gpu().targets

    def _gpu(self) -> gpus.Gpu:
        found = gpus.find_gpus(self.kind)
        if self.index >= len(found):
            present = [f"{kind}:{i} ({gpu.name})" for kind in GPU_KINDS for i, gpu in enumerate(gpus.find_gpus(kind))]
            raise DeviceError(
                f"There is no device {self}. This machine has: {', '.join(['cpu', *present])}. Use one of those, "
                f"or build without running: compile_only, with a target ({', '.join(TARGETS[self.kind])})."
            )
        return found[self.index]


_opening = threading.Lock()
_open_devices: dict[Device, tuple[rt.HalDriver, rt.HalDevice]] = {}


def keep_forever(thing: object) -> None:
    """Even at exit. An output may outlive its device, and a forked child has none of the workers to wait for."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _forget_after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    _open_devices.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
