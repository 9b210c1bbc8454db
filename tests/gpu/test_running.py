"""Models run on a device: Vulkan, for which lavapipe will do, and CUDA where there is a GPU."""

import json

import pytest
import torch
from gpu.cases import Case, batch, configured
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_torch, assert_close, bert_inputs, gpu_entry, in_tensorflow, tiny_bert, triton_entry

import shark
from shark.runtime.compiled_model import CompiledModel
from shark.runtime.devices import Device

DEVICES = [pytest.param("vulkan", marks=pytest.mark.vulkan), pytest.param("cuda", marks=pytest.mark.gpu)]

BERT_ENTRIES = [
    gpu_entry("GPU_TENSORCORE", [32, 32, 16], [64, 2, 1], pipeline_depth=2, match={"m": 32, "n": 64, "k": 64}),
    gpu_entry("GPU_TENSORCORE", [1, 16, 32, 16], [32, 1, 1], pipeline_depth=4, match={"op": "batch_matmul"}),
    gpu_entry("GPU", [16, 32, 16], [8, 4, 1], pipeline_depth=2, match={"n": 128}),
    gpu_entry("GPU_TENSORCORE", [1, 32, 32, 16], [64, 1, 1], split_k=4, match={"k": 128}),
    gpu_entry("GPU", [1, 32, 32], [32, 1, 1], match={"m": 1}),
]


@pytest.fixture
def lavapipe():
    if Device.parse("vulkan").target().arch != "llvmpipe":
        pytest.skip("The first Vulkan device is not lavapipe.")


def run_bert(frontend, device, config):
    bert, inputs = tiny_bert(1), bert_inputs()
    model = in_tensorflow(bert) if frontend == "tensorflow" else bert
    runner = shark.SharkRunner(model, inputs, device, config, verify=False)
    with torch.no_grad():
        expected = model.forward(**inputs) if frontend == "tensorflow" else model(**as_torch(inputs))
    assert_close(runner.forward(inputs), expected, 5e-3 if any(row.narrowed for row in runner.dispatches) else 1e-4)
    return runner


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frontend", ["torch", "tensorflow"])
def test_untuned_bert(frontend, device):
    runner = run_bert(frontend, device, None)
    assert not any(row.narrowed or row.source == "config" for row in runner.dispatches)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f32", "tf32", "f16"])
@pytest.mark.parametrize("frontend", ["torch", "tensorflow"])
def test_bert_on_triton(write_config, frontend, precision):
    runner = run_bert(frontend, "cuda", write_config(triton_entry(precision=precision)))
    assert {row.pipeline for row in runner.dispatches} == {"GPU_TRITON"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frontend", ["torch", "tensorflow"])
def test_tuned_bert(write_config, frontend, device):
    rows = configured(run_bert(frontend, device, write_config(*BERT_ENTRIES)))
    assert sorted(row.entries[0] for row in rows) == [0, 0, 0, 0, 1, 1, 2, 3, 4]
    target = Device.parse(device).target()
    for row in rows:
        entry = BERT_ENTRIES[row.entries[0]]
        asks_for_matrices, depth = entry["pipeline"] == "GPU_TENSORCORE", entry.get("pipeline_depth", 0)
        assert list(row.work_group_tile_sizes[-3:]) == entry["work_group_tile_sizes"][-3:]
        assert row.split_k == entry.get("split_k", 1)
        assert row.narrowed == (asks_for_matrices and bool(target.matrix_types))
        assert any("no tensor cores" in note for note in row.notes) == (asks_for_matrices and not row.narrowed)
        assert any(f"pipeline_depth {depth}" in note for note in row.notes) == ((row.pipeline_depth or 0) != depth)
    assert [row.pipeline_depth for row in rows if row.entries == (2,)] == [2 if device == "vulkan" else None]


def run_case(case, config):
    runner = shark.SharkRunner(case.model, case.inputs, "vulkan", config, verify=False)
    (row,) = configured(runner)
    case.check(runner.forward(case.inputs), row.narrowed)
    return row


@st.composite
def legal_entries(draw):
    def among(*choices):
        return draw(st.sampled_from(choices))

    x, y = among((8, 4), (16, 4), (32, 1), (4, 8), (2, 16), (8, 12), (1, 32))
    tile, split_k = [y * among(2, 1, 3), x * among(4, 2, 1), among(16, 8, 4, 3)], among(1, 2, 3)
    equation = among("mk,kn->mn", "mk,nk->mn", "km,kn->mn", "bmk,bkn->bmn", "mbk,nbk->bmn", "bmk,nk->bmn")
    sizes = tile[0] * among(2, 1), tile[1] * among(2, 3), tile[2] * split_k * among(3, 1, 5)
    case = Case(*sizes, b=2, dtype=among("f32", "f16"), equation=equation, bias=draw(st.booleans()))
    pipeline = among("GPU", "SPIRVMatmulPromoteVectorize")
    stages = {"pipeline_depth": draw(st.integers(0, 4)), "store_stage": among(1, 0)}
    return case, case.entry(pipeline, tile, [x, y, 1], split_k=split_k, **stages)


@pytest.mark.vulkan
@settings(max_examples=6)
@given(legal_entries())
def test_any_legal_entry_is_right(tmp_path, drawn):
    case, entry = drawn
    (tmp_path / "tuning.json").write_text(json.dumps({"options": [entry]}))
    assert list(run_case(case, tmp_path / "tuning.json").work_group_sizes) == entry["work_group_sizes"]


@pytest.mark.vulkan
def test_one_column_of_threads(write_config):
    case = batch(2, 64, 8, 64)
    assert run_case(case, write_config(case.entry("GPU", [32, 4, 32], [1, 32, 1]))).work_group_sizes == (1, 32, 1)


@pytest.mark.vulkan
def test_an_early_store_gives_way_where_two_copies_do_not_fit(write_config, lavapipe):
    case = Case(128, 64, 96)
    row = run_case(case, write_config(case.entry("GPU", [128, 64, 32], [16, 32, 1], store_stage=0)))
    assert "store_stage set by the device" in row.notes


@pytest.mark.vulkan
def test_a_build_for_another_gpu_is_refused(lavapipe):
    case = Case(16, 16, 16)
    with pytest.raises(shark.DeviceError, match="cannot run ampere"):
        shark.SharkRunner(case.model, case.inputs, "vulkan", target="ampere")
    built = shark.SharkRunner(case.model, case.inputs, "vulkan", target="ampere", compile_only=True)
    with pytest.raises(shark.DeviceError, match="cannot run ampere"):
        CompiledModel(built.executable, built._source, Device.parse("vulkan"))
