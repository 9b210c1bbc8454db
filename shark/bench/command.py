"""`shark bench`: one comparison, a profile, a suite, or a check for `git bisect run`."""

import argparse
import json
import sys
from pathlib import Path

from shark.bench.comparison import compare
from shark.bench.folder import ResultsFolder, check_substitutions, problems
from shark.bench.results import suffix_of
from shark.bench.suites import Experiment, read_suite
from shark.command_line import add_flag, runner_options, step, whole_number
from shark.errors import SharkError
from shark.files import check_writable
from shark.runner import SharkRunner
from shark.tables import Table

_GOOD, _BAD, _SKIP = 0, 1, 125  # as `git bisect run` reads them


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "engines", nargs="+", metavar="NAME", help="the rows (default: all that apply)")
    add_flag(parser, "rounds", type=whole_number(1), default=15, help="turns for each engine (default: 15)")
    add_flag(parser, "compile_only", action="store_true", help="only collect compilation statistics")
    add_flag(parser, "profile", action="store_true", help="show where shark's time goes, and no comparison")
    add_flag(parser, "execution_benchmark_config", metavar="FILE", help="a suite, keyed by device name")
    add_flag(parser, "target_device_name", metavar="NAME", help="the suite's group to run")
    add_flag(parser, "results", default="results", metavar="FOLDER", help="where a suite's results are kept")
    add_flag(parser, "experiment", metavar="NAME", help="only this experiment of the suite")
    add_flag(parser, "list", action="store_true", help="show what the results folder has, and run nothing")
    add_flag(parser, "check", action="store_true", help="fail unless the results are complete and right")
    add_flag(parser, "substitution_map", type=json.loads, default={}, metavar="JSON", help="let experiments stand in")
    add_flag(
        parser, "threshold", type=float, metavar="RATIO", help="run --experiment again, and exit 1 below this speedup"
    )
    add_flag(parser, "engine", default="untuned", help="the engine that --threshold is for (default: untuned)")
    add_flag(parser, "reference", default="framework", help="the engine that it is a ratio to (default: framework)")


def bench(options: argparse.Namespace, inputs: object) -> None:
    if bool(options.execution_benchmark_config) != bool(options.target_device_name):
        raise SharkError("--execution_benchmark_config and --target_device_name go together. Give both.")
    if bool(options.execution_benchmark_config) == bool(options.model):
        raise SharkError("Give either a model and its inputs, or a suite with --execution_benchmark_config.")
    if not options.model:
        return _bench_suite(options)
    settings = runner_options(options) | {"dynamic_shapes": options.dynamic_shapes}
    if options.profile:
        with step("Compiling"):
            runner = SharkRunner(options.model, inputs, **settings)
        return print(runner.profile(inputs))
    del settings["repro_dir"]  # An engine that fails is only a row.
    if options.output:
        suffix_of(options.output)
        check_writable(options.output)
    with step("Comparing"):
        result = compare(
            options.model,
            inputs,
            **settings,
            engines=options.engines,
            rounds=options.rounds,
            compile_only=options.compile_only,
        )
    print(result)
    if options.output:
        result.save(options.output)


def _bench_suite(options: argparse.Namespace) -> None:
    if options.engines or options.output:
        raise SharkError("A suite names its own engines, and its results go to --results. Leave out --engines and -o.")
    experiments = read_suite(options.execution_benchmark_config, options.target_device_name)
    chosen = [each for each in experiments if options.experiment in (None, each.name)]
    if not chosen or (options.threshold is not None and len(chosen) > 1):
        raise SharkError(f"Give --experiment one of: {' '.join(each.name for each in experiments)}")
    if options.threshold is not None:
        sys.exit(_check_regression(chosen[0], options.engine, options.reference, options.threshold))
    folder = ResultsFolder(Path(options.results), check_substitutions(options.substitution_map, experiments))
    for experiment in [] if options.list or options.check else folder.in_running_order(chosen):
        if folder.look_up(experiment).status == "MISSING":
            try:
                with step(experiment.name):
                    folder.add(experiment, result := experiment.run())
                print(f"{result.table()}\n", flush=True)
            except SharkError as error:
                print(f"{experiment.name} could not run: {error}", file=sys.stderr)
    entries = [folder.look_up(experiment) for experiment in experiments]
    rows = [
        [each.experiment.name, each.status + (f" from {each.source.name}" if each.source else ""), str(each.path)]
        for each in entries
    ]
    print(Table(["experiment", "status", "location"], rows))
    if not options.list:
        command = ["shark", "bench", "--execution_benchmark_config", options.execution_benchmark_config]
        folder.write_readme(entries, [*command, "--target_device_name", options.target_device_name])
        if found := problems([entry for entry in entries if entry.experiment in chosen]):
            raise SharkError("The results are not complete and right:\n  " + "\n  ".join(found))


def _check_regression(experiment: Experiment, engine: str, reference: str, threshold: float) -> int:
    """A commit is bad if the engine is wrong, fails or is too slow. If the reference cannot run, it is skipped."""
    try:
        result = experiment.run([reference, engine])
    except SharkError as error:
        print(f"Cannot judge this commit: {error}", file=sys.stderr)
        return _SKIP
    print(result.table())
    if result[reference].status != "ok":
        return _SKIP
    speedup = result.speedup(engine, over=reference)
    return _GOOD if speedup and speedup.median >= threshold else _BAD
