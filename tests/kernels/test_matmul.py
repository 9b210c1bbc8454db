import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, assert_close, cpu_entry, matches_torch, normal, ops

import shark

erf = np.vectorize(math.erf)

# Each is (PyTorch, NumPy), given the product, a bias and a residual.
EPILOGUES = [
    (lambda y, b, r: y,) * 2,
    (lambda y, b, r: (y + b).relu() + r, lambda y, b, r: np.maximum(y + b, 0) + r),
    (
        lambda y, b, r: torch.nn.functional.gelu(y + b),
        lambda y, b, r: (y + b) * (1 + erf((y + b) / 2**0.5)) / 2,
    ),
    (lambda y, b, r: (y * 0.1).tanh() * r, lambda y, b, r: np.tanh(y * 0.1) * r),
    (
        lambda y, b, r: torch.where(r > 0, y, b).sigmoid(),
        lambda y, b, r: 1 / (1 + np.exp(-np.where(r > 0, y, b))),
    ),
    (lambda y, b, r: (y - b).transpose(-1, -2).contiguous(), lambda y, b, r: (y - b).swapaxes(-1, -2)),
]


@st.composite
def cases(draw):
    batch, m, n, k = draw(st.sampled_from([1, 1, 3])), *(draw(st.integers(low, 70)) for low in (1, 1, 2))
    parts = draw(st.sampled_from([d for d in (1, 1, 2, 3, 5) if k % d == 0 and k > d]))
    tile = [draw(st.integers(1, 3)), *(draw(st.integers(1, 80)) for _ in range(3))]
    vector = [
        draw(st.integers(1, 9)),
        draw(st.sampled_from([4, 8, 16, 24, 32, 48, 64])),
        draw(st.integers(1, 5)),
    ]
    entry = draw(st.sampled_from([cpu_entry(), *[cpu_entry(tile, vector, split_k=parts)] * 3]))
    return (batch, m, n, k), entry, draw(st.sampled_from(EPILOGUES)), draw(st.booleans())


@settings(max_examples=4)
@given(st.lists(cases(), min_size=5, max_size=5), st.sampled_from([1, 2]))
def test_random_shapes_tiles_and_epilogues_match_float64(arch, write_config, several, threads):
    arrays = [
        [normal(*shape, seed=i) for shape in ((b, m, k), (b, k, n), (n,), (b, m, n))]
        for i, ((b, m, n, k), *_) in enumerate(several)
    ]

    def model(operands):
        return [
            epilogue[0](x @ (torch.from_numpy(given[1]) if is_weight else w), bias, residual)
            for (x, w, bias, residual), given, (*_, epilogue, is_weight) in zip(operands, arrays, several, strict=True)
        ]

    config = write_config(*(case[1] for case in several))
    runner = shark.SharkRunner(Function(model), (arrays,), "cpu", config, threads=threads, target=arch, verify=False)
    assert sum(row.matmuls for row in runner.dispatches if row.source == "config") == len(several)
    for actual, operands, case in zip(runner.forward((arrays,)), arrays, several, strict=True):
        x, w, bias, residual = (array.astype(np.float64) for array in operands)
        np.testing.assert_allclose(actual, case[2][1](x @ w, bias, residual), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("shape", [(1, 1001, 300), (197, 1, 64), (130, 50, 3100), (1, 1, 7)])
def test_untuned_tiles_on_awkward_shapes(shape):
    m, n, k = shape
    assert ops(matches_torch(torch.nn.Linear(k, n), normal(m, k))) == ["matmul"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: w @ x,
        lambda x, w: x.transpose(1, 2) @ w,
        lambda x, w: x[:, 1::2] @ w[:, 3:],
        lambda x, w: x @ x.transpose(1, 2),
        lambda x, w: torch.einsum("bij,kj->kbi", x, w),
        lambda x, w: x.transpose(0, 1).reshape(36, 32)[:, :24] @ w,
        lambda x, w: torch.addmm(x[0], x[1], w, beta=0.5),
        lambda x, w: x[0] @ w[0],
        lambda x, w: x.flip(2) @ (w * 2),
    ],
)
def test_views_of_the_operands(function):
    runner = matches_torch(Function(function, normal(24, 24)), normal(2, 24, 24))
    assert [row.source for row in runner.dispatches if row.matmuls] == ["untuned"]


def test_matmuls_with_one_left_operand_run_as_one():
    def function(x, a, b, c, bias):
        return x @ a * 0.5, (x @ b + bias).relu(), x @ c

    runner = matches_torch(Function(function, normal(20, 33), normal(20, 7), normal(20, 48), normal(7)), normal(9, 20))
    assert [(row.op, row.shape) for row in runner.dispatches] == [("3 matmuls as one", "9x88x20")]


def test_a_matmul_whose_epilogue_needs_its_sibling_runs_after_it():
    def function(x, a, b):
        return torch.nn.functional.silu(x @ a) * (x @ b)

    matches_torch(Function(function, normal(20, 33), normal(20, 33, seed=1)), normal(9, 20))


def test_nan_and_infinity_spread_as_in_the_framework(arch):
    x = normal(7, 20)
    x[1, 3], x[2, 4], x[3, 5], x[4] = np.nan, np.inf, -np.inf, 0
    matches_torch(Function(lambda x, w: (x @ w, (x.abs() @ w).relu()), normal(20, 19)), x, target=arch)


def test_every_setting_changes_the_binary(write_config):
    model, x = torch.nn.Linear(96, 96), normal(48, 96)
    entries = [
        cpu_entry([24, 32, 96], [4, 16, 1]),
        cpu_entry([12, 32, 96], [4, 16, 1]),
        cpu_entry([24, 64, 96], [4, 16, 1]),
        cpu_entry([24, 32, 32], [4, 16, 1]),
        cpu_entry([24, 32, 96], [3, 16, 1]),
        cpu_entry([24, 32, 96], [2, 32, 1]),
        cpu_entry([24, 32, 96], [4, 16, 4]),
        cpu_entry([1, 24, 32, 24], [4, 16, 1], split_k=4),
    ]
    binaries = set()
    for entry in entries:
        runner = shark.SharkRunner(model, (x,), "cpu", write_config(entry))
        row = next(row for row in runner.dispatches if row.matmuls)
        compiled = cpu_entry(list(row.work_group_tile_sizes), list(row.vector_tile_sizes), split_k=row.split_k)
        assert compiled == {"split_k": 1, **entry}
        assert_close(runner.forward(x), model(torch.as_tensor(x)).detach())
        binaries.add(runner.executable.binary)
    assert len(binaries) == len(entries)
