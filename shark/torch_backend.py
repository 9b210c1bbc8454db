"""`torch.compile(model, backend="shark", options={...})`. The options are `freezing`, and some of SharkRunner's."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import xxhash

from shark.errors import SharkError
from shark.runner import SharkRunner
from shark.runtime.tensors import to_numpy
from shark.specializing import MAX_SHAPES

_OPTIONS = ("device", "model_config_path", "threads", "verify", "target", "repro_dir", "freezing")


def compile_graph(graph: Any, example: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    # Dynamo passes weights as arguments. They are bound here, so that they can be packed once.
    weights = [place for place, value in enumerate(example) if _is_weight(value)]
    inputs = [place for place, value in enumerate(example) if isinstance(value, torch.Tensor) and place not in weights]
    builds: OrderedDict[object, _Build] = OrderedDict()

    def call(*arguments: Any) -> Any:
        key = tuple(
            (id(value), value.data_ptr(), _version(value)) if _is_weight(value) else getattr(value, "shape", value)
            for value in arguments
        )
        tensors = tuple(arguments[place] for place in inputs)
        if key not in builds or builds[key].is_stale():
            _check_options(options or {})  # Dynamo would wrap an error from outside the call in one of its own.
            settings = dict(options or {})
            is_frozen = bool(settings.pop("freezing", False))
            runner = _Runner(_Bound(graph, arguments, inputs), tensors, **settings)
            builds[key] = _Build(runner, [arguments[place] for place in weights], is_frozen)
            if len(builds) > MAX_SHAPES:
                builds.popitem(last=False)
        builds.move_to_end(key)
        return builds[key].runner(*tensors)

    return torch.compiler.disable(call)  # type: ignore[no-any-return]


def _check_options(options: Mapping[str, Any]) -> None:
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise SharkError(
            f"The shark backend does not take {', '.join(unknown)}. It takes {', '.join(_OPTIONS)}. "
            "For the other options, use shark.SharkRunner, whose `save_config` writes a config for this backend."
        )


def _is_weight(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _version(tensor: Any) -> int:
    """Counts the changes made in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


class _Build:
    """PyTorch does not count a change through `.data`, NumPy or inference mode, so only the values can tell of one."""

    def __init__(self, runner: SharkRunner, weights: Sequence[Any], is_frozen: bool) -> None:
        self.runner = runner
        self._weights = weights  # They are kept, so that no other tensor can take their identity.
        self._digests = None if is_frozen else self._read()

    def is_stale(self) -> bool:
        return self._digests is not None and self._read() != self._digests

    def _read(self) -> list[int]:
        return [xxhash.xxh3_64_intdigest(to_numpy(weight).ravel("K").view("uint8").data) for weight in self._weights]


class _Runner(SharkRunner):
    _is_part_of_a_model = True


class _Bound(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, graph: Any, arguments: Sequence[Any], inputs: Sequence[int]) -> None:
        super().__init__()
        self.graph, self._inputs = graph, inputs
        self.fixed = torch.nn.ParameterList(None if place in inputs else value for place, value in enumerate(arguments))

    def forward(self, *tensors: Any) -> Any:
        given = dict(zip(self._inputs, tensors, strict=True))
        return self.graph(*(given.get(place, value) for place, value in enumerate(self.fixed)))
