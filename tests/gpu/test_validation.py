"""Entries that are refused, and entries that the compiler loses."""

import pytest
from support import gpu_entry

import shark
from shark import pipeline
from shark.iree_utils import operations

MODEL = """
func.func @main(%a: tensor<256x256xf32>, %b: tensor<256x256xf32>, %c: tensor<256x32xf32>) -> tensor<256x32xf32> {
  %0 = stablehlo.dot %a, %b : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  %1 = stablehlo.dot %0, %c : (tensor<256x256xf32>, tensor<256x32xf32>) -> tensor<256x32xf32>
  return %1 : tensor<256x32xf32>
}"""
TILE, THREADS = "work_group_tile_sizes", "work_group_sizes"


@pytest.fixture
def build(tmp_path, write_config):
    def with_changes(device="cuda", target="sm_80", **changes):
        """The changes are to the second of two legal entries."""
        legal = gpu_entry("GPU_TENSORCORE", [32, 32, 16], [64, 2, 1])
        config = write_config({**legal, "match": {"n": 32}}, {**legal, "match": {"n": 256}, **changes})
        (tmp_path / "model.mlir").write_text(MODEL)
        return shark.SharkRunner(tmp_path / "model.mlir", None, device, config, target=target, compile_only=True)

    return with_changes


@pytest.mark.parametrize(
    ("changes", "field", "problem"),
    [
        ({THREADS: [48, 1, 1]}, THREADS, "not whole warps"),
        ({THREADS: [16, 2, 1]}, THREADS, "whole warps in x"),
        ({THREADS: [32, 1, 2]}, THREADS, "1 in z"),
        ({THREADS: [64, 32, 1]}, THREADS, "2048 threads exceed"),
        ({THREADS: [96, 1, 1], "pipeline": "GPU"}, THREADS, "cannot share"),
        ({THREADS: [96, 1, 1], "device": "vulkan", "target": "ampere"}, THREADS, "powers of two"),
        ({THREADS: [64, 0, 1]}, THREADS, "greater than or equal to 1"),
        ({THREADS: [-64, -2, 1]}, THREADS, "greater than or equal to 1"),
        ({THREADS: None}, THREADS, "missing"),
        ({TILE: [256, 256, 256], THREADS: [128, 8, 1]}, TILE, "shared memory"),
        ({TILE: [128, 128, 128], "device": "vulkan", "target": "ampere"}, TILE, "shared memory"),
        ({TILE: [256, 256, 16]}, TILE, "registers"),
        ({TILE: [96, 32, 16]}, TILE, "does not divide the M"),
        ({TILE: [32, 48, 16]}, TILE, "does not divide the N"),
        ({TILE: [32, 32, 48]}, TILE, "does not divide the K"),
        ({TILE: [16, 32, 16]}, TILE, "multiples of"),
        ({TILE: [2, 32, 32, 16]}, TILE, "Start it with 1"),
        ({TILE: [32, 0, 16]}, TILE, "greater than or equal to 1"),
        ({TILE: [32, 32, -16]}, TILE, "greater than or equal to 1"),
        ({TILE: None}, TILE, "missing"),
        ({"split_k": 32}, TILE, "after the split"),
        ({"split_k": 3}, "split_k", "does not divide"),
        ({"split_k": 0}, "split_k", "greater than or equal to 1"),
        ({"precision": "tf32"}, "precision", "in f16 or bf16, not in tf32"),
        ({"precision": "f32"}, "precision", "in f16 or bf16, not in f32"),
        ({"precision": "f16", "pipeline": "GPU"}, "precision", "in f32, not in f16"),
        ({"pipeline_depth": -1}, "pipeline_depth", "greater than or equal to 0"),
    ],
)
def test_an_illegal_entry_is_named(build, changes, field, problem):
    with pytest.raises(shark.ConfigError, match=rf"options\[1\]\.{field}\b.*{problem}"):
        build(**changes)


def test_an_entry_whose_op_is_not_found_again_raises(build, monkeypatch):
    monkeypatch.setattr("shark.kernels.gpu_plan.label_of", lambda *_: None)
    with pytest.raises(shark.CompileError, match=r"did not keep the config entry options\[1\] on matmul 256x256x256"):
        build()


def test_an_entry_that_is_dropped_after_attaching_raises(build, monkeypatch):
    attach = pipeline.attach

    def attach_and_drop_the_last(module, plan):
        attached = attach(module, plan)
        *_, last = (op for op in operations(module) if "compilation_info" in op.attributes)
        del last.attributes["compilation_info"]
        return attached

    monkeypatch.setattr(pipeline, "attach", attach_and_drop_the_last)
    with pytest.raises(shark.CompileError, match=r"did not keep the config entry options\[0\] on matmul 256x32x256"):
        build()
