"""Runs a bundle: checks every case's outputs, times them, and writes the timings as JSON."""

import argparse
import contextlib
import dataclasses
import importlib.util
import statistics
import sys
from collections.abc import Sequence

from shark.bundle.cases import Contest, Outcome
from shark.bundle.files import Result, read_bundle, write_timings
from shark.bundle.measure import measure, realise
from shark.bundle.worker import Worker
from shark.command_line import add_flag, run_command, whole_number
from shark.errors import SharkError
from shark.runtime.devices import Device
from shark.runtime.timing import Speedup
from shark.tables import Table
from shark.verify import NARROWED, relative_error


def run(options: argparse.Namespace) -> None:
    bundle = read_bundle(options.bundle)
    device = Device.parse(options.device or bundle.device, options.threads or bundle.threads)
    for contest in bundle.contests:
        device.require(contest.cases[0].executable.target)
    results = []
    with contextlib.closing(Worker(device)) as worker:
        for contest in bundle.contests:
            contest = dataclasses.replace(contest, limit_s=min(contest.limit_s, options.limit_s))
            if "torch_bert" in contest.about and options.pytorch and importlib.util.find_spec("torch"):
                outcomes = _beside_pytorch(contest, worker, device)
            else:
                outcomes = worker.measure(contest)
            results.append(Result(contest.name, contest.about, outcomes))
            write_timings(options.output, device.hardware, device.threads, results)
            print(f"\n{contest.name} on {device.hardware}\n{_table(outcomes)}")
    print(f"\nWrote {options.output}")
    checks = [result for contest, result in zip(bundle.contests, results, strict=True) if contest.expected]
    names = {case.name for contest in bundle.contests for case in contest.cases}
    if failed := [o.name for result in checks for o in result.outcomes if o.status != "ok" and o.name in names]:
        raise SharkError(f"These builds did not give the right outputs: {'; '.join(failed)}.")


def _beside_pytorch(contest: Contest, worker: Worker, device: Device) -> list[Outcome]:
    """Cases that proved safe in the worker are timed here, in the same rounds as PyTorch."""
    from shark.bundle import torch_bert

    failed = [o for o in worker.measure(dataclasses.replace(contest, rounds=0)) if o.status != "ok"]
    worker.close()
    about = contest.about["torch_bert"]
    weights = {parameter: realise(contest.weights[weight]) for weight, parameter in about["parameters"].items()}
    model, inputs = torch_bert.with_weights(about["layers"], weights), [realise(data) for data in contest.inputs]
    timed, errors = {}, {}
    for name, outputs, seconds in torch_bert.rivals(
        model, inputs, str(device) if device.kind == "cuda" else "cpu", device.threads
    ):
        name += " on the CPU" * (device.kind == "vulkan")
        try:
            errors[name] = max(map(relative_error, outputs(), contest.expected))
        except Exception as error:  # A rival's failure is a row, whatever its class.
            failed.append(Outcome(name, "failed", message=str(error).strip().partition("\n")[0]))
            continue
        if errors[name] <= NARROWED:
            timed[name] = seconds
        else:
            failed.append(Outcome(name, "wrong", message=f"relative error {errors[name]:.2g}"))
    outcomes = measure(contest.without({outcome.name for outcome in failed}), device, rivals=timed)
    return [*(dataclasses.replace(o, error=errors.get(o.name, o.error)) for o in outcomes), *failed]


def _table(outcomes: Sequence[Outcome]) -> Table:
    first = next((outcome.seconds for outcome in outcomes if outcome.seconds), [])
    rows = [
        [
            outcome.name[:100],
            f"{statistics.median(outcome.seconds) * 1e3:.3f}" if outcome.seconds else "",
            str(Speedup.of(outcome.seconds, first)) if outcome.seconds else "",
            "" if outcome.error is None else f"{outcome.error:.1e}",
            f"{outcome.status} {outcome.message}"[:200],
        ]
        for outcome in outcomes
    ]
    return Table(["build", "ms", "speed against the first", "error", "status"], rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m shark.bundle", description=__doc__)
    parser.add_argument("bundle")
    add_flag(parser, "output", "-o", default="timings.json", metavar="FILE")
    add_flag(parser, "device", help="such as cuda:1 (default: the first of the kind that it was built for)")
    add_flag(parser, "threads", type=whole_number(1), help="CPU threads (default: as many as it was built for)")
    add_flag(parser, "limit_s", type=float, default=60.0, help="the time for each comparison (default: 60)")
    add_flag(parser, "no_pytorch", dest="pytorch", action="store_false", help="do not time PyTorch")
    options = parser.parse_args(arguments)
    return run_command(lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
