import re
import subprocess
import sys
from pathlib import Path


def test_the_readmes_example_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    printed = subprocess.check_output(
        [sys.executable, "-c", code.replace("budget_s=60", "budget_s=1")], cwd=tmp_path, text=True
    )
    assert "attention" in printed and (tmp_path / "model.shark").exists()
