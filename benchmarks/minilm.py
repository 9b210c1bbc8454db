"""MiniLM-L12 in f32 through `runner.forward`, against OpenVINO, in interleaved rounds.

    python benchmarks/minilm.py [--model_config_path FILE] [--tokens 128 512] [--threads 1 2]
"""

import argparse
import functools
import statistics
import sys
import time

import numpy as np

import shark
from shark.examples.shark_inference import minilm, minilm_tf, minilm_torch
from shark.tables import Table
from shark.verify import relative_error

sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub that sends nothing.


def openvino_engine(converted, inputs, threads):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(converted, "CPU", settings).create_infer_request()
    return lambda: request.infer(list(inputs.values()), share_inputs=True, share_outputs=True)[0]


def convert(models, inputs):
    """OpenVINO's form of each model, with static shapes, which it runs fastest."""
    import openvino
    import tensorflow as tf
    import torch

    shapes = [array.shape for array in inputs.values()]
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    function = models["TensorFlow"].forward.get_concrete_function(*map(tf.constant, inputs.values()))
    return {
        "PyTorch": openvino.convert_model(models["PyTorch"], example_input=tensors, input=shapes),
        "TensorFlow": openvino.convert_model(function),
    }


def interleave(engines, rounds):
    """Each round's mean of three calls, in milliseconds. The pause lets spinning workers go to sleep."""
    times = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.02)
            engine()
            start = time.perf_counter()
            for _ in range(3):
                engine()
            times[name].append((time.perf_counter() - start) / 3 * 1e3)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_config_path")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    folder = minilm.find_model(minilm.DEFAULT_MODEL)
    models = {"PyTorch": minilm_torch.load(folder), "TensorFlow": minilm_tf.load(folder)}
    rows = []
    for tokens in options.tokens:
        inputs = minilm.tokenize(folder, " ".join(minilm.SENTENCES * 20), tokens)
        expected = np.asarray(models["TensorFlow"].forward(**inputs)["last_hidden_state"])
        converted = convert(models, inputs)
        for threads in options.threads:
            engines, builds = {}, {}
            for frontend, model in models.items():
                start = time.perf_counter()
                runner = shark.SharkRunner(model, inputs, "cpu", options.model_config_path, threads=threads)
                builds[f"shark, {frontend}"] = f"{time.perf_counter() - start:.1f}"
                engines[f"shark, {frontend}"] = functools.partial(
                    lambda runner, inputs: runner.forward(inputs)["last_hidden_state"], runner, inputs
                )
                engines[f"OpenVINO, {frontend}"] = openvino_engine(converted[frontend], inputs, threads)
            times = interleave(engines, options.rounds)
            peer = min((times[name] for name in times if name.startswith("OpenVINO")), key=statistics.median)
            for name in sorted(engines):
                ratio = statistics.median(theirs / ours for theirs, ours in zip(peer, times[name], strict=True))
                figures = f"{statistics.median(times[name]):.1f}", f"{ratio:.3f}"
                error = f"{relative_error(engines[name](), expected):.1e}"
                rows.append([str(tokens), str(threads), name, *figures, error, builds.get(name, "")])
    print(Table(["tokens", "threads", "engine", "ms", "x best OpenVINO", "error", "build s"], rows))


if __name__ == "__main__":
    main()
