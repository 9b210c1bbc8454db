import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from opinfo import samples, yardstick

import shark


def test_a_seeded_slice_is_right_or_listed_as_refused():
    command = [sys.executable, "-m", "opinfo.yardstick", "--slice", "12"]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(shark.__file__).parents[1])])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0 wrong, 0 crashed" in done.stdout and ": 0 right" not in done.stdout


@pytest.mark.parametrize(
    ("verdict", "is_listed", "is_fine"),
    [
        ("right", False, True),
        ("refused", True, True),
        ("right", True, False),
        ("refused", False, False),
        ("wrong", True, False),
        ("crashed", False, False),
    ],
)
def test_the_list_of_refusals_is_strict(verdict, is_listed, is_fine):
    assert bool(yardstick.surprises({"add": (verdict, "")}, {"add"} if is_listed else set())) != is_fine


@pytest.mark.parametrize("spoil", [lambda x: x * 1.001, lambda x: x.double(), lambda x: x[None]])
def test_other_values_types_or_shapes_are_wrong(spoil, monkeypatch):
    monkeypatch.setattr(shark, "SharkRunner", lambda model, *_, **__: lambda *xs: map(spoil, model(*xs)))
    assert samples.judge("abs")[0] == "wrong"


def test_the_run_goes_on_after_a_crash(monkeypatch):
    def judge(name, seed):
        if name == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        return {"fine": ("right", "")}[name]

    monkeypatch.setattr(yardstick, "judge", judge)
    verdicts = {name: verdict for name, (verdict, _) in yardstick.verdicts(["dies", "raises", "fine"], 0)}
    assert verdicts == {"dies": "crashed", "raises": "crashed", "fine": "right"}
