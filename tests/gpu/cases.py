"""Matmuls in the forms that models write them, with their results in float64."""

from dataclasses import dataclass

import numpy as np
import torch
from support import Function, assert_close, gpu_entry, normal

MINILM_CONFIG = "tuned_configs/minilm_tf_gpu_config.json"
TRITON_CONFIG = "tuned_configs/triton_tf32_untuned_config.json"

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}  # for the narrowest type on the way


@dataclass(frozen=True)
class Case:
    """`equation` is an einsum over b, m, n and k. The left operand is an input, and the right one a weight."""

    m: int
    n: int
    k: int
    b: int = 1
    dtype: str = "f32"
    equation: str = "mk,kn->mn"
    bias: bool = False

    def entry(self, pipeline, tile, threads, **rest):
        return gpu_entry(pipeline, tile, threads, match={"n": self.n, "k": self.k}, **rest)

    @property
    def inputs(self):
        return (self._operand(0),)

    @property
    def model(self):
        def function(x, weight, bias):
            product = torch.einsum(self.equation, x, weight)
            return product + bias if self.bias else product

        return Function(function, self._operand(1), torch.tensor(normal(self.n)).to(_DTYPES[self.dtype]))

    def check(self, actual, narrowed=False):
        with torch.no_grad():
            expected = self.model.double()(self._operand(0).double())
        assert_close(np.asarray(actual, np.float64), expected, _TOLERANCES["f16" if narrowed else self.dtype])

    def _operand(self, place):
        axes = self.equation.replace("->", ",").split(",")[place]
        return torch.tensor(normal(*(getattr(self, axis) for axis in axes), seed=place)).to(_DTYPES[self.dtype])


def batch(b, m, n, k, **rest):
    return Case(m, n, k, b, equation="bmk,bkn->bmn", **rest)


def configured(runner):
    return [row for row in runner.dispatches if row.source == "config"]
