"""What IREE's CUDA driver will find in a GPU_TRITON build, and what it will pass to each kernel."""

import json
import re
import subprocess
import sys
from collections import Counter
from importlib.metadata import distribution

import pytest
import torch
from gpu.cases import TRITON_CONFIG
from gpu.exports import exports
from gpu.simulated import SimulatedCuda
from support import as_torch, assert_close, bert_inputs, in_tensorflow, only_runtime, tiny_bert

import shark
from shark.kernels.triton.kernel import FUNCTION, MAX_BINDINGS
from shark.kernels.triton.ptx import without_scratch

PTXAS = distribution("triton").locate_file("triton/backends/nvidia/bin/ptxas")
INSTRUCTIONS = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async"}


@pytest.fixture(scope="module")
def bert():
    return tiny_bert(1, hidden_size=384, num_attention_heads=12, intermediate_size=1536)


@pytest.fixture(scope="module", params=[("torch", "sm_90"), ("tensorflow", "sm_80")], ids=" for ".join)
def cuda(request, bert):
    """One layer of MiniLM at 512 tokens, with the shipped config."""
    frontend, arch = request.param
    model = in_tensorflow(bert) if frontend == "tensorflow" else bert
    return SimulatedCuda(model, bert_inputs(length=512), TRITON_CONFIG, arch)


def test_a_layer_is_seven_dispatches(cuda):
    rows = [row for row in cuda.runner.dispatches if row.op != "elementwise"]  # which prepare the mask
    layer = ["3 matmuls as one", "attention", "matmul", "rows", "matmul", "matmul", "rows"]
    assert [row.op for row in rows] == ["rows", *layer, "matmul"]
    assert {row.kernel for row in cuda.runner.dispatches} == set(cuda.triton)
    assert all(row.precision == "tf32" and not row.notes for row in rows if row.matmuls)


def test_each_kernel_takes_exactly_what_the_driver_passes(cuda):
    threads = {row.kernel: row.work_group_sizes for row in cuda.runner.dispatches}
    for name, (kernel, aligned, code) in cuda.triton.items():
        export = cuda.exports[name]
        ((entry, parameters),) = re.findall(r"\.entry (\w+)\((.*?)\)", export.ptx, re.DOTALL)
        assert entry == name
        assert export.read_only == [True] * len(kernel.inputs) + [False] * len(kernel.outputs)
        assert len(export.read_only) <= MAX_BINDINGS and export.constants == 0
        assert re.findall(r"\.param \.(\w+)", parameters) == ["u64"] * len(export.read_only)
        (required,) = re.findall(r"\.reqntid (\d+)", export.ptx)
        assert export.threads == threads[name] == (int(required), 1, 1)
        # The driver's figure is all the shared memory that there is: the kernel declares none of its own.
        assert re.findall(r".*\.shared \.align.*", export.ptx) in ([], [".extern .shared .align 16 .b8 global_smem[];"])
        assert export.shared_bytes == code.shared_bytes <= cuda.runner.executable.target.shared_memory
        assert ("global_smem" in export.ptx) <= (export.shared_bytes > 0)
        assert all(aligned)


def test_matmuls_use_tf32_and_copy_ahead_at_full_width(cuda):
    arch = cuda.runner.executable.target.arch
    for row in (row for row in cuda.runner.dispatches if row.matmuls and not row.shape.startswith("1x")):
        export, (m, n, k) = cuda.exports[row.kernel], row.work_group_tile_sizes[-3:]
        assert re.search(rf"\b{INSTRUCTIONS[arch]}\S*\.tf32", export.ptx)
        if row.op != "attention":
            widths = Counter(re.findall(r"cp\.async\.c\w\.shared\.global .*\], (0x\w+)", export.ptx))
            assert set(widths) == {"0x10"}
            assert export.shared_bytes / ((m + n) * k * 4) in (row.pipeline_depth - 1, row.pipeline_depth)


def test_a_cuda_12_assembler_takes_it_without_spills(cuda, tmp_path):
    arch = cuda.runner.executable.target.arch.replace("sm_90", "sm_90a")
    for name in cuda.triton:
        assert re.search(rf"^\.version 8\.0\n\.target {arch}$", cuda.exports[name].ptx, re.MULTILINE)
        (tmp_path / "kernel.ptx").write_text(cuda.exports[name].ptx)
        command = [PTXAS, "-v", f"-arch={arch}", "kernel.ptx"]
        log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=120).stderr
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


def test_a_kernel_that_uses_its_scratch_pointer_is_refused():
    text = f".entry {FUNCTION}(\n.param .u64 p_0,\n.param .u64 p_1,\n.param .u64 p_2\n)\nld.param.b64 %rd1, [p_0];"
    assert "p_1" not in without_scratch(text, 1)
    with pytest.raises(shark.CompileError, match="scratch"):
        without_scratch(text.replace("[p_0]", "[p_2]"), 1)


def test_a_ragged_bert_is_right_and_its_file_needs_no_triton(tmp_path):
    bert, inputs = tiny_bert(1, hidden_size=48, intermediate_size=72), bert_inputs(batch=2, length=21)
    cuda = SimulatedCuda(in_tensorflow(bert), inputs, TRITON_CONFIG, "sm_90", cuda_graphs=True)
    with torch.no_grad():
        expected = bert(**as_torch(inputs))
    assert_close(cuda.forward(tuple(inputs.values())), expected, 3e-3)
    assert cuda.most_side_by_side == 1  # A graph may have only 32, and each weight would add one.
    cuda.runner.save(tmp_path / "bert.shark")
    code = (
        "import json; from shark.runtime.saved import read_model; e, _ = read_model('bert.shark'); "
        "open('binary', 'wb').write(e.binary); print(json.dumps([e.target.arch, e.cuda_graphs, repr(e.dispatches)]))"
    )
    done = subprocess.run([sys.executable, "-c", only_runtime(code)], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout) == ["sm_90", True, repr(cuda.runner.dispatches)]
    assert exports((tmp_path / "binary").read_bytes()) == cuda.exports
