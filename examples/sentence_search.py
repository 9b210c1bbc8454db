"""A job from start to finish: embed sentences of mixed length for search, and serve the model from another process.

python examples/sentence_search.py build model.shark    # dynamic shapes, a tolerance and tuning
python examples/sentence_search.py serve model.shark    # needs neither PyTorch nor the compiler
python examples/sentence_search.py rivals model.shark   # the same job in sentence-transformers and OpenVINO
"""

import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shark

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS, BATCH, TOLERANCE = 256, 16, 2e-3
CORES = len(os.sched_getaffinity(0))
QUERY = "How do I make sure that a file is closed when an error happens?"


def sentences():
    """Python's language reference."""
    found = re.split(r"(?<=[.?!])\s+(?=[A-Z])|\n\n", "\n\n".join(topics.values()))
    return list(dict.fromkeys(" ".join(each.split()) for each in found if len(each.split()) > 3))[:3000]


def batches(texts):
    """Texts of like length go together, so that there is little padding. Also returns the order."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.no_padding()
    tokens = [each.ids for each in tokenizer.encode_batch(texts)]
    order = np.argsort([-len(ids) for ids in tokens])
    padded = []
    for start in range(0, len(order), BATCH):
        group = [tokens[place] for place in order[start : start + BATCH]]
        ids = np.array([each + [0] * (len(group[0]) - len(each)) for each in group])
        padded.append({"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)})
    return padded, order


def embed(texts, new_worker):
    """Each thread has a worker of its own, which maps a batch to its tokens' vectors."""
    (padded, order), own = batches(texts), threading.local()

    def pooled(batch):
        own.worker = getattr(own, "worker", None) or new_worker()
        total = np.einsum("bsd,bs->bd", own.worker(batch), batch["attention_mask"].astype(np.float32))
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    with ThreadPoolExecutor(CORES) as pool:
        return np.concatenate(list(pool.map(pooled, padded)))[np.argsort(order)]


def shark_worker(path):
    runner = shark.load(path, threads=1)
    return lambda batch: runner.forward(batch)["last_hidden_state"]


def build(path):
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False).eval()
    padded, _ = batches(sentences())
    samples = [{name: ids[:4] for name, ids in batch.items()} for batch in padded[:: len(padded) // 12]]
    example = padded[len(padded) // 4]
    options = {"threads": 1, "dynamic_shapes": {name: {0: "batch", 1: "seq"} for name in example}}
    with tempfile.TemporaryDirectory() as folder:
        config = f"{folder}/config.json"
        shark.tune(
            model, example, budget_s=30, output=config, tolerance=TOLERANCE, calibration_inputs=samples, **options
        )
        shark.SharkRunner(model, example, model_config_path=config, **options).save(path)


def serve(path):
    texts, start = sentences(), time.perf_counter()
    vectors = embed([QUERY, *texts], lambda: shark_worker(path))
    print(f"Embedded {len(texts)} sentences in {time.perf_counter() - start:.1f} s.\n{QUERY}")
    for place in np.argsort(-vectors[1:] @ vectors[0])[:3]:
        print(f"  {texts[place][:150]}")


def rivals(path):
    """Needs the `figures` extra. Each time covers tokenizing and pooling, and for shark loading too."""
    sys.modules["openvino_telemetry"] = None
    import openvino
    import torch
    from sentence_transformers import SentenceTransformer

    texts, reference = sentences(), SentenceTransformer(MODEL, device="cpu")
    example = {name: torch.as_tensor(ids) for name, ids in batches(texts)[0][-1].items()}
    converted = openvino.convert_model(reference[0].auto_model, example_input=example)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": CORES}
    compiled = openvino.Core().compile_model(converted, "CPU", settings)

    def openvino_worker():
        request = compiled.create_infer_request()

        def run(batch):
            request.start_async(batch)
            request.wait()
            return request.get_output_tensor(0).data

        return run

    jobs = {
        "sentence-transformers": lambda: reference.encode(texts, batch_size=BATCH),
        "OpenVINO": lambda: embed(texts, openvino_worker),
        "shark": lambda: embed(texts, lambda: shark_worker(path)),
    }
    seconds, vectors = {name: [] for name in jobs}, {}
    for name in [*jobs] * 3:
        start = time.perf_counter()
        vectors[name] = jobs[name]()
        seconds[name].append(time.perf_counter() - start)
    nearest = {name: (each @ each.T - np.eye(len(each))).argmax(1) for name, each in vectors.items()}
    for name in jobs:
        error = np.linalg.norm(vectors[name] - vectors["sentence-transformers"], axis=1).max()
        same = (nearest[name] == nearest["sentence-transformers"]).sum()
        print(f"{name}: {np.median(seconds[name]):.1f} s, worst error {error:.1e}, {same} same nearest neighbours")


if __name__ == "__main__":
    {"build": build, "serve": serve, "rivals": rivals}[sys.argv[1]](sys.argv[2])
