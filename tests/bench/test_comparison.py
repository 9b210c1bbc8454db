import csv
import shlex
import subprocess
from pathlib import Path

import keras
import nbclient
import nbformat
import pytest
import torch
from bench import fake_engines as fakes
from support import cpu_entry, normal

import shark
from shark.bench import engines
from shark.bench.results import Comparison, Row

X = normal(16, 32)


def test_every_engine_is_a_checked_row(write_config, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU()).eval()
    # torch.compile needs a C++ compiler and a minute.
    names = [name for name, engine in engines.ENGINES.items() if engine.is_default and name != "torch.compile"]
    result = shark.compare(model, (X,), "cpu", write_config(cpu_entry([4, 16, 8])), engines=names, rounds=2)
    assert [(row.engine, row.status) for row in result.rows] == [(name, "ok") for name in names]
    assert all(
        row.error < 1e-5 and 0 < row.median_s <= row.p90_s and row.peak_bytes and row.compile_s for row in result.rows
    )
    assert result["framework"].speedup.median == 1 and result["untuned"].dispatches == 1
    assert result["untuned"].peak_bytes < result["framework"].peak_bytes
    result.save(tmp_path / "result.json")
    assert Comparison.load(tmp_path / "result.json") == result


def test_a_tensorflow_model():
    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(8)])
    result = shark.compare(model, (X,), engines=["framework", "untuned", "OpenVINO", "ONNX Runtime"], rounds=1)
    assert [row.status for row in result.rows] == ["ok", "ok", "ok", "failed"]


def test_an_engine_is_one_entry_and_its_faults_are_rows(monkeypatch):
    for name in ("wrong", "raising", "crashing", "right"):
        monkeypatch.setitem(engines.ENGINES, name, engines.Engine(getattr(fakes, f"load_{name}")))
    result = shark.compare(torch.nn.ReLU(), (X,), engines=["wrong", "raising", "crashing", "right"], rounds=1)
    assert [(row.status, bool(row.speedup)) for row in result.rows] == [
        ("wrong", False),
        ("failed", False),
        ("crashed", False),
        ("ok", True),
    ]
    assert "ValueError: no licence" in repr(result) and result.speedup("wrong", over="right") is None


def test_text_stays_text_in_every_format(tmp_path):
    result = Comparison(
        "<cpu>", "cpu", 1, {}, [Row("<script>", "ok", median_s=1, p90_s=2), Row("x", "failed", "=1+1,\n")]
    )
    for suffix in ("html", "csv"):
        result.save(tmp_path / f"result.{suffix}")
    page = (tmp_path / "result.html").read_text()
    assert "<svg" in page and "<script>" not in page and "<cpu>" not in page and "http" not in page
    assert [row["message"] for row in csv.DictReader((tmp_path / "result.csv").open(newline=""))] == ["", "'=1+1,\n"]


@pytest.mark.parametrize(
    ("device", "threads"), [("cpu", 1), ("cpu", 2), pytest.param("vulkan", None, marks=pytest.mark.vulkan)]
)
def test_the_profile_and_the_benchmark_command(device, threads, write_config, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 32))
    config = write_config(cpu_entry([4, 16, 8], match={"k": 32})) if device == "cpu" else None
    runner = shark.SharkRunner(model, (X,), device, config, threads=threads)
    profile = runner.profile((X,))
    assert [row for row, _ in profile.rows] == list(runner.dispatches) and all(s > 0 for _, s in profile.rows)
    assert [(row.flops, row.layer) for row, _ in profile.rows if row.matmuls] == [(32768, "0"), (32768, "2")]
    if device == "cpu":
        assert "untuned ms" in repr(profile) and "of peak" in profile._repr_html_()
    command = shlex.split(runner.benchmark_command((X,), tmp_path / "a folder"))
    assert ("--device_allocator=caching" in command) == (device == "cpu")
    assert "BM_main" in subprocess.check_output([*command, "--benchmark_min_time=1x"], text=True)


def test_the_notebook_runs(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "quickstart.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert "attention" in shown[0]["text/html"] and "<svg" in shown[2]["text/html"]
    assert shown[-1]["text/plain"] == "torch.Size([1, 64, 128])"


def test_named_configs_and_a_narrow_peer_on_a_dynamic_model_with_weight_norm(write_config):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 8))
    configs = {"narrow": write_config(cpu_entry(precision="int16"))}
    options = {"engines": ["tuned", "ONNX Runtime int8"], "dynamic_shapes": ({0: "rows"},), "rounds": 1}
    result = shark.compare(model, (X,), "cpu", configs, **options)
    assert 1e-6 < result["narrow"].error < 1e-3 < result["ONNX Runtime int8"].error < 0.1
    assert torch.nn.utils.parametrize.is_parametrized(model)
