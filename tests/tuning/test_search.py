import itertools
import json
import math
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
from support import cpu_entry

import shark
from shark.runtime.timing import Speedup
from shark.tuning.database import Database, Trial
from shark.tuning.search import Search


@pytest.mark.parametrize("seed", range(5))
def test_timings_steer_the_search(seed):
    """On a made-up landscape with noise and failures, a tenth of the space is enough."""
    random = np.random.default_rng(seed)
    knobs = [(16, 32, 64, 128, 256), (16, 48, 128, 384), (64, 256, 1024), (2, 3, 4, 6), (1, 2, 4)]
    effects = [dict(zip(values, random.uniform(0, 0.3, len(values)), strict=True)) for values in knobs]
    truth = {
        json.dumps([cpu_entry(list(point[:3]), [point[3], 16, point[4]])]): math.exp(sum(map(dict.get, effects, point)))
        for point in itertools.product(*knobs)
    }
    search, ratios, best = Search(list(truth), [], []), {}, min(truth.values())
    for _ in range(12):
        for candidate in search.propose(ratios, 6):
            assert candidate not in ratios
            ratios[candidate] = truth[candidate] * random.normal(1, 0.01)
    assert truth[min(ratios, key=ratios.get)] < best * 1.03


def test_the_search_starts_from_what_won_elsewhere():
    space = [json.dumps([cpu_entry([m, 48, 64], [rows, 16, 1])]) for m in (16, 64, 256) for rows in (2, 6)]
    assert Search(space, ["given"], [json.dumps([cpu_entry([60, 48, 999], [6, 16, 1])])]).propose({}, 2) == [
        "given",
        space[3],
    ]


def test_equal_rivals_show_no_gain_and_a_real_gain_shows():
    noise = np.random.default_rng(0).lognormal(0, 0.05, (2, 60))
    same, faster = Speedup.of(noise[0], noise[1]), Speedup.of(noise[0] / 1.1, noise[1])
    assert same.low < 1 < same.high and 1 < faster.low < 1.1 < faster.high


def trial(candidate, ratio):
    return Trial(candidate, "ok", 1.0, ratio, 5, 0.1)


def test_hardware_and_thread_counts_never_mix_and_near_shapes_come_first(tmp_path):
    ours = Database(tmp_path / "db", "one", 2)
    for shape, candidate in {"512x384x384": "near", "8x8x8": "far", "512x400x384": "own"}.items():
        ours.add("matmul", shape, [trial(candidate, 0.9), trial("slow", 1.2)])
    assert ours.nearest_winners("matmul", "512x400x384") == ["near", "far"]
    for other in (Database(tmp_path / "db", "two", 2), Database(tmp_path / "db", "one", 4)):
        assert not other.trials("matmul", "8x8x8") and not other.nearest_winners("matmul", "1x1x1")


def test_two_processes_share_a_database(tmp_path):
    code = (
        "import pathlib, sys; from shark.tuning.database import *; db = Database(pathlib.Path('db'), 'cpu', 1)\n"
        "for i in range(100): db.add('matmul', '1x1x1', [Trial(f'{sys.argv[1]}{i}', 'ok', 1, 1, 1, 1)])"
    )
    writers = [subprocess.Popen([sys.executable, "-c", code, name], cwd=tmp_path) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(Database(tmp_path / "db", "cpu", 1).trials("matmul", "1x1x1")) == 200


def test_a_later_or_damaged_database_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "later").execute("PRAGMA user_version = 2").connection.close()
    (tmp_path / "damaged").write_text("not a database" * 100)
    for name, message in {"later": "Upgrade shark", "damaged": "Move it away"}.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(shark.SharkError, match=message):
            Database(tmp_path / name, "cpu", 1)
        assert (tmp_path / name).read_bytes() == before
