"""`shark.compare`: one model on every engine, each in its own process, in interleaved rounds."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from shark.bench import serving
from shark.bench.capture import capture
from shark.bench.engines import ENGINES, Built
from shark.bench.results import Comparison, Row
from shark.bench.subject import Subject
from shark.child import Child, ChildFailure
from shark.errors import SharkError
from shark.files import PathLike
from shark.frontends import frontend_of
from shark.runner import checked_config, prepare
from shark.runtime.tensors import Array
from shark.runtime.timing import Speedup, interleave
from shark.verify import mismatch, relative_error

_TIMEOUT_S = 900.0
_PACKAGES = (
    "shark-iree-sdk",
    "iree-base-compiler",
    "numpy",
    "torch",
    "tensorflow",
    "tensorflow-cpu",
    "onnxruntime",
    "openvino",
)


def compare(
    model: object,
    inputs: object = None,
    device: str = "cpu",
    model_config_path: PathLike | Mapping[str, PathLike] | None = None,
    *,
    threads: int | None = None,
    dynamic_shapes: object = None,
    calibration_inputs: object = None,
    engines: Sequence[str] | None = None,
    rounds: int = 15,
    target: str | None = None,
    compile_only: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Times `model` in its framework, stock IREE, shark untuned and tuned, and the other runtimes that are installed.

    Args:
        model_config_path: The config of the row `tuned`. Several, by name, give a row for each in its place.
        dynamic_shapes: As for SharkRunner. The other runtimes keep the inputs' shapes, which suits them best.
        calibration_inputs: Further inputs, for the engines that calibrate.
        engines: The rows. Speedups are over the first that works. The default is all that apply.
        rounds: How many turns each engine takes.
        compile_only: Only build shark's rows, for a `target` that need not be present.
    """
    where, compiler, _ = prepare(device, None, threads, target, None, compile_only)
    paths = model_config_path if isinstance(model_config_path, Mapping) else {"tuned": model_config_path}
    configs = {str(label): config for label, path in paths.items() if (config := checked_config(path, compiler.target))}
    if type(rounds) is not int or rounds < 1:
        raise SharkError(f"rounds must be a whole number of at least 1, not {rounds!r}.")
    if unknown := [name for name in engines or () if name not in ENGINES]:
        raise SharkError(f"Unknown engine {unknown[0]!r}. Use some of: {', '.join(ENGINES)}.")
    usable = [name for name, engine in ENGINES.items() if engine.applies(frontend_of(model), where.kind, bool(configs))]
    defaults = [name for name in usable if ENGINES[name].is_default]
    names = engines or [
        name for name in defaults if not compile_only or (not ENGINES[name].package and ENGINES[name].build)
    ]
    labelled = [(label, name) for name in names for label in (configs if name == "tuned" and configs else [name])]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        progress("Reading the model")
        subject = capture(model, inputs, where, compiler.target, folder, dynamic_shapes, calibration_inputs)
        rows, children, expected = [], {}, subject.expected
        for number, (label, name) in enumerate(labelled):
            progress(f"Building {label}")
            if name not in usable:
                rows.append(Row(name, "failed", "not installed, or not for this model, device and config"))
                continue
            if name == "tuned":
                (folder / f"{number}.json").write_text(configs[label].to_json())
                subject = dataclasses.replace(subject, config=folder / f"{number}.json")
            child = stack.enter_context(contextlib.closing(_child(subject, folder / str(number))))
            row, outputs = _start(name, subject, folder / str(number), None if compile_only else child, expected)
            rows.append(dataclasses.replace(row, engine=label))
            if row.status == "ok":
                children[number], expected = child, expected or outputs
        progress("Timing")
        rows = _time(rows, children, rounds)
    hardware = compiler.target.arch if compile_only else where.hardware
    return Comparison(hardware, str(where), where.threads, versions(), rows)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _child(subject: Subject, folder: Path) -> Child:
    # Empty caches, so that compile times are those of a first build.
    caches = {name: str(folder / name) for name in ("SHARK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    return Child({**caches, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": str(subject.device.threads)}, is_quiet=True)


def _start(
    name: str, subject: Subject, folder: Path, child: Child | None, expected: list[Array] | None
) -> tuple[Row, list[Array]]:
    engine, path, built, build_s = ENGINES[name], folder / "built", Built(), 0.0
    folder.mkdir()
    try:
        if engine.build:
            with contextlib.closing(_child(subject, folder)) as builder:
                built, build_s = builder.call(serving.build, engine, subject, path, timeout_s=_TIMEOUT_S)
        row = Row(name, "compiled", compile_s=build_s, binary_bytes=built.binary_bytes, dispatches=built.dispatches)
        if child is None:
            return row, []
        outputs, load_s = child.call(serving.load, engine, subject, path, timeout_s=_TIMEOUT_S)
    except ChildFailure as failure:
        return Row(name, failure.status, str(failure).partition("\n")[0][:300]), []
    row = dataclasses.replace(row, status="ok", compile_s=build_s + load_s)
    if expected is None:
        return row, outputs
    if len(outputs) != len(expected):
        return dataclasses.replace(row, status="wrong", message=f"{len(outputs)} outputs, not {len(expected)}"), []
    problems = (mismatch(*pair, built.allowed_error) for pair in zip(outputs, expected, strict=True))
    if problem := next(filter(None, problems), None):
        return dataclasses.replace(row, status="wrong", message=f"an output {problem}"), []
    return dataclasses.replace(row, error=max(map(relative_error, outputs, expected))), outputs


def _time(rows: list[Row], children: dict[int, Child], rounds: int) -> list[Row]:
    rows, calls = list(rows), {number: list[float]() for number in children}

    def turn(number: int) -> float:
        try:
            times = (
                children[number].call(serving.take_turn, timeout_s=_TIMEOUT_S) if rows[number].status == "ok" else [0.0]
            )
        except ChildFailure as failure:
            rows[number], times = dataclasses.replace(rows[number], status=failure.status, message=str(failure)), [0.0]
        calls[number] += times
        return statistics.median(times)

    turns = interleave({number: functools.partial(turn, number) for number in children}, rounds)
    timed = [number for number in children if rows[number].status == "ok"]
    for number in timed:
        rows[number] = dataclasses.replace(
            rows[number],
            median_s=statistics.median(calls[number]),
            p90_s=float(np.percentile(calls[number], 90)),
            speedup=Speedup.of(turns[number], turns[timed[0]]),
            peak_bytes=children[number].call(serving.peak_bytes, timeout_s=_TIMEOUT_S),
            turns_s=tuple(turns[number]),
        )
    return rows
