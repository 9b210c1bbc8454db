"""MiniLM-L12 in f32 through `runner.forward`, against OpenVINO, in interleaved rounds.

python benchmarks/minilm.py [--model_config_path FILE] [--tokens 128 512] [--threads 1 2]
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import shark
from shark.examples.shark_inference import minilm, minilm_tf, minilm_torch
from shark.tables import Table
from shark.verify import relative_error

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TRANSFORMERS_VERBOSITY="error")
warnings.simplefilter("ignore")
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.

LOADERS = {"PyTorch": minilm_torch.load, "TensorFlow": minilm_tf.load}
engine = None  # Each engine has a process of its own.


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def convert(frontend, folder, inputs, path):
    """Saves OpenVINO's form of the model, with the static shapes that it runs fastest."""
    import openvino

    model = LOADERS[frontend](folder)
    if frontend == "PyTorch":
        tensors = {name: sys.modules["torch"].from_numpy(array) for name, array in inputs.items()}
        converted = openvino.convert_model(model, example_input=tensors, input=[a.shape for a in inputs.values()])
        expected = model(**tensors).last_hidden_state.detach()
    else:
        converted = openvino.convert_model(model.forward.get_concrete_function(**inputs))
        expected = model.forward(**inputs)["last_hidden_state"]
    openvino.save_model(converted, path, compress_to_fp16=False)
    return np.asarray(expected)


def start_openvino(path, inputs, threads):
    global engine
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def engine():
        return request.infer(list(inputs.values()), share_inputs=True, share_outputs=True)[0]

    return engine(), "", ""


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def start_shark(frontend, folder, inputs, threads, config):
    global engine
    model = LOADERS[frontend](folder)
    start = time.perf_counter()
    runner = shark.SharkRunner(model, inputs, "cpu", config, threads=threads)
    seconds = time.perf_counter() - start
    del model
    # A second runner shows what one costs, apart from the libraries that the first one loaded.
    before = resident_bytes()
    runner = [runner, shark.SharkRunner(LOADERS[frontend](folder), inputs, "cpu", config, threads=threads)]
    held = (resident_bytes() - before) / (folder / "model.safetensors").stat().st_size

    def engine():
        return runner[1].forward(inputs)["last_hidden_state"]

    return engine(), f"{seconds:.1f}", f"{held:.2f}"


def milliseconds():
    time.sleep(0.03)  # The last engine's spinning workers go to sleep.
    engine()
    start = time.perf_counter()
    for _ in range(3):
        engine()
    return (time.perf_counter() - start) / 3 * 1e3


def compare(starts, expected, rounds):
    workers = {name: process() for name in starts}
    facts = {name: workers[name].submit(*start).result() for name, start in starts.items()}
    times = {name: [] for name in starts}
    for _ in range(rounds):
        for name, worker in workers.items():
            times[name].append(worker.submit(milliseconds).result())
    peer = min((times[name] for name in times if name[0] == "OpenVINO"), key=statistics.median)
    for name, (output, *build) in facts.items():
        workers[name].shutdown()
        ratio = statistics.median(theirs / ours for theirs, ours in zip(peer, times[name], strict=True))
        error = relative_error(output, expected[name[1]])
        yield [*name, f"{statistics.median(times[name]):.1f}", f"{ratio:.3f}", f"{error:.1e}", *build]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_config_path")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    folder, rows = minilm.find_model(minilm.DEFAULT_MODEL), []
    for tokens in options.tokens:
        inputs = minilm.tokenize(folder, " ".join(minilm.SENTENCES * 20), tokens)
        with tempfile.TemporaryDirectory() as scratch:
            paths = {frontend: f"{scratch}/{frontend}.xml" for frontend in LOADERS}
            expected = {f: process().submit(convert, f, folder, inputs, path).result() for f, path in paths.items()}
            for threads in options.threads:
                starts = {("OpenVINO", f): (start_openvino, path, inputs, threads) for f, path in paths.items()}
                for f in LOADERS:
                    starts["shark", f] = (start_shark, f, folder, inputs, threads, options.model_config_path)
                rows += [[str(tokens), str(threads), *row] for row in compare(starts, expected, options.rounds)]
    print(
        Table(
            ["tokens", "threads", "engine", "from", "ms", "x best OpenVINO", "error", "build s", "x weights"],
            rows,
        )
    )


if __name__ == "__main__":
    main()
