import functools
import re
from pathlib import Path

import pytest
import torch
from support import assert_close

import shark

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
