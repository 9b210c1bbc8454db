"""The fastest build within a tolerance. docs/precision.md gives the method."""

import dataclasses
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shark import pipeline
from shark.annotate.config import Config
from shark.errors import PrecisionWarning, VerificationError
from shark.iree_utils import Compiler
from shark.precision.ops import COARSENESS, config_for, find_ops
from shark.precision.samples import ENOUGH, Samples, bound, error_of, read_samples
from shark.precision.sensitivity import sensitivities
from shark.program import Program
from shark.runtime.devices import Device
from shark.runtime.executable import Executable
from shark.runtime.profiling import dispatch_seconds
from shark.runtime.session import Session, outputs_of

Key = tuple[int, ...]  # an op's indices
Formats = dict[Key, str]  # of the ops that are narrowed
ByFormat = Mapping[str, Mapping[Key, float]]  # a figure for each op in each format

_MIN_GAIN = 0.05  # of an op's time. Less may be noise, and is not worth any error.
_MIXES = 3
_HOPELESS = 5  # A format that would miss by this factor in every op could serve only a twenty-fifth of them.


class Chosen(NamedTuple):
    config: Config | None
    planned: pipeline.Planned
    executable: Executable
    error: float  # the largest on any sample


@dataclass(frozen=True)
class _Trial:
    """One format in every op that has it."""

    errors: list[float]
    seconds: dict[Key, float]  # of those ops


class Chooser:
    """A `base` that narrows anything is the choice already, and is only checked."""

    def __init__(
        self,
        program: Program,
        linalg: bytes,
        base: Config | None,
        compiler: Compiler,
        device: Device,
        tolerance: float,
        calibration_inputs: object,
        progress: Callable[[str], None] = lambda stage: None,
    ) -> None:
        self._program, self._linalg, self._compiler, self._device = program, linalg, compiler, device
        self._tolerance, self._progress = float(tolerance), progress
        planned = pipeline.plan(linalg, program, base, compiler.target, device.threads)
        inputs = read_samples(program, planned.signature, calibration_inputs)
        self._wide = Chosen(base, planned, pipeline.build(planned, program, compiler), 0.0)
        session = Session(self._wide.executable, device)
        ours = [outputs_of(session, arrays) for arrays in inputs]  # which also refuses a bad index
        expected = [program.reference(arrays) for arrays in inputs] if program.reference else ours
        if not program.reference and any(row.narrowed for row in self._wide.executable.dispatches):
            plain = pipeline.plan(linalg, program, None, compiler.target, device.threads)
            session = Session(pipeline.build(plain, program, compiler), device)
            expected = [outputs_of(session, arrays) for arrays in inputs]
        self._samples = Samples(inputs, expected)
        self._wide = self._wide._replace(error=max(map(error_of, ours, self._samples.expected)))
        self._is_few = len(inputs) < ENOUGH
        # The example comes first, and every second sample is kept back for the check.
        self._calibration = self._samples if self._is_few else self._samples[::2]
        is_positional = base and any(entry.match is None for entry in base.options)
        self._base = Config.keyed(planned.plan.entries, compiler.target) if is_positional else base
        self._ops = find_ops(planned.matmuls, self._wide.executable.dispatches, compiler.target)
        self._last: tuple[Formats, Chosen] | None = None

    def choose(self) -> Chosen:
        wide = self._wide
        if any(row.narrowed and row.entries for row in wide.executable.dispatches):
            if wide.error > self._tolerance:
                raise VerificationError(
                    f"The config's formats give a relative error of {wide.error:.2g}, and the tolerance is "
                    f"{self._tolerance:g}. Leave the config out, to have them chosen again."
                )
            return wide
        if wide.error * 2 > self._tolerance or not any(op.entries for op in self._ops.values()):
            return wide
        if self._is_few:
            warnings.warn(
                f"With fewer than {ENOUGH} different inputs none can be kept back for a check, so only 16-bit formats "
                "are tried, with a wide margin. Pass about 16 typical inputs as calibration_inputs.",
                PrecisionWarning,
                stacklevel=3,
            )
        return self._fastest_within(self._seconds(wide.executable), self._try_formats()) or wide

    def _try_formats(self) -> dict[str, _Trial]:
        trials: dict[str, _Trial] = {}
        for name in sorted({name for op in self._ops.values() for name in op.entries}, key=COARSENESS.__getitem__):
            expected = [max(t.errors) / COARSENESS[other] * COARSENESS[name] for other, t in trials.items()]
            finite = [error for error in expected if error < math.inf]
            if (name == "int8" and self._is_few) or (finite and finite[-1] > _HOPELESS * self._tolerance):
                continue
            self._progress(f"Trying {name}")
            # An op that lacks this format takes the finest, as it would in the end.
            formats = {
                key: name if name in op.entries else next(iter(op.entries))
                for key, op in self._ops.items()
                if op.entries
            }
            executable = self._build(formats).executable
            narrowed = {row.indices for row in executable.dispatches if row.precision == name}
            seconds = {key: time for key, time in self._seconds(executable).items() if key in narrowed}
            trials[name] = _Trial(self._calibration.errors(Session(executable, self._device)), seconds)
        return trials

    def _fastest_within(self, seconds: Mapping[Key, float], trials: Mapping[str, _Trial]) -> Chosen | None:
        gains = {
            name: {
                key: seconds[key] - time for key, time in trial.seconds.items() if time < seconds[key] * (1 - _MIN_GAIN)
            }
            for name, trial in trials.items()
        }
        bounds = {name: bound(trial.errors, self._is_few) for name, trial in trials.items()}
        within = sorted((n for n in trials if bounds[n] <= self._tolerance), key=lambda n: -sum(gains[n].values()))
        fastest = mix(gains, {name: dict.fromkeys(own, 0.0) for name, own in gains.items()}, 0.0)
        chosen = self._checked(fastest)[0] if fastest and set(fastest.values()) <= set(within) else None
        if not chosen and fastest and not self._is_few:
            chosen = self._best_mix(gains, self._costs(trials, max(fastest.values(), key=COARSENESS.__getitem__)))
        uniform = (self._checked(dict.fromkeys(gains[name], name))[0] for name in within if gains[name])
        return chosen or next(filter(None, uniform), None)

    def _costs(self, trials: Mapping[str, _Trial], coarsest: str) -> ByFormat:
        """Each op's share of the squared error that its format gave in all ops."""
        self._progress("Measuring each op's sensitivity")
        shares = sensitivities(self._wide.executable, self._device, self._ops, coarsest, self._samples.inputs[0])
        costs = {}
        for name, trial in trials.items():
            error, total = min(bound(trial.errors, self._is_few), 1.0), sum(shares[key] for key in trial.seconds) or 1.0
            costs[name] = {key: error**2 * shares[key] / total for key in trial.seconds}
        return costs

    def _best_mix(self, gains: ByFormat, costs: ByFormat) -> Chosen | None:
        """After a mix that fails, the next is corrected by what it measured."""
        allowed = (0.95 * self._tolerance) ** 2
        for _ in range(_MIXES):
            if not (formats := mix(gains, costs, allowed)):
                break
            chosen, measured = self._checked(formats)
            if chosen:
                return chosen
            spent = sum(costs[name][key] for key, name in formats.items())
            allowed = spent * max(0.9 * self._tolerance / measured, 0.3) ** 2
        return None

    def _checked(self, formats: Formats) -> tuple[Chosen | None, float]:
        """The build if it passes on all samples, and the bound on its error."""
        self._progress("Checking the choice")
        chosen = self._build(formats)
        errors = self._samples.errors(Session(chosen.executable, self._device))
        measured = bound(errors, self._is_few)
        return chosen._replace(error=max(errors)) if measured <= self._tolerance else None, measured

    def _build(self, formats: Formats) -> Chosen:
        if self._last is None or self._last[0] != formats:
            self._last = None  # Frees its weights first.
            config = config_for(formats, self._ops, self._base, self._compiler.target, self._tolerance)
            # The base's entry for a shape is left unused once every op of that shape has its own.
            program = dataclasses.replace(self._program, is_partial=True)
            planned = pipeline.plan(self._linalg, program, config, self._compiler.target, self._device.threads)
            self._last = formats, Chosen(config, planned, pipeline.build(planned, program, self._compiler), 0.0)
        return self._last[1]

    def _seconds(self, executable: Executable) -> dict[Key, float]:
        """Each op's time, with the kernels that prepare its operands. Equal kernels share their median."""
        rows = dispatch_seconds(executable, self._device, self._samples.inputs[0])
        by_kernel, seconds = defaultdict(list), defaultdict[Key, float](float)
        for row, time in rows:
            by_kernel[row.kernel].append(time)
        for row, _ in rows:
            seconds[row.indices] += statistics.median(by_kernel[row.kernel])
        return {key: seconds[key] for key in self._ops}


def mix(gains: ByFormat, costs: ByFormat, allowed: float) -> Formats:
    """Takes the step with the most gain for its cost, again and again, while the costs add up to `allowed` at most."""
    formats: Formats = {}
    while True:
        steps = []
        for name, own in gains.items():
            for key, gain in own.items():
                now = formats.get(key)
                more, cost = (
                    (gain - gains[now][key], costs[name][key] - costs[now][key]) if now else (gain, costs[name][key])
                )
                # A coarser format must also beat the finer one by more than noise.
                if more > (_MIN_GAIN * gains[now][key] if now else 0) and cost <= allowed:
                    steps.append((more / max(cost, 1e-30), key, name, cost))
        if not steps:
            return formats
        _, key, name, cost = max(steps)
        formats[key], allowed = name, allowed - cost
