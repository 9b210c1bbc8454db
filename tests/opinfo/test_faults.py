"""The kinds of fault that OpInfo's samples and harder values have shown."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Function, normal

import shark


def agrees(function, *inputs, atol=1e-6, **options):
    runner = shark.SharkRunner(Function(function), inputs, verify=False, **options)
    for ours, theirs in zip(runner(*inputs), function(*inputs), strict=True):
        tolerances = {"rtol": 1e-4, "atol": atol} if theirs.is_floating_point() or theirs.is_complex() else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
    return runner


def floats(*shape):
    return torch.as_tensor(normal(*shape))


def pairs(*values):
    return torch.cartesian_prod(torch.tensor(values), torch.tensor(values)).T.contiguous()


def test_integer_arithmetic_keeps_every_bit():
    def function(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a**3, a**b, -a, a > 2**53, a.byte().sum()

    agrees(function, *pairs(1, -1, -3, 7, 2**53, 2**53 + 1, -(2**61) - 1))


def test_integer_division_does_not_trap():
    least = torch.tensor([-(2**63)])
    runner = shark.SharkRunner(Function(lambda a, b: a // b), (least, torch.tensor([2])))
    assert runner(least, torch.tensor([-1])) == least
    with pytest.raises(shark.InputError, match=r"divided by zero, in aten.floor_divide.* at .*support.py"):
        runner(least, torch.tensor([0]))


def test_zeros_infinities_and_nan():
    def function(a, b):
        return a**b, a // b, a.fmod(b), a.atan2(b), a.maximum(b), a.clamp(-1, 1), F.relu6(a), a == a, 2**a

    agrees(function, *pairs(0.0, -0.0, 0.1, 1.0, -1.0, -3.0, 2.5, math.inf, -math.inf, math.nan))


def test_functions_keep_their_relative_precision():
    x = torch.tensor([1e-20, -1e-6, 0.5, 1.5707, -7.7, 20.0, 12345.678])
    agrees(lambda x: (x.sin(), x.tan(), x.sinh(), x.asinh(), x.atanh(), x.erfc(), x.erfinv(), x.log10()), x, atol=1e-30)


def test_constants_are_compared_as_pytorch_does():
    agrees(lambda x: (torch.full((3,), 2.5) > 2, torch.full((3,), 2) < 2.5, torch.full((), 2.0) < 0), floats(1))


def test_floats_wrap_into_narrow_integers():
    agrees(lambda x: (x.byte(), torch.arange(3, dtype=torch.int8)), torch.tensor([-78.5, -1.0, 3.0]))


def test_nan_is_the_largest_value():
    x = torch.tensor([[1, math.nan, 3, 2], [2, 2, -math.inf, 0]])
    agrees(lambda x: (*x.sort(dim=1, stable=True), *x.max(1), x.argmin(1), *x.median(1), *x.cummax(1)), x)


def test_empty_tensors_and_scalars():
    def function(empty, scalar, bias):
        return torch.addmm(bias, empty, empty.T), empty.prod(1), torch.cat([bias, empty], 1), scalar.cumsum(0)

    agrees(function, torch.zeros(2, 0), torch.tensor(3.0), floats(2, 2))


def test_pooling():
    def function(x):
        return (
            F.avg_pool1d(x[0], 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (3, 2)),
            *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
        )

    agrees(function, floats(2, 6, 5))


def test_an_op_that_fails_without_being_named_is_decomposed():
    agrees(lambda x: (torch.view_copy(x, [6]), x.log_softmax(1, torch.float32)), floats(2, 3))


def test_assignment_through_a_mask():
    x, mask = floats(3, 2), torch.tensor([True, False, True])
    runner = agrees(lambda x, m, v: (x.index_put([m], v), x.index_put([m], v[0, 0])), x, mask, floats(2, 2))
    with pytest.raises(shark.InputError, match="as many places"):
        runner(x, ~mask, floats(2, 2))


def test_a_singular_matrix_raises():
    runner = agrees(lambda a: (torch.linalg.inv(a),), torch.tensor([[0.0, 2.0], [3.0, 1.0]]))
    with pytest.raises(shark.InputError, match="cannot be factored"):
        runner(torch.ones(2, 2))


def test_rules_serve_dynamic_sizes():
    def function(x):
        places = x.argsort(1)
        return x.argmax(1), places // 2, x.index_add(1, places[0], x), F.avg_pool1d(x, 2), x.topk(2)[0], x.cos()

    runner, x = agrees(function, floats(3, 6), dynamic_shapes=({0: "rows"},)), floats(5, 6)
    torch.testing.assert_close(runner(x), function(x))


TAKING_INDICES = {
    "take": lambda x, i: x[0].take(i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_put": lambda x, i: x.index_put([i], x[0]),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :2], i[None], 2),
}


def test_every_op_that_takes_indices_checks_them():
    def function(x, *indices):
        return [take(x, i) for take, i in zip(TAKING_INDICES.values(), indices, strict=True)]

    x, good = floats(4, 4), [torch.tensor([0, 3]) for _ in TAKING_INDICES]
    runner = agrees(function, x, *good)
    for place, name in enumerate(TAKING_INDICES):
        for bad in (4, -5, 2**40, *(() if name in ("take", "index_fill", "index_put") else (-1,))):
            with pytest.raises(shark.InputError, match=rf"Index {bad} is out of range for aten.{name}.*support.py"):
                runner(x, *good[:place], torch.tensor([0, bad]), *good[place + 1 :])


def test_ranges_and_powers_with_fractions():
    def function(x):
        return x**1.7, x**-0.3, torch.arange(0, 40, 0.1), torch.arange(30.5), torch.arange(9.0, -20, -1.5).half()

    agrees(function, torch.tensor([-math.inf, -2, 0, 3, math.inf]))
