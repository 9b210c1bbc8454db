"""Features that cannot work together say so."""

from pathlib import Path

import pytest
import torch
from support import normal

import shark

SAVED = Path(__file__).parent / "formats/0.1.0/model.shark"  # It has dynamic shapes and an int8 weight.
MLIR = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.add %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


@pytest.mark.filterwarnings("ignore::shark.PrecisionWarning")
def test_a_tolerance_and_weights_that_are_rounded_already():
    with pytest.raises(shark.SharkError, match="rounded already"):
        shark.SharkRunner(SAVED, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore::shark.PrecisionWarning")
def test_tuning_and_a_saved_model_with_dynamic_shapes():
    with pytest.raises(shark.SharkError, match="Tune the original"):
        shark.tune(SAVED, progress=False)


def test_a_tolerance_and_a_file_without_inputs(tmp_path):
    (path := tmp_path / "model.mlir").write_text(MLIR)
    for nothing in (None, iter(())):
        with pytest.raises(shark.InputError, match="typical inputs"):
            shark.SharkRunner(path, tolerance=1e-2, calibration_inputs=nothing)
    assert shark.SharkRunner(path, (normal(4),), tolerance=1e-2, calibration_inputs=iter(())).relative_error == 0


def test_a_tolerance_below_the_models_own_rounding():
    with pytest.warns(shark.PrecisionWarning, match="is not met"):
        shark.SharkRunner(torch.nn.GELU(), (normal(64),), tolerance=0)


def test_a_tolerance_and_torch_compile():
    compiled = torch.compile(lambda x: x + 1, backend="shark", options={"tolerance": 1e-2})
    with pytest.raises(shark.SharkError, match="does not take tolerance"):
        compiled(torch.ones(2))


def test_saving_and_dynamic_tensorflow_that_is_only_compiled(tmp_path):
    import tensorflow as tf

    runner = shark.SharkRunner(tf.function(tf.abs), (normal(4),), dynamic_shapes=({0: "n"},), compile_only=True)
    with pytest.raises(shark.SharkError, match="cannot be saved"):
        runner.save(tmp_path / "model.shark")
