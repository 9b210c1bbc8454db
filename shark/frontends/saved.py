"""Saved models, to be built again for another machine or by a later IREE."""

import dataclasses
import warnings
from pathlib import Path

from shark.errors import PrecisionWarning
from shark.frontends.calls import example_for
from shark.iree_utils import Compiler
from shark.program import Program
from shark.runtime.executable import Executable
from shark.runtime.saved import Source, read_model


def read(model: Path, inputs: object, dynamic_shapes: object, compiler: Compiler) -> Program:
    executable, source = read_model(model)
    if rounded := {each.precision for each in executable.weights.packings.values() if each.has_rounded}:
        warnings.warn(
            f"{model} holds weights in {' and '.join(sorted(rounded))}, so any build from it has their rounding. "
            "For full precision, start from the original model.",
            PrecisionWarning,
            stacklevel=4,
        )
    program = program_of(executable, source)
    example = example_for(program.signature, inputs, dynamic_shapes)
    return dataclasses.replace(program, example=example, is_rounded=bool(rounded))


def program_of(executable: Executable, source: Source) -> Program:
    weights, entry_point = executable.weights.sources(), executable.entry_point
    return Program(source.ir, weights, executable.signature, [], entry_point=entry_point, config=source.config)
