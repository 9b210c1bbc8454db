"""What CUDA builds compute, by interpreting their PTX."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from gpu.cases import MINILM_CONFIG, Case, batch, configured
from gpu.interpreter import KernelFault
from gpu.simulated import SimulatedCuda

COOPERATIVE, PROMOTE = "SPIRVCooperativeMatrixVectorize", "SPIRVMatmulPromoteVectorize"
SHIPPED = json.loads((Path(__file__).parents[2] / MINILM_CONFIG).read_text())["options"]


def check(case, config, matrix_type):
    cuda = SimulatedCuda(case.model, case.inputs, config)
    (row,) = configured(cuda.runner)
    assert set().union(*(kernel.matrix_types for kernel in cuda.kernels.values())) == {matrix_type} - {None}
    assert row.narrowed == (matrix_type not in (None, case.dtype))
    case.check(*cuda.forward(case.inputs), row.narrowed)
    return row


@pytest.mark.parametrize(
    ("case", "pipeline", "tile", "threads", "split_k", "matrix_type"),
    [
        pytest.param(Case(64, 96, 48, bias=True), "GPU", [32, 32, 16], [8, 8, 1], 1, None, id="f32 with a bias"),
        pytest.param(batch(3, 24, 48, 30), "GPU", [12, 24, 5], [16, 3, 2], 2, None, id="odd sizes, split"),
        pytest.param(Case(64, 64, 32), PROMOTE, [32, 32, 16], [8, 4, 1], 1, None, id="promote"),
        pytest.param(Case(64, 64, 32), COOPERATIVE, [32, 32, 16], [32, 2, 1], 1, None, id="cooperative keeps f32"),
        pytest.param(Case(64, 64, 64, dtype="f16"), COOPERATIVE, [32, 32, 32], [64, 1, 1], 1, "f16", id="cooperative"),
        pytest.param(batch(2, 64, 32, 48, dtype="f16"), "GPU_TENSORCORE", [32, 16, 16], [32, 2, 1], 1, "f16", id="f16"),
        pytest.param(Case(32, 64, 64, dtype="bf16"), "GPU_TENSORCORE", [16, 32, 32], [64, 1, 1], 1, "bf16", id="bf16"),
        pytest.param(
            Case(32, 96, 64, b=2, equation="bmk,nk->bmn", bias=True),
            *("GPU_TENSORCORE", [32, 48, 16], [96, 2, 1], 1, "f16"),
            id="narrowed linear layer",
        ),
        pytest.param(
            batch(2, 32, 32, 96, bias=True), "GPU_TENSORCORE", [16, 32, 16], [32, 1, 1], 3, "f16", id="narrowed, split"
        ),
    ],
)
def test_each_pipeline(write_config, case, pipeline, tile, threads, split_k, matrix_type):
    row = check(case, write_config(case.entry(pipeline, tile, threads, split_k=split_k)), matrix_type)
    assert row.split_k == split_k


@pytest.mark.parametrize("entry", SHIPPED, ids=lambda entry: "x".join(str(entry["match"][axis]) for axis in "mnk"))
def test_each_shipped_entry(write_config, entry):
    (m, n, k), match = entry["work_group_tile_sizes"][-3:], entry["match"]
    sizes = min(2 * m, match["m"]), min(3 * n, match["n"]), 2 * k * entry.get("split_k", 1)
    case = batch(2, *sizes) if "b" in match else Case(*sizes, bias=True)
    config = write_config({**entry, "match": {"k": case.k}})
    row = check(case, config, "f16" if entry["pipeline"] == "GPU_TENSORCORE" else None)
    assert list(row.work_group_sizes) == entry["work_group_sizes"]


class TestTheInterpreterFinds:
    case = Case(64, 64, 64)

    @pytest.fixture(scope="class")
    @classmethod
    def cuda(cls, tmp_path_factory):
        config = tmp_path_factory.mktemp("config") / "tuning.json"
        config.write_text(json.dumps({"options": [cls.case.entry("GPU_TENSORCORE", [32, 32, 16], [64, 2, 1])]}))
        cuda = SimulatedCuda(cls.case.model, cls.case.inputs, config)
        cls.case.check(*cuda.forward(cls.case.inputs), narrowed=True)
        return cuda

    @pytest.fixture
    def run_with(self, cuda, monkeypatch):
        def run(opcode, **changes):
            """Changes the fields of each such instruction of the matmul, by a function of the old value."""
            ((name, kernel),) = (item for item in cuda.kernels.items() if item[1].matrix_types)
            code = [
                dataclasses.replace(each, **{field: change(getattr(each, field)) for field, change in changes.items()})
                if ".".join([each.opcode, *each.modifiers]).startswith(opcode)
                else each
                for each in kernel.instructions
            ]
            monkeypatch.setitem(cuda.kernels, name, dataclasses.replace(kernel, instructions=code))
            return cuda.forward(self.case.inputs)[0]

        return run

    def test_swapped_fragments(self, run_with):
        result = run_with("mma", operands=lambda old: (old[0], old[1][::-1], *old[2:]))
        assert np.isfinite(result).all()
        with pytest.raises(AssertionError):
            self.case.check(result, narrowed=True)

    def test_a_missing_store(self, run_with):
        assert np.isnan(run_with("st.global", guard=lambda _: "%never")).all()

    def test_a_missing_barrier(self, run_with):
        with pytest.raises(KernelFault, match="race"):
            run_with("bar", guard=lambda _: "%never")

    @pytest.mark.parametrize(("offset", "fault"), [("1024", "out of bounds"), ("2", "misaligned")])
    def test_a_stray_store(self, run_with, offset, fault):
        with pytest.raises(KernelFault, match=fault):
            run_with("st.global", operands=lambda old: ((*old[0], offset), old[1]))
