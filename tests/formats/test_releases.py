"""Files that earlier releases wrote. If one stops opening, change the reader and not the file."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import shark
from shark.annotate.reading import read_config
from shark.bench.results import Comparison
from shark.runtime import cpu
from shark.runtime.timing import Speedup
from shark.targets import CPU_TARGETS
from shark.tuning.database import Database, Trial
from shark.tuning.space import entries_of

pytestmark = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)


def holds(new, old):
    """A later release may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def check_model(runner, folder):
    with np.load(folder / "expected.npz") as expected:
        for length in (5, 2):
            assert_close(runner(expected["ids"][:length]), expected["output"][:length], 2e-2)
    with pytest.raises(shark.InputError, match="10"):
        runner(np.array([10]))
    assert [(row.source, row.precision) for row in runner.dispatches if row.matmuls] == [
        ("config", ""),
        ("config", "int8"),
    ]
    assert sorted(each.precision for each in runner.executable.weights.packings.values()) == ["f32", "int8"]


def test_the_config(folder):
    path = folder / "config.json"
    assert holds(json.loads(read_config(path).to_json()), json.loads(path.read_text()))


@pytest.mark.skipif(not cpu.runs(CPU_TARGETS["sse4"]), reason="The binary is for x86-64.")
def test_the_saved_model_runs(folder):
    check_model(shark.load(folder / "model.shark"), folder)


def test_the_saved_model_builds_again(folder):
    with pytest.warns(shark.PrecisionWarning, match="int8"):
        check_model(shark.SharkRunner(folder / "model.shark"), folder)


def test_the_tuning_database(folder, tmp_path):
    path = Path(shutil.copy(folder / "tuning.sqlite", tmp_path))  # Opening may migrate it.
    database = Database(path, "A CPU, sse4", 2, "A compiler")
    best, hung = database.trials("matmul", "5x32x16")
    assert best == Trial(best.candidate, "ok", 0.001, 0.5, 9, 0.25)
    assert hung == Trial("[]", "hung", None, None, 0, 20.0, "No answer")
    assert [list(entry.vector_tile_sizes) for entry in entries_of(best.candidate)] == [[2, 8, 1]]
    assert database.verdict("A model", (folder / "config.json").read_text()) == Speedup(2.0, 1.5, 2.5)
    assert Database(path, "A CPU, sse4", 2).earlier_winners("matmul", "5x32x16") == [best.candidate]


def test_the_benchmark_result(folder, tmp_path):
    result = Comparison.load(folder / "comparison.json")
    assert result.speedup("tuned", over="framework").median == pytest.approx(2)
    result.save(tmp_path / "again.json")
    old, new = (json.loads(path.read_text()) for path in (folder / "comparison.json", tmp_path / "again.json"))
    assert holds(new, {**old, "version": new["version"]})


def test_no_file_holds_a_path(folder):
    # A saved model's members are not compressed, so this sees its program and its binary too.
    found = {path.name: re.findall(rb"(?:/[\w.-]{2,}){2,}|\w+\.py\b", path.read_bytes()) for path in folder.iterdir()}
    assert not any(found.values()), found
