"""Runs PyTorch's OpInfo samples in float32 through SharkRunner with verify=False, and counts the verdicts.

    PYTHONPATH=tests python -m opinfo.yardstick [OP ...] [--results FILE]

An op is an entry of `op_db`, so each variant counts. Its list of samples is cut into four equal parts, and a
seeded choice takes one sample from each. These go into one model, with their tensors as inputs and their other
arguments as constants. The verdict is on that model, so one refused sample refuses the op:

    right    Every output has PyTorch's shape and type. Integers are equal, and each float is within
             1e-5 + 1e-4 * |expected|, with NaN and infinity in the same places.
    refused  A SharkError was raised.
    wrong    Any other result.
    crashed  The process died or hung, or another exception was raised.

Ops are left out, and counted apart, if they have no float32 on CPU, or if their output's shape depends on data or
is uninitialised (both are listed in `samples`). A sample is passed over if it draws random numbers, takes or
returns a sparse tensor, or returns no tensor. An op is left out if that leaves it no sample with any output values.

The exit status is 1 if an op is wrong or crashed, or if the refusals differ from those in refusals.txt.
"""

import argparse
import json
import multiprocessing
import random
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch
from opinfo.samples import OPS, judge

VERDICTS = ("right", "refused", "wrong", "crashed")
PATIENCE_S = 120


def listed_refusals():
    lines = Path(__file__).with_name("refusals.txt").read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def serve(connection, names, seed):
    torch.set_num_threads(1)
    for name in names:
        try:
            connection.send(judge(name, seed))
        except Exception:
            connection.send(("crashed", traceback.format_exc()))


def verdicts(names, seed):
    """Judges the ops in a child process, which is replaced when it dies or hangs."""
    waiting = list(names)
    while waiting:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, waiting, seed), daemon=True)
        child.start()
        theirs.close()
        try:
            # Counted in steps, so that a suspended run does not seem to have hung.
            while waiting and any(ours.poll(1) for _ in range(PATIENCE_S)):
                verdict = ours.recv()
                yield waiting.pop(0), verdict
            if waiting:
                yield waiting.pop(0), ("crashed", "The process hung.")
        except EOFError:
            child.join()
            yield waiting.pop(0), ("crashed", f"The process died with status {child.exitcode}.")
        finally:
            child.kill()


def surprises(results, refusals):
    """A line for each op whose verdict is not the one that the list of refusals implies."""
    return [
        f"{name} is {verdict}{', but is listed as refused' * (name in refusals)}. {' '.join(reason.split())[:300]}"
        for name, (verdict, reason) in results.items()
        if verdict not in (["refused"] if name in refusals else ["right", "left out"])
    ] + [f"{name} is listed as refused, but is not an op." for name in sorted(refusals - OPS.keys())]


def summary(results):
    counts = Counter(verdict for verdict, _ in results.values())
    total = sum(counts[verdict] for verdict in VERDICTS)
    left_out = Counter(reason for verdict, reason in results.values() if verdict == "left out")
    return (
        f"Of {total} ops: {', '.join(f'{counts[verdict]} {verdict}' for verdict in VERDICTS)} "
        f"({counts['right'] / max(total, 1):.1%} right).\n"
        f"Left out: {', '.join(f'{count} {reason}' for reason, count in left_out.most_common()) or 'none'}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help="names such as div.floor_rounding; the default is all")
    parser.add_argument("--slice", type=int, metavar="N", help="run only a seeded choice of N of the ops")
    parser.add_argument("--seed", type=int, default=0, help="for the samples and the slice; refusals.txt is for 0")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the verdicts, to resume from")
    options = parser.parse_args()
    if unknown := set(options.ops) - OPS.keys():
        parser.error(f"There is no op called {', '.join(sorted(unknown))}.")
    names = options.ops or list(OPS)
    if options.slice:
        names = random.Random(options.seed).sample(sorted(names), options.slice)
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name, verdict in verdicts([name for name in names if name not in results], options.seed):
        results[name] = verdict
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    results = {name: results[name] for name in names}
    problems = surprises(results, listed_refusals())
    print(*problems, summary(results), sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
