"""What a compiled model takes and returns, and the checks made on every call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shark.errors import InputError
from shark.runtime.tensors import Array, TensorSpec, framework_of, to_numpy
from shark.runtime.tree import Tree


def as_arguments(inputs: object) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Positional and keyword arguments from a tuple, a dict or a lone tensor."""
    if isinstance(inputs, (tuple, list)):
        return tuple(inputs), {}
    return ((), inputs) if isinstance(inputs, Mapping) else ((inputs,), {})


def by_name(parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = {parameters[i] if i < len(parameters) else f"input{i}": arg for i, arg in enumerate(args)}
    if repeated := named.keys() & kwargs.keys():
        raise InputError(f"{', '.join(sorted(repeated))} was given by position and by name. Give it once.")
    return {**named, **kwargs}


@dataclass(frozen=True)
class IndexCheck:
    """The range of an index tensor, which the program clamps for safety and returns for this check."""

    spec: TensorSpec
    wraps: bool  # negative indices count from the end
    # One size, or one for each place along the last axis. If there is none, the size is dynamic,
    # and is the last of the values returned.
    sizes: tuple[int, ...]
    op: str
    problem: str = ""  # If there is one, the values are flags that are set where it arose.

    def enforce(self, indices: Array) -> None:
        sizes = self.sizes or (int(indices[-1]),)
        indices = indices if self.sizes else indices[:-1]
        limits = np.array(sizes) if len(sizes) > 1 else sizes[0]
        outside = (indices < -limits * self.wraps) | (indices >= limits)
        if outside.any():
            if self.problem:
                raise InputError(f"{self.problem}, in {self.op}. Check the values that the model is given.")
            size = " x ".join(map(str, sizes))
            raise InputError(
                f"Index {np.extract(outside, indices)[0]} is out of range for {self.op}, "
                f"which has {size} entries. Check the ids that the model is given."
            )


@dataclass(frozen=True)
class Dimension:
    """A size that may differ from call to call, and the axes of the inputs that share it."""

    name: str
    places: tuple[tuple[int, int], ...]  # input and axis
    low: int = 1
    high: int | None = None
    # If there are terms, the size must be `offset` plus these multiples of earlier dimensions.
    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0


@dataclass(frozen=True)
class Signature:
    """The program takes the state, then the inputs.

    It returns the new state, the inputs that it writes to, the outputs, and then the indices to check.
    """

    parameters: tuple[str, ...]  # the names that positional arguments take
    arguments: Tree  # a mapping from name to argument
    inputs: tuple[TensorSpec, ...]
    results: Tree
    outputs: tuple[TensorSpec, ...]
    index_checks: tuple[IndexCheck, ...] = ()
    dimensions: tuple[Dimension, ...] = ()  # `inputs` and `outputs` have the example's sizes for these
    state: tuple[tuple[str, TensorSpec], ...] = ()  # the weights that are its first values
    written: tuple[int, ...] = ()  # the inputs that the model changes in place

    @staticmethod
    def flat(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> "Signature":
        """For a function that takes and returns only tensors."""
        names, leaf = tuple(f"input{i}" for i in range(len(inputs))), Tree("tensor")
        results = leaf if len(outputs) == 1 else Tree("sequence", dict.fromkeys(range(len(outputs)), leaf), tuple)
        return Signature(
            names, Tree("mapping", dict.fromkeys(names, leaf), dict), tuple(inputs), results, tuple(outputs)
        )

    def limited(self, maxima: Mapping[str, int]) -> "Signature":
        return replace(self, dimensions=tuple(replace(d, high=maxima.get(d.name, d.high)) for d in self.dimensions))

    @cached_property
    def input_names(self) -> list[str]:
        return self.arguments.paths("")

    @cached_property
    def output_names(self) -> list[str]:
        return self.results.paths("" if self.results.kind == "mapping" else "output")

    @cached_property
    def _expected(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        return [(spec.shape, spec.numpy_dtype) for spec in self.inputs]

    @cached_property
    def _leaves_in_order(self) -> int | None:
        """How many arguments there are, if each is one tensor and all can be given by position."""
        children = self.arguments.children
        is_flat = all(tree.kind == "tensor" for tree in children.values())
        return len(children) if is_flat and list(children) == list(by_name(self.parameters, [*children], {})) else None

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the program's order."""
        if len(args) == self._leaves_in_order and not kwargs and all(map(framework_of, args)):
            return list(args)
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
        try:
            arrays = list(map(to_numpy, tensors))
        except (TypeError, RuntimeError) as error:
            raise self._mismatch([f"an input is not a dense tensor with values: {error}"]) from error
        is_like_example = [(array.shape, array.dtype) for array in arrays] == self._expected
        if (self.dimensions or not is_like_example) and (problems := self._problems(arrays)):
            raise self._mismatch(problems)
        return arrays

    @cached_property
    def _patterns(self) -> list[list[int | str]]:
        """Each input's shape, with names for its dynamic sizes."""
        patterns: list[list[int | str]] = [list(spec.shape) for spec in self.inputs]
        for dimension in self.dimensions:
            for place, axis in dimension.places:
                patterns[place][axis] = dimension.name
        return patterns

    def _spelt(self, place: int) -> str:
        return f"{self.inputs[place].dtype}[{', '.join(map(str, self._patterns[place]))}]"

    def _problems(self, arrays: Sequence[Array]) -> list[str]:
        problems = [
            f"{self.input_names[place]}: expected {self._spelt(place)}, got {TensorSpec.of(array)}"
            for place, (array, pattern) in enumerate(zip(arrays, self._patterns, strict=True))
            if array.dtype.newbyteorder("=") != self._expected[place][1]
            or array.ndim != len(pattern)
            or any(size != fixed and type(fixed) is int for size, fixed in zip(array.shape, pattern, strict=True))
        ]
        found: dict[str, int] = {}
        for dimension in () if problems else self.dimensions:
            sizes = [arrays[place].shape[axis] for place, axis in dimension.places]
            name, size = dimension.name, found.setdefault(dimension.name, sizes[0])
            if len(set(sizes)) > 1:
                given = (
                    f"{n} in {self.input_names[place]}" for n, (place, _) in zip(sizes, dimension.places, strict=True)
                )
                problems.append(f"{name} must be the same everywhere, and is {', '.join(given)}")
            elif not dimension.low <= size <= (dimension.high or size):
                allowed = f"from {dimension.low} to {dimension.high}" if dimension.high else f"at least {dimension.low}"
                problems.append(f"{name} must be {allowed}, and is {size}")
            elif dimension.terms and size != (due := sum(found[n] * f for n, f in dimension.terms) + dimension.offset):
                problems.append(
                    f"{name} must be {due} to fit {' and '.join(n for n, _ in dimension.terms)}, and is {size}"
                )
        return problems

    def _mismatch(self, problems: list[str]) -> InputError:
        takes = ", ".join(f"{name}: {self._spelt(place)}" for place, name in enumerate(self.input_names))
        listed = "".join(f"\n  {problem}" for problem in problems)
        return InputError(
            f"The inputs do not match those that the model was compiled for:{listed}\n"
            f"Pass ({takes}), or build a runner for these inputs."
        )


def _count(named: Mapping[str, Any]) -> str:
    return f"{len(named)} input{'s' * (len(named) != 1)} ({', '.join(map(str, named))})"
