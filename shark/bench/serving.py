"""What runs in an engine's own process."""

import resource
import sys
import time
from pathlib import Path

from shark.bench.engines import Built, Call, Engine
from shark.bench.subject import Subject
from shark.runtime.tensors import Array, to_numpy
from shark.runtime.timing import seconds_of

_PAUSE_S = 0.02  # for the last engine's spinning workers to go to sleep
_TURN_S = 0.05
_calls: list[Call] = []


def build(engine: Engine, subject: Subject, path: Path) -> tuple[Built, float]:
    if subject.frontend in ("torch", "tensorflow"):
        __import__(subject.frontend)  # Importing the framework is not compiling.
    start = time.perf_counter()
    built = engine.build(subject, path) if engine.build else Built()
    return built, time.perf_counter() - start


def load(engine: Engine, subject: Subject, path: Path) -> tuple[list[Array], float]:
    """The outputs, and the time until the first call has returned them."""
    start = time.perf_counter()
    _calls[:] = [engine.load(subject, path)]
    outputs = [to_numpy(output).copy() for output in _calls[0]()]
    return outputs, time.perf_counter() - start


def take_turn() -> list[float]:
    """The times of a few calls in a row, after some that warm the caches and wake the workers."""
    time.sleep(_PAUSE_S)
    for limit_s in (_TURN_S / 3, _TURN_S):
        times, end = list[float](), time.perf_counter() + limit_s
        while not times or time.perf_counter() < end:
            times.append(seconds_of(_calls[0]))
    return times


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage starts from the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)
