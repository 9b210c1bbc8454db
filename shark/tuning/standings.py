"""What the database says of each task, and how that is shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from shark.annotate.config import Config
from shark.runtime.timing import Speedup
from shark.tables import Table
from shark.tuning.database import Database, Trial
from shark.tuning.space import UNTUNED, Candidate, entries_of, is_narrow, keeps_formats
from shark.tuning.tasks import Task

# The best of many short timings is mostly luck, so a winner must also have been timed at length.
FINAL_ROUNDS = 15
_MIN_GAIN = 0.005
_MIN_UNCONFIRMED_GAIN = 0.05


@dataclass(frozen=True)
class Standing:
    task: Task
    trials: list[Trial]

    @staticmethod
    def of(task: Task, database: Database) -> "Standing":
        return Standing(task, database.trials(task.op, task.shape))

    @property
    def untuned_s(self) -> float:
        """The task's part of one call to the untuned model."""
        return self.task.calls * next((t.seconds or 0.0 for t in self.trials if t.candidate == UNTUNED), 0.0)

    @property
    def spent_s(self) -> float:
        return sum(trial.cost_s for trial in self.trials)

    @property
    def ratios(self) -> dict[Candidate, float | None]:
        return {trial.candidate: trial.ratio for trial in self.trials}

    def leaders(self, narrows: bool) -> list[Trial]:
        """The candidates that beat the untuned build, best first. `narrows` admits those that lower precision."""
        narrows = narrows or self.task.shapes[0].dtype != "f32" or bool(self.task.narrowed)
        faster = [
            t for t in self.trials if t.ratio and t.ratio < 1 - _MIN_GAIN and (narrows or not is_narrow(t.candidate))
        ]
        faster = [trial for trial in faster if keeps_formats(entries_of(trial.candidate), self.task)]
        return sorted(faster, key=lambda trial: trial.ratio or 1)

    def winner(self, narrows: bool) -> Trial | None:
        leaders = self.leaders(narrows)
        sure = (t for t in leaders if t.rounds >= FINAL_ROUNDS or (t.ratio or 1) < 1 - _MIN_UNCONFIRMED_GAIN)
        return next(sure, None)


def winners(standings: Sequence[Standing], narrows: bool) -> dict[str, Candidate]:
    """On CUDA, fused attention competes with its two matmuls, because a shape has one entry."""
    best = [(each, trial) for each in standings if (trial := each.winner(narrows))]
    saved = {str(each.task): each.untuned_s * (1 - (trial.ratio or 1)) for each, trial in best}
    for fused in (each.task for each, _ in best if each.task.op == "attention"):
        halves = [str(each.task) for each, _ in best if each.task.is_in_attention and each.task.parts <= fused.parts]
        for loser in halves if saved[str(fused)] >= sum(saved.get(name, 0) for name in halves) else [str(fused)]:
            saved.pop(loser, None)
    return {str(each.task): trial.candidate for each, trial in best if str(each.task) in saved}


def table(standings: Sequence[Standing], narrows: bool) -> Table:
    rows = []
    for each in standings:
        best = next((trial.ratio for trial in each.leaders(narrows) if trial.ratio), 1.0)
        times = [f"{each.untuned_s * ratio * 1e3:.3f}" if each.untuned_s else "" for ratio in (1, best)]
        failed = sum(trial.status != "ok" for trial in each.trials)
        rows.append([str(each.task), *times, str(len(each.trials)), str(failed or "")])
    return Table(["dispatch", "untuned ms", "best ms", "trials", "failed"], rows).without_empty_columns()


@dataclass(frozen=True, repr=False)
class TuningResult:
    """`config` is empty if nothing beat the untuned build. `speedup` is the whole model's, if it was timed."""

    config: Config
    speedup: Speedup | None
    summary: str
    dispatches: Table

    def __repr__(self) -> str:
        return f"{self.dispatches}\n\n{self.summary}"


def judge(config: Config, speedup: Speedup | None, dispatches: Table, untuned: Config) -> TuningResult:
    """Keeps `config` only if the whole model gained more than the noise. `untuned` has only chosen formats, if any."""
    if speedup and speedup.low > 1:
        summary = f"The tuned model runs at {speedup} the untuned speed, as a median and its 95% interval."
        return TuningResult(config, speedup, summary, dispatches)
    reason = f" The best candidates gave {speedup} in the whole model." if speedup else ""
    content = "has only the chosen formats" if untuned.options else "is empty"
    summary = f"Nothing beat the untuned build by more than the noise, so the config {content}.{reason}"
    return TuningResult(untuned, speedup, summary, dispatches)
