"""GPU_TRITON entries that are refused or adapted, and those that the tuner offers."""

import json

import pytest
import torch.nn.functional as F
from support import Function, normal, triton_entry

import shark
from shark import pipeline
from shark.annotate.config import Config
from shark.frontends import read_model
from shark.iree_utils import Compiler
from shark.kernels.triton import candidates, plan, ptx
from shark.targets import CUDA_TARGETS, TARGETS
from shark.tuning import space
from shark.tuning.database import Trial
from shark.tuning.standings import Standing, winners
from shark.tuning.trials import Workshop

MODEL = """
func.func @main(%a: tensor<500x600xTYPE>, %b: tensor<600x300xTYPE>) -> tensor<500x300xTYPE> {
  %0 = stablehlo.dot %a, %b : (tensor<500x600xTYPE>, tensor<600x300xTYPE>) -> tensor<500x300xTYPE>
  return %0 : tensor<500x300xTYPE>
}"""
TILE, THREADS = "work_group_tile_sizes", "work_group_sizes"
COMPILER = Compiler(CUDA_TARGETS["sm_80"])


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    programs = {}

    def plan_with(entry, arch="sm_80", device="cuda", dtype="f32"):
        if dtype not in programs:
            path = tmp_path_factory.mktemp("model") / "model.mlir"
            path.write_text(MODEL.replace("TYPE", dtype))
            program = read_model(path, None, COMPILER)
            programs[dtype] = pipeline.lower(program, COMPILER), program
        return pipeline.plan(*programs[dtype], Config.model_validate({"options": [entry]}), TARGETS[device][arch], 1)

    return plan_with


@pytest.mark.parametrize(
    ("changes", "where", "field", "problem"),
    [
        ({TILE: [48, 64, 8]}, {}, TILE, r"Use \[64, 64, 16\]"),
        ({TILE: [2, 64, 64, 16]}, {}, TILE, "Start it with 1"),
        ({TILE: [256, 256, 16], THREADS: [128]}, {}, TILE, "registers"),
        ({TILE: [128, 128, 256], "precision": "tf32"}, {}, TILE, "shared memory"),
        ({THREADS: [96]}, {}, THREADS, "power of two"),
        ({THREADS: [16]}, {}, THREADS, "whole warps"),
        ({"precision": "int8"}, {}, "precision", "does not compute in int8"),
        ({"vector_tile_sizes": [4, 4]}, {}, "vector_tile_sizes", "means nothing"),
        ({"split_k": 7}, {}, "split_k", "does not divide"),
        ({}, {"arch": "sm_75"}, "pipeline", "from sm_80 on"),
        ({}, {"device": "vulkan", "arch": "ampere"}, "pipeline", "needs CUDA"),
        ({}, {"dtype": "f16"}, "match", "takes f32 matmuls"),
    ],
)
def test_an_illegal_entry_is_named(planned, changes, where, field, problem):
    with pytest.raises(shark.ConfigError, match=rf"options\[0\]\.{field}\b.*{problem}"):
        planned(triton_entry() | changes, **where)


def test_without_triton_the_cure_is_named(planned, monkeypatch):
    monkeypatch.setattr(plan, "triton_version", lambda: None)
    with pytest.raises(shark.ConfigError, match=r"`cuda` extra"):
        planned(triton_entry())


def test_a_failure_in_triton_is_a_compile_error(planned, monkeypatch):
    monkeypatch.setattr(ptx, "_idle", [])
    with pytest.raises(shark.CompileError, match="Triton hung on a matmul kernel"):
        (launch,) = planned(triton_entry()).plan.triton.values()
        ptx.compile_ptx(launch.kernel, [True] * 3, 80, Compiler(COMPILER.target, timeout_s=0.01))


def test_what_was_adapted_is_noted_and_the_written_entry_needs_none_of_it(planned):
    first = planned(triton_entry([1024, 16, 16], 4, pipeline_depth=9, precision="bf16"), "sm_86")
    (row,) = pipeline.generate_code(first, Compiler(CUDA_TARGETS["sm_86"]))[1]
    assert row.notes[:2] == ("tile 1024x16x16 cut to the op", "pipeline_depth 9 cut to 3 to fit shared memory")
    (entry,) = json.loads(Config.keyed(first.plan.entries, CUDA_TARGETS["sm_86"]).to_json())["options"]
    assert (entry[TILE], entry["pipeline_depth"], entry["precision"]) == ([512, 16, 16], 3, "bf16")
    assert planned(entry, "sm_86").ir == first.ir


def test_spills_are_noted(planned):
    (row,) = pipeline.generate_code(planned(triton_entry([128, 64, 16], 1, precision="tf32")), COMPILER)[1]
    assert row.notes[0].startswith("spills")


@pytest.fixture(scope="module")
def workshop():
    model = Function(lambda q, k, v, w: F.scaled_dot_product_attention(q, k, v) @ w, normal(24, 40))
    return Workshop(model, [normal(1, 2, 48, 24, seed=seed) for seed in range(3)], None, COMPILER, 1)


def triton_candidates(task, narrows):
    return [each for each in space.candidates(task, COMPILER.target, 1, narrows) if "GPU_TRITON" in each]


def test_the_tuner_offers_triton_and_narrows_only_when_asked(workshop, monkeypatch):
    scores, mix, linear, fused = workshop.tasks
    assert not triton_candidates(scores, True) and not triton_candidates(mix, True)
    for task in (linear, fused):
        assert not any(map(space.is_narrow, triton_candidates(task, False)))
        precisions = {entry.precision for each in triton_candidates(task, True) for entry in space.entries_of(each)}
        assert precisions == {None, "tf32", "f16", "bf16"}
        contest, uncompiled = workshop.contest(task, triton_candidates(task, False)[-1:], 1, 1)
        assert not uncompiled
        (row,) = contest.cases[1].executable.dispatches
        assert (row.op, row.pipeline, row.notes) == (task.op, "GPU_TRITON", ())
    monkeypatch.setattr(candidates, "triton_version", lambda: None)
    assert not triton_candidates(linear, True)


@pytest.mark.parametrize(("ratio", "fuses"), [(0.4, True), (0.6, False)])
def test_fused_attention_must_beat_its_two_matmuls(workshop, ratio, fuses):
    def standing(task, seconds, ratio):
        candidate = space.candidates(task, COMPILER.target, 1, False)[0]
        return Standing(task, [Trial("[]", "ok", seconds, 1, 20, 1), Trial(candidate, "ok", 1, ratio, 20, 1)])

    scores, mix, _, fused = workshop.tasks
    best = winners([standing(scores, 1, 0.5), standing(mix, 1, 0.5), standing(fused, 2, ratio)], narrows=False)
    assert [entry.pipeline for entry in workshop.config(best).options] == ["GPU_TRITON" if fuses else "GPU"] * 2


def test_cuda_graphs_are_refused_elsewhere():
    with pytest.raises(shark.DeviceError, match="cuda_graphs is for CUDA"):
        shark.SharkRunner(None, cuda_graphs=True)
