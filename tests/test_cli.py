import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close, normal

from shark.cli import main

X = normal(6, 32)


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Leaves model.pt2, x.npy and x.npz in the current folder."""
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU(), torch.nn.Linear(48, 16))
    torch.export.save(torch.export.export(model, (torch.as_tensor(X),)), "model.pt2")
    np.save("x.npy", X)
    np.savez("x.npz", input=X)
    return model(torch.as_tensor(X)).detach()


@pytest.mark.parametrize("inputs", [["x.npy"], ["--inputs", "x.npz"], ["input=x.npy"]])
def test_run(expected, inputs, capsys):
    assert main(["run", "model.pt2", *inputs, "-o", "y.npz"]) == 0
    assert "output: float32[6, 16]" in capsys.readouterr().out
    assert_close(np.load("y.npz")["output"], expected)


def test_inspect_writes_a_config_that_can_be_edited_and_used(expected, capsys):
    assert main(["inspect", "model.pt2", "x.npy", "--output", "config.json"]) == 0
    assert "6x48x32" in capsys.readouterr().out
    config = json.loads(Path("config.json").read_text())
    config["options"][1]["work_group_tile_sizes"][2] = 7
    Path("config.json").write_text(json.dumps(config))
    assert main(["inspect", "model.pt2", "x.npy", "--model-config-path", "config.json", "-o", "again.json"]) == 0
    assert json.loads(Path("again.json").read_text()) == config
    assert "notes" not in capsys.readouterr().out


def test_compile_writes_files_that_irees_own_tool_runs(expected):
    assert main(["compile", "model.pt2", "x.npy", "-o", "model.vmfb", "--save_mlir", "model.mlir"]) == 0
    assert "flow.dispatch" in Path("model.mlir").read_text()
    tool = Path(sys.executable).with_name("iree-run-module")
    files = ["--module=model.vmfb", "--parameters=model=model.irpa", "--input=@x.npy", "--output=@y.npy"]
    subprocess.run([tool, "--function=main", "--device=local-sync", *files], check=True)
    assert_close(np.load("y.npy"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mlir", "x.npy"], "no model at"),
        (["model.pt2", "absent.npy"], "No such file"),
        (["model.pt2", "model.txt"], "not a whole .npy"),
        (["model.pt2", "x.npy", "--model_config_path=model.txt"], "line 1, column 1"),
        (["model.pt2", "x.npy", "-o", "x.npy/y.npz"], "Cannot write"),
    ],
)
def test_errors_are_one_message(expected, arguments, message, capsys):
    Path("model.txt").write_text("text")
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_compiled_file_runs_at_another_size(expected):
    model = torch.nn.Linear(32, 4)
    exported = torch.export.export(model, (torch.as_tensor(X),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(exported, "dynamic.pt2")
    assert main(["compile", "dynamic.pt2", "x.npy", "--dynamic_shapes", "[{0: 'batch'}]"]) == 0
    np.save("fewer.npy", X[:3])
    assert main(["run", "dynamic.shark", "fewer.npy", "-o", "y.npy"]) == 0
    assert_close(np.load("y.npy"), model(torch.as_tensor(X[:3])).detach())


def test_a_build_for_a_gpu_that_is_absent(expected, capsys):
    assert main(["compile", "model.pt2", "--device=gpu", "--compile_only", "--target=sm_90", "-o", "m.vmfb"]) == 0
    assert b".target sm_80" in Path("m.vmfb").read_bytes()
    assert main(["inspect", "model.pt2", "--device=cuda", "--target=sm_80", "-o", "gpu.json"]) == 0
    assert main(["inspect", "model.pt2", "--model_config_path=gpu.json"]) == 0
    assert "config options[1]" in capsys.readouterr().out


def test_a_reader_that_stops_early_causes_no_traceback():
    code = "from shark.command_line import run_command; exit(run_command(lambda: print(input())))"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.close()
        assert child.communicate(b"unread\n")[1] == b"" and child.returncode == 141
