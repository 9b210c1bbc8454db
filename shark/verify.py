"""Comparing a compiled model's outputs with its framework's."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from shark.errors import VerificationError
from shark.runtime.dispatches import Dispatch
from shark.runtime.tensors import Array, TensorSpec

# Relative L2 errors. They are far above what a different order of summation causes in
# a deep model, and far below what a wrong index or a wrong op does.
TOLERANCES = {
    "float64": 1e-6,
    "complex128": 1e-6,
    "float32": 1e-3,
    "complex64": 1e-3,
    "float16": 2e-2,
    "bfloat16": 1e-1,
}
NARROWED = 2e-2  # where a config narrows f32 operands to 16 bits
_INT8 = 0.2


def allowed_error(dispatches: Iterable[Dispatch]) -> float:
    """For a build whose formats were not chosen for a stated tolerance."""
    return max((_INT8 if row.precision == "int8" else NARROWED for row in dispatches if row.narrowed), default=0.0)


def relative_error(actual: Array, expected: Array, floor: float = 0.0) -> float:
    """The relative L2 error, or infinity if shapes, NaNs or infinities differ.

    Values of size `floor` stand in for smaller expected ones, which may be only rounding noise.
    """
    if actual.shape != expected.shape:
        return math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite], expected[finite]
    if not np.isfinite(actual).all():
        return math.inf
    unit = max(np.abs(expected).max(initial=0), floor) or 1.0  # keeps the squares in range
    difference = float(np.linalg.norm((actual - expected) / unit))
    size = max(float(np.linalg.norm(expected / unit)), floor / unit * math.sqrt(expected.size))
    return difference / size if size else (math.inf if difference else 0.0)


def mismatch(actual: Array, expected: Array, tolerance: float = 0.0) -> str | None:
    """How `actual` differs by more than its type's rounding, or `tolerance`, explains."""
    if TensorSpec.of(actual) != TensorSpec.of(expected):
        return f"is {TensorSpec.of(actual)} and should be {TensorSpec.of(expected)}"
    if expected.dtype.name not in TOLERANCES:
        wrong = np.count_nonzero(actual != expected)
        # Narrowing may flip a near tie.
        is_explained = tolerance > 0 and wrong <= math.ceil(tolerance * expected.size) < expected.size
        return f"differs in {wrong} of {expected.size} values" if wrong and not is_explained else None
    allowed = max(tolerance, TOLERANCES[expected.dtype.name])
    error = relative_error(actual, expected, floor=1e-3)
    if error == math.inf:
        return "has NaN or infinity in different places"
    return f"has a relative error of {error:.2g}, where {allowed:g} is allowed" if error > allowed else None


def verify_outputs(
    names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array], tolerance: float = 0.0
) -> None:
    problems = [
        f"\n  {name} {problem}"
        for name, ours, theirs in zip(names, actual, expected, strict=True)
        if (problem := mismatch(ours, theirs, tolerance))
    ]
    if problems:
        raise VerificationError(
            f"The compiled model disagrees with its framework on the example inputs:{''.join(problems)}\n"
            "If the model is ill-conditioned on these inputs, give more typical ones, or pass verify=False. "
            + (
                "Otherwise the config's formats are too narrow for it: choose them again, with `tolerance`."
                if tolerance
                else "Otherwise this is a fault in shark or IREE: please report it."
            )
        )
