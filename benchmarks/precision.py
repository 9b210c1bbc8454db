"""`tolerance` against the peers' number formats, on one thread. It needs the `figures` extra.

python benchmarks/precision.py choose CASE...   # writes a config for each tolerance, and checks it in use
python benchmarks/precision.py compare CASE...  # times those configs and the peers, on an unseen input
python benchmarks/precision.py chart CASE
"""

import re
import sys
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import models
import numpy as np
import torch
import transformers

import shark
from shark.bench.results import Comparison
from shark.runtime.tree import Tree
from shark.verify import relative_error

RESULTS = Path("results/precision")
TOLERANCES = (4e-2, 1e-2, 2e-3)
PEERS = ["OpenVINO", "OpenVINO bf16", "OpenVINO int8", "ONNX Runtime int8"]
CALIBRATION, UNSEEN = 12, 24
MINILM = models.example.DEFAULT_MODEL


def texts(name, tokens):
    """Passages of Python's language reference that do not overlap."""
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n") if part[:1].isalpha())
    words, size = re.sub(r'["*]', "", " ".join(paragraphs)).split(), 512
    passages = [" ".join(words[start : start + size]) for start in range(0, len(words) - size, size)]
    tokenizer, order = (
        transformers.AutoTokenizer.from_pretrained(name),
        np.random.default_rng(0).permutation(len(passages)),
    )
    samples = [dict(tokenizer(passages[i], truncation=True, max_length=tokens, return_tensors="np")) for i in order]
    return transformers.AutoModel.from_pretrained(name).eval(), samples[:CALIBRATION], samples[CALIBRATION:][:UNSEEN]


def photographs(name):
    """Crops of scikit-image's pictures. The unseen ones are of other pictures."""
    from skimage import color, data, transform

    random = np.random.default_rng(0)

    def crop(picture):
        image = getattr(data, picture)()
        image = color.gray2rgb(image) if image.ndim == 2 else image
        side = int(min(image.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(size - side + 1) for size in image.shape[:2])
        pixels = transform.resize(image[top : top + side, left : left + side], (224, 224))
        return (((pixels - 0.45) / 0.25).transpose(2, 0, 1)[None].astype(np.float32),)

    seen, unseen = ["astronaut", "coffee", "brick", "coins"], ["chelsea", "rocket", "camera", "clock", "grass", "moon"]
    return models.classifier(name)[0], [*map(crop, seen * 3)], [*map(crop, unseen * 4)]


CASES = {
    "minilm-128": lambda: texts(MINILM, 128),
    "minilm-512": lambda: texts(MINILM, 512),
    "bert-base": lambda: texts("google-bert/bert-base-uncased", 128),
    "vit-base": lambda: photographs("google/vit-base-patch16-224"),
    "resnet-50": lambda: photographs("microsoft/resnet-50"),
}


def decisions(outputs):
    """Each text's nearest neighbour by its mean vector, or each picture's class."""
    first = np.concatenate([each[0] for each in outputs])
    if first.ndim == 2:
        return first.argmax(1)
    vectors = first.mean(1) / np.linalg.norm(first.mean(1), axis=1, keepdims=True)
    return (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)


def choose(case):
    model, samples, unseen = CASES[case]()

    def framework(inputs):
        if isinstance(inputs, dict):
            return model(**{name: torch.as_tensor(ids) for name, ids in inputs.items()})
        return model(*map(torch.as_tensor, inputs))

    with torch.no_grad():
        expected = [[leaf.numpy() for leaf in Tree.flatten(framework(inputs))[1]] for inputs in unseen]
    for tolerance in TOLERANCES:
        start = time.perf_counter()
        runner = shark.SharkRunner(model, samples[0], threads=1, tolerance=tolerance, calibration_inputs=samples)
        seconds = time.perf_counter() - start
        runner.save_config(RESULTS / f"{case}-{tolerance}.json")
        actual = [Tree.flatten(runner.forward(inputs))[1] for inputs in unseen]
        worst = max(max(map(relative_error, ours, theirs)) for ours, theirs in zip(actual, expected, strict=True))
        formats = Counter(row.precision or "f32" for row in runner.dispatches if row.matmuls)
        print(
            f"{case} at {tolerance}: {seconds:.0f} s, {dict(formats)}, worst unseen error {worst:.1e}, "
            f"{(decisions(actual) == decisions(expected)).sum()} of {len(unseen)} decisions the same, "
            f"weights {runner.executable.weights.memory.nbytes / 2**20:.0f} MB",
            flush=True,
        )


def compare(case):
    model, samples, unseen = CASES[case]()
    configs = {f"shark {tolerance}": RESULTS / f"{case}-{tolerance}.json" for tolerance in TOLERANCES}
    engines = [*PEERS, "untuned", "tuned"]
    result = shark.compare(
        model, unseen[0], "cpu", configs, threads=1, calibration_inputs=samples, engines=engines, rounds=9
    )
    result.save(RESULTS / f"{case}.json")
    print(f"{case}\n{result.table()}")
    for label, tolerance in zip(configs, TOLERANCES, strict=True):
        within = [row for row in result.rows if row.engine in PEERS and row.median_s and row.error <= tolerance]
        best = min(within, key=lambda row: row.median_s).engine
        print(f"{label}: {result.speedup(label, over=best)} {best}", flush=True)


def chart(case):
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": case}
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    rows = [row for row in Comparison.load(RESULTS / f"{case}.json").rows if row.median_s]
    # A CPU without bf16 runs that setting in f32.
    rows = [row for row in rows if row.engine != "OpenVINO bf16" or row.error > 1e-4]
    for place, row in enumerate(sorted(rows, key=lambda row: (row.error, row.median_s))):
        point, is_peer = (row.error, row.median_s * 1e3), row.engine in PEERS
        label = {"untuned": "shark f32", "OpenVINO": "OpenVINO f32"}.get(row.engine, row.engine)
        axes.scatter(*point, color="#777" if is_peer else "#1f77b4", marker="s" if is_peer else "o")
        axes.annotate(
            label, point, xytext=(0, -14 if place % 2 else 7), textcoords="offset points", ha="center", size=9
        )
    axes.set(xscale="log", xlabel="Relative error", ylabel="Milliseconds", title=f"{case}, one thread: lower is faster")
    axes.margins(0.12, 0.15)
    axes.set_ylim(bottom=0)
    figure.savefig("docs/latency_against_error.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        {"choose": choose, "compare": compare, "chart": chart}[sys.argv[1]](name)
