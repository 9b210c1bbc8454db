import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from support import cpu_entry, gpu_entry, normal, only_runtime

import shark
from shark.bundle import __main__ as running
from shark.bundle import minilm
from shark.bundle.cases import Case, Contest
from shark.bundle.files import read_bundle, write_bundle
from shark.bundle.worker import Worker
from shark.runtime.devices import Device

SMALL = ["--layers=1", "--sequence_length=32"]
ENTRIES = {"cpu": cpu_entry([8, 48, 128]), "vulkan": gpu_entry("GPU", [16, 32, 8], [8, 4, 1])}


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_bundle_built_here_runs_with_only_the_runtime(device, tmp_path, write_config):
    config = write_config(ENTRIES.get(device, ENTRIES["vulkan"]) | {"match": {"m": 32, "k": 384, "op": "matmul"}})
    assert minilm.main([f"--device={device}", f"--model_config_path={config}", *SMALL, f"-o{tmp_path}/check"]) == 0
    assert (tmp_path / "check").stat().st_size < 2 << 20
    code = "from shark.bundle.__main__ import main; sys.exit(main(['check', '--limit_s=0', '--no_pytorch']))"
    subprocess.run([sys.executable, "-c", only_runtime(code)], check=True, cwd=tmp_path)
    outcomes = json.loads((tmp_path / "timings.json").read_text())["results"][0]["outcomes"]
    assert {"untuned", "tuned"} <= {outcome["name"] for outcome in outcomes}
    assert all(outcome["error"] < 1e-5 and outcome["seconds"] for outcome in outcomes)


def test_pytorch_is_a_row_and_a_wrong_output_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda model: lambda *inputs: 1 / 0)
    assert minilm.main([*SMALL, "-o", "check"]) == 0
    assert running.main(["check", "--limit_s=0"]) == 0
    outcomes = json.loads((tmp_path / "timings.json").read_text())["results"][0]["outcomes"]
    assert [(o["name"], o["status"]) for o in outcomes] == [
        ("untuned", "ok"),
        ("PyTorch eager, f32", "ok"),
        ("torch.compile, f32", "failed"),
    ]
    bundle = read_bundle("check")
    bundle.contests[0].expected[0] = bundle.contests[0].expected[0] * 1.01
    write_bundle("check", bundle)
    assert running.main(["check", "--limit_s=0", "--no_pytorch"]) == 1
    assert "did not give the right outputs: untuned" in capsys.readouterr().err


def test_the_cuda_bundle_has_both_configs_with_and_without_graphs(tmp_path):
    flags = ["--device=cuda", "--target=sm_80", "--model_config_path=tuned_configs/minilm_tf_gpu_config.json"]
    assert minilm.main([*flags, "--layers=1", f"--output={tmp_path}/check"]) == 0
    cases = read_bundle(tmp_path / "check").contests[0].cases
    assert [(case.executable.cuda_graphs, b"mma.sync" in case.executable.binary) for case in cases] == [
        (False, False),
        (True, False),
        (False, True),
        (True, True),
    ]


MISBEHAVING = """
stream.executable private @k {
  stream.executable.export public @k workgroups() -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }
  builtin.module {
    func.func @k(%in: !stream.binding, %out: !stream.binding)
        attributes {translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %step = arith.constant STEP : index
      %count = arith.constant COUNT : index
      %x = stream.binding.subspan %in[%zero] : !stream.binding -> memref<?xf32>{%count}
      %y = stream.binding.subspan %out[%zero] : !stream.binding -> memref<1xf32>
      %first = memref.load %x[%zero] : memref<?xf32>
      %sum = scf.for %i = %zero to %count step %one iter_args(%total = %first) -> f32 {
        %place = arith.muli %i, %step : index
        %term = memref.load %x[%place] : memref<?xf32>
        %next = arith.addf %total, %term : f32
        scf.yield %next : f32
      }
      memref.store %sum, %y[%zero] : memref<1xf32>
      return
    }
  }
}
func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
  %y = flow.dispatch @k::@k(%x) : (tensor<1xf32>) -> tensor<1xf32>
  return %y : tensor<1xf32>
}"""


def test_cases_that_are_wrong_crash_or_hang_are_only_records(tmp_path):
    def case(name, count, step=0):
        (tmp_path / "k.mlir").write_text(MISBEHAVING.replace("COUNT", str(count)).replace("STEP", str(step)))
        return Case(name, shark.SharkRunner(tmp_path / "k.mlir").executable)

    good = case("ok", 1)
    cases = [
        good,
        case("wrong", 2),
        case("crashed", 1 << 20, 1 << 30),
        case("hung", 1 << 50),
        dataclasses.replace(good, name="last"),
    ]
    worker = Worker(Device.parse("cpu", 1))
    outcomes = worker.measure(Contest("sums", cases, {}, [normal(1)], timeout_s=3))
    worker.close()
    assert [outcome.status for outcome in outcomes] == ["ok", "wrong", "crashed", "hung", "ok"]
    assert [bool(outcome.seconds) for outcome in outcomes] == [True, False, False, False, True]
