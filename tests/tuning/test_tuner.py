import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Function, assert_close, bert_inputs, cpu_entry, normal, tiny_bert

import shark
from shark.bundle import __main__ as running
from shark.cli import main
from shark.iree_utils import Compiler
from shark.runtime import cpu
from shark.targets import CUDA_TARGETS
from shark.tuning import database, space
from shark.tuning.trials import Workshop

X = normal(48, 64)
pytestmark = pytest.mark.usefixtures("small_space")


def tune(output=None, model=None, **options):
    return shark.tune(model or torch.nn.Linear(64, 96), (X,), budget_s=600, output=output, progress=False, **options)


def test_the_config_has_the_fastest_candidate_and_a_runner_takes_it(scripted_times, tmp_path):
    result = tune(tmp_path / "config.json")
    assert result.speedup.median == pytest.approx(1.25) and "1.250x" in repr(result)
    (row,) = shark.SharkRunner(torch.nn.Linear(64, 96), (X,), "cpu", tmp_path / "config.json").dispatches
    assert (row.source, row.vector_tile_sizes[2], row.notes) == ("config", 4, ())
    assert shark.SharkRunner(torch.nn.Linear(64, 96), (X,)).dispatches[0].source == "untuned"


def test_gains_that_the_whole_model_does_not_show_are_dropped(scripted_times, tmp_path):
    scripted_times.whole_model = 1.01
    assert "Nothing beat the untuned build" in tune(tmp_path / "config.json").summary
    assert json.loads((tmp_path / "config.json").read_text())["options"] == []
    shark.SharkRunner(torch.nn.Linear(64, 96), (X,), "cpu", tmp_path / "config.json")


def test_the_database_serves_later_runs_other_models_and_upgrades(scripted_times, monkeypatch):
    first = tune()
    scripted_times.measured.clear()
    assert tune().config == first.config and not scripted_times.measured
    deeper = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(64, 96), Function(lambda x: x[:, 32:] * 2)) for _ in range(2))
    )
    assert tune(model=deeper).config == first.config and scripted_times.measured == ["untuned", "tuned"]
    scripted_times.measured.clear()
    monkeypatch.setattr(database, "compiler_version", lambda: "a later one")
    tune()
    assert next(name for name in scripted_times.measured if name != "[]") == space.candidate_of(first.config.options)


def test_ctrl_c_writes_the_best_so_far_and_the_next_run_resumes(scripted_times, write_config, tmp_path):
    def interrupt():
        if len(scripted_times.measured) > 1:
            raise KeyboardInterrupt

    scripted_times.before = interrupt
    start = write_config(cpu_entry([12, 32, 64], [3, 16, 4]))
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path / "config.json", model_config_path=start)
    assert json.loads((tmp_path / "config.json").read_text())["options"][0]["vector_tile_sizes"][2] == 4
    tried, scripted_times.before = set(scripted_times.measured), lambda: None
    scripted_times.measured.clear()
    tune()
    repeated = [name for name in scripted_times.measured if name in tried and ", 4]" not in name]
    assert set(repeated) == {"[]"}


def test_dynamic_ops_are_tuned_for_every_size(scripted_times, tmp_path):
    model, axes = torch.nn.Linear(64, 96), ({0: "rows"},)
    (entry,) = tune(tmp_path / "config.json", model, dynamic_shapes=axes).config.options
    assert (entry.match.m, entry.match.n) == (None, 96)
    runner = shark.SharkRunner(model, (X[:5],), "cpu", tmp_path / "config.json", dynamic_shapes=axes)
    assert runner.dispatches[0].source == "config"
    assert_close(runner(normal(200, 64)), model(torch.as_tensor(normal(200, 64))).detach())


def test_the_tasks_of_a_transformer_and_the_config_for_some_of_them():
    workshop = Workshop(tiny_bert(), bert_inputs(length=24), None, Compiler(cpu.supported_targets()[0]), 2)
    assert [(str(task), task.calls) for task in workshop.tasks] == [
        ("matmul 24x192x64", 2),
        ("attention 2 x 24x24x32, 2 x 24x32x24", 2),
        ("matmul 24x64x64", 2),
        ("matmul 24x128x64", 2),
        ("matmul 24x64x128", 2),
        ("matmul 1x64x64", 1),
    ]
    for task in workshop.tasks:
        contest, uncompiled = workshop.contest(task, space.candidates(task, workshop.target, 2, False)[-1:], 1, 1)
        assert not uncompiled and [row.source for row in contest.cases[1].executable.dispatches if row.matmuls] == [
            "config"
        ]
    # The joint matmul gets an entry too, or it would take this one.
    config = workshop.config({"matmul 24x64x64": space.candidates(workshop.tasks[2], workshop.target, 2, False)[0]})
    assert [entry.match.n for entry in config.options] == [192, 64]


def test_precision_is_lowered_only_when_asked_for():
    workshop = Workshop(torch.nn.Linear(64, 96), (X,), None, Compiler(CUDA_TARGETS["sm_80"]), 1)
    for asked in (False, True):
        assert (
            any("TENSORCORE" in each for each in space.candidates(workshop.tasks[0], workshop.target, 1, asked))
            == asked
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)])
def test_tuning_through_bundles(scripted_times, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(torch.nn.Linear(64, 96), (torch.as_tensor(X),)), "model.pt2")
    command = [
        "tune",
        "model.pt2",
        f"--device={device}",
        "--bundle=bundle",
        f"--candidates={12 if device == 'cpu' else 5}",
    ]
    assert main(command) == 0
    for trip in range(2):
        assert not Path("config.json").exists()
        assert running.main(["bundle"]) == 0
        timings = json.loads(Path("timings.json").read_text())
        outcomes = timings["results"][0]["outcomes"]
        assert {outcome["status"] for outcome in outcomes} == {"ok"}
        if trip == 0:
            outcomes[5]["seconds"], best = [0.5] * 20, outcomes[5]["name"]
            Path("timings.json").write_text(json.dumps(timings))
        assert main([*command, "--timings=timings.json"]) == 0
    runner = shark.SharkRunner("model.pt2", None, device, "config.json")
    assert [list(row.work_group_tile_sizes) for row in runner.dispatches if row.entries] == [
        json.loads(best)[0]["work_group_tile_sizes"]
    ]


@pytest.mark.parametrize("budget", [0, -1, np.nan, "60"])
def test_a_bad_budget(budget):
    with pytest.raises(shark.SharkError, match="budget_s"):
        shark.tune(None, budget_s=budget)
