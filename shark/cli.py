"""The `shark` command."""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from shark import pipeline
from shark.annotate.config import Config
from shark.array_files import read_inputs, write_outputs
from shark.command_line import add_flag, add_runner_flags, run_command, runner_options, step
from shark.errors import InputError
from shark.files import write_atomically
from shark.frontends import frontend_of, read_model
from shark.runner import SharkRunner, prepare
from shark.runtime.dispatches import Dispatches
from shark.runtime.tensors import TensorSpec
from shark.runtime.tree import Tree
from shark.tables import Table


def compile_model(options: argparse.Namespace) -> None:
    """Compile a model, check it against its framework, and write the binary."""
    runner = _runner(options, _inputs(options), options.compile_only)
    output = options.output or Path(options.model).resolve().with_suffix(".vmfb").name
    runner.save_vmfb(output)
    if options.save_mlir:
        runner.save_mlir(options.save_mlir)
    print(f"{runner.dispatches}\n\nWrote {output}")


def run_model(options: argparse.Namespace) -> None:
    """Compile a model and run it on the inputs."""
    inputs = _inputs(options)
    runner = _runner(options, inputs)
    signature = runner.executable.signature
    if inputs is None and signature.inputs:
        raise InputError(f"Give the model's inputs ({', '.join(signature.input_names)}) as .npy or .npz files.")
    outputs = dict(zip(signature.output_names, Tree.flatten(runner.forward(inputs or ()))[1], strict=True))
    for name, array in outputs.items():
        print(f"{name}: {TensorSpec.of(array)}\n{np.array2string(array, threshold=64)}")
    if options.output:
        write_outputs(options.output, outputs)


def inspect_model(options: argparse.Namespace) -> None:
    """List a model's tunable ops, and write the current choices as a config to edit."""
    device, compiler, config = prepare(**runner_options(options), compile_only=True)
    with step("Reading the model"):
        program = read_model(options.model, _inputs(options), compiler)
        planned = pipeline.plan(pipeline.lower(program, compiler), config, compiler.target, device.threads)
    rows = []
    for shape, count in Counter(planned.matmuls).items():
        places = [str(place) for place, other in enumerate(planned.matmuls) if other == shape]
        rows.append([str(count), shape.op, shape.dimensions, ", ".join(places[:8]) + ", ..." * (count > 8)])
    print(Table(["count", "op", "shape (MxNxK)", "places in a positional config"], rows))
    print(f"\nThey run as:\n{Dispatches(row for row in planned.plan.rows.values() if row.matmuls)}")
    if options.output:
        write_atomically(options.output, Config.keyed(planned.plan.entries, compiler.target).to_json())
        print(f"\nWrote {options.output}")


def _inputs(options: argparse.Namespace) -> object:
    inputs = read_inputs([*options.files, *options.inputs])
    # An MLIR function's arguments have no names, so those of an .npz file only give an order.
    if isinstance(inputs, dict) and frontend_of(options.model) == "mlir" and "input0" not in inputs:
        return tuple(inputs.values())
    return inputs


def _runner(options: argparse.Namespace, inputs: object, compile_only: bool = False) -> SharkRunner:
    with step("Compiling"):
        return SharkRunner(
            options.model, inputs, **runner_options(options), verify=options.verify, compile_only=compile_only
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shark", description="Compile, tune and run models through IREE.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, action: Callable[[argparse.Namespace], None], output: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument("model", help="a SavedModel folder, or a .keras, .pt2 or .mlir file")
        command.add_argument("files", nargs="*", metavar="INPUT", help="x.npy, name=x.npy or all.npz")
        add_flag(
            command,
            "inputs",
            "--input",
            nargs="+",
            action="extend",
            default=[],
            metavar="INPUT",
            help="the same",
        )
        add_flag(command, "output", "-o", metavar="FILE", help=output)
        add_runner_flags(command)
        return command

    compiling = add_command("compile", compile_model, "the binary (default: the model's name, with .vmfb)")
    add_flag(
        compiling,
        "compile_only",
        action="store_true",
        help="do not run it, so the target need not be present",
    )
    add_flag(compiling, "save_mlir", metavar="FILE", help="also write the IR")
    running = add_command("run", run_model, "an .npz or .npy file for the outputs")
    for command in (compiling, running):
        add_flag(
            command,
            "no_verify",
            dest="verify",
            action="store_false",
            help="do not compare with the framework",
        )
    add_command("inspect", inspect_model, "the config to write")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return run_command(lambda: options.action(options))
