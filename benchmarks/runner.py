"""What no comparison of engines shows: memory, loading, dynamic shapes, overhead, growth, and its own accuracy.

python benchmarks/runner.py
"""

import ctypes
import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import models
import numpy as np
import torch

import shark
from shark.runtime.timing import Speedup, interleave, seconds_of
from shark.verify import relative_error


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # What the dropped model left free is not the runner's.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory(frontend, weight_bytes):
    """A second runner shows what one costs, apart from the libraries that the first one loaded."""
    runners, sizes = [], []
    for _ in range(2):
        runners.append(shark.SharkRunner(*models.minilm(frontend, 128)))
        sizes.append(resident_bytes())
    print(f"{frontend}: a runner holds {(sizes[1] - sizes[0]) / weight_bytes:.2f}x its weights")


def loading(runner):
    code = (
        "import sys; from time import perf_counter as now; start = now(); from shark import load; imported = now(); "
        "load(sys.argv[1]); print(imported - start, now() - imported)"
    )
    with tempfile.TemporaryDirectory() as folder:
        runner.save(f"{folder}/model.shark")
        outputs = [subprocess.check_output([sys.executable, "-c", code, f"{folder}/model.shark"]) for _ in range(5)]
    importing, reading = np.median([list(map(float, output.split())) for output in outputs], axis=0)
    print(f"shark.load in a new process: {reading:.2f} s, after {importing:.2f} s of imports")


def dynamic_against_static(model, dynamic):
    for tokens in (17, 128, 500):
        inputs = {name: array[:, :tokens] for name, array in models.minilm("torch", 512)[1].items()}
        runners = {"static": shark.SharkRunner(model, inputs), "dynamic": dynamic}
        assert relative_error(*(np.asarray(runner.forward(inputs)[0]) for runner in runners.values())) < 1e-5
        calls = {
            name: functools.partial(seconds_of, functools.partial(each.forward, inputs))
            for name, each in runners.items()
        }
        times = interleave(calls, 200, limit_s=8)
        print(f"{tokens} tokens: dynamic runs at {Speedup.of(times['dynamic'], times['static'])} the static speed")


@torch.no_grad()
def through_torch_compile(model, inputs):
    tensors = {name: torch.as_tensor(array) for name, array in inputs.items()}
    calls = {"eager": model}
    for name, options in (("default", {}), ("freezing", {"freezing": True})):
        calls[name] = torch.compile(model, backend="shark", options=options)
        assert relative_error(calls[name](**tensors)[0].numpy(), model(**tensors)[0].numpy()) < 1e-5

    def turn(call):
        call(**tensors)  # The last engine's workers go to sleep meanwhile.
        return seconds_of(lambda: call(**tensors))

    times = interleave({name: functools.partial(turn, call) for name, call in calls.items()}, 15)
    print("torch.compile:", ", ".join(f"{name} {np.median(each) * 1e3:.1f} ms" for name, each in times.items()))


def overhead():
    tensor = torch.ones(1, 4)
    runner, arrays = shark.SharkRunner(torch.nn.Linear(4, 4), (tensor,)), (tensor.numpy(),)
    for name, call in (("forward", lambda: runner.forward(arrays)), ("runner(tensor)", lambda: runner(tensor))):
        print(f"A trivial model through {name}: {np.median(timeit.repeat(call, number=1000, repeat=15)) * 1e3:.1f} us")


def growth():
    for layers, batch in ((2, 2), (20, 2), (2, 20)):
        layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
        model, inputs = torch.nn.TransformerEncoder(layer, layers).eval(), (models.noise(batch, 128, 256),)
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SHARK_CACHE_DIR=cache):
            start = time.perf_counter()
            runner = shark.SharkRunner(model, inputs, verify=False)
            building = time.perf_counter() - start
            runner.save(f"{cache}/model.shark")
            (row,) = shark.compare(f"{cache}/model.shark", inputs, engines=["untuned"], rounds=5).rows
        print(
            f"{layers} layers at batch {batch}: built in {building:.1f} s, "
            f"runs in {row.median_s * 1e3:.1f} ms and {row.peak_bytes / 2**20:.0f} MB"
        )


def agreement(model, inputs):
    """The comparison's own accuracy."""
    first, second = shark.compare(model, inputs, engines=["untuned", "untuned"], threads=1).rows
    runner = shark.SharkRunner(model, inputs, threads=1)
    plain = timeit.timeit(lambda: runner.forward(inputs), number=50) / 50
    print(f"compare: {first.median_s * 1e3:.1f} ms, timeit: {plain * 1e3:.1f} ms, against itself: {second.speedup}")


if __name__ == "__main__":
    model, inputs = models.minilm("torch", 128)
    for frontend in ("torch", "tf"):
        memory(frontend, sum(parameter.nbytes for parameter in model.parameters()))
    dynamic = shark.SharkRunner(model, inputs, dynamic_shapes={name: {0: "batch", 1: "seq"} for name in inputs})
    loading(dynamic)
    dynamic_against_static(model, dynamic)
    agreement(model, inputs)
    through_torch_compile(model, inputs)
    overhead()
    growth()
