"""What a compiled model takes and returns, and the checks made on every call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shark.errors import InputError
from shark.runtime.tensors import Array, TensorSpec, to_numpy
from shark.runtime.tree import Tree


def as_arguments(inputs: object) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Positional and keyword arguments from a tuple, a dict or a lone tensor."""
    if isinstance(inputs, Mapping):
        return (), inputs
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def by_name(parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = {parameters[i] if i < len(parameters) else f"input{i}": arg for i, arg in enumerate(args)}
    if repeated := named.keys() & kwargs.keys():
        raise InputError(f"{', '.join(sorted(repeated))} was given by position and by name. Give it once.")
    return {**named, **kwargs}


@dataclass(frozen=True)
class IndexCheck:
    """The range of an index tensor, which the program clamps for safety and returns for this check."""

    spec: TensorSpec
    low: int
    sizes: tuple[int, ...]  # one size, or one for each place along the last axis
    op: str

    def enforce(self, indices: Array) -> None:
        outside = (indices < self.low) | (indices >= np.array(self.sizes))
        if outside.any():
            size = " x ".join(map(str, self.sizes))
            raise InputError(
                f"Index {indices[outside.reshape(indices.shape)][0]} is out of range for {self.op}, "
                f"which has {size} entries. Check the ids that the model is given."
            )


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]  # the names that positional arguments take
    arguments: Tree  # a mapping from name to argument
    inputs: tuple[TensorSpec, ...]
    results: Tree
    outputs: tuple[TensorSpec, ...]
    index_checks: tuple[IndexCheck, ...] = ()  # their tensors follow the outputs

    @staticmethod
    def flat(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> "Signature":
        """For a function that takes and returns only tensors."""
        names, leaf = tuple(f"input{i}" for i in range(len(inputs))), Tree("tensor")
        results = leaf if len(outputs) == 1 else Tree("sequence", dict.fromkeys(range(len(outputs)), leaf), tuple)
        return Signature(
            names, Tree("mapping", dict.fromkeys(names, leaf), dict), tuple(inputs), results, tuple(outputs)
        )

    @cached_property
    def input_names(self) -> list[str]:
        return self.arguments.paths("")

    @cached_property
    def output_names(self) -> list[str]:
        return self.results.paths("" if self.results.kind == "mapping" else "output")

    @cached_property
    def _expected(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        return [(spec.shape, spec.numpy_dtype) for spec in self.inputs]

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the program's order."""
        given = by_name(self.parameters, args, kwargs)
        expected = self.arguments.children
        if given.keys() != expected.keys():
            if len(args) == 1 and not kwargs and isinstance(args[0], tuple | list | Mapping):
                # Keras models take their several inputs as one list or dict.
                return self.tensors(*as_arguments(args[0]))
            raise self._mismatch([f"expected {_count(expected)}, got {_count(given)}"])
        tensors: list[Any] = []
        problems: list[str] = []
        for name, tree in expected.items():
            tree.collect(given[name], name, tensors, problems)
        if problems:
            raise self._mismatch(problems)
        return tensors

    def arrays(self, tensors: Sequence[Any]) -> list[Array]:
        arrays = [to_numpy(tensor) for tensor in tensors]
        if [(array.shape, array.dtype) for array in arrays] != self._expected:
            problems = [
                f"{name}: expected {spec}, got {TensorSpec.of(array)}"
                for name, spec, array in zip(self.input_names, self.inputs, arrays, strict=True)
                if spec != TensorSpec.of(array)
            ]
            if problems:  # There are none where only the byte order differs.
                raise self._mismatch(problems)
        return arrays

    def checked_outputs(self, results: list[Array]) -> list[Array]:
        count = len(self.outputs)
        for check, indices in zip(self.index_checks, results[count:], strict=True):
            check.enforce(indices)
        return results[:count]

    def _mismatch(self, problems: list[str]) -> InputError:
        takes = ", ".join(f"{n}: {spec}" for n, spec in zip(self.input_names, self.inputs, strict=True))
        listed = "".join(f"\n  {problem}" for problem in problems)
        return InputError(
            f"The inputs do not match those that the model was compiled for:{listed}\n"
            f"Pass ({takes}), or build a runner for these inputs."
        )


def _count(named: Mapping[str, Any]) -> str:
    return f"{len(named)} input{'s' * (len(named) != 1)} ({', '.join(map(str, named))})"
