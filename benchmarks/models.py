"""The models of suite.json."""

from shark.examples.shark_inference import minilm as example
from shark.examples.shark_inference import minilm_tf, minilm_torch


def minilm(frontend, tokens):
    folder = example.find_model(example.DEFAULT_MODEL)
    model = {"torch": minilm_torch, "tf": minilm_tf}[frontend].load(folder)
    return model, example.tokenize(folder, " ".join(example.SENTENCES * 20), tokens)
