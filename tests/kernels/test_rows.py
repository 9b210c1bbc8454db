import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, matches_torch, normal, ops

import shark


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


PROGRAMS = [
    (lambda x: x.softmax(-1), softmax),
    (lambda x: x.log_softmax(-1), lambda x: np.log(softmax(x))),
    (lambda x: x.softmax(0), lambda x: softmax(x.T).T),
    (
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
    ),
    (
        lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
        lambda x: x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6),
    ),
    (lambda x: x.amin(-1) + x.mean(-1), lambda x: x.min(-1) + x.mean(-1)),
    (lambda x: x.amax(0) * x.sum(0), lambda x: x.max(0) * x.sum(0)),
    (lambda x: x - x.mean(), lambda x: x - x.mean()),
    (lambda x: (x * (x[:, :1] > 0)).sum(0), lambda x: (x * (x[:, :1] > 0)).sum(0)),
    (lambda x: (x.T * 2).reshape(x.shape) + x, lambda x: (x.T * 2).reshape(x.shape) + x),
]


@settings(max_examples=3)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 300)), min_size=len(PROGRAMS), max_size=len(PROGRAMS)))
def test_random_shapes_match_float64(arch, shapes):
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    model = Function(lambda *xs: [program(x) for (program, _), x in zip(PROGRAMS, xs, strict=True)])
    outputs = shark.SharkRunner(model, arrays, target=arch, verify=False).forward(arrays)
    for actual, (_, program), x in zip(outputs, PROGRAMS, arrays, strict=True):
        np.testing.assert_allclose(actual, program(x.astype(np.float64)), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("layer", [torch.nn.Softmax(-1), torch.nn.LayerNorm(70), torch.nn.RMSNorm(70)])
def test_a_norm_is_one_kernel(layer):
    assert ops(matches_torch(layer, normal(3, 5, 70))) == ["rows"]


@pytest.mark.parametrize("width", [5, 64, 150])
def test_nan_and_infinity_in_any_place(arch, width):
    rows = []
    for special in (np.nan, np.inf, -np.inf):
        rows += [np.where(np.arange(width) == place, special, normal(width)) for place in range(width)]
        rows.append(np.full(width, special))
    x = np.array(rows, np.float32)
    model = Function(lambda a, b, c, d: (a.softmax(-1), b.amax(-1), c.amin(-1), d.sum(-1)))
    matches_torch(model, x, x, x, x, target=arch)


def test_long_sums_keep_their_precision():
    x = np.full((3_000_001, 2), 0.1, np.float32)
    rows, columns = shark.SharkRunner(Function(lambda x: (x.sum(), x.sum(0))), (x,), verify=False).forward(x)
    np.testing.assert_allclose([rows / 2, *columns], x.sum(0, dtype=np.float64)[0], rtol=1e-5)


def test_rows_too_long_for_scratch_memory():
    matches_torch(torch.nn.Softmax(-1), normal(2, 300_000))


@pytest.mark.parametrize(
    ("function", "exact"), [(torch.exp, np.exp), (torch.tanh, np.tanh), (torch.erf, np.vectorize(math.erf))]
)
def test_vector_maths_is_accurate_to_a_few_ulps(arch, function, exact):
    tiny = np.geomspace(1e-30, 1, 1000)
    x = np.concatenate([np.linspace(-86.9, 88.7, 50_001), np.linspace(-10, 10, 50_001), tiny, -tiny]).astype(np.float32)
    limits = np.array([np.nan, np.inf, -np.inf, 0, 89, -104, 3e38, -3e38], np.float32)
    model = Function(lambda x, limits: (function(x), function(limits)))
    actual, at_limits = shark.SharkRunner(model, (x, limits), target=arch).forward((x, limits))
    np.testing.assert_allclose(actual, exact(x.astype(np.float64)), rtol=6e-7)
    np.testing.assert_array_equal(at_limits, function(torch.as_tensor(limits)))
    assert function is torch.exp or np.abs(actual).max() == 1


def test_division_stays_exact_where_it_is_seen():
    x = np.arange(0, 49 * 200, 49, dtype=np.float32)
    matches_torch(Function(lambda x: (x / 49).floor()), x, tolerance=0)


def test_integers_flags_and_lookups():
    def function(ids, table):
        return (
            table[ids] * (ids > 2)[..., None],
            (ids * 3 - 1).float(),
            table[:, 1][ids] > 0,
            table.flip(0) + 1,
        )

    matches_torch(Function(function, normal(9, 21)), np.random.default_rng(0).integers(-9, 9, (4, 11)))


def test_whole_number_weights_in_a_short_reduction():
    neighbours = torch.arange(64).reshape(16, 4) % 7
    model = Function(lambda x: (x[:, neighbours].mean(2), torch.where(neighbours > 2, x[:, None, :4], 0).sum(-1)))
    matches_torch(model, normal(3, 7))
