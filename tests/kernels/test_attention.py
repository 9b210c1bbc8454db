import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, assert_close, cpu_entry, matches_torch, normal, ops

import shark


@settings(max_examples=3)
@given(
    st.tuples(*[st.integers(2, 70)] * 4),
    st.integers(1, 3),
    st.integers(1, 8),
    st.integers(1, 40),
    st.booleans(),
)
def test_random_shapes_and_tiles_match_float64(arch, write_config, sizes, heads, rows, block, tuned):
    queries, keys, depth, width = sizes
    shapes = [
        (2, heads, queries, depth),
        (2, heads, keys, depth),
        (2, heads, keys, width),
        (heads, queries, keys),
    ]
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    config = write_config(cpu_entry([2, block, 64, 16], [rows, 16, 3]), cpu_entry(None, [9 - rows, 8, 2]))
    model = Function(F.scaled_dot_product_attention)
    runner = shark.SharkRunner(model, arrays, "cpu", config if tuned else None, target=arch, verify=False)
    q, k, v, bias = (array.astype(np.float64) for array in arrays)
    weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(depth) + bias)
    np.testing.assert_allclose(runner.forward(arrays), weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
    assert ops(runner).count("attention") == 1


def plain(q, k, v, mask):
    return (q @ k.transpose(-1, -2) / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(("function", "masked_row"), [(F.scaled_dot_product_attention, 0), (plain, np.nan)])
def test_a_fully_masked_row_behaves_as_in_the_framework(function, masked_row):
    mask = normal(20, 37) > 0
    mask[3] = False
    inputs = normal(1, 2, 20, 16), normal(1, 2, 37, 16), normal(1, 2, 37, 16, seed=1), mask
    runner = matches_torch(Function(function), *inputs)
    np.testing.assert_array_equal(runner.forward(inputs)[:, :, 3], masked_row)
    assert "attention" in ops(runner)


def test_nan_stays_in_its_row():
    q = normal(1, 2, 20, 16)
    q[0, 1, 4, 2] = np.nan
    matches_torch(Function(F.scaled_dot_product_attention), q, normal(1, 2, 40, 16), normal(1, 2, 40, 16, seed=1))


def test_causal_attention_with_grouped_heads():
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    runner = matches_torch(model, normal(2, 6, 19, 8), normal(2, 2, 19, 8), normal(2, 2, 19, 8, seed=1))
    assert "attention" in ops(runner)


def test_weights_that_are_also_returned():
    def function(q, k, v):
        weights = (q @ k.transpose(-1, -2)).softmax(-1)
        return weights @ v, weights

    matches_torch(Function(function), normal(2, 9, 8), normal(2, 11, 8), normal(2, 11, 5))


def test_split_k_takes_attention_apart(write_config):
    config = write_config(cpu_entry(), cpu_entry(split_k=4))
    inputs = normal(1, 2, 9, 8), normal(1, 2, 32, 8), normal(1, 2, 32, 8, seed=1)
    runner = matches_torch(Function(F.scaled_dot_product_attention), *inputs, model_config_path=config)
    assert [row.split_k for row in runner.dispatches if row.matmuls] == [1, 4]


@pytest.mark.parametrize("keys", [128, 101])
def test_masked_blocks_are_skipped_without_changing_the_result(keys):
    model = Function(F.scaled_dot_product_attention)
    q, k, v = normal(2, 1, 30, 8), normal(2, 1, keys, 8), normal(2, 1, keys, 8, seed=1)
    ends = np.random.default_rng(0).integers(0, keys + 1, (2, 1, 30, 1))
    runner = matches_torch(model, q, k, v, np.arange(keys) < np.sort(ends, axis=2))
    for mask in (np.arange(keys) >= ends, np.arange(keys) == ends, np.arange(keys) < ends * 0):
        assert_close(runner(q, k, v, mask), model(*map(torch.as_tensor, (q, k, v, mask))))
    # Keys that are not read cannot spoil the result.
    v[:, :, 64:] = np.nan
    assert np.isfinite(runner.forward((q, k, v, np.arange(keys) < ends % 20))).all()
