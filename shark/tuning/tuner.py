"""`shark.tune`: spends a budget on a model's dispatches, and keeps what the whole model confirms."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from numbers import Real

from rich.console import Console
from rich.live import Live
from rich.text import Text

from shark.annotate.config import Config
from shark.bundle.cases import Outcome
from shark.errors import SharkError, VerificationError
from shark.files import PathLike, cache_dir, check_writable, write_atomically
from shark.iree_utils import Compiler
from shark.precision.samples import check_tolerance
from shark.runner import checked_config, verify_against_framework
from shark.runtime.session import Session
from shark.runtime.timing import Speedup
from shark.tables import Table
from shark.tuning import standings
from shark.tuning.backends import Backend, Cluster, Local
from shark.tuning.database import Database
from shark.tuning.search import Search
from shark.tuning.space import Candidate, candidates, entries_of, keeps_formats
from shark.tuning.standings import FINAL_ROUNDS, Standing, TuningResult
from shark.tuning.tasks import Task
from shark.tuning.trials import Workshop, records

_BATCH = 6
_ROUNDS = 9
_FINALISTS = 5
_SEARCH_SHARE = 0.4  # of the budget, which is all that the database's trials must cover for a run to be warm
_WHOLE_MODEL_SHARE = 0.2
_NEGLIGIBLE_SHARE = 0.005  # of the model's time


def tune(
    model: object,
    inputs: object = None,
    device: str = "cpu",
    budget_s: float = 60,
    output: PathLike | None = None,
    *,
    threads: int | None = None,
    dynamic_shapes: object = None,
    model_config_path: PathLike | None = None,
    tolerance: float | None = None,
    calibration_inputs: object = None,
    tensor_cores: bool = False,
    ray: str | None = None,
    target: str | None = None,
    repro_dir: PathLike | None = None,
    progress: bool = True,
) -> TuningResult:
    """Searches for the config that runs `model` fastest on `inputs`, and writes it to `output`.

    Args:
        budget_s: The time for the whole call. Trials that the database already has count towards it.
        dynamic_shapes: As for SharkRunner. The entries are tuned at the sizes of `inputs`, and apply to all.
        model_config_path: A config to start from, beside the untuned choice.
        tolerance: As for SharkRunner, with `calibration_inputs`. Formats are chosen first, outside the budget.
        tensor_cores: Also try GPU entries that narrow f32 operands to f16.
        ray: The address of a Ray cluster to run the trials on.
        progress: Show a live table on standard error.
    """
    start = time.perf_counter()
    if isinstance(budget_s, bool) or not isinstance(budget_s, Real) or not 0 < budget_s < math.inf:
        raise SharkError(f"budget_s must be a positive number of seconds, not {budget_s!r}.")
    check_tolerance(tolerance, calibration_inputs)
    if tolerance is not None and (ray or tensor_cores):
        raise SharkError("A tolerance is met by measuring on this machine. Leave out `ray` and `tensor_cores`.")
    if output is not None:
        check_writable(output)
    backend: Backend = Cluster(ray, device, threads, target) if ray else Local(device, threads, target)
    with contextlib.closing(backend), _display(progress) as show:
        first = checked_config(model_config_path, backend.target)
        database = open_database(backend.hardware, backend.target.arch, backend.device.threads)
        compiler = Compiler(backend.target, repro_dir)
        show("Reading the model")
        workshop = Workshop(model, inputs, dynamic_shapes, compiler, backend.device.threads)
        formats = first
        if tolerance is not None:
            choosing = time.perf_counter()
            formats = workshop.choose_formats(backend.device, tolerance, calibration_inputs, show)
            start += time.perf_counter() - choosing
        if formats:
            workshop.keep_formats(formats)
        tuner = _Tuner(workshop, backend, database, first, tensor_cores, show)
        try:
            result = tuner.run(start + budget_s, budget_s)
        except KeyboardInterrupt:
            if output is not None:
                write_atomically(output, tuner.best_config().to_json())
                show(f"{tuner.table()}\n\nInterrupted. {output} has the best so far, not yet timed in the whole model.")
            raise
        if output is not None:
            write_atomically(output, result.config.to_json())
        show(repr(result))
    return result


def open_database(hardware: str, arch: str, threads: int) -> Database:
    return Database(cache_dir() / "tuning.sqlite", f"{hardware}, {arch}", threads)


def start_search(
    workshop: Workshop,
    task: Task,
    database: Database,
    threads: int,
    tensor_cores: bool,
    first: Sequence[Candidate] = (),
) -> Search:
    space = candidates(task, workshop.target, threads, tensor_cores)
    known = [*first, *database.earlier_winners(task.op, task.shape)]
    similar = [*workshop.starting_points(task), *database.nearest_winners(task.op, task.shape)]
    return Search(space, [each for each in known if keeps_formats(entries_of(each), task)], similar)


class _Tuner:
    def __init__(
        self,
        workshop: Workshop,
        backend: Backend,
        database: Database,
        first: Config | None,
        tensor_cores: bool,
        show: Callable[[str], None],
    ) -> None:
        self._workshop, self._backend, self._database, self._show = workshop, backend, database, show
        self._first = {str(task): workshop.settings_in(first, task) if first else [] for task in workshop.tasks}
        self._tensor_cores = tensor_cores
        self._searches: dict[str, Search] = {}
        self._batch_s = 0.0  # how long the last batch took

    def run(self, deadline: float, budget_s: float) -> TuningResult:
        for task in self._workshop.tasks:
            # One trial of each task gives its share. A model with very many is left partly untuned.
            if not Standing.of(task, self._database).trials and time.perf_counter() < deadline - budget_s / 2:
                self._try([(task, [])], _ROUNDS, budget_s / 30)
        # What the database lacks of this budget is all that there is to do.
        wanted_s = budget_s * _SEARCH_SHARE * self._backend.lanes
        if any(self._is_due(standing, wanted_s * 0.5) for standing in self._shares()):
            building = time.perf_counter()
            self._workshop.whole_model(None)  # The tuned model will take as long, and the cache keeps this one.
            reserve = (time.perf_counter() - building) + budget_s * _WHOLE_MODEL_SHARE + 1.5
            self._search(deadline - reserve, budget_s)
        config = self.best_config()
        speedup = self._database.verdict(self._workshop.model_key, config.to_json())
        untuned = self._workshop.config({})
        if config != untuned and speedup is None:
            self._show(f"{self.table()}\n\nTiming the best candidates in the whole model")
            speedup = self._confirm(config, deadline, budget_s)
        return standings.judge(config, speedup, self.table(), untuned)

    def best_config(self) -> Config:
        return self._workshop.config(standings.winners(self._standings(), self._tensor_cores))

    def table(self) -> Table:
        return standings.table(self._standings(), self._tensor_cores)

    def _standings(self) -> list[Standing]:
        return [Standing.of(task, self._database) for task in self._workshop.tasks]

    def _shares(self) -> list[tuple[Standing, float]]:
        """The tasks that are worth more trials, with their shares of the model's time."""
        everything = self._standings()
        total = sum(standing.untuned_s for standing in everything)
        return [(s, s.untuned_s / total) for s in everything if s.untuned_s > total * _NEGLIGIBLE_SHARE]

    def _is_due(self, shared: tuple[Standing, float], wanted_s: float) -> bool:
        standing, share = shared
        is_new = any(candidate not in standing.ratios for candidate in self._first[str(standing.task)])
        return is_new or (
            standing.spent_s < share * wanted_s and not self._search_of(standing.task).is_exhausted(standing.ratios)
        )

    def _search_of(self, task: Task) -> Search:
        if str(task) not in self._searches:
            threads, first = self._backend.device.threads, self._first[str(task)]
            self._searches[str(task)] = start_search(
                self._workshop, task, self._database, threads, self._tensor_cores, first
            )
        return self._searches[str(task)]

    def _search(self, deadline: float, budget_s: float) -> None:
        def open_tasks() -> list[Standing]:
            shares = sorted(self._shares(), key=lambda shared: shared[0].spent_s / shared[1])
            return [
                standing for standing, _ in shares if not self._search_of(standing.task).is_exhausted(standing.ratios)
            ]

        # Each task's finalists need no compiling, so they take a part of a batch's time.
        while (behind := open_tasks()) and time.perf_counter() + self._batch_s * (1.5 + 0.3 * len(behind)) < deadline:
            batches = [
                (s.task, self._search_of(s.task).propose(s.ratios, _BATCH)) for s in behind[: self._backend.lanes]
            ]
            self._batch_s = self._try(batches, _ROUNDS, budget_s / 30)
        leading = sorted(self._standings(), key=lambda standing: -standing.untuned_s)
        leading = [standing for standing in leading if standing.leaders(self._tensor_cores)]
        for place, standing in enumerate(leading):
            finalists = [trial.candidate for trial in standing.leaders(self._tensor_cores)[:_FINALISTS]]
            if (left := deadline - time.perf_counter()) > 0:
                self._try([(standing.task, finalists)], 20 * FINAL_ROUNDS, left / (len(leading) - place) - 0.1)

    def _try(self, batches: Sequence[tuple[Task, Sequence[Candidate]]], rounds: int, limit_s: float) -> float:
        """Compiles everything first, so that nothing else runs while it is timed. Returns the time taken."""
        start = time.perf_counter()
        built = [self._workshop.contest(task, chosen, rounds, limit_s) for task, chosen in batches]
        measured = self._backend.measure([contest for contest, _ in built])
        cost_s = time.perf_counter() - start
        for (task, _), (_, uncompiled), outcomes in zip(batches, built, measured, strict=True):
            self._database.add(task.op, task.shape, records([*outcomes, *uncompiled], cost_s))
        self._show(repr(self.table()))
        return cost_s

    def _confirm(self, config: Config, deadline: float, budget_s: float) -> Speedup:
        workshop = self._workshop
        untuned, tuned = workshop.whole_model(None), workshop.whole_model(config)
        if isinstance(self._backend, Local) and workshop.program.reference:
            session = Session(tuned.with_weights(workshop.program.weights), self._backend.device)
            verify_against_framework(session, tuned, workshop.program, workshop.program.example, config)
            del session
        limit_s = min(deadline - time.perf_counter() - 1, budget_s * _WHOLE_MODEL_SHARE)
        contest = workshop.final(untuned, config, tuned, limit_s)
        (outcomes,) = self._backend.measure([contest])
        return record_verdict(self._database, contest.about, outcomes)


def record_verdict(database: Database, about: dict[str, str], outcomes: Sequence[Outcome]) -> Speedup:
    for outcome in outcomes:
        if outcome.status != "ok":
            raise VerificationError(
                f"The whole {outcome.name} model did not pass ({outcome.status}: {outcome.message}). Please report it."
            )
    untuned, tuned = outcomes
    speedup = Speedup.of(tuned.seconds, untuned.seconds)
    database.add_verdict(about["model"], about["config"], speedup)
    return speedup


@contextlib.contextmanager
def _display(enabled: bool) -> Iterator[Callable[[str], None]]:
    """Shows the latest text in place. A log gets only the last."""
    console, latest = Console(stderr=True, quiet=not enabled), list[str]()

    def show(text: str) -> None:
        latest[:] = [text]
        live.update(Text(text), refresh=True)

    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield show
    finally:
        for text in latest:
            console.print(Text(text), soft_wrap=True)
