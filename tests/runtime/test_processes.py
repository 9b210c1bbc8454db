"""Threads, forks, exits and memory. Those that could take the process down run in one of their own."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close, normal

import shark

PRELUDE = """
import gc, os, sys, threading, time, numpy as np, shark
path = sys.argv[1]
runner, x = shark.load(path, threads=2), np.ones((64, 256), np.float32)
expected = runner(x)

def growth(work, warm_up, count):
    def resident():
        gc.collect()
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    for i in range(warm_up): work(i)
    before = resident()
    for i in range(count): work(i)
    return resident() - before
"""


@pytest.fixture(scope="module")
def model():
    return torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256))


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.shark"
    shark.SharkRunner(model, (normal(64, 256),), dynamic_shapes=({0: "rows"},)).save(path)
    return path


def run(path, code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")


def test_eight_threads_on_runners_with_different_thread_counts(model, path):
    runners = [shark.load(path, threads=threads) for threads in (1, 2)]
    inputs = [normal(1 + i % 50, 256, seed=i) for i in range(400)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda i: runners[i % 2](inputs[i]), range(len(inputs))))
    assert_close(outputs, [model(torch.as_tensor(x)).detach() for x in inputs])


def test_fork_after_use(path):
    run(
        path,
        """
        if (child := os.fork()) == 0:
            same = (runner(x) == expected).all() and (shark.load(path, threads=2)(x) == expected).all()
            del runner
            sys.exit(0 if same else 1)
        assert os.waitpid(child, 0)[1] == 0 and (runner(x) == expected).all()
        """,
    )


@pytest.mark.parametrize("delay", [0.01, 0.05, 0.1])
def test_exit_during_a_call(path, delay):
    run(
        path,
        f"""
        def serve():
            while True: runner(np.ones((2000, 256), np.float32))
        for _ in range(3): threading.Thread(target=serve, daemon=True).start()
        time.sleep({delay})
        """,
    )


@pytest.mark.parametrize(
    "work",
    [
        "lambda i, alone=shark.load(path, threads=1): (alone if i % 10 else runner)(x[:1]), 1000, 100_000",
        "lambda i: runner(np.ones((1000 - i * 7 % 1000, 256), np.float32)), 150, 1000",
        "lambda i: shark.load(path, threads=2)(x), 10, 200",
    ],
    ids=["calls", "shapes", "runners"],
)
def test_memory_is_flat(path, work):
    run(path, f"megabytes = growth({work}); assert megabytes < 10, megabytes")
