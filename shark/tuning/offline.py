"""Tuning for a device that has only the runtime. Candidates go out as a bundle, and timings come back as a file.

There are two trips: one for the dispatches, and one to time their winners in the whole model.
"""

import dataclasses

from shark.bundle.files import Bundle, read_timings, write_bundle
from shark.errors import SharkError
from shark.files import PathLike
from shark.tuning import standings
from shark.tuning.database import Database, compiler_version
from shark.tuning.search import Search
from shark.tuning.space import candidates
from shark.tuning.standings import FINAL_ROUNDS, Standing, TuningResult
from shark.tuning.trials import Workshop, records
from shark.tuning.tuner import open_database, record_verdict


def write_candidates(workshop: Workshop, threads: int, count: int, tensor_cores: bool, path: PathLike) -> None:
    """`count` candidates for each dispatch, spread over its space."""
    contests = []
    for task in workshop.tasks:
        search = Search(candidates(task, workshop.target, threads, tensor_cores), [], workshop.starting_points(task))
        contest, _ = workshop.contest(task, search.propose({}, count), FINAL_ROUNDS, limit_s=60)
        if contest.cases:
            contests.append(dataclasses.replace(contest, about=contest.about | _origin(workshop)))
    write_bundle(path, Bundle(workshop.target.device, threads, contests))


def take_timings(
    workshop: Workshop, timings_path: PathLike, tensor_cores: bool, bundle_path: PathLike | None
) -> TuningResult | None:
    """The result, or None after writing the bundle for the second trip."""
    timings = read_timings(timings_path)
    if any(result.about.get(key) != value for result in timings.results for key, value in _origin(workshop).items()):
        raise SharkError(
            f"{timings_path} is for another model, target or version of shark. Write and run a new bundle."
        )
    database: Database = open_database(timings.hardware, workshop.target.arch, timings.threads)
    for result in timings.results:
        if "config" in result.about:
            record_verdict(database, result.about, result.outcomes)
        else:
            database.add(result.about["op"], result.about["shape"], records(result.outcomes, cost_s=0))
    tasks = [Standing.of(task, database) for task in workshop.tasks]
    config = workshop.config(standings.winners(tasks, tensor_cores))
    speedup = database.verdict(workshop.model_key, config.to_json())
    if speedup or not config.options:
        return standings.judge(config, speedup, standings.table(tasks, tensor_cores), workshop.config({}))
    if bundle_path is None:
        raise SharkError("The winners must still be timed in the whole model. Add --bundle FILE, and run that too.")
    final = workshop.final(workshop.whole_model(None), config, workshop.whole_model(config), limit_s=20)
    final = dataclasses.replace(final, about=final.about | _origin(workshop))
    write_bundle(bundle_path, Bundle(workshop.target.device, timings.threads, [final]))
    return None


def _origin(workshop: Workshop) -> dict[str, str]:
    return {"model": workshop.model_key, "target": workshop.target.arch, "compiler": compiler_version()}
