"""Writes one file of each stored format into a folder: `python tests/formats/make.py FOLDER`.

Committed files stand for what users have on disk, so they are never written again. A new format gets a new folder.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import shark
from shark.annotate.config import Config
from shark.bench.results import Comparison, Row
from shark.runtime.timing import Speedup
from shark.tuning.database import Database, Trial
from shark.tuning.space import candidate_of

folder = Path(sys.argv[1])
folder.mkdir()

tiled = {
    "match": {"op": "matmul", "n": 32, "k": 16},
    "work_group_tile_sizes": [8, 16, 16],
    "vector_tile_sizes": [2, 8, 1],
}
narrowed = {"match": {"index": 1}, "precision": "int8"}
options = [{"pipeline": "CPU", **entry} for entry in (tiled, narrowed)]
config = Config.model_validate({"target": {"device": "cpu", "arch": "sse4"}, "tolerance": 0.05, "options": options})
(folder / "config.json").write_text(config.to_json())

# Only PyTorch's own layers, so that no location in the program names a file.
torch.manual_seed(0)
nn, ids = torch.nn, torch.tensor([3, 0, 9, 4, 7])
model = nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).eval()
runner = shark.SharkRunner(model, (ids,), "cpu", folder / "config.json", target="sse4", dynamic_shapes=({0: "tokens"},))
runner.save(folder / "model.shark")
np.savez(folder / "expected.npz", ids=ids.numpy(), output=model(ids).detach().numpy())

# The timings are made up.
speedup, candidate = Speedup(2.0, 1.5, 2.5), candidate_of(config.options[:1])
database = Database(folder / "tuning.sqlite", "A CPU, sse4", 2, "A compiler")
database.add(
    "matmul",
    "5x32x16",
    [Trial(candidate, "ok", 0.001, 0.5, 9, 0.25), Trial("[]", "hung", None, None, 0, 20.0, "No answer")],
)
database.add_verdict("A model", config.to_json(), speedup)

rows = [
    Row(
        "framework", "ok", "", 0.004, 0.005, Speedup(1.0, 1.0, 1.0), 0.0, 2**28, 0.5, None, None, (0.004, 0.004, 0.004)
    ),
    Row("tuned", "ok", "", 0.002, 0.003, speedup, 0.01, 2**26, 1.5, 2**14, 4, (0.002, 0.002, 0.002)),
    Row("OpenVINO", "failed", "not installed"),
]
Comparison("A CPU", "cpu", 2, {"python": "3.11.7"}, rows, {"model": "A model"}).save(folder / "comparison.json")
