import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import normal

from shark.bench import suites
from shark.bench.results import Comparison, Row
from shark.cli import main
from shark.runtime import cpu
from shark.runtime.timing import Speedup

SUITE = ["bench", "--execution_benchmark_config=suite.json", "--target_device_name=here"]
MLIR = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.add %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def write_suite(benchmark, **group):
    Path("suite.json").write_text(json.dumps({"here": {**group, "benchmarks": [{"name": "model", **benchmark}]}}))


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """A suite of three sizes, whose comparisons are made up. Grows by each size that runs."""
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text("def make(size): return size, ()")
    write_suite({"model": "models.py:make", "parameters": {"size": [1, 2, 3]}})
    sizes = []

    def compare(size, *_, **__):
        sizes.append(size)
        rows = [
            Row(name, "ok", median_s=1, speedup=Speedup(*[x] * 3)) for name, x in (("framework", 1), ("untuned", size))
        ]
        return Comparison("cpu", "cpu", 1, {}, rows)

    monkeypatch.setattr(suites, "compare", compare)
    return sizes


def statuses(capsys, *flags):
    capsys.readouterr()
    assert main([*SUITE, "--list", *flags]) == 0
    return [line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]]


def test_a_run_makes_only_what_is_missing(ran, capsys):
    assert main([*SUITE, "--experiment=model,size=2"]) == 0
    assert statuses(capsys) == ["MISSING", "PRESENT", "MISSING"] and main([*SUITE, "--check"]) == 1
    assert main(SUITE) == 0 and ran == [2, 1, 3] and main([*SUITE, "--check"]) == 0
    readme = Path("results/README.md").read_text()
    assert "every output was right" in readme and "--target_device_name here --experiment model,size=3" in readme


def test_results_of_other_code_or_hardware_do_not_count_and_are_kept(ran, capsys, monkeypatch):
    main(SUITE)
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "model_name", lambda: "another")
        assert statuses(capsys) == ["MISSING"] * 3
        main(SUITE)
    assert statuses(capsys) == ["PRESENT"] * 3
    Path("models.py").write_text("def make(size): return size + 0, ()")
    assert statuses(capsys) == ["MISSING"] * 3


def test_an_inferred_row_names_its_source_and_enters_no_speedup(ran, capsys):
    substitution = '--substitution_map={"size": {"1": "3"}}'
    assert main([*SUITE, substitution]) == 0 and ran == [2, 3]
    assert statuses(capsys, substitution) == ["INFERRED", "PRESENT", "PRESENT"]
    readme = Path("results/README.md").read_text()
    inferred = [line for line in readme.splitlines() if "INFERRED from model,size=3" in line]
    assert len(inferred) == 2 and not any("x (" in line for line in inferred)
    assert f"untuned over framework {6**0.5:.3f}x" in readme


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SUITE[:2], "go together"),
        ([*SUITE[:2], "--target_device_name=there"], "Use one of: here"),
        ([*SUITE, '--substitution_map={"sise": {}}'], "Use one of: size"),
        ([*SUITE, "--threshold=1"], "model,size=1 model,size=2"),
    ],
)
def test_bad_flags_are_explained(ran, arguments, message, capsys):
    assert main(arguments) == 1 and message in capsys.readouterr().err


def test_a_misspelt_key_or_engine(ran, capsys):
    write_suite({"model": "m", "parameter": {}, "engines": ["openvino"]})
    assert main(SUITE) == 1
    message = capsys.readouterr().err
    assert "mean 'parameters'" in message and "mean 'OpenVINO'" in message


def test_compile_only_for_a_gpu_that_is_absent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(MLIR)
    np.save("x.npy", normal(4))
    write_suite(
        {"model": "model.mlir", "inputs": ["x.npy"], "parameters": {"target": "sm_80"}},
        device="cuda",
        compile_only=True,
    )
    assert main(SUITE) == 0
    rows = Comparison.load(next(Path("results").glob("*.json"))).rows
    assert [(row.engine, row.status, row.dispatches) for row in rows] == [
        ("stock IREE", "compiled", 1),
        ("untuned", "compiled", 1),
    ]


def test_git_bisect_finds_the_commit_that_broke_an_engine(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *arguments], capture_output=True, text=True, check=True).stdout

    monkeypatch.chdir(tmp_path)
    git("init")
    Path("model.mlir").write_text(MLIR)
    write_suite({"model": "model.mlir", "rounds": 1, "parameters": {"model_config_path": "config.json"}})
    # With the first config, nothing applies, so the tuned engine fails. With the second, nothing can be judged.
    broken, unreadable, good = '{"options": [{"pipeline": "CPU", "match": {"m": 1}}]}', "{", '{"options": []}'
    for number, config in enumerate([good, unreadable, good, broken, broken, broken]):
        Path("config.json").write_text(config + " " * number)
        git("add", "config.json", "model.mlir", "suite.json")
        git("commit", "-m", f"commit {number}")
    check = [sys.executable, "-m", "shark", *SUITE, "--threshold=0", "--engine=tuned", "--reference=untuned"]
    git("checkout", "HEAD~4")
    assert subprocess.run(check).returncode == 125
    git("checkout", "-")
    git("bisect", "start", "HEAD", "HEAD~5")
    git("bisect", "run", *check)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "commit 3"
