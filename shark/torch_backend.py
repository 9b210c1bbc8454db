"""`torch.compile(model, backend="shark", options={...})`. The options are some of SharkRunner's."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shark.errors import SharkError
from shark.runner import SharkRunner
from shark.specializing import MAX_SHAPES

_OPTIONS = ("device", "model_config_path", "threads", "verify", "target", "repro_dir")


def compile_graph(graph: Any, example: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    # Dynamo passes weights as arguments. They are bound here, so that they can be packed once.
    weights = [place for place, value in enumerate(example) if _is_weight(value)]
    inputs = [place for place, value in enumerate(example) if isinstance(value, torch.Tensor) and place not in weights]
    runners: OrderedDict[object, tuple[SharkRunner, list[Any]]] = OrderedDict()

    def call(*arguments: Any) -> Any:
        key = tuple(
            (id(value), value.data_ptr(), _version(value))
            if place in weights
            else value.shape
            if place in inputs
            else value
            for place, value in enumerate(arguments)
        )
        tensors = tuple(arguments[place] for place in inputs)
        if key not in runners:
            _check_options(options or {})  # Dynamo would wrap an error from outside the call in one of its own.
            # The weights are kept with the runner, so that no other tensor can take their identity.
            runner = _Runner(_Bound(graph, arguments, inputs), tensors, **options or {})
            runners[key] = runner, [arguments[place] for place in weights]
            if len(runners) > MAX_SHAPES:
                runners.popitem(last=False)
        runners.move_to_end(key)
        return runners[key][0](*tensors)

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
