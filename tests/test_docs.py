import argparse
import functools
import itertools
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close

import shark
from shark import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("error::shark.ConfigWarning", "error::shark.PrecisionWarning")
def test_every_python_snippet_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tune, layer = shark.tune, torch.nn.TransformerEncoderLayer
    monkeypatch.setattr(shark, "tune", lambda *args, **options: tune(*args, **{**options, "budget_s": 0.1}))
    monkeypatch.setattr(shark, "compare", functools.partial(shark.compare, engines=["untuned", "OpenVINO"], rounds=1))
    monkeypatch.setattr(torch.nn, "TransformerEncoderLayer", functools.partial(layer, dim_feedforward=16))
    names = {}

    def run(page):
        text = page.read_text()
        for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)

    run(ROOT / "README.md")
    assert "attention" in capsys.readouterr().out
    assert_close(shark.load("model.shark").forward(names["inputs"]), names["model"](*names["inputs"]).detach())

    # The other pages leave these to the reader.
    model, samples = torch.nn.Linear(16, 8), [{"input": torch.randn(2, 4, 16)} for _ in range(4)]
    names.update(model=model, inputs=samples[0], samples=samples)
    for page in sorted(ROOT.glob("docs/*.md")):
        run(page)
    for stand_in in (names["runner"], names["compiled"]):
        assert_close(stand_in(**samples[1]), model(**samples[1]).detach(), 2e-3)
    assert "OpenVINO" in Path("result.html").read_text()


def commands():
    """The lines of the shell blocks, and the whole commands in the text, with a small model filled in."""
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
    lines = [
        line
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
        for line in block.replace("\\\n", "").splitlines()
    ]
    lines += re.findall(r"`((?:shark \w+|python -m shark[\w.]+) [^`]+)`", text)
    variables = {"MODEL": "model.pt2", "INPUTS": "x.npy"}
    for line in lines:
        for name, value in reversed(variables.items()):
            line = re.sub(rf"\$?\b{name}\b(?!=)", value, line)
        words = shlex.split(line.removeprefix("git bisect run "), comments=True)
        if "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        else:
            yield words


def test_every_command_is_accepted_and_the_quick_ones_run(tmp_path, monkeypatch):
    """Those that need a GPU, a download or minutes go only as far as their parser."""
    monkeypatch.chdir(tmp_path)
    model, x = torch.nn.Linear(16, 8), torch.randn(4, 16)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    np.save("x.npy", x)
    record = {"identifier": "matmul", "m": 4, "n": 8, "k": 16, "options": [{"pipeline": "CPU"}]}
    Path("old.json").write_text(json.dumps(record))
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    assert cli.main(["compile", "model.pt2", "-o", "model.vmfb"]) == 0
    for program, *arguments in commands():
        if program == "make":
            subprocess.run([program, "--dry-run", *arguments], cwd=ROOT, check=True)
        elif program == "iree-run-module":
            subprocess.run([Path(sys.executable).with_name(program), *arguments, "--output=@y.npy"], check=True)
        elif program == "shark" and arguments[0] in ("inspect", "compile"):
            assert cli.main(arguments) == 0
        elif "--execution_benchmark_config" in arguments:
            assert cli.main([*itertools.takewhile(lambda word: word != "--threshold", arguments), "--list"]) == 0
        else:
            module, arguments = ("shark", arguments) if program == "shark" else (arguments[1], arguments[2:])
            assert is_accepted(module, arguments, monkeypatch)
    assert_close(np.load("y.npy"), model(x).detach())
    assert json.loads(Path("keyed.json").read_text())["options"][0]["match"]["k"] == 16


def is_accepted(module, arguments, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, _):
        config = getattr(parse(parser, arguments), "model_config_path", None)
        sys.exit(bool(config) and not (ROOT / config).exists())

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_module(module, run_name="__main__")
    return not stop.value.code
