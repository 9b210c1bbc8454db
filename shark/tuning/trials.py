"""Building candidates into contests, and outcomes into records."""

import dataclasses
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from shark import pipeline
from shark.annotate.config import Config, Entry, Match
from shark.bundle.cases import Case, Contest, Data, Outcome, Seeded
from shark.errors import SharkError
from shark.frontends import frontend_of, read_model
from shark.graph.matmuls import MatmulShape
from shark.iree_utils import Compiler
from shark.precision.choice import Chooser
from shark.runtime import cpu
from shark.runtime.devices import Device
from shark.runtime.executable import Executable
from shark.tuning.database import Trial
from shark.tuning.space import UNTUNED, Candidate, candidate_of, entries_of, keeps_formats, usual_gpu_candidates
from shark.tuning.tasks import Task, find_tasks
from shark.verify import NARROWED, allowed_error

_MAX_COLD_BYTES = 64 << 20  # more than the caches that one thread can fill
_COMPILE_TIMEOUT_S = 20.0
_KEPT_BUILDS = 200


class Workshop:
    """Compiles one model's candidates, alone and in the whole model."""

    def __init__(self, model: object, inputs: object, dynamic_shapes: object, compiler: Compiler, threads: int) -> None:
        self.program, self.target = read_model(model, inputs, compiler, dynamic_shapes), compiler.target
        self._compiler, self._threads = compiler, threads
        self._linalg = static = pipeline.lower(self.program, compiler)
        if self.program.signature.dimensions:  # Dispatches are tuned at the example's sizes.
            if frontend_of(model) == "saved":
                raise SharkError("A saved model with dynamic shapes cannot be tuned. Tune the original model.")
            static = pipeline.lower(read_model(model, inputs, compiler), compiler)
        self._static, self._formats = static, Config.keyed({}, self.target)
        self._narrowed: dict[int, Entry] = {}
        self._built: OrderedDict[tuple[str, Candidate], Executable] = OrderedDict()  # for timing again
        self._plans: dict[str, pipeline.Planned] = {}

    def choose_formats(
        self, device: Device, tolerance: float, calibration_inputs: object, progress: Callable[[str], None]
    ) -> Config | None:
        chooser = Chooser(
            self.program, self._linalg, None, self._compiler, device, tolerance, calibration_inputs, progress
        )
        return chooser.choose().config

    def keep_formats(self, config: Config) -> None:
        """The ops that `config` narrows one by one stay so, in the untuned build too. It must come before `tasks`."""
        self._narrowed = {
            entry.match.index: entry
            if self.target.device != "cpu"
            else Entry(match=entry.match, pipeline="CPU", precision=entry.precision)
            for entry in config.options
            if entry.match and entry.match.index is not None and entry.precision not in (None, "f32")
        }
        if self._narrowed:
            self._formats = self._formats.model_copy(
                update={"tolerance": config.tolerance, "options": [*self._narrowed.values()]}
            )

    @cached_property
    def tasks(self) -> list[Task]:
        return find_tasks(self._static, self.target, self._narrowed)

    @property
    def model_key(self) -> str:
        """Equal for models with the same dispatches."""
        return hashlib.sha256(
            repr(([(str(task), task.calls) for task in self.tasks], self.program.signature.dimensions)).encode()
        ).hexdigest()[:24]

    def settings_in(self, config: Config | None, task: Task) -> list[Candidate]:
        """What the model's own plan gives the task, with `config` or untuned. On a GPU, IREE's choice is unknown."""
        entries = {_at_example(shape): own for shape, own in self._planned(config).plan.entries.items()}
        found = zip(*(entries.get(shape, []) for shape in task.shapes), strict=False)
        return [candidate_of(own) for own in found if keeps_formats(own, task)][:1]

    def starting_points(self, task: Task) -> list[Candidate]:
        return self.settings_in(None, task) if self.target.device == "cpu" else usual_gpu_candidates(self.target)

    def config(self, winners: Mapping[str, Candidate]) -> Config:
        """`winners` is by the name of the task."""
        chosen, wide = dict(winners), [task for task in self.tasks if not task.narrowed]
        tuned = {shape for task in wide if str(task) in winners for shape in task.shapes}
        for task in wide:
            # Matmuls that run as one would otherwise take the entry that was tuned for one of them alone.
            if str(task) not in winners and task.parts & tuned:
                chosen |= dict.fromkeys([str(task)], *self.settings_in(None, task))
        entries = {
            shape: [entry]
            for task in wide
            if chosen.get(str(task))
            for shape, entry in zip(task.shapes, entries_of(chosen[str(task)]), strict=True)
        }
        if self.program.signature.dimensions:
            own = {_at_example(shape): shape for shape in self._planned(None).plan.entries}
            entries = {
                own[shape]: settings
                for shape, settings in entries.items()
                if shape in own and not ("k" in own[shape].dynamic and settings[0].split_k > 1)
            }
        single = dict(self._narrowed)
        for task in (task for task in self.tasks if task.narrowed and str(task) in winners):
            for indices, entry in zip(task.indices, entries_of(winners[str(task)]), strict=True):
                for index in indices:
                    single[index] = entry.model_copy(
                        update={"match": single[index].match if index in single else Match(index=index)}
                    )
        return self._formats.model_copy(
            update={"options": [*Config.keyed(entries, self.target).options, *single.values()]}
        )

    def contest(
        self, task: Task, candidates: Sequence[Candidate], rounds: int, limit_s: float
    ) -> tuple[Contest, list[Outcome]]:
        """The contest against the untuned build, and the outcomes of the candidates that did not compile."""
        quick = dataclasses.replace(self._compiler, timeout_s=_COMPILE_TIMEOUT_S, caches=False, reproduces=False)

        def build(candidate: Candidate) -> Case | Outcome:
            if executable := self._built.get((str(task), candidate)):
                return _case(candidate, executable)
            try:
                own = entries_of(candidate) or task.narrowed
                entries = {shape: [entry] for shape, entry in zip(task.shapes, own, strict=False) if entry}
                planned = pipeline.plan(
                    task.program.ir, task.program, Config.keyed(entries, self.target), self.target, self._threads
                )
                return _case(candidate, pipeline.build_without_weights(planned, task.program, quick, lists_all=False))
            except SharkError as error:
                return Outcome(candidate, "failed", message=str(error)[:300])

        pool = ThreadPoolExecutor(cpu.usable_cpus() + 1)  # One more, because planning holds the GIL.
        try:
            built = list(pool.map(build, [UNTUNED, *candidates]))
        finally:
            pool.shutdown(cancel_futures=True)
        for case in (each for each in built if isinstance(each, Case)):
            self._built[str(task), case.name] = case.executable
            self._built.move_to_end((str(task), case.name))
        while len(self._built) > _KEPT_BUILDS:
            self._built.popitem(last=False)
        own = sum(each.spec.nbytes for each in task.weights.values() if isinstance(each, Seeded))
        others = max(0, sum(array.nbytes for array in self.program.weights.values()) - own)
        contest = Contest(
            name=str(task),
            cases=[case for case in built if isinstance(case, Case) and isinstance(built[0], Case)],
            weights=task.weights,
            inputs=task.inputs,
            rounds=rounds,
            limit_s=limit_s,
            timeout_s=20.0,
            cold_bytes=min(others, _MAX_COLD_BYTES) if task.weights and self.target.device == "cpu" else 0,
            about={"op": task.op, "shape": task.shape},
        )
        return contest, [outcome for outcome in built if isinstance(outcome, Outcome)]

    def whole_model(self, config: Config | None) -> Executable:
        return pipeline.build_without_weights(self._planned(config), self.program, self._compiler, lists_all=False)

    def _planned(self, config: Config | None) -> pipeline.Planned:
        config = config or self._formats
        key = config.to_json()
        if key not in self._plans:
            self._plans[key] = pipeline.plan(self._linalg, self.program, config, self.target, self._threads)
        return self._plans[key]

    def final(self, untuned: Executable, config: Config, tuned: Executable, limit_s: float) -> Contest:
        """The whole model, with weights like its own that need not travel."""
        weights: dict[str, Data] = {
            name: Seeded.like(array, seed) if "float" in array.dtype.name else np.array(array)
            for seed, (name, array) in enumerate(self.program.weights.items())
        }
        cases = [_case("untuned", untuned), _case("tuned", tuned)]
        about = {"model": self.model_key, "config": config.to_json()}
        return Contest(
            "whole model", cases, weights, [*self.program.example], rounds=4000, limit_s=limit_s, about=about
        )


def _at_example(shape: MatmulShape) -> MatmulShape:
    return dataclasses.replace(shape, dynamic="")


def _case(name: str, executable: Executable) -> Case:
    is_half = any("f16" in row.shape for row in executable.dispatches)
    return Case(name, executable, allowed_error(executable.dispatches) or (NARROWED if is_half else 1e-4))


def records(outcomes: Sequence[Outcome], cost_s: float) -> list[Trial]:
    # Interference only ever adds time, and to a dispatch alone it can add much. The lower quartile escapes it.
    seconds = {outcome.name: float(np.percentile(outcome.seconds, 25)) for outcome in outcomes if outcome.seconds}
    return [
        Trial(
            candidate=outcome.name,
            status=outcome.status,
            seconds=seconds.get(outcome.name),
            ratio=seconds[outcome.name] / seconds[UNTUNED] if outcome.seconds else None,
            rounds=len(outcome.seconds),
            cost_s=cost_s / len(outcomes),
            message=outcome.message,
        )
        for outcome in outcomes
    ]
