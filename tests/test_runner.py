import subprocess
import sys

import numpy as np
import pytest
import torch
from support import Function, assert_close, normal

import shark
from shark import iree_utils
from shark.runtime import cpu
from shark.shark_inference import SharkInference

UNCOMPILABLE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.custom_call @unknown(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def test_a_mismatch_with_the_framework_raises_unless_skipped():
    model, x = Function(lambda x: x + (1 if torch.compiler.is_exporting() else 2)), normal(4)
    with pytest.raises(shark.VerificationError, match="output has a relative error"):
        shark.SharkRunner(model, (x,))
    assert_close(shark.SharkRunner(model, (x,), verify=False).forward((x,)), x + 1)


def test_a_compiler_failure_names_the_op_and_line_and_can_be_repeated(tmp_path):
    (tmp_path / "model.mlir").write_text(UNCOMPILABLE)
    with pytest.raises(shark.CompileError, match=r"model.mlir:3.*stablehlo.custom_call") as error:
        shark.SharkRunner(tmp_path / "model.mlir", repro_dir=tmp_path / "a 'folder'")
    (folder,) = (tmp_path / "a 'folder'").iterdir()
    assert str(folder) in str(error.value)
    repeated = subprocess.run(["sh", folder / "reproduce.sh"], capture_output=True, text=True)
    assert repeated.returncode == 1 and "stablehlo.custom_call" in repeated.stderr


@pytest.mark.parametrize(("script", "message"), [("kill -SEGV $$", "crashed"), ("exec sleep 60", "did not finish")])
def test_a_compiler_that_crashes_or_hangs_is_an_error(tmp_path, monkeypatch, script, message):
    (tmp_path / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compiler").chmod(0o755)
    monkeypatch.setattr(iree_utils, "find_tool", lambda name: str(tmp_path / "compiler"))
    with pytest.raises(shark.CompileError, match=message):
        iree_utils.Compiler(cpu.supported_targets()[0], tmp_path, timeout_s=1).finish(b"module {}", None)
    assert next(tmp_path.glob("compile-*/input.mlir")).read_text() == "module {}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": 3}, "Cannot compile a int"),
        ({"model": "absent.mlir"}, "no model at"),
        ({"inputs": None}, "needs example inputs"),
        ({"inputs": (np.array(["text"]),)}, "has the type"),
        ({"device": "tpu"}, "Unknown device"),
        ({"threads": 0}, "threads"),
        ({"target": "z80"}, "Unknown target"),
        ({"model_config_path": {}}, "must be the path"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(shark.SharkError, match=message):
        shark.SharkRunner(**{"model": torch.nn.ReLU(), "inputs": (normal(3),), **arguments})


def test_shark_inference():
    inference = SharkInference(torch.nn.ReLU(), (normal(3),), device="cpu")
    with pytest.raises(shark.SharkError, match="'torch', not 'tensorflow'"):
        inference.set_frontend("tensorflow")
    inference.set_frontend("pytorch")
    inference.compile()
    assert_close(inference.forward((normal(3),)), np.maximum(normal(3), 0))


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import shark", ["torch", "tensorflow", "iree.compiler"]),
        ("import shark.runtime.compiled_model", ["torch", "tensorflow", "iree.compiler"]),
        ("import shark, torch; shark.SharkRunner(torch.nn.ReLU(), (torch.ones(2),))", ["tensorflow"]),
        ("import shark, tensorflow as tf; shark.SharkRunner(tf.function(tf.abs), (tf.ones(2),))", ["torch"]),
    ],
)
def test_nothing_needs_a_framework_that_the_user_does_not_use(code, absent):
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({absent})); {code}"], check=True
    )
