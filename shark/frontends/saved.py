"""Saved models, to be built again for another machine or by a later IREE."""

from pathlib import Path

from shark.frontends.calls import example_for
from shark.iree_utils import Compiler
from shark.program import Program
from shark.runtime.saved import read_model


def read(model: Path, inputs: object, dynamic_shapes: object, compiler: Compiler) -> Program:
    executable, source = read_model(model)
    return Program(
        source.ir,
        executable.weights.sources(),
        executable.signature,
        example_for(executable.signature, inputs, dynamic_shapes),
        entry_point=executable.entry_point,
        config=source.config,
    )
