import zlib

import pytest

from shark.bundle.worker import Worker
from shark.tuning import space, tuner


@pytest.fixture
def scripted_times(monkeypatch):
    """Candidates are really compiled, run and checked, but a script says how long they took.

    Those unrolled 4 times are fastest. Returns the script: `whole_model` is the tuned model's time, and
    `measured` grows by the name of each case.
    """

    class Script:
        whole_model = 0.8
        before = staticmethod(lambda: None)

    Script.measured = []
    measure = Worker.measure

    def scripted(self, contest):
        Script.before()
        outcomes = measure(self, contest)
        for outcome in outcomes:
            Script.measured.append(outcome.name)
            seconds = {"[]": 1, "untuned": 1, "tuned": Script.whole_model}.get(outcome.name)
            noise = zlib.crc32(outcome.name.encode()) % 100 / 10_000
            outcome.seconds[:] = [seconds or (0.7 if ", 4]" in outcome.name else 1.1) + noise] * 20
        return outcomes

    monkeypatch.setattr(Worker, "measure", scripted)
    return Script


@pytest.fixture
def small_space(monkeypatch):
    """Nine candidates for each task, so that a search ends by exhausting them and not by the clock."""

    def few(*arguments):
        everything = space.candidates(*arguments)
        return [each for unroll in (1, 2, 4) for each in [c for c in everything if f", {unroll}]" in c][:3]]

    monkeypatch.setattr(tuner, "candidates", few)
