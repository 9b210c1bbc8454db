"""Timing rivals in interleaved rounds, and how sure the comparison is."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")
MIN_ROUNDS = 5


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleave(
    rivals: Mapping[Name, Callable[[], float]], rounds: int, limit_s: float = math.inf
) -> dict[Name, list[float]]:
    """Each rival returns its own time. All of them meet the same drift, and take turns to go first."""
    names, start = list(rivals), time.perf_counter()
    times: dict[Name, list[float]] = {name: [] for name in names}
    for number in range(rounds if names else 0):
        elapsed = time.perf_counter() - start
        if number >= MIN_ROUNDS and elapsed * (number + 1) / number > limit_s:
            break
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(rivals[name]())
    return times


@dataclass(frozen=True)
class Speedup:
    """The median of the rounds' ratios, with a 95% confidence interval."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(times: Sequence[float], over: Sequence[float]) -> "Speedup":
        # These order statistics hold the median whatever the distribution, so outliers do no harm.
        ratios = np.sort(np.array(over) / np.array(times))
        outside = max(0, math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios)) - 1) / 2))
        return Speedup(float(np.median(ratios)), float(ratios[outside]), float(ratios[-1 - outside]))

    def __str__(self) -> str:
        return f"{self.median:.3f}x ({self.low:.3f} to {self.high:.3f})"
