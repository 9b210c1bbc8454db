"""The tuner against its targets. Each part starts from an empty database.

python benchmarks/tuning.py {budget,exhaustive,memory,recovery,lavapipe,suite}...
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import shark
from shark.bench.suites import read_suite
from shark.examples.shark_inference import minilm, minilm_torch
from shark.iree_utils import Compiler
from shark.runtime.timing import Speedup, interleave, seconds_of
from shark.tuning import space
from shark.tuning.backends import Local
from shark.tuning.trials import Workshop, records

UNSEEN_SHAPES = [(197, 768, 768), (40, 1000, 2048), (900, 100, 260)]


def linear(m, n, k):
    return torch.nn.Linear(k, n), (np.random.default_rng(0).standard_normal((m, k), np.float32),)


def compare(runners, inputs):
    calls = {name: (lambda r=runner: seconds_of(lambda: r.forward(inputs))) for name, runner in runners.items()}
    return interleave(calls, 2000, limit_s=6)


def budget(folder):
    model = minilm_torch.load(minilm.find_model(minilm.DEFAULT_MODEL))
    inputs = minilm.tokenize(minilm.find_model(minilm.DEFAULT_MODEL), minilm.SENTENCES[0], 512)
    for database in ("empty", "warm"):
        start = time.perf_counter()
        result = shark.tune(model, inputs, budget_s=60, progress=False)
        print(f"MiniLM, {database} database: {time.perf_counter() - start:.1f} s. {result.summary}")


def suite(folder):
    """Each case of suite.json on all threads."""
    for experiment in read_suite(Path(__file__).with_name("suite.json"), "cpu"):
        if experiment.parameters["threads"] > 1:
            model, inputs, dynamic_shapes = experiment.subject()
            result = shark.tune(model, inputs, budget_s=30, dynamic_shapes=dynamic_shapes, progress=False)
            print(f"{experiment.name}: {result.summary}", flush=True)


def try_everything(workshop, backend, candidates, rounds=9):
    """Yields each batch's records."""
    for start in range(0, len(candidates), 12):
        contest, _ = workshop.contest(workshop.tasks[0], candidates[start : start + 12], rounds, 10)
        yield records(backend.measure([contest])[0], 0)


def exhaustive(folder):
    backend = Local("cpu", None, None)
    for shape in UNSEEN_SHAPES:
        model, inputs = linear(*shape)
        found = shark.tune(model, inputs, budget_s=20, progress=False).config.options
        workshop = Workshop(model, inputs, None, Compiler(backend.target), backend.device.threads)
        everything = space.candidates(workshop.tasks[0], backend.target, backend.device.threads, False)
        trials = [trial for batch in try_everything(workshop, backend, everything) for trial in batch if trial.ratio]
        # The best of many short timings is partly luck, so the leaders meet the tuner's choice at length.
        rivals = [trial.candidate for trial in sorted(trials, key=lambda trial: trial.ratio)[:8]]
        chosen = space.candidate_of(found)
        finalists = [each for each in dict.fromkeys([chosen, *rivals]) if each != space.UNTUNED]
        final = {t.candidate: t.seconds for t in next(try_everything(workshop, backend, finalists, 400))}
        behind = [final[each] / min(final.values()) - 1 for each in (chosen, space.UNTUNED)]
        print(f"{shape}: tuned {behind[0]:.1%} and untuned {behind[1]:.1%} behind the best of {len(everything)}")
    backend.close()


def memory(folder):
    def megabytes(pid):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    backend = Local("cpu", None, None)
    workshop = Workshop(*linear(64, 64, 64), None, Compiler(backend.target), backend.device.threads)
    entries = [
        {"pipeline": "CPU", "work_group_tile_sizes": [m, 16, k], "vector_tile_sizes": [1, 16, 1]}
        for m in range(1, 41)
        for k in range(1, 26)
    ]
    for number, _ in enumerate(try_everything(workshop, backend, [json.dumps([entry]) for entry in entries]), start=1):
        if number % 21 == 0:
            sizes = f"tuner {megabytes('self')} MB, worker {megabytes(backend._worker.child.pid)} MB"
            print(f"{min(number * 12, 1000)} candidates: {sizes}")
    backend.close()


def recovery(folder):
    model, inputs = linear(256, 1024, 512)
    poor = {"pipeline": "CPU", "work_group_tile_sizes": [1, 16, 8], "vector_tile_sizes": [1, 16, 1]}
    (folder / "poor.json").write_text(json.dumps({"options": [poor]}))
    shark.tune(
        model, inputs, budget_s=15, output=folder / "tuned.json", model_config_path=folder / "poor.json", progress=False
    )
    paths = {"untuned": None, "poor": folder / "poor.json", "tuned": folder / "tuned.json"}
    times = compare({name: shark.SharkRunner(model, inputs, "cpu", path) for name, path in paths.items()}, inputs)
    for name in paths:
        print(f"{name}: {statistics.median(times[name]) * 1e3:.2f} ms, {Speedup.of(times[name], times['untuned'])}")


def lavapipe(folder):
    print(shark.tune(*linear(128, 384, 384), "vulkan", budget_s=60, progress=False))


if __name__ == "__main__":
    for part in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SHARK_CACHE_DIR"] = scratch
            {each.__name__: each for each in (budget, exhaustive, memory, recovery, lavapipe, suite)}[part](
                Path(scratch)
            )
