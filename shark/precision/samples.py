"""The inputs that a build's error is measured on."""

import hashlib
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from shark.errors import InputError, SharkError
from shark.program import Program
from shark.runtime.session import Session, outputs_of
from shark.runtime.signature import Signature, as_arguments
from shark.runtime.tensors import Array, framework_of
from shark.verify import TOLERANCES, relative_error

ENOUGH, MAX_SAMPLES = 4, 1024
_MARGIN, _DEVIATIONS = 1.25, 4  # over the worst error seen, and over the mean
_MARGIN_OF_FEW = 1.5


def check_tolerance(tolerance: object, calibration_inputs: object) -> None:
    if tolerance is None and calibration_inputs is not None:
        raise SharkError("calibration_inputs are only for choosing number formats. Give a tolerance too.")
    is_number = isinstance(tolerance, Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < 1):  # type: ignore[operator]
        raise SharkError(f"tolerance is a relative error from 0 to below 1, such as 2e-3, and not {tolerance!r}.")


def read_samples(program: Program, signature: Signature, calibration_inputs: object) -> list[list[Array]]:
    """The example and the calibration inputs, each once."""
    if program.is_rounded:
        raise SharkError(
            "This saved model's weights are rounded already, so its error cannot be measured. "
            "Leave the tolerance out, or start from the original model."
        )
    given = () if calibration_inputs is None else calibration_inputs
    if isinstance(given, Mapping | str | bytes) or framework_of(given) or not isinstance(given, Iterable):
        raise InputError("calibration_inputs must be a list, with each item laid out like the example inputs.")
    # A file's example is zeros when none was given, and says nothing of real inputs.
    is_made_up = not program.reference and program.example and not any(array.any() for array in program.example)
    samples = [] if is_made_up else [program.example]
    for number, inputs in enumerate(given):
        if number == MAX_SAMPLES:
            raise InputError(f"calibration_inputs has more than {MAX_SAMPLES} items. About 16 typical ones are enough.")
        try:
            samples.append([array.copy() for array in signature.arrays(signature.tensors(*as_arguments(inputs)))])
        except InputError as error:
            raise InputError(f"calibration_inputs[{number}]: {error}") from None
    if not samples:
        raise InputError("A tolerance is measured on typical inputs. Pass them as `inputs` and `calibration_inputs`.")
    return list({_digest(arrays): arrays for arrays in samples}.values())


def _digest(arrays: Sequence[Array]) -> tuple[object, ...]:
    return tuple((array.shape, hashlib.sha256(array.tobytes()).digest()) for array in arrays)


def error_of(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """That of the worst output. One that is not floating-point must be exact."""
    errors = [relative_error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]
    is_inexact = any(
        error and array.dtype.name not in TOLERANCES for error, array in zip(errors, expected, strict=True)
    )
    return math.inf if is_inexact else max(errors, default=0.0)


@dataclass(frozen=True)
class Samples:
    inputs: Sequence[list[Array]]
    expected: Sequence[list[Array]]

    def __getitem__(self, part: slice) -> "Samples":
        return Samples(self.inputs[part], self.expected[part])

    def errors(self, session: Session) -> list[float]:
        try:
            return [error_of(outputs_of(session, x), y) for x, y in zip(self.inputs, self.expected, strict=True)]
        except InputError:  # A value overflowed f16, or a computed index moved out of range.
            return [math.inf]


def bound(errors: Sequence[float], is_few: bool) -> float:
    """What the error may reach on inputs that were not seen."""
    if is_few or len(errors) < 2 or math.inf in errors:
        return max(errors) * _MARGIN_OF_FEW
    return max(max(errors) * _MARGIN, statistics.mean(errors) + _DEVIATIONS * statistics.stdev(errors))
