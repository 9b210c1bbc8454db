"""Choosing what to try next, from the timings so far."""

import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from shark.tuning.space import UNTUNED, Candidate, features

_FAILED = 3.0  # A failure counts as this slowdown, and no timing counts as worse.
_EFFECT = 0.1  # the expected size of one feature's effect on the logarithm of the time
_NOISE = 0.04  # of a timing, with what the features do not explain


class Search:
    """Thompson sampling, on a model in which each feature of a candidate scales its time."""

    def __init__(self, space: Sequence[Candidate], first: Sequence[Candidate], similar: Sequence[Candidate]) -> None:
        """`first` are tried as they are. `similar` won on other shapes, and the nearest to each is tried next."""
        self._space = list(space)
        traits = [features(candidate) for candidate in space]
        self._columns = {name: column for column, name in enumerate(sorted(set().union(*traits)))}
        self._matrix = np.array([self._row(candidate) for candidate in space]).reshape(
            len(space), len(self._columns) + 1
        )
        nearest = [self._space[int(np.argmax(self._matrix @ self._row(other)))] for other in similar if space]
        self._seeds = list(dict.fromkeys([*first, *nearest]))

    def is_exhausted(self, ratios: Mapping[Candidate, float | None]) -> bool:
        return all(candidate in ratios for candidate in (*self._seeds, *self._space))

    def propose(self, ratios: Mapping[Candidate, float | None], count: int) -> list[Candidate]:
        """`ratios` has each tried candidate's time over the untuned one, or None if it failed."""
        chosen = [seed for seed in self._seeds if seed not in ratios][:count]
        tried = [candidate for candidate in ratios if candidate != UNTUNED]
        rows = np.array([self._row(candidate) for candidate in tried]).reshape(len(tried), self._matrix.shape[1])
        slowdowns = np.array([math.log(min(ratios[candidate] or _FAILED, _FAILED)) for candidate in tried])
        covariance = np.linalg.inv(rows.T @ rows / _NOISE**2 + np.eye(rows.shape[1]) / _EFFECT**2)
        mean, spread = covariance @ rows.T @ slowdowns / _NOISE**2, np.linalg.cholesky(covariance)
        random = np.random.default_rng(zlib.crc32("".join(tried).encode()))
        is_open = np.array([candidate not in ratios and candidate not in chosen for candidate in self._space], bool)
        while len(chosen) < count and is_open.any():
            # Every other pick trusts the model, and the rest explore where it is unsure.
            effects = mean + spread @ random.standard_normal(mean.size) * (1.0 if len(chosen) % 2 else 0.3)
            best = int(np.argmin(np.where(is_open, self._matrix @ effects, np.inf)))
            is_open[best] = False
            chosen.append(self._space[best])
        return chosen

    def _row(self, candidate: Candidate) -> list[float]:
        row = [0.0] * len(self._columns) + [1.0]
        for name in features(candidate) & self._columns.keys():
            row[self._columns[name]] = 1.0
        return row
