"""MLIR files in the linalg, StableHLO or torch dialect."""

import tempfile
from pathlib import Path

import iree.runtime as rt
import numpy as np
from iree.compiler import ir

from shark.errors import ModelError
from shark.frontends.calls import example_for
from shark.frontends.mlir_lookups import guard_lookups
from shark.frontends.mlir_types import tensor_spec
from shark.iree_utils import Compiler, operations, parse, serialize
from shark.program import Program
from shark.runtime.signature import Signature
from shark.runtime.tensors import Array
from shark.runtime.weights import SCOPE

_MIN_WEIGHT_BYTES = 256


def read(model: Path, inputs: object, dynamic_shapes: object, compiler: Compiler) -> Program:
    module = _parse(model)
    function = _entry_point(module, model)
    types = function.attributes["function_type"].value
    signature = Signature.flat(
        [tensor_spec(argument, f"An argument in {model}") for argument in types.inputs],
        [tensor_spec(result, f"A result in {model}") for result in types.results],
    )
    example = example_for(signature, inputs, dynamic_shapes)
    linalg = parse(compiler.advance(serialize(module), None, "input"))
    guard_lookups(linalg)
    source, weights = _lift_constants(serialize(linalg), compiler)
    return Program(source, weights, signature, example, entry_point=function.attributes["sym_name"].value)


def _parse(path: Path) -> ir.Module:
    try:
        content = path.read_bytes()
        source = content if content.startswith(b"ML\xefR") else content.decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"Cannot read {path} as MLIR bytecode or UTF-8 text: {error}") from error
    try:
        module = parse(source)
    except ir.MLIRError as error:
        reason = str(error)[:1000].replace('"-"', f'"{path.name}"')
        raise ModelError(f"{path} is not MLIR that IREE 3.14 can read: {reason}") from error
    for op in operations(module):
        # This puts the file's name into the compiler's errors.
        if isinstance(place := op.location, ir.FileLineColLoc) and place.filename == "-":
            op.location = ir.Location.file(path.name, place.start_line, place.start_col, module.context)
    return module


def _entry_point(module: ir.Module, path: Path) -> ir.Operation:
    public = {
        function.attributes["sym_name"].value: function
        for function in operations(module, "func.func", "util.func")
        if function.parent == module.operation
        if "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"
    }
    if len(public) == 1:
        return next(iter(public.values()))
    for name in ("main", "forward"):
        if name in public:
            return public[name]
    raise ModelError(f"{path} has the public functions {list(public)}. It needs just one, or one named `main`.")


def _lift_constants(source: bytes, compiler: Compiler) -> tuple[bytes, dict[str, Array]]:
    """Makes weights of the file's large constants, so that they are packed like any model's."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "weights.irpa"
        source = compiler.export_constants(source, archive, SCOPE, _MIN_WEIGHT_BYTES)
        if not archive.exists():
            return source, {}
        index = rt.ParameterIndex()
        index.load_from_file_handle(rt.FileHandle.wrap_memory(archive.read_bytes()), "irpa")
    weights = {
        name: np.frombuffer(
            entry.splat_pattern * (entry.length // len(entry.splat_pattern))
            if entry.is_splat
            else bytes(entry.file_view),
            np.uint8,
        )
        for name, entry in index.items()
    }
    return source, weights
