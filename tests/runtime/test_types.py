import numpy as np
import pytest
import tensorflow as tf
import torch
from support import Function, assert_close, matches_torch, normal

import shark


def test_float64_keeps_its_precision():
    x = normal(5, 9).astype(np.float64) + 1e-10
    matches_torch(torch.nn.Linear(9, 4).double(), x, tolerance=1e-14)
    function = tf.function(lambda x: x @ tf.transpose(x) / 3)
    assert_close(shark.SharkRunner(function, (x,))(x), function(x), 1e-14)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.log, torch.sin, torch.erf, torch.sqrt])
def test_float64_maths_is_precise_or_refused(function):
    try:
        matches_torch(Function(function), np.linspace(0.1, 3, 50), tolerance=1e-13)
    except shark.SharkError as error:
        assert "float64" in str(error)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_sixteen_bit_floats_in_and_out(dtype, tolerance):
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.GELU(), torch.nn.LayerNorm(32)).to(dtype)
    x = torch.as_tensor(normal(5, 64)).to(dtype)
    output = shark.SharkRunner(model, (x,))(x)
    assert output.dtype == dtype
    assert_close(output.float(), model(x).detach().float(), tolerance)


def test_flags_and_large_integers():
    numbers, flags = np.array([2**40 + 1, -(2**61), 7]), np.array([True, False, True])
    runner = shark.SharkRunner(
        Function(lambda n, f: (torch.where(f, n * 2 + 1, n // 3), ~f & (n < 0))), (numbers, flags)
    )
    chosen, negated = runner(numbers, flags)
    assert chosen.tolist() == [2**41 + 3, -(2**61) // 3, 15] and negated.tolist() == [False, True, False]


def test_empty_and_zero_dimensional_inputs():
    empty, scalar = np.zeros((0, 4), np.float32), np.float32(3)
    model = Function(lambda e, s, w: (e @ w + s, e.sum(0) + s, s * 2), normal(4, 5))
    outputs = shark.SharkRunner(model, (empty, scalar)).forward((empty, scalar))
    assert [output.shape for output in outputs] == [(0, 5), (4,), ()]
    assert outputs[1].tolist() == [3] * 4 and outputs[2] == 6
