"""The `shark` command."""

import argparse
import ast
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shark import inspection, pipeline
from shark.annotate.config import Config
from shark.annotate.reading import read_config
from shark.array_files import read_inputs, write_outputs
from shark.bench import command as bench_command
from shark.command_line import (
    add_flag,
    add_runner_flags,
    add_tolerance_flag,
    add_tuning_flags,
    run_command,
    runner_options,
    step,
    whole_number,
)
from shark.errors import InputError, SharkError
from shark.files import check_writable, write_atomically
from shark.frontends import MODEL_FILES, frontend_of, read_model
from shark.runner import SharkRunner, prepare, saved_config
from shark.runtime.compiled_model import load
from shark.runtime.saved import SUFFIX
from shark.runtime.tensors import TensorSpec
from shark.runtime.tree import Tree
from shark.tuning import offline
from shark.tuning.trials import Workshop
from shark.tuning.tuner import tune


def compile_model(options: argparse.Namespace) -> None:
    """Compile a model, check it against its framework, and save it."""
    output = options.output or Path(options.model).resolve().with_suffix(SUFFIX).name
    check_writable(output)
    runner = _runner(options, _inputs(options), options.compile_only)
    runner.save_vmfb(output) if output.lower().endswith(".vmfb") else runner.save(output)
    if options.save_mlir:
        runner.save_mlir(options.save_mlir)
    print(f"{runner.dispatches}\n\nWrote {output}")


def run_model(options: argparse.Namespace) -> None:
    """Run a model on the inputs, compiling it first unless it is a saved one."""
    inputs = _inputs(options)
    if frontend_of(options.model) == "saved" and not (
        options.model_config_path or options.target or options.cuda_graphs or options.tolerance
    ):
        runner = load(options.model, options.device, threads=options.threads)
    else:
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
    """List a model's tunable ops, and write the current choices as a keyed config to edit."""
    config = read_config(options.model_config_path) if options.model_config_path else None
    if options.model:
        config = _inspect_ops(options, config)
    elif config is None or any(entry.match is None for entry in config.options):
        raise SharkError("Give the model too. Only a config whose entries name their shapes can be read alone.")
    elif not options.output:
        print(config.to_json())
    if options.output and config:
        write_atomically(options.output, config.to_json())
        print(f"\nWrote {options.output}")


def _inspect_ops(options: argparse.Namespace, config: Config | None) -> Config:
    if options.device is None and config and (gpu := inspection.device_for(config)):
        options.device, options.target = gpu[0], options.target or gpu[1]
    device, compiler, config = prepare(**runner_options(options), compile_only=True)
    with step("Reading the model"):
        program = read_model(options.model, _inputs(options), compiler, options.dynamic_shapes)
        config = config or saved_config(program, compiler.target)
        planned = pipeline.plan(pipeline.lower(program, compiler), program, config, compiler.target, device.threads)
    print(inspection.describe_ops(planned))
    if device.kind != "cpu" and not config:
        print("IREE chooses these settings itself, so the config has legal ones to start from.")
    return inspection.editable_config(planned, config, compiler.target)


def tune_model(options: argparse.Namespace) -> None:
    """Search for the config that runs a model fastest."""
    output = options.output or "config.json"
    if not (options.bundle or options.timings):
        tune(
            options.model,
            _inputs(options),
            budget_s=options.budget_s,
            output=output,
            tensor_cores=options.tensor_cores,
            dynamic_shapes=options.dynamic_shapes,
            ray=options.ray,
            **_precision_options(options),
            **runner_options(options),
        )
        print(f"Wrote {output}")
        return
    if options.tolerance is not None:
        raise SharkError("--tolerance needs the device at hand. With a bundle, use --tensor_cores.")
    if options.model_config_path or options.ray:
        raise SharkError("Tuning through a bundle takes neither --model_config_path nor --ray. Leave it out.")
    device, compiler, _ = prepare(**runner_options(options), compile_only=True)
    with step("Compiling for the device"):
        workshop = Workshop(options.model, _inputs(options), options.dynamic_shapes, compiler, device.threads)
        result = None
        if options.timings:
            result = offline.take_timings(workshop, options.timings, options.tensor_cores, options.bundle)
        else:
            offline.write_candidates(workshop, device.threads, options.candidates, options.tensor_cores, options.bundle)
    if result:
        write_atomically(output, result.config.to_json())
        print(f"{result}\nWrote {output}")
    else:
        print(f"Wrote {options.bundle}. On the device, run: python -m shark.bundle {options.bundle} -o timings.json")
        print("Then repeat this command with --timings timings.json")


def bench_model(options: argparse.Namespace) -> None:
    """Compare a model across engines, profile it, or run a suite."""
    bench_command.bench(options, _inputs(options) if options.model else None)


def _precision_options(options: argparse.Namespace) -> dict[str, Any]:
    samples = [_inputs(options, [file]) for file in options.calibration_inputs]
    return {"tolerance": options.tolerance, "calibration_inputs": samples or None}


def _inputs(options: argparse.Namespace, files: Sequence[str] = ()) -> object:
    inputs = read_inputs(files or [*options.files, *options.inputs])
    # An MLIR function's arguments have no names, so those of an .npz file only give an order.
    if isinstance(inputs, dict) and frontend_of(options.model) == "mlir" and "input0" not in inputs:
        return tuple(inputs.values())
    return inputs


def _runner(options: argparse.Namespace, inputs: object, compile_only: bool = False) -> SharkRunner:
    with step("Compiling"):
        return SharkRunner(
            options.model,
            inputs,
            **runner_options(options),
            **_precision_options(options),
            dynamic_shapes=options.dynamic_shapes,
            verify=options.verify,
            compile_only=compile_only,
            cuda_graphs=options.cuda_graphs,
        )


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        raise argparse.ArgumentTypeError("write it as in Python, such as \"[{0: 'batch', 1: 'seq'}, None]\"") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shark", description="Compile, tune and run models through IREE.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, action: Callable[[argparse.Namespace], None], output: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument("model", nargs="?" if name in ("inspect", "bench") else None, help=MODEL_FILES)
        command.add_argument("files", nargs="*", metavar="INPUT", help="x.npy, name=x.npy or all.npz")
        add_flag(command, "inputs", "--input", nargs="+", action="extend", default=[], metavar="INPUT", help="the same")
        add_flag(command, "output", "-o", metavar="FILE", help=output)
        add_flag(command, "dynamic_shapes", type=_literal, metavar="AXES", help="""such as "[{0: 'batch'}]\"""")
        add_runner_flags(command)
        return command

    compiling = add_command(
        "compile", compile_model, "a .shark file (default: the model's name), or a .vmfb for IREE's tools"
    )
    add_flag(compiling, "compile_only", action="store_true", help="do not run it, so the target need not be present")
    add_flag(compiling, "save_mlir", metavar="FILE", help="also write the IR")
    running = add_command("run", run_model, "an .npz or .npy file for the outputs")
    for command in (compiling, running):
        add_flag(command, "cuda_graphs", action="store_true", help="launch a call's kernels as one CUDA graph")
        add_flag(command, "no_verify", dest="verify", action="store_false", help="do not compare with the framework")
    add_command("inspect", inspect_model, "the config to write")
    tuning = add_command("tune", tune_model, "the config to write (default: config.json)")
    add_tuning_flags(tuning)
    for command in (compiling, running, tuning):
        add_tolerance_flag(command)
        add_flag(
            command,
            "calibration_inputs",
            nargs="+",
            default=[],
            metavar="FILE",
            help="one .npz or .npy for each sample",
        )
    add_flag(tuning, "ray", metavar="ADDRESS", help="run the trials on this Ray cluster")
    add_flag(tuning, "bundle", metavar="FILE", help="write the trials here, for a device that has only the runtime")
    add_flag(tuning, "timings", metavar="FILE", help="what running that bundle wrote")
    add_flag(
        tuning, "candidates", type=whole_number(1), default=40, help="in a bundle, for each dispatch (default: 40)"
    )
    bench_command.add_flags(add_command("bench", bench_model, "a .json, .csv or .html file for the comparison"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return run_command(lambda: options.action(options))
