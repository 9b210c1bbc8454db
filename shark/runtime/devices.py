"""Choosing a device, and opening it."""

import threading
from dataclasses import dataclass

import iree.runtime as rt
from iree.runtime._binding import create_hal_driver

from shark.errors import DeviceError
from shark.runtime import cpu
from shark.targets import CPU_TARGETS, WORKER_SCRATCH_BYTES, Target

MAX_THREADS = 64  # IREE's limit for one executor


@dataclass(frozen=True)
class Device:
    """Where and how a program runs."""

    kind: str
    threads: int

    @staticmethod
    def parse(name: str, threads: int | None = None) -> "Device":
        if name != "cpu":
            raise DeviceError(f"Unknown device {name!r}. Use 'cpu'.")
        if threads is not None and (type(threads) is not int or threads < 1):
            raise DeviceError(f"threads must be a whole number of at least 1, not {threads!r}.")
        return Device(name, min(threads or cpu.usable_cpus(), MAX_THREADS))

    @property
    def driver(self) -> str:
        return "local-sync" if self.threads == 1 else "local-task"

    @property
    def runtime_flags(self) -> list[str]:
        # Unlike a plain group count, a maximum keeps workers inside the affinity mask.
        return [
            f"--task_topology_max_group_count={self.threads}",
            f"--task_worker_local_memory={WORKER_SCRATCH_BYTES}",
        ]

    def target(self, arch: str | None = None) -> Target:
        """The target named `arch`, or the best one for this device."""
        if arch is None:
            if not (supported := cpu.supported_targets()):
                raise DeviceError(f"This CPU has none of the instruction sets {', '.join(CPU_TARGETS)}.")
            return supported[0]
        if arch not in CPU_TARGETS:
            raise DeviceError(f"Unknown target {arch!r} for {self.kind}. Use one of {', '.join(CPU_TARGETS)}.")
        return CPU_TARGETS[arch]

    def require(self, target: Target) -> None:
        """Refuses a target whose binaries this device would run wrongly, or not at all."""
        if not cpu.runs(target):
            have = ", ".join(supported.arch for supported in cpu.supported_targets())
            raise DeviceError(f"This CPU cannot run {target.arch} code. Build for one of: {have}.")

    def open(self) -> rt.HalDevice:
        # Flags are global and read when a driver is made. Devices are never closed,
        # because a buffer that outlives its device crashes the process.
        with _opening:
            if self not in _open_devices:
                rt.flags.parse_flags(*self.runtime_flags)
                driver = create_hal_driver(self.driver)
                _open_devices[self] = (driver, driver.create_default_device(allocators=["caching"]))
            return _open_devices[self][1]


_opening = threading.Lock()
_open_devices: dict[Device, tuple[rt.HalDriver, rt.HalDevice]] = {}
