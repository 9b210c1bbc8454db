"""Bundles, and the timings that come back from them, as files."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shark.bundle.cases import Case, Contest, Data, Outcome, Seeded
from shark.documents import DocumentFormat
from shark.files import PathLike, write_atomically
from shark.runtime import manifest
from shark.runtime.archive import open_archive, write_archive
from shark.runtime.tensors import TensorSpec

_BUNDLE, _TIMINGS = DocumentFormat("shark bundle", 1), DocumentFormat("shark timings", 1)


@dataclass(frozen=True)
class Bundle:
    device: str  # the kind
    threads: int
    contests: list[Contest]


@dataclass(frozen=True)
class Result:
    name: str
    about: dict[str, Any]
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Timings:
    hardware: str
    threads: int
    results: list[Result]


def write_bundle(path: PathLike, bundle: Bundle) -> None:
    members: dict[str, Any] = {}

    def stored(content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()[:24]
        members[name] = content
        return name

    def data(item: Data) -> dict[str, Any]:
        if isinstance(item, Seeded):
            return dataclasses.asdict(item)
        return {"spec": dataclasses.asdict(TensorSpec.of(item)), "member": stored(item.tobytes())}

    contests = [
        {
            **vars(contest),
            "cases": [
                {
                    **vars(case),
                    "executable": manifest.describe(case.executable),
                    "binary": stored(case.executable.binary),
                }
                for case in contest.cases
            ],
            "weights": {name: data(item) for name, item in contest.weights.items()},
            "inputs": [data(item) for item in contest.inputs],
            "expected": [data(item) for item in contest.expected],
        }
        for contest in bundle.contests
    ]
    write_archive(path, _BUNDLE, {**vars(bundle), "contests": contests}, members)


def read_bundle(path: PathLike) -> Bundle:
    with open_archive(path, _BUNDLE) as (description, archive):

        def data(item: dict[str, Any]) -> Any:
            spec = TensorSpec(tuple(item["spec"]["shape"]), item["spec"]["dtype"])
            if "member" in item:
                return np.frombuffer(archive.read(item["member"]), spec.numpy_dtype).reshape(spec.shape)
            return Seeded(**{**item, "spec": spec})

        def case(item: dict[str, Any]) -> Case:
            binary = archive.read(item.pop("binary"))
            return Case(**{**item, "executable": manifest.restore(item["executable"], binary, np.empty(0))})

        def contest(item: dict[str, Any]) -> Contest:
            arrays = {key: [data(each) for each in item[key]] for key in ("inputs", "expected")}
            weights = {name: data(each) for name, each in item["weights"].items()}
            return Contest(**{**item, **arrays, "weights": weights, "cases": [case(each) for each in item["cases"]]})

        return Bundle(description["device"], description["threads"], [contest(c) for c in description["contests"]])


def write_timings(path: PathLike, hardware: str, threads: int, results: Sequence[Result]) -> None:
    write_atomically(path, _TIMINGS.dumps(dataclasses.asdict(Timings(hardware, threads, list(results)))))


def read_timings(path: PathLike) -> Timings:
    with _TIMINGS.reading(path) as document:
        results = [Result(r["name"], r["about"], [Outcome(**o) for o in r["outcomes"]]) for r in document["results"]]
        return Timings(document["hardware"], document["threads"], results)
