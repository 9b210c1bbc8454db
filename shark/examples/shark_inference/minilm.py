"""Embedding sentences with MiniLM: all that is the same for TensorFlow and PyTorch."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import shark
from shark.command_line import (
    add_flag,
    add_runner_flags,
    add_tuning_flags,
    run_command,
    runner_options,
    step,
    whole_number,
)
from shark.errors import ModelError, SharkError
from shark.runner import prepare
from shark.runtime.dispatches import Dispatches
from shark.runtime.tensors import Array
from shark.runtime.timing import seconds_of
from shark.tables import Table

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L12-v2"
SENTENCES = [
    "A shark swims slowly along the reef.",
    "A large fish is cruising past the corals.",
    "The compiler turns a model into machine code.",
    "Programs are translated into instructions for the processor.",
]
_FILES = ("config.json", "tokenizer.json", "model.safetensors")


def find_model(name: str) -> Path:
    """The folder that holds the model: `name` itself, or a download from the Hugging Face hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        try:
            (folder,) = {Path(hf_hub_download(name, file)).parent for file in _FILES}
        except Exception as error:  # The hub's errors have no common base.
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(f"{name} is not a folder, and cannot be downloaded: {reason}\nCheck --model.") from error
    if missing := [file for file in _FILES if not (folder / file).exists()]:
        raise ModelError(
            f"{folder} has no {' or '.join(missing)}. Save the model and its tokenizer with save_pretrained."
        )
    return folder


def tokenize(folder: Path, sentence: str, length: int) -> dict[str, Array]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    tokens = tokenizer.encode(sentence)
    fields = {
        "input_ids": tokens.ids,
        "attention_mask": tokens.attention_mask,
        "token_type_ids": tokens.type_ids,
    }
    return {name: np.array([values], np.int64) for name, values in fields.items()}


def main(load: Callable[[Path], Any], extra: str, description: str | None, arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    add_runner_flags(parser)
    add_flag(parser, "model", default=DEFAULT_MODEL, help=f"a hub name or a folder (default: {DEFAULT_MODEL})")
    add_flag(parser, "sequence_length", type=whole_number(2), default=512, help="tokens (default: 512)")
    add_flag(parser, "save_mlir", nargs="?", const="minilm.mlir", metavar="FILE", help="write the IR")
    add_flag(parser, "save_vmfb", nargs="?", const="minilm.vmfb", metavar="FILE", help="write the binary and weights")
    add_flag(parser, "num_warmup_iterations", type=whole_number(0), default=2, help="untimed calls (default: 2)")
    add_flag(parser, "num_iterations", type=whole_number(1), default=10, help="timed calls (default: 10)")
    add_flag(
        parser, "compile_only", action="store_true", help="build without running, for a --target that may be absent"
    )
    add_flag(
        parser, "tune", nargs="?", const="minilm_config.json", metavar="FILE", help="tune first, and write this config"
    )
    add_tuning_flags(parser)
    add_flag(parser, "benchmark", action="store_true", help="also compare with the framework and other runtimes")
    options = parser.parse_args(arguments)
    return run_command(lambda: _run(load, extra, options))


def _run(load: Callable[[Path], Any], extra: str, options: argparse.Namespace) -> None:
    settings = runner_options(options)
    prepare(**settings, compile_only=options.compile_only)  # A bad device or config should not wait for the model.
    with step(f"Loading {options.model}"), _needing(extra):
        folder = find_model(options.model)
        limit = json.loads((folder / "config.json").read_bytes()).get("max_position_embeddings")
        if limit and options.sequence_length > limit:
            raise SharkError(f"This model takes at most {limit} tokens. Lower --sequence_length.")
        batches = [tokenize(folder, sentence, options.sequence_length) for sentence in SENTENCES]
        model = load(folder)
    if options.tune:
        tuning = {"budget_s": options.budget_s, "output": options.tune, "tensor_cores": options.tensor_cores}
        shark.tune(model, batches[0], **tuning, **settings)
        settings["model_config_path"] = options.tune
    with step("Compiling" if options.compile_only else "Compiling, and checking against the framework"):
        runner = shark.SharkRunner(model, batches[0], **settings, compile_only=options.compile_only)
    if options.save_mlir:
        runner.save_mlir(options.save_mlir)
    if options.save_vmfb:
        runner.save_vmfb(options.save_vmfb)
    print(f"\n{runner.dispatches}\n\n{_config_summary(runner.dispatches, settings['model_config_path'])}\n")
    if options.compile_only:
        return
    with step("Running"):
        embeddings = np.stack([_embed(runner, batch) for batch in batches])
        calls = options.num_warmup_iterations + options.num_iterations
        times = [seconds_of(lambda: runner.forward(batches[0])) * 1e3 for _ in range(calls)][-options.num_iterations :]
    similarities = embeddings @ embeddings.T
    rows = [[f"{i + 1}. {text}", *(f"{x:5.2f}" for x in similarities[i])] for i, text in enumerate(SENTENCES)]
    print(Table(["Cosine similarity", *(f"{i + 1:5}" for i in range(len(SENTENCES)))], rows))
    print(f"\nRelative error against the framework: {runner.relative_error:.1e}")
    print(
        f"Latency at {options.sequence_length} tokens: {statistics.median(times):.2f} ms "
        f"(median of {len(times)}, fastest {min(times):.2f})"
    )
    if options.benchmark:
        with step("Comparing"):
            result = shark.compare(model, batches[0], **{key: settings[key] for key in settings if key != "repro_dir"})
        print(f"\n{result}")


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SharkError(
            f"This example needs {error.name}. Install shark's extras `{extra}` and `examples`."
        ) from error


def _embed(runner: Any, batch: dict[str, Array]) -> Array:
    """The mean of the real tokens' vectors, at unit length."""
    total = runner.forward(batch)["last_hidden_state"][batch["attention_mask"] == 1].sum(0)
    embedding: Array = total / np.linalg.norm(total)
    return embedding


def _config_summary(dispatches: Dispatches, path: str | None) -> str:
    total = sum(row.matmuls for row in dispatches)
    tuned = sum(row.matmuls for row in dispatches if row.entries)
    return (
        f"The config {path} applied to {tuned} of {total} matmuls."
        if path
        else f"No config: {total} matmuls are untuned."
    )
