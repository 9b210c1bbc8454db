"""A suite file, and the experiments that one device's group expands to. docs/benchmarks.md has the format."""

import hashlib
import importlib
import importlib.util
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from shark.array_files import read_inputs
from shark.bench.comparison import compare
from shark.bench.engines import ENGINES
from shark.bench.results import Comparison
from shark.errors import SharkError
from shark.files import PathLike
from shark.frontends.calls import framework_errors
from shark.json_files import describe_problems, read_json

MAX_EXPERIMENTS = 10_000
Scalar = bool | int | float | str | None
_SETTINGS = ("threads", "model_config_path", "target")  # Other parameters go to the model's function.


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Benchmark(_Section):
    name: str
    model: str  # a model file, or `module:function` or `file.py:function`, which returns a model and its inputs
    inputs: list[str] = []
    parameters: dict[str, Scalar | list[Scalar]] = {}
    engines: list[Literal[tuple(ENGINES)]] | None = None  # type: ignore[valid-type]
    rounds: int = Field(15, ge=1)


class Group(_Section):
    device: str = "cpu"
    compile_only: bool = False
    benchmarks: list[Benchmark]


@dataclass(frozen=True)
class Experiment:
    benchmark: Benchmark
    parameters: dict[str, Scalar]
    group: Group
    folder: Path  # that the suite's paths start from

    @property
    def name(self) -> str:
        return ",".join([self.benchmark.name, *(f"{key}={spelt(value)}" for key, value in self.parameters.items())])

    @property
    def file_stem(self) -> str:
        return re.sub(r"[^\w=,.-]", "_", self.name)[:100]

    @property
    def definition(self) -> str:
        """A hash of the settings and of the files that they name."""
        files = [self.benchmark.model.rpartition(":")[0] or self.benchmark.model, *self.benchmark.inputs]
        digest = hashlib.sha256(
            repr((self.name, self.benchmark.model_dump(exclude={"parameters"}), self.group.device)).encode()
        )
        for path in (
            self.folder / str(file).rpartition("=")[2] for file in [*files, self.parameters.get("model_config_path")]
        ):
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if file.is_file():
                    with file.open("rb") as stream:
                        digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()[:16]

    def run(self, engines: list[str] | None = None) -> Comparison:
        settings: dict[str, Any] = {key: self.parameters.get(key) for key in _SETTINGS}
        if config := settings["model_config_path"]:
            settings["model_config_path"] = self.folder / config if (self.folder / config).exists() else config
        model, inputs, dynamic_shapes = self.subject()
        return compare(
            model,
            inputs,
            self.group.device,
            dynamic_shapes=dynamic_shapes,
            engines=engines or self.benchmark.engines,
            rounds=self.benchmark.rounds,
            compile_only=self.group.compile_only,
            **settings,
        )

    def subject(self) -> tuple[object, object, object]:
        """The model, its inputs and its dynamic shapes."""
        source, _, function = self.benchmark.model.rpartition(":")
        if not source:
            files = (
                f"{name}{sign}{self.folder / file}"
                for name, sign, file in (each.rpartition("=") for each in self.benchmark.inputs)
            )
            return self.folder / function, read_inputs(list(files)), None
        with framework_errors(f"{self.benchmark.model} failed", "It must return a model and its inputs."):
            if source.endswith(".py"):
                specification: Any = importlib.util.spec_from_file_location("suite_models", self.folder / source)
                module = importlib.util.module_from_spec(specification)
                specification.loader.exec_module(module)
            else:
                module = importlib.import_module(source)
            model, inputs, *rest = getattr(module, function)(
                **{k: v for k, v in self.parameters.items() if k not in _SETTINGS}
            )
        return model, inputs, next(iter(rest), None)


def spelt(value: Scalar) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def read_suite(path: PathLike, device_name: str) -> list[Experiment]:
    document = read_json(path)[0]
    if not isinstance(document, dict) or document.pop("version", 1) != 1:
        raise SharkError(f"{path} must be an object keyed by device name, in format version 1.")
    try:
        groups = TypeAdapter(dict[str, Group]).validate_python(document)
    except ValidationError as invalid:
        problems = describe_problems(invalid, lambda place: list((Benchmark if len(place) > 1 else Group).model_fields))
        raise SharkError(f"{path} is not a valid suite:{problems}") from None
    if device_name not in groups:
        raise SharkError(f"{path} has no device named {device_name!r}. Use one of: {', '.join(groups)}.")
    experiments: dict[str, Experiment] = {}
    for benchmark in groups[device_name].benchmarks:
        choices = [value if isinstance(value, list) else [value] for value in benchmark.parameters.values()]
        for values in itertools.product(*choices):
            parameters = dict(zip(benchmark.parameters, values, strict=True))
            experiment = Experiment(
                benchmark, parameters, groups[device_name], Path(path).expanduser().resolve().parent
            )
            if experiments.setdefault(experiment.name, experiment) is not experiment:
                raise SharkError(f"{path} has the experiment {experiment.name} twice. Rename one.")
            if len(experiments) > MAX_EXPERIMENTS:
                raise SharkError(f"{path} expands to more than {MAX_EXPERIMENTS} experiments. Split it.")
    return list(experiments.values())
