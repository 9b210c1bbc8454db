"""Builds the device check: MiniLM with seeded weights, untuned and tuned, and with CUDA graphs on CUDA."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

import numpy as np

from shark import pipeline
from shark.bundle import torch_bert
from shark.bundle.cases import Case, Contest, Data, Seeded
from shark.bundle.files import Bundle, write_bundle
from shark.command_line import add_flag, add_runner_flags, run_command, runner_options, step, whole_number
from shark.frontends import read_model
from shark.runner import prepare
from shark.runtime.tensors import TensorSpec
from shark.verify import allowed_error


def build(options: argparse.Namespace) -> None:
    device, compiler, config = prepare(**runner_options(options), compile_only=True)
    seeds = {}
    for seed, (name, tensor) in enumerate(torch_bert.Bert(options.layers).state_dict().items()):
        centre = 1.0 if name.endswith("norm.weight") else 0.0
        seeds[name] = Seeded(TensorSpec(tuple(tensor.shape), "float32"), seed, centre - 0.08, centre + 0.08)
    arrays = {name: seeded.make() for name, seeded in seeds.items()}
    places = np.arange(options.sequence_length)[None]
    inputs = [places * 7919 % torch_bert.VOCABULARY, (places < 0.9 * places.size).astype(np.int64), places % 2]
    with step("Reading the model"):
        program = read_model(torch_bert.with_weights(options.layers, arrays), tuple(inputs), compiler)
        linalg = pipeline.lower(program, compiler)
    cases = []
    for name, chosen in {"untuned": None, **({"tuned": config} if config else {})}.items():
        planned = pipeline.plan(linalg, program, chosen, compiler.target, device.threads)
        for graphs in (False, True) if device.kind == "cuda" else (False,):
            label = name + " with CUDA graphs" * graphs
            with step(f"Compiling {label}"):
                executable = pipeline.build_without_weights(
                    planned, program, dataclasses.replace(compiler, cuda_graphs=graphs)
                )
            cases.append(Case(label, executable, allowed_error(executable.dispatches) or 1e-4))
    parameter_at = {array.ctypes.data: name for name, array in arrays.items()}
    parameters = {weight: parameter_at[array.ctypes.data] for weight, array in program.weights.items()}
    weights: dict[str, Data] = {weight: seeds[parameter] for weight, parameter in parameters.items()}
    assert program.reference
    about = {"torch_bert": {"layers": options.layers, "parameters": parameters}}
    contest = Contest(
        "MiniLM", cases, weights, [*inputs], program.reference(inputs), rounds=200, timeout_s=900, about=about
    )
    write_bundle(options.output, Bundle(device.kind, device.threads, [contest]))
    print(f"Wrote {options.output}. On the device, run: python -m shark.bundle {options.output}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_runner_flags(parser)
    add_flag(parser, "output", "-o", default="minilm.bundle", metavar="FILE")
    add_flag(parser, "layers", type=whole_number(1), default=12)
    add_flag(parser, "sequence_length", type=whole_number(1), default=512)
    options = parser.parse_args(arguments)
    return run_command(lambda: build(options))


if __name__ == "__main__":
    sys.exit(main())
