"""Where a call's time goes, from the events that IREE's benchmark tool records."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shark.errors import DeviceError
from shark.runtime.devices import Device
from shark.runtime.dispatches import Dispatch
from shark.runtime.executable import Executable
from shark.runtime.tensors import Array
from shark.tables import Table

_CALLS = 7
_TOOL_TYPES = {"bool": "i1", "bfloat16": "bf16", "complex64": "c64", "complex128": "c128"}


def benchmark_command(executable: Executable, device: Device, arrays: Sequence[Array], folder: Path) -> list[str]:
    """The `iree-benchmark-module` command line that runs as `device` does. Its files are written into `folder`."""
    executable.write_for_tools(folder / "model.vmfb")
    state = [
        np.ndarray(spec.shape, spec.numpy_dtype, executable.weights[name]) for name, spec in executable.signature.state
    ]
    inputs = []
    for number, array in enumerate([*state, *arrays]):
        name, file = array.dtype.name, folder / f"input{number}.bin"
        element = _TOOL_TYPES.get(name) or name.replace("uint", "ui").replace("int", "i").replace("float", "f")
        file.write_bytes(array.astype(name).tobytes())
        inputs.append(f"--input={''.join(f'{size}x' for size in array.shape)}{element}=@{file}")
    files = [f"--module={folder / 'model.vmfb'}", f"--parameters=model={folder / 'model.irpa'}"]
    return [_tool("iree-benchmark-module"), *device.tool_flags, *files, f"--function={executable.entry_point}", *inputs]


def dispatch_seconds(executable: Executable, device: Device, arrays: Sequence[Array]) -> list[tuple[Dispatch, float]]:
    """Each dispatch's median time over a few calls."""
    with tempfile.TemporaryDirectory() as name:
        capture, mode = Path(name) / "capture", "host-execution" if device.kind == "cpu" else "dispatch-events"
        recording = [f"--device_profiling_mode={mode},executable-metadata", f"--device_profiling_output={capture}"]
        _run(
            [*benchmark_command(executable, device, arrays, Path(name)), f"--benchmark_min_time={_CALLS}x", *recording]
        )
        lines = _run([_tool("iree-profile"), "export", "--format=ireeperf-jsonl", "--output=-", str(capture)])
    times, rows = defaultdict(list), defaultdict(list)
    for event in map(json.loads, lines.splitlines()):
        if event["record_type"] == "dispatch_event" or (event.get("op") == "dispatch" and "duration_ns" in event):
            times[event["key"]].append(event.get("duration_ns", 0) * 1e-9)
    for number, row in enumerate(executable.dispatches):
        rows[row.kernel].append(number)
    # Layers share a kernel, and its launches come in their order.
    seconds = {
        number: statistics.median(times[kernel][place :: len(numbers)] or [0])
        * len(times[kernel])
        / (_CALLS * len(numbers))
        for kernel, numbers in rows.items()
        for place, number in enumerate(numbers)
    }
    return [(row, seconds[number]) for number, row in enumerate(executable.dispatches)]


@dataclass(frozen=True, repr=False)
class Profile:
    """`rows` has each dispatch and its seconds. Printing adds up those of one op and shape."""

    rows: list[tuple[Dispatch, float]]
    peak_flops: float | None = None  # measured, for a CPU's threads together
    untuned: list[tuple[Dispatch, float]] | None = None

    def table(self) -> Table:
        groups, before = _grouped(self.rows), _grouped(self.untuned or [])
        total = sum(seconds for _, seconds in self.rows) or 1
        lines = []
        for key, members in sorted(groups.items(), key=lambda item: -sum(seconds for _, seconds in item[1])):
            seconds, first = sum(each for _, each in members), members[0][0]
            rate = sum(row.flops for row, _ in members) / seconds if seconds else 0
            layer = first.layer or Path(first.location).name
            cells = [
                f"{seconds * 1e3:.3f}",
                f"{sum(each for _, each in before[key]) * 1e3:.3f}" if key in before else "",
                f"{seconds / total:.1%}",
                f"{rate / 1e9:.1f}" if rate else "",
                f"{rate / self.peak_flops:.0%}" if rate and self.peak_flops else "",
            ]
            lines.append([str(len(members)), *key, *cells, layer + ", ..." * (len(members) > 1 and bool(layer))])
        headings = ["count", "op", "shape", "ms", "untuned ms", "share", "GFLOP/s", "of peak", "layer"]
        return Table(headings, lines).without_empty_columns()

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _grouped(rows: Sequence[tuple[Dispatch, float]]) -> dict[tuple[str, str], list[tuple[Dispatch, float]]]:
    groups: dict[tuple[str, str], list[tuple[Dispatch, float]]] = {}
    for row, seconds in rows:
        groups.setdefault((row.op, row.shape), []).append((row, seconds))
    return groups


def _tool(name: str) -> str:
    return str(Path(sys.modules["iree._runtime_libs"].__path__[0]) / name)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise DeviceError(f"IREE could not profile on this device: {done.stderr.strip()[:500]}")
    return done.stdout
