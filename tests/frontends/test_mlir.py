from pathlib import Path

import numpy as np
import pytest
from support import assert_close, normal, ops

import shark

WEIGHT = normal(16, 12)
DENSE = f'dense<"0x{WEIGHT.tobytes().hex()}"> : tensor<16x12xf32>'
LINALG = f"""
func.func @predict(%x: tensor<5x16xf32>) -> tensor<5x12xf32> {{
  %w = arith.constant {DENSE}
  %zeros = arith.constant dense<0.0> : tensor<5x12xf32>
  %y = linalg.matmul ins(%x, %w : tensor<5x16xf32>, tensor<16x12xf32>)
      outs(%zeros : tensor<5x12xf32>) -> tensor<5x12xf32>
  return %y : tensor<5x12xf32>
}}"""
STABLEHLO = f"""
func.func @main(%x: tensor<5x16xf32>) -> tensor<5x12xf32> {{
  %w = stablehlo.constant {DENSE}
  %y = stablehlo.dot %x, %w : (tensor<5x16xf32>, tensor<16x12xf32>) -> tensor<5x12xf32>
  return %y : tensor<5x12xf32>
}}"""


@pytest.mark.parametrize(
    "text", [LINALG, STABLEHLO, "\ufeff" + LINALG.replace("\n", "\r\n")], ids=["linalg", "hlo", "notepad"]
)
def test_a_files_constants_are_packed_like_weights(tmp_path, text):
    (tmp_path / "model.mlir").write_bytes(text.encode())
    runner, x = shark.SharkRunner(tmp_path / "model.mlir"), normal(5, 16)
    assert_close(runner.forward((x,)), x @ WEIGHT)
    assert ops(runner) == ["matmul"]


def test_a_file_from_the_torch_mlir_package():
    """tests/frontends/data/make_torch_mlir.py wrote the file."""
    x, weight = normal(3, 16), np.arange(128, dtype=np.float32).reshape(8, 16) / 64 - 1
    runner = shark.SharkRunner(Path(__file__).parent / "data" / "torch_mlir_linear.mlir", (x,))
    assert_close(runner.forward((x,)), np.maximum(x @ weight.T + 0.5, 0))
    assert ops(runner) == ["matmul"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("func.func @main(\n  oops", r'model.mlir":[12]:\d'),
        ("", "public functions"),
        ("func.func @main(%x: i32) -> i32 { return %x : i32 }", "ranked tensor"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    (tmp_path / "model.mlir").write_text(text)
    with pytest.raises(shark.ModelError, match=message):
        shark.SharkRunner(tmp_path / "model.mlir")


@pytest.mark.parametrize("place", ["%index", "%half_clamped"])
@pytest.mark.parametrize(("element", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_a_lookup_out_of_range_gives_nan(tmp_path, element, dtype, place):
    (tmp_path / "model.mlir").write_text(f"""
    func.func @main(%table: tensor<9x{element}>, %ids: tensor<4xi64>) -> tensor<4x{element}> {{
      %empty = tensor.empty() : tensor<4x{element}>
      %found = linalg.map ins(%ids : tensor<4xi64>) outs(%empty : tensor<4x{element}>) (%id: i64, %_: {element}) {{
        %index = arith.index_cast %id : i64 to index
        %lowest = arith.constant -1 : index
        %half_clamped = arith.maxsi %index, %lowest : index
        %value = tensor.extract %table[{place}] : tensor<9x{element}>
        linalg.yield %value : {element}
      }}
      return %found : tensor<4x{element}>
    }}""")
    runner = shark.SharkRunner(tmp_path / "model.mlir")
    found = runner(np.arange(9, dtype=dtype), np.array([8, 9, -1, 1 << 40]))
    np.testing.assert_array_equal(found, [8, np.nan, np.nan, np.nan])


def test_a_stablehlo_gather_that_iree_does_not_clamp_gives_nan(tmp_path):
    (tmp_path / "model.mlir").write_text("""
    func.func @main(%table: tensor<9xf32>, %ids: tensor<3x1xi32>) -> tensor<3xf32> {
      %found = "stablehlo.gather"(%table, %ids) {slice_sizes = array<i64: 1>, dimension_numbers =
          #stablehlo.gather<collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}
          : (tensor<9xf32>, tensor<3x1xi32>) -> tensor<3xf32>
      return %found : tensor<3xf32>
    }""")
    found = shark.SharkRunner(tmp_path / "model.mlir")(np.arange(9, dtype="f"), np.array([[3], [99], [-1]], np.int32))
    np.testing.assert_array_equal(found, [3, np.nan, np.nan])
