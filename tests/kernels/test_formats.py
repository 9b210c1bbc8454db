import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import Function, assert_close, bert_inputs, cpu_entry, matches_torch, normal, ops, tiny_bert
from torch import nn

import shark
from shark.runtime import formats
from shark.runtime.formats import FORMATS, narrow_columns, widen_columns
from shark.verify import relative_error

ERRORS = {"int16": 5e-4, "bf16": 6e-3, "int8": 3e-2}  # of one op


@pytest.fixture
def narrowing(write_config):
    def write(precision, **settings):
        return write_config(*(cpu_entry(match=m, precision=precision, **settings) for m in ({}, {"op": "conv"})))

    return write


@given(st.sampled_from(list(ERRORS)), st.integers(1, 300), st.integers(-30, 30), st.booleans())
def test_weights_come_back_but_for_rounding(precision, depth, exponent, limits_pairs):
    weights, format = normal(2, depth, 5) * np.float32(10.0**exponent), FORMATS[precision]
    narrowed = narrow_columns(weights, format, limits_pairs)
    assert relative_error(widen_columns(narrowed, format, depth), weights) < ERRORS[precision]
    if precision == "int8" and limits_pairs:
        pairs = narrowed[:, : format.words(depth)].copy().view(np.int8).reshape(-1, 2).astype(int)
        assert np.abs(pairs).sum(1).max() * 255 < 2**15


def test_an_int16_sum_cannot_overflow():
    rounding = 0.5 * formats.MAX_DEPTH**0.5
    assert (formats.INT16_ROW_NORM + rounding) * (formats.INT16_COLUMN_NORM + rounding) < 2**31


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("arch", ["avx512", "avx2"], indirect=True)
def test_each_row_is_right_at_any_scale_or_is_not_a_number(arch, narrowing, precision):
    weight, x = normal(37, 203), normal(13, 203)
    weight[5] = 1
    x[0], x[1], x[2], x[3] = 0, x[1] * 1e33, x[2] * 1e-28, 1  # The last lies along a column: the largest sum.
    x[4, 7], x[5, 200], x[6, 0] = np.nan, np.inf, -np.inf
    config = narrowing(precision, tile=[8, 32, 64])
    runner = shark.SharkRunner(Function(F.linear, weight), (x,), "cpu", config, target=arch, verify=False)
    actual, ordinary = runner.forward((x,)), [1, 2, 3, *range(7, 13)]
    assert not actual[0].any() and not np.isfinite(actual[4:7]).any()
    for row in ordinary:
        assert_close(actual[row], x[row].astype(np.float64) @ weight.T, ERRORS[precision])
    assert [row.precision for row in runner.dispatches if row.matmuls] == [precision]


@pytest.mark.parametrize("precision", ["int16", "bf16"])
def test_attention_with_dynamic_lengths(narrowing, precision):
    def inputs(queries, keys):
        mask = np.arange(keys) < np.array([keys, keys // 3 + 1])[:, None, None, None]
        return normal(2, 2, queries, 21), normal(2, 2, keys, 21), normal(2, 2, keys, 19, seed=1), mask

    model, axes = Function(F.scaled_dot_product_attention), ({2: "q"}, {2: "k"}, {2: "k"}, {3: "k"})
    runner = shark.SharkRunner(model, inputs(9, 70), "cpu", narrowing(precision), dynamic_shapes=axes)
    for sizes in ((1, 2), (14, 33), (5, 131)):
        assert_close(runner(*inputs(*sizes)), model(*map(torch.as_tensor, inputs(*sizes))), ERRORS[precision])
    poisoned = inputs(3, 40)
    poisoned[0][0, 0, 1, 2], poisoned[2][0, 1, 3, 4] = np.inf, np.nan
    assert np.isnan(runner.forward(poisoned)[0, 0, 1]).all() and np.isnan(runner.forward(poisoned)[0, 1, :, 4]).all()
    assert [row.precision for row in runner.dispatches if row.op == "attention"] == [precision]


def test_attention_whose_weights_are_no_softmax(narrowing):
    def function(q, k, v):
        scores = (q @ k.transpose(-1, -2)).relu()
        return scores / scores.amax(-1, keepdim=True) * 50 @ v

    inputs = normal(2, 7, 16), normal(2, 45, 16), normal(2, 45, 9)
    runner = matches_torch(Function(function), *inputs, tolerance=5e-4, model_config_path=narrowing("int16"))
    assert "attention" in ops(runner)


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_convolutions(narrowing, precision):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 48, 5, 2, 2), nn.ReLU(), nn.Conv2d(48, 48, 3, 1, 1), nn.Conv2d(48, 10, 3, groups=2)
    )
    config, error = narrowing(precision), 3 * ERRORS[precision]
    runner = matches_torch(model, normal(2, 3, 21, 27), tolerance=error, model_config_path=config)
    assert [row.precision for row in runner.dispatches if row.matmuls] == [precision] * 3


def test_a_norm_narrows_its_own_result_and_int8_weights_are_saved_in_a_quarter(narrowing, tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 480)), normal(9, 512)
    runner = matches_torch(model, x, tolerance=ERRORS["int8"], model_config_path=narrowing("int8"))
    assert ops(runner) == ["rows", "matmul"]
    runner.save(path := tmp_path / "model.shark")
    assert path.stat().st_size < 0.35 * 512 * 480 * 4
    np.testing.assert_array_equal(shark.load(path).forward((x,)), runner.forward((x,)))
    with pytest.warns(shark.PrecisionWarning, match="holds weights in int8"):
        assert_close(shark.SharkRunner(path).forward((x,)), runner.forward((x,)), ERRORS["int8"])


def test_a_bf16_model_runs_on_the_generated_kernels():
    runner = shark.SharkRunner(tiny_bert(1).bfloat16(), bert_inputs())
    assert sum(row.matmuls for row in runner.dispatches if row.source == "untuned") == 9
    assert runner.relative_error < 2e-2


def test_bf16_rounds_after_each_op_as_pytorch_does():
    x = torch.as_tensor(normal(5, 37) * 100)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, 3.4e38])
    model = Function(lambda x, w: ((x.bfloat16() * w + w).floor(), x.bfloat16().float()), torch.rand(37).bfloat16())
    for ours, theirs in zip(shark.SharkRunner(model, (x,))(x), model(x), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_a_few_bf16_constants_compile():
    model = Function(lambda x, w: x * w.float().cos(), torch.arange(8).bfloat16())
    matches_torch(model, normal(3, 8))


@pytest.mark.parametrize("precision", ["f32", "int16"])
def test_one_operand_at_two_depths(narrowing, precision):
    model = Function(lambda x, w, v: (x.expand(5, 16) @ w, x.expand(5, 64) @ v), normal(16, 8), normal(64, 8))
    matches_torch(model, normal(5, 1), tolerance=1e-3, model_config_path=narrowing(precision))


def test_attention_with_a_huge_head_stays_in_f32(narrowing):
    inputs = normal(1, 4, 600), normal(1, 9, 600), normal(1, 9, 8)
    runner = matches_torch(Function(F.scaled_dot_product_attention), *inputs, model_config_path=narrowing("int16"))
    assert not any(row.narrowed for row in runner.dispatches)
