"""Rules for factoring small matrices and solving with them, by elimination with a step for each column."""

import functools
from typing import Any

import torch

from shark.frontends.torch.rules import Rule, Rules, aten, is_static, require

RULES = Rules()
MAX_SIZE = 32  # The steps are unrolled, so the time to compile grows with it.


def _small(rule: Rule) -> Rule:
    @functools.wraps(rule)
    def limited(a: Any, *args: Any, **kwargs: Any) -> Any:
        fits = a.is_floating_point() and is_static(*a.shape[-2:]) and max(a.shape[-2:]) <= MAX_SIZE
        return rule(a, *args, **kwargs) if fits else NotImplemented

    return limited


def _rows(a: Any) -> Any:
    return torch.arange(a.shape[-2]).unsqueeze(1)


def _first(flags: Any) -> Any:
    """LAPACK's `info`: the number of the first flag that is set, from 1, or 0."""
    count = flags.shape[-1]
    place = torch.where(flags, torch.arange(count) + 1, count + 1).amin(-1)
    return torch.where(place > count, 0, place).int()


def _swap(a: Any, row: int, others: Any) -> Any:
    rows, others = _rows(a), others[..., None, None]
    other = a.gather(-2, others.clamp(0, a.shape[-2] - 1).expand(*a.shape[:-2], 1, a.shape[-1]))
    return torch.where(rows == others, a.narrow(-2, row, 1), torch.where(rows == row, other, a))


def _permuted(b: Any, pivots: Any, backwards: bool = False) -> Any:
    batch = torch.broadcast_shapes(b.shape[:-2], pivots.shape[:-1])
    b = b.expand(*batch, *b.shape[-2:])
    for row in range(pivots.shape[-1])[:: -1 if backwards else 1]:
        b = _swap(b, row, pivots[..., row].long() - 1)
    return b


def _substitute(a: Any, b: Any, upper: bool, unit: bool = False) -> Any:
    """Solves a @ x = b, reading only one triangle of `a`."""
    rows = _rows(a)
    for k in range(a.shape[-1])[:: -1 if upper else 1]:
        column = a.narrow(-1, k, 1)
        solved = b.narrow(-2, k, 1) if unit else b.narrow(-2, k, 1) / column.narrow(-2, k, 1)
        b = torch.where(rows == k, solved, torch.where(rows < k if upper else rows > k, b - column * solved, b))
    return b


def _checked(info: Any, check_errors: bool) -> Any:
    if check_errors:
        require(info == 0, "A matrix cannot be factored")
    return info


@RULES.of(aten.linalg_lu_factor_ex.default)
@_small
def _lu_factor(a: Any, *, pivot: bool = True, check_errors: bool = False) -> Any:
    rows, columns, pivots = _rows(a), torch.arange(a.shape[-1]), []
    for k in range(min(a.shape[-2:])):
        pivots.append(a[..., k:, k].abs().argmax(-1) * pivot + k)
        a = _swap(a, k, pivots[-1])
        row = a.narrow(-2, k, 1)
        factors = a.narrow(-1, k, 1) / torch.where(row.narrow(-1, k, 1) == 0, 1, row.narrow(-1, k, 1))
        a = torch.where((rows > k) & (columns >= k), torch.where(columns == k, factors, a - factors * row), a)
    return a, (torch.stack(pivots, -1) + 1).int(), _checked(_first(a.diagonal(0, -2, -1) == 0), check_errors)


@RULES.of(aten.lu_unpack.default)
@_small
def _lu_unpack(lu: Any, pivots: Any, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    height, rank, nothing = lu.shape[-2], min(lu.shape[-2:]), lu.new_zeros(0)
    identity = torch.eye(height, dtype=lu.dtype)
    triangles = lu[..., :rank].tril(-1) + identity[:, :rank], lu[..., :rank, :].triu()
    order = _permuted(identity, pivots, backwards=True) if unpack_pivots else nothing
    return order, *(triangles if unpack_data else (nothing, nothing))


@RULES.of(aten.linalg_lu.default)
@_small
def _lu(a: Any, *, pivot: bool = True) -> Any:
    return _lu_unpack(*_lu_factor(a, pivot=pivot)[:2], unpack_pivots=pivot)


@RULES.of(aten.linalg_lu_solve.default)
@_small
def _lu_solve(lu: Any, pivots: Any, b: Any, *, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return _lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    if adjoint:
        solved = _substitute(lu.mT, _substitute(lu.mT, b, upper=False), upper=True, unit=True)
        return _permuted(solved, pivots, backwards=True)
    return _substitute(lu, _substitute(lu, _permuted(b, pivots), upper=False, unit=True), upper=True)


@RULES.of(aten._linalg_solve_ex.default)
@_small
def _solve(a: Any, b: Any, *, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = _lu_factor(a, check_errors=check_errors)
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    x = _lu_solve(lu, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, lu, pivots, info


@RULES.of(aten.linalg_inv_ex.default)
@_small
def _inverse(a: Any, *, check_errors: bool = False) -> Any:
    lu, pivots, info = _lu_factor(a, check_errors=check_errors)
    return _lu_solve(lu, pivots, torch.eye(a.shape[-1], dtype=a.dtype)), info


def _signed_diagonal(lu: Any, pivots: Any) -> Any:
    diagonal = lu.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(lu.shape[-1]) + 1, diagonal, -diagonal)


@RULES.of(aten._linalg_det.default)
@_small
def _determinant(a: Any) -> Any:
    lu, pivots, _ = _lu_factor(a)
    return _signed_diagonal(lu, pivots).prod(-1), lu, pivots


@RULES.of(aten._linalg_slogdet.default)
@_small
def _log_determinant(a: Any) -> Any:
    lu, pivots, _ = _lu_factor(a)
    diagonal = _signed_diagonal(lu, pivots)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), lu, pivots


@RULES.of(aten.linalg_solve_triangular.default)
@_small
def _solve_triangular(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    return _substitute(a, b, upper, unitriangular) if left else _substitute(a.mT, b.mT, not upper, unitriangular).mT


@RULES.of(aten.linalg_cholesky_ex.default)
@_small
def _cholesky(a: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    a, columns = a.mT if upper else a, torch.arange(a.shape[-1])
    for k in range(a.shape[-1]):
        column = a.narrow(-1, k, 1) / a[..., k : k + 1, k : k + 1].sqrt()
        a = torch.where(columns == k, column, torch.where(columns > k, a - column * column.mT, a))
    info = _checked(_first(~(a.diagonal(0, -2, -1) > 0)), check_errors)
    return a.tril().mT if upper else a.tril(), info


@RULES.of(aten.cholesky_solve.default)
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    def solve(lower: Any) -> Any:
        return _substitute(lower.mT, _substitute(lower, b, upper=False), upper=True)

    return _small(solve)(factor.mT if upper else factor)


@RULES.of(aten.cholesky_inverse.default)
@_small
def _cholesky_inverse(factor: Any, upper: bool = False) -> Any:
    return _cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


@RULES.of(aten.cholesky.default)
@_small
def _checked_cholesky(a: Any, upper: bool = False) -> Any:
    return _cholesky(a, upper=upper, check_errors=True)[0]


@RULES.of(aten.triangular_solve.default)
def _triangular_solve(b: Any, a: Any, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    x = _solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x if x is NotImplemented else (x, a.expand(*x.shape[:-2], -1, -1).clone())
