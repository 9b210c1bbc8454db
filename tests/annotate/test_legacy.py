"""Files in SHARK's own formats."""

import json
from pathlib import Path

import pytest
import torch
from support import Function, bert_inputs, gpu_entry, in_tensorflow, normal, tiny_bert

import shark
from shark import pipeline
from shark.annotate.config import Config
from shark.cli import main
from shark.frontends import read_model
from shark.iree_utils import Compiler
from shark.targets import CUDA_TARGETS

PROJECTION = gpu_entry("GPU_TENSORCORE", [32, 32, 16], [64, 2, 1])
SCORES = gpu_entry("GPU_TENSORCORE", [1, 32, 64, 16], [64, 1, 1])
MIX = gpu_entry("GPU_TENSORCORE", [1, 32, 32, 16], [64, 1, 1])
UP = gpu_entry("GPU_TENSORCORE", [32, 64, 32], [128, 1, 1])
DOWN = gpu_entry("GPU_TENSORCORE", [1, 64, 64, 32], [128, 2, 1], split_k=2)
POOLER = gpu_entry("GPU", [1, 32, 64], [32, 1, 1])
XLA_ORDER = [PROJECTION, PROJECTION, SCORES, PROJECTION, MIX, PROJECTION, UP, DOWN]
EXPECTED = {
    "64x64x64": PROJECTION,
    "2 x 64x64x32": SCORES,
    "2 x 64x32x64": MIX,
    "64x128x64": UP,
    "64x64x128": DOWN,
    "1x64x64": POOLER,
}


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def tiles_with(request):
    model = tiny_bert() if request.param == "torch" else in_tensorflow(tiny_bert())
    compiler = Compiler(CUDA_TARGETS["sm_80"], caches=False)
    program = read_model(model, bert_inputs(length=64), compiler)
    linalg = pipeline.lower(program, compiler)

    def tiles(layer):
        config = Config.model_validate({"options": [*layer, *layer, POOLER]})
        rows = pipeline.plan(linalg, program, config, compiler.target, 1).plan.rows.values()
        return {(row.shape, row.work_group_tile_sizes[-3:]) for row in rows if row.entries}

    return tiles


def with_leading_one(entry):
    return entry | {"work_group_tile_sizes": [1, *entry["work_group_tile_sizes"][-3:]]}


@pytest.mark.parametrize(
    "layer",
    [
        XLA_ORDER,
        [with_leading_one(entry) for entry in XLA_ORDER],
        [PROJECTION] * 4 + [UP, DOWN],
    ],
    ids=["all", "edited for PyTorch", "without attention"],
)
def test_positional_files_apply_to_both_frontends(tiles_with, layer):
    shapes = [shape for shape in EXPECTED if len(layer) == 8 or " x " not in shape]
    assert tiles_with(layer) == {(shape, tuple(EXPECTED[shape]["work_group_tile_sizes"][-3:])) for shape in shapes}


@pytest.mark.parametrize(
    ("layer", "message"), [(XLA_ORDER[1:], "15 positional entries.*17 matmuls"), (XLA_ORDER[::-1], "do not line up")]
)
def test_a_file_that_cannot_be_lined_up_shows_counts_and_shapes(tiles_with, layer, message):
    with pytest.raises(shark.ConfigError, match=f"{message}.*8 of matmul 64x64x64"):
        tiles_with(layer)


def record(identifier, b, m, n, k, tile):
    ones = [1] * bool(b)
    settings = tile and {
        "work_group_tile_sizes": [*ones, *tile],
        "parallel_tile_sizes": [*ones, 32, 32],
        "reduction_tile_sizes": [0] * len(ones) + [0, 0, 32],
        "work_group_sizes": [tile[1], tile[0] // 32, 1],
        "pipeline": "SPIRVCooperativeMatrixVectorize",
        "subgroup_size": 32,
        "vector_tile_sizes": [*ones, 16, 16, 16],
        "pipeline_depth": 1,
        "store_stage": 0,
    }
    return json.dumps({"options": [settings], "identifier": identifier, "b": b, "m": m, "n": n, "k": k}) + "\n"


def test_json_lines_apply_to_ops_of_their_shapes_and_can_be_rewritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [
        ("matmul", 0, 64, 128, 64, [32, 64]),
        ("bmm", 2, 64, 128, 64, [64, 32]),
        ("generic", 0, 64, 64, 128, None),
    ]
    Path("old.json").write_text("".join(record(*each) for each in records))
    assert main(["inspect", "--model_config_path=old.json", "-o", "keyed.json"]) == 0
    model = Function(lambda x, w: (x[0] @ w, x @ w), torch.as_tensor(normal(64, 128)).half())
    for path in ("old.json", "keyed.json"):
        runner = shark.SharkRunner(
            model, (normal(2, 64, 64).astype("f2"),), "vulkan", path, target="rdna3", compile_only=True
        )
        compiled = {row.shape: row.work_group_tile_sizes for row in runner.dispatches if row.entries}
        assert compiled == {"64x128x64 f16": (32, 64, 32), "128x128x64 f16": (64, 32, 32)}
