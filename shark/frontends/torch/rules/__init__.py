"""What the modules of rules share. A rule computes a PyTorch op from simpler ones, or returns NotImplemented.

Rules run below PyTorch's removal of mutation, so they change no tensor in place. Inside a rule, its own op
stands for torch-mlir's version.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

aten = torch.ops.aten
Rule = Callable[..., Any]


class Rules(dict[Any, Rule]):
    def of(self, *ops: Any) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return register


def require(condition: Any, problem: str) -> None:
    """Makes a call raise InputError unless `condition` holds everywhere."""
    aten._assert_async.msg(condition.all(), problem)


def promoted(*operands: Any, dtype: Any = None) -> list[Any]:
    """Two tensors or numbers as tensors of one type."""
    dtype = dtype or torch.result_type(*operands)
    return [x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype) for x in operands]


def in_float32(function: Rule) -> Rule:
    """For a formula that is as precise as float32, and so leaves wider types alone."""

    @functools.wraps(function)
    def rule(*operands: Any) -> Any:
        dtype = torch.result_type(operands[0], operands[-1])
        if dtype == torch.float64 or dtype.is_complex:
            return NotImplemented
        result = function(*promoted(*operands, dtype=torch.float32))
        return result.to(dtype if dtype.is_floating_point else torch.float32)

    return rule


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def positions(x: Any, dim: int) -> Any:
    """The index along `dim`, in a shape that broadcasts against `x`."""
    return torch.arange(x.shape[dim]).view([-1] + [1] * (x.dim() - 1 - dim % x.dim()))


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
