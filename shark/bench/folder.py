"""A suite's results folder: what it has, what it lacks, and its README."""

import dataclasses
import hashlib
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shark.bench.comparison import versions
from shark.bench.results import HEADINGS, Comparison
from shark.bench.suites import Experiment, Scalar, spelt
from shark.errors import SharkError
from shark.files import write_atomically
from shark.runtime.devices import Device

Substitutions = Mapping[str, Mapping[str, Scalar]]  # parameter, wanted value, source value


@dataclass(frozen=True)
class Entry:
    experiment: Experiment
    status: str  # "PRESENT", "MISSING" or "INFERRED"
    path: Path
    result: Comparison | None = None
    source: Experiment | None = None  # that stands in for an inferred one


class ResultsFolder:
    def __init__(self, path: Path, substitutions: Substitutions) -> None:
        self._path, self._substitutions = path, substitutions
        sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
        self._code = hashlib.sha256(sources + repr(versions()).encode()).hexdigest()[:16]

    def look_up(self, experiment: Experiment) -> Entry:
        if result := self._result(experiment):
            return Entry(experiment, "PRESENT", self._file(experiment), result)
        source = self._source(experiment)
        if source and (result := self._result(source)):
            return Entry(experiment, "INFERRED", self._file(source), result, source)
        return Entry(experiment, "MISSING", self._file(experiment))

    def in_running_order(self, experiments: Sequence[Experiment]) -> list[Experiment]:
        """Those that others may stand in for come last."""
        return sorted(experiments, key=lambda experiment: self._source(experiment) is not None)

    def add(self, experiment: Experiment, result: Comparison) -> None:
        about = {"experiment": experiment.name, **self._identity(experiment)}
        dataclasses.replace(result, about=about).save(self._file(experiment))

    def write_readme(self, entries: Sequence[Entry], command: Sequence[str]) -> None:
        def line(cells: Sequence[str]) -> str:
            escaped = ("".join(f"\\{c}" if c in "\\|<>[]*_`" else c for c in " ".join(cell.split())) for cell in cells)
            return f"| {' | '.join(escaped)} |"

        headings = ["experiment", *HEADINGS]
        lines = ["# Results", "", line(headings), "|" + "---|" * len(headings)]
        for entry in entries:
            name = entry.experiment.name + (f" (INFERRED from {entry.source.name})" if entry.source else "")
            for row in entry.result.rows if entry.result else ():
                lines.append(line([name, *(dataclasses.replace(row, speedup=None) if entry.source else row).cells()]))
        means = "; ".join(f"{engine} {mean:.3f}x" for engine, mean in mean_speedups(entries).items())
        lines += ["", f"Geometric mean of the speedups, without inferred rows: {means or 'none'}.", "", "## Check", ""]
        lines += [f"- {problem}" for problem in problems(entries)] or ["Complete, and every output was right."]
        lines += ["", "## Commands", "", "```sh"]
        lines += [shlex.join([*command, "--experiment", (entry.source or entry.experiment).name]) for entry in entries]
        settings = {entry.result.setting for entry in entries if entry.result}
        write_atomically(self._path / "README.md", "\n".join([*lines, "```", "", *sorted(settings), ""]))

    def _file(self, experiment: Experiment) -> Path:
        """Results from other hardware or other code have files of their own, and are left alone."""
        identity = hashlib.sha256(repr(self._identity(experiment)).encode()).hexdigest()[:10]
        return self._path / f"{experiment.file_stem}-{identity}.json"

    def _identity(self, experiment: Experiment) -> dict[str, str]:
        device = Device.parse(experiment.group.device)
        hardware = "not needed" if experiment.group.compile_only else f"{device.hardware}, {device.threads} threads"
        return {"hardware": hardware, "code": self._code, "definition": experiment.definition}

    def _result(self, experiment: Experiment) -> Comparison | None:
        return Comparison.load(path) if (path := self._file(experiment)).exists() else None

    def _source(self, experiment: Experiment) -> Experiment | None:
        parameters = {
            key: self._substitutions.get(key, {}).get(spelt(value), value)
            for key, value in experiment.parameters.items()
        }
        source = dataclasses.replace(experiment, parameters=parameters)
        return source if source.name != experiment.name else None


def check_substitutions(substitutions: object, experiments: Sequence[Experiment]) -> Substitutions:
    if not isinstance(substitutions, dict) or not all(isinstance(each, dict) for each in substitutions.values()):
        raise SharkError("""Write --substitution_map as '{"parameter": {"wanted value": "source value"}}'.""")
    known = {key for experiment in experiments for key in experiment.parameters}
    if unknown := substitutions.keys() - known:
        raise SharkError(f"No experiment has the parameter {unknown.pop()!r}. Use one of: {', '.join(sorted(known))}.")
    return substitutions


def problems(entries: Sequence[Entry]) -> list[str]:
    missing = [f"{entry.experiment.name} is missing" for entry in entries if entry.result is None]
    rows = [(entry, row) for entry in entries if entry.result and not entry.source for row in entry.result.rows]
    return missing + [
        f"{e.experiment.name}: {r.engine} is {r.status}" for e, r in rows if r.status not in ("ok", "compiled")
    ]


def mean_speedups(entries: Sequence[Entry]) -> dict[str, float]:
    logarithms: dict[str, list[float]] = {}
    for entry in entries:
        timed = [row for row in entry.result.rows if row.speedup] if entry.result and not entry.source else []
        for row in timed[1:]:
            assert row.speedup
            logarithms.setdefault(f"{row.engine} over {timed[0].engine}", []).append(math.log(row.speedup.median))
    return {pair: math.exp(sum(values) / len(values)) for pair, values in logarithms.items()}
