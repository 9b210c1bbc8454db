"""Random programs of views, arithmetic, reductions and matmuls, which no hand-written case would think of."""

import os
import random

import numpy as np
import pytest
import torch
from support import Function, normal

import shark

SEEDS = int(os.environ.get("SHARK_TEST_PROGRAMS", 5))


def random_step(choose, x, earlier, is_dynamic):
    """A new tensor from `x`. With `is_dynamic`, no choice depends on a size."""
    axis, other = choose.randrange(x.dim()), choose.choice(earlier)
    steps = [
        lambda: x.transpose(axis, -1),
        lambda: x.flatten(max(axis - 1, 0), axis) if x.dim() > 2 else x.unsqueeze(axis),
        lambda: x.tanh() * 2 + 0.5,
        lambda: torch.where(x > 0.3, x, x * x),
        lambda: x.softmax(axis),
        lambda: x - x.mean(axis, keepdim=True),
        lambda: x * x.amax(axis, keepdim=True).sigmoid(),
        lambda: x.sum(axis) / 4 if x.dim() > 2 else x + x.select(axis, 0).unsqueeze(axis),
        lambda: x + other.mean(),
        lambda: x * (torch.arange(x.shape[-1]) > 1),
        lambda: (x @ x.transpose(-1, -2)).softmax(-1) @ x,
        lambda: (x.transpose(-1, -2) @ x.tanh()) / 4,
    ]
    if not is_dynamic:
        steps += [
            lambda: x.reshape(-1, *x.shape[::-1][1:]),
            lambda: x.narrow(axis, x.shape[axis] // 3, x.shape[axis] - x.shape[axis] // 3).flip(axis),
            lambda: x @ torch.from_numpy(normal(x.shape[-1], choose.randint(1, 40)) / 4),
            lambda: torch.from_numpy(normal(choose.randint(1, 20), x.shape[-2]) / 4) @ x,
            lambda: (
                x + other.reshape(x.shape) if other.numel() == x.numel() else x.unsqueeze(0).expand(2, *x.shape).sum(0)
            ),
        ]
    return choose.choice(steps)()


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_matches_pytorch(seed, is_dynamic):
    def program(x):
        choose, outputs = random.Random(seed), []
        for _ in range(3):
            values = [x]
            for _ in range(7):
                values.append(random_step(choose, choose.choice(values[-2:]), values, is_dynamic))
            outputs += [values[-1], choose.choice(values[1:])]
        return outputs

    shapes = np.random.default_rng(seed).integers(2, (5, 14, 40), (3, 3))
    axes = ({0: "a", 1: "b", 2: "c"},) if is_dynamic else None
    runner = shark.SharkRunner(Function(program), (normal(*shapes[0]),), dynamic_shapes=axes, verify=False)
    for shape in shapes if is_dynamic else shapes[:1]:
        x = torch.as_tensor(normal(*shape))
        for actual, expected in zip(runner(x), program(x), strict=True):
            torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4 * (1 + float(expected.abs().max())))
