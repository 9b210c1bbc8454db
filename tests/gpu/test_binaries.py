"""What is in the binaries for GPUs that need not be present."""

import re
import shutil
import subprocess
from collections import Counter

import pytest
from gpu import ptx, spirv
from gpu.cases import MINILM_CONFIG, Case, configured
from support import bert_inputs, in_tensorflow, tiny_bert

import shark
from shark.runtime.executable import OVERFLOW_FUNCTION

PTXAS = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")

# For each shape in a layer of MiniLM: its threads in the shipped config, and how often it occurs.
TENSOR_CORES = {
    "512x384x384": ((64, 2, 1), 4),
    "12 x 512x512x32": ((64, 1, 1), 1),
    "12 x 512x32x512": ((64, 1, 1), 1),
    "512x1536x384": ((128, 1, 1), 1),
    "512x384x1536": ((128, 2, 1), 1),
}
THREADS = {threads for threads, _ in TENSOR_CORES.values()}


def minilm_layer(frontend, device, target):
    bert = tiny_bert(1, hidden_size=384, num_attention_heads=12, intermediate_size=1536)
    model = in_tensorflow(bert) if frontend == "tensorflow" else bert
    return shark.SharkRunner(model, bert_inputs(length=512), device, MINILM_CONFIG, target=target, compile_only=True)


@pytest.fixture(scope="module", params=["torch", "tensorflow"])
def cuda(request):
    return minilm_layer(request.param, "cuda", "sm_80")


def test_every_matmul_reports_its_entry(cuda):
    rows = Counter((row.shape, row.work_group_sizes, row.narrowed) for row in configured(cuda))
    expected = {(shape, threads, True): count for shape, (threads, count) in TENSOR_CORES.items()}
    assert rows == {**expected, ("1x384x384", (32, 1, 1), False): 1}
    assert all("pipeline_depth 4 has no effect here" in row.notes for row in configured(cuda) if row.narrowed)


def test_ptx_has_the_threads_and_tensor_cores_of_the_config(cuda):
    kernels = ptx.kernels(cuda.executable.binary)
    # IREE names a kernel after its loops. PyTorch adds a batch of 1, and the split one of 8.
    expected = {
        "512x384x384": ((64, 2, 1), {"f16"}),
        "12x512x512x32": ((64, 1, 1), {"f16"}),
        "12x512x32x512": ((64, 1, 1), {"f16"}),
        "512x1536x384": ((128, 1, 1), {"f16"}),
        "1x384x384": ((32, 1, 1), set()),
        "8x512x384x192": ((128, 2, 1), {"f16"}),
    }
    for loops, settings in expected.items():
        names = [name for name in kernels if re.search(f"matmul_(1x)?{loops}_", name)]
        assert names, loops
        for kernel in map(kernels.pop, names):
            assert (kernel.threads, kernel.matrix_types) == settings
    assert kernels
    assert not any(kernel.matrix_types for kernel in kernels.values())


def test_bert_pays_for_no_overflow_flag(cuda):
    assert OVERFLOW_FUNCTION not in cuda.mlir


@pytest.mark.skipif(not PTXAS, reason="ptxas is not installed.")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_ptxas_assembles_it(cuda, arch, tmp_path):
    modules = ptx.modules(cuda.executable.binary)
    assert any("mma.sync" in module for module in modules)
    for module in modules:
        (tmp_path / "kernels.ptx").write_text(module)
        subprocess.run([PTXAS, f"-arch={arch}", "kernels.ptx"], cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize("frontend", ["torch", "tensorflow"])
def test_ampere_gets_cooperative_matrices(frontend):
    runner = minilm_layer(frontend, "vulkan", "ampere")
    assert {row.shape for row in configured(runner) if row.narrowed} == set(TENSOR_CORES)
    multiplying = [kernel for kernel in spirv.kernels(runner.executable.binary) if kernel.multiplies_matrices]
    assert len(multiplying) >= len(TENSOR_CORES)
    assert {kernel.threads for kernel in multiplying} == THREADS


@pytest.mark.parametrize(
    ("target", "tile", "threads", "store_stage", "depth"),
    [
        pytest.param("rdna3", [64, 64, 64], [64, 2, 1], 0, 0, id="the sums take no shared memory"),
        pytest.param("ampere", [64, 64, 64], [64, 2, 1], 1, 1, id="one copy more than the depth"),
        pytest.param("ampere", [32, 32, 16], [32, 1, 1], 1, None, id="a lone warp stages nothing"),
    ],
)
def test_cooperative_matrices_report_the_depth_that_fits(write_config, target, tile, threads, store_stage, depth):
    case = Case(128, 128, 512, dtype="f16", bias=True)
    entry = case.entry("SPIRVCooperativeMatrixVectorize", tile, threads, pipeline_depth=4, store_stage=store_stage)
    runner = shark.SharkRunner(case.model, case.inputs, "vulkan", write_config(entry), target=target, compile_only=True)
    (row,) = configured(runner)
    (kernel,) = (kernel for kernel in spirv.kernels(runner.executable.binary) if kernel.multiplies_matrices)
    assert row.pipeline_depth == depth
    assert any(note.startswith("pipeline_depth 4") for note in row.notes)
    assert kernel.uses_shared_memory == (depth is not None)
