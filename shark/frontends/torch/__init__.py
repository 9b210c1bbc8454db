"""PyTorch models, through torch.export."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shark.errors import ModelError
from shark.frontends.calls import FlatCall, framework_errors, parameter_names
from shark.frontends.dimensions import resized
from shark.frontends.torch import shapes, state
from shark.frontends.torch.importing import import_exported
from shark.iree_utils import Compiler
from shark.program import Program
from shark.runtime.signature import by_name
from shark.runtime.tensors import Array, TensorSpec, from_numpy, to_numpy

_CHECK_INPUTS = "Check that the model runs on these inputs, and that its control flow does not depend on data."


def read(model: Any, inputs: object, dynamic_shapes: object, compiler: Compiler) -> Program:
    function = model
    if isinstance(model, Path):
        model, function, inputs = _load(model, inputs)
    call = FlatCall(function, parameter_names(model.forward), inputs, dynamic_shapes)
    # The tracer takes a size of 1 as fixed.
    ones = {d.name: 2 for d in call.dimensions if call.example[d.places[0][0]].shape[d.places[0][1]] == 1}
    axes = (shapes.export_axes(call.dimensions, len(call.example)),) if call.dimensions else None
    changed: list[str] = []
    flat = _Traced(model, call, changed.extend)
    with _quietly(), torch.no_grad():
        with framework_errors("PyTorch could not export the model", _CHECK_INPUTS), state.unchanged(model, []):
            exported = torch.export.export(
                flat, _tensors(resized(call.example, call.dimensions, ones)), dynamic_shapes=axes
            )
        with framework_errors("Cannot import the model", "Express that part with other PyTorch ops."):
            imported = import_exported(exported, compiler)
            dimensions = shapes.learnt_dimensions(exported, call.dimensions)

    def run(arrays: list[Array], calls: int = 1) -> list[list[Array]]:
        failing = framework_errors("The model fails in PyTorch", "Check the example inputs.")
        with torch.no_grad(), failing, _as_traced(), state.unchanged(model, list(imported.state.values())):
            return [[to_numpy(output).copy() for output in call(*_tensors(arrays))] for _ in range(calls)]

    # Some layers only cache a result in an attribute. Others keep state there, which a trace cannot see.
    if changed and not imported.state:
        first, *later = run(call.example, calls=3)
        if not all(
            np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
            for each in later
            for a, b in zip(first, each, strict=True)
        ):
            raise ModelError(
                f"The model keeps state in the attribute {changed[0]!r}. "
                "Hold it in a tensor given to register_buffer, which then persists across calls."
            )
    signature = call.signature(
        imported.outputs,
        index_checks=tuple(imported.checks),
        dimensions=tuple(dimensions),
        state=tuple((name, TensorSpec.of(imported.weights[name])) for name in imported.state),
        written=tuple(imported.written),
    )
    return Program(
        imported.ir,
        imported.weights,
        signature,
        call.example,
        lambda arrays: run(arrays)[0],
        flat_model=_Flat(model, call),
    )


def _load(path: Path, inputs: object) -> tuple[Any, Callable[..., Any], object]:
    """The module in a .pt2 file, a way to call it, and the inputs, which the file may supply."""
    with _quietly(), framework_errors(f"Cannot load {path}", "Save it with torch.export.save."):
        saved = torch.export.load(path)
        model = saved.module()
    names = parameter_names(model.forward)
    positional = names[: saved.call_spec.in_spec.child(0).num_children]

    def function(*args: Any, **kwargs: Any) -> Any:
        # An exported module takes each argument only in the way that it was first given.
        named = by_name(names, args, kwargs)
        leading = [named.pop(name) for name in positional if name in named]
        return model(*leading, **named)

    if inputs is None and saved.example_inputs:
        inputs = by_name(names, *saved.example_inputs)
    return model, function, inputs


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, call: FlatCall) -> None:
        super().__init__()
        self.model = model  # Registers the parameters.
        self._call = call
        self.training = model.training  # Exporters put the whole tree back into this mode.

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._call(*tensors))


class _Traced(_Flat):
    def __init__(self, model: Any, call: FlatCall, report: Callable[[list[str]], None]) -> None:
        """`report` hears of the plain attributes that a call assigns to."""
        super().__init__(model, call)
        self._report = report

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        shapes.tie(self._call.dimensions, tensors)
        before = state.attributes(self.model)
        outputs = super().forward(*tensors)
        self._report(state.changed_attributes(self.model, before))
        return outputs


def _tensors(arrays: list[Array]) -> tuple[Any, ...]:
    return tuple(from_numpy(array.copy(), "torch") for array in arrays)


@contextmanager
def _as_traced() -> Iterator[None]:
    """Without gradients, nn.TransformerEncoder has a shortcut that zeroes padded places. No trace takes it."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def _quietly() -> Iterator[None]:
    """The tracer's warnings and logs are about its own internals."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled
