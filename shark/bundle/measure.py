"""Checking and timing a contest in this process."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np

from shark.bundle.cases import Contest, Data, Outcome, Seeded
from shark.child import announce
from shark.errors import SharkError
from shark.runtime.devices import Device
from shark.runtime.session import Session
from shark.runtime.tensors import Array
from shark.runtime.timing import interleave
from shark.verify import relative_error


def realise(data: Data) -> Array:
    return data.make() if isinstance(data, Seeded) else data


def measure(
    contest: Contest,
    device: Device,
    rivals: Mapping[str, Callable[[], float]] = {},
) -> list[Outcome]:
    """`rivals` are timed in the same rounds."""
    weights = {name: realise(data) for name, data in contest.weights.items()}
    inputs, expected = [realise(data) for data in contest.inputs], contest.expected
    sessions: dict[str, Session] = {}
    outcomes: dict[str, Outcome] = {}
    for case in contest.cases:
        announce(case.name)
        try:
            session = Session(
                case.executable.with_weights(weights),
                dataclasses.replace(device, cuda_graphs=case.executable.cuda_graphs),
            )
            outputs = session.run(inputs)
        except SharkError as error:
            outcomes[case.name] = Outcome(case.name, "failed", message=str(error))
            if not expected:
                break  # Nothing is left to check the others against.
            continue
        expected = expected or outputs
        worst = max(map(relative_error, outputs, expected))
        if worst <= case.tolerance:
            outcomes[case.name], sessions[case.name] = Outcome(case.name, "ok", error=worst), session
        else:
            outcomes[case.name] = Outcome(case.name, "wrong", message=f"relative error {worst:.2g}")

    def timed(name: str) -> float:
        announce(name)
        if contest.cold_bytes:
            _other_memory(contest.cold_bytes)[::8].sum()  # one word of each cache line
        return sessions[name].seconds(inputs)

    times = interleave(
        {**{name: functools.partial(timed, name) for name in sessions}, **rivals}, contest.rounds, contest.limit_s
    )
    outcomes |= {name: Outcome(name, "ok") for name in rivals}
    return [dataclasses.replace(outcome, seconds=times.get(name, [])) for name, outcome in outcomes.items()]


@functools.lru_cache(maxsize=1)
def _other_memory(nbytes: int) -> Array:
    return np.ones(nbytes // 8, np.int64)
