"""What GPU_TRITON builds compute, in Triton's interpreter, against NumPy in float64. No size here fills its tiles."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu import triton_interpreter
from gpu.simulated import SimulatedCuda
from support import Function, assert_close, gpu_entry, normal, triton_entry

from shark.graph.expr import Op, Tensor, apply, const, load
from shark.graph.index import Var
from shark.graph.linalg import ELEMENTWISE_OPS
from shark.iree_utils import Compiler
from shark.kernels.triton import ops
from shark.kernels.triton.builder import ACROSS, Block, Builder
from shark.kernels.triton.ptx import compile_ptx
from shark.targets import CUDA_TARGETS
from shark.verify import relative_error

X, W = normal(37, 50), normal(50, 21)
TILE = [16, 16, 16]


@pytest.fixture
def run(write_config):
    def build_and_run(function, inputs, *entries, weights=(), target="sm_80"):
        cuda = SimulatedCuda(Function(function, *weights), inputs, write_config(*entries), target)
        return cuda, cuda.forward(inputs)

    return build_and_run


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def in_triton(cuda):
    return [row for row in cuda.runner.dispatches if row.pipeline == "GPU_TRITON"]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_each_precision_is_what_its_entry_asks(run):
    bounds = {None: (0, 1e-6), "tf32": (4e-4, 1e-3), "f16": (1e-4, 4e-4), "bf16": (1e-3, 4e-3)}
    weights = [normal(50, 20 + number) for number in range(len(bounds))]
    entries = [triton_entry(TILE, 1, precision=name, match={"n": 20 + i}) for i, name in enumerate(bounds)]
    cuda, results = run(lambda x, *weights: [x @ each for each in weights], (X,), *entries, weights=weights)
    rows = sorted(in_triton(cuda), key=lambda row: row.shape)
    for row, result, weight, (name, (low, high)) in zip(rows, results, weights, bounds.items(), strict=True):
        assert low < relative_error(result, np.matmul(*wide(X, weight))) < high
        assert row.precision == (name or "")
        code = cuda.exports[row.kernel].ptx
        assert (f".f32.{name}.{name}.f32" in code) if name else ("mma" not in code and "fma.rn.f32" in code)


def test_contractions_with_epilogues_batches_and_splits(run):
    def function(x, a, b, w, second, third, bias, left):
        joint = (x @ w + bias).relu(), (x @ second).tanh().T, x @ third.T
        return *joint, torch.einsum("bmk,bnk->nbm", a, b) * 2, left @ x, x[:1, :48] @ w[:48] + bias

    a, b, second, bias, left = normal(3, 19, 36), normal(3, 35, 36), normal(50, 40), normal(21), normal(70, 37)
    third = normal(16, 50)
    cuda, results = run(
        function,
        (X, a, b),
        triton_entry(TILE, 2),
        triton_entry([1, 16, 32, 16], 1, split_k=3, match={"k": 36}),
        triton_entry([64, 16, 32], 2, match={"k": 37}),
        triton_entry(split_k=12, match={"k": 48}),
        weights=(W, second, third, bias, left),
    )
    x, a, b, w, second, bias, left = wide(X, a, b, W, second, bias, left)
    joint = np.maximum(x @ w + bias, 0), np.tanh(x @ second).T, x @ third.T
    assert_close(results, (*joint, np.einsum("bmk,bnk->nbm", a, b) * 2, left @ x, x[:1, :48] @ w[:48] + bias))
    assert len(in_triton(cuda)) == len(cuda.runner.dispatches) == 6
    assert {row.shape: (row.op, row.work_group_tile_sizes, row.split_k) for row in in_triton(cuda) if row.matmuls} == {
        "37x77x50": ("3 matmuls as one", (16, 16, 16), 1),
        "3 x 35x19x36": ("batch_matmul", (1, 16, 32, 16), 3),
        "70x50x37": ("matmul", (64, 16, 32), 1),
        "1x21x48": ("matmul", (1, 16, 32, 16), 12),
    }


def test_row_programs(run):
    def function(x, ids, image, w, table):
        rows = (
            (x * 1e4).softmax(-1),
            F.layer_norm(table[ids], (50,)),
            x.amax(-1),
            x.prod(0),
            F.max_pool2d(image, 3, 2, 1),
        )
        return x[:3] @ w, *rows

    x, ids, image, table = X.copy(), np.array([4, 0, 8]), normal(1, 2, 9, 7), normal(9, 50)
    x[5, 7] = np.nan
    cuda, (_, *results) = run(function, (x, ids, image), triton_entry(), weights=(W, table))
    scaled, x, found = wide(x * np.float32(1e4), x, table[ids])
    normed = (found - found.mean(-1, keepdims=True)) / np.sqrt(found.var(-1, keepdims=True) + 1e-5)
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    pooled = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((-2, -1))
    assert_close(results, (softmax(scaled), normed, x.max(-1), x.prod(0), pooled))
    assert [row.op for row in in_triton(cuda)].count("rows") == 5


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_attention_and_its_fully_masked_rows(run, precision):
    def function(q, k, v, mask):
        plain = (q / 4 @ k.transpose(-1, -2)).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.25), plain

    q, k, v, mask = normal(2, 2, 19, 12), normal(2, 2, 45, 12), normal(2, 2, 45, 20), normal(19, 45) > 0
    mask[3], mask[4, :32], q[1, 0, 6, 2] = False, False, np.nan
    cuda, (fused, plain) = run(function, (q, k, v, mask), triton_entry([1, *TILE], 1, precision=precision))
    q, k, v = wide(q, k, v)
    with np.errstate(invalid="ignore"):
        expected = softmax(np.where(mask, q @ k.swapaxes(-1, -2) / 4, -np.inf)) @ v
    assert_close(plain, expected, 1e-5 if precision == "f32" else 1e-3)
    expected[:, :, 3] = 0
    assert_close(fused, expected, 1e-5 if precision == "f32" else 1e-3)
    assert [row.op for row in cuda.runner.dispatches if row.matmuls] == ["attention"] * 2


def test_what_triton_does_not_take_stays_with_iree(run):
    def function(x, w, second, third):
        return ((x @ w).relu() @ second).softmax(-1) @ third

    x, weights = normal(32, 50), (normal(50, 16), normal(16, 64), normal(64, 8))
    entries = triton_entry(match={"k": 50}), gpu_entry("GPU", [16, 32, 16], [8, 4, 1], match={"k": 16})
    cuda, (result,) = run(function, (x,), *entries, weights=weights)
    x, w, second, third = wide(x, *weights)
    assert_close(result, softmax(np.maximum(x @ w, 0) @ second) @ third)
    sources = [(row.source, row.pipeline == "GPU_TRITON") for row in cuda.runner.dispatches]
    assert sources == [("config", True), ("config", False), ("untuned", True), ("IREE", False)]


def test_a_part_of_a_concatenation_is_not_taken_as_aligned(run):
    cuda, (result,) = run(
        lambda x, w: torch.cat([x * 2, x @ w]), (normal(3, 7),), triton_entry(), weights=[normal(7, 7)]
    )
    assert_close(result, np.concatenate([normal(3, 7) * 2, normal(3, 7) @ normal(7, 7)]))
    notes = {row.op: row.notes for row in in_triton(cuda)}
    assert notes == {"elementwise": (), "matmul": ("an operand is not aligned for wide loads",)}


def test_f16_overflow_is_nan_and_is_flagged_where_nan_could_hide(run):
    x = X.copy()
    x[3, 5] = 65519
    entry = triton_entry(precision="f16")
    cuda, (values, _) = run(lambda x, w: ((y := x @ w).tanh(), y > 0), (x,), entry, weights=[W])
    assert np.isfinite(values).all()
    assert not cuda.overflowed()
    x[3, 5] = -65520
    values, _ = cuda.forward((x,))
    assert np.isnan(values[3]).all()
    assert np.isfinite(np.delete(values, 3, axis=0)).all()
    assert cuda.overflowed()


def test_ops_on_the_edges_of_their_types():
    floats = np.array([np.nan, -np.inf, -1.5, -0.0, 0.0, 3, np.inf], np.float32)
    a, b = np.repeat(floats, 7), np.tile(floats, 7)
    whole = np.array([-128, -2, -1, 0, 1, 2, 127], np.int8)
    i, j = np.repeat(whole, 7), np.tile(whole, 7)
    place = Var("p", 49)
    x, y, m, n, bit = (load(Tensor(49, dtype), place.index) for dtype in ("f32", "f32", "i8", "i8", "i1"))
    arrays = {x.tensor: a, y.tensor: b, m.tensor: i, n.tensor: j, bit.tensor: i > 0}
    has_nan, u, v = np.isnan(a) | np.isnan(b), i.view(np.uint8), j.view(np.uint8)
    ordered = [a == b, a > b, a >= b, a < b, a <= b, (a != b) & ~has_nan]
    float_tests = [has_nan & False, *ordered, ~has_nan, *(each | has_nan for each in ordered), has_nan, has_nan | True]
    integer_tests = [i == j, i != j, i < j, i <= j, i > j, i >= j, u < v, u <= v, u > v, u >= v]
    with np.errstate(all="ignore"):
        expected = {
            **{Op("i1", "arith.cmpf", (x, y), number): each for number, each in enumerate(float_tests)},
            **{Op("i1", "arith.cmpi", (m, n), number): each for number, each in enumerate(integer_tests)},
            apply("arith.divf", 1.0, apply("arith.negf", x)): 1 / -a,
            apply("arith.divf", x, -0.0): a / np.float32(-0.0),
            apply("arith.minimumf", x, y): np.minimum(a, b),
            apply("math.rsqrt", x): 1 / np.sqrt(a),
            apply("arith.addi", m, n): i + j,
            apply("arith.maxsi", m, n): np.maximum(i, j),
            apply("arith.extui", m, dtype="i32"): u.astype(np.int32),
            apply("arith.uitofp", m, dtype="f32"): u.astype(np.float32),
            apply("arith.extsi", bit, dtype="i64"): -(i > 0).astype(np.int64),
            apply("arith.xori", bit, const(-1, "i1")): i <= 0,
            apply("arith.trunci", m, dtype="i1"): i % 2 == 1,
        }
    values = {Tensor(49, value.dtype): value for value in expected}
    builder = Builder(values)
    block = builder.span(Block(), place, "0", 64, ACROSS)
    for output, value in values.items():
        builder.store(block, value, output, place.index, [place])
    kernel, results = builder.finish("ops", 1, 1), [np.ones_like(each) for each in expected.values()]
    triton_interpreter.launch(
        kernel, [1], [each.view(np.uint8) for each in (*map(arrays.get, kernel.inputs), *results)]
    )
    for result, (value, due) in zip(results, expected.items(), strict=True):
        np.testing.assert_array_equal(result, due, f"{value.name} {value.predicate}")
    assert "st.global" in compile_ptx(kernel, [True] * len(kernel.pointers), 80, Compiler(CUDA_TARGETS["sm_80"])).text


def test_triton_has_every_elementwise_op():
    assert ELEMENTWISE_OPS <= ops.OPS
