"""What a PyTorch model changes when it runs: its buffers, its inputs, and its plain attributes."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument


def expose_mutations(exported: Any) -> tuple[dict[str, Any], list[int]]:
    """Makes the changed buffers the graph's first inputs and outputs, followed by the changed inputs.

    Returns those buffers by name, and the places of those inputs.
    """
    signature, output = exported.graph_signature, exported.graph.output_node()
    results = list(zip(signature.output_specs, output.args[0], strict=True))
    changes = {spec.target: node for spec, node in results if spec.kind != OutputKind.USER_OUTPUT}
    inputs = [spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    held = {**exported.constants, **exported.state_dict}
    state = {}
    for number, spec in enumerate(signature.input_specs):
        if spec.kind != InputKind.USER_INPUT and spec.target in changes:
            state[spec.target] = held[spec.target]
            signature.input_specs[number] = InputSpec(InputKind.USER_INPUT, spec.arg, None)
    written = [place for place, name in enumerate(inputs) if name in changes]
    nodes = [changes[name] for name in [*state, *(inputs[place] for place in written)]]
    nodes += [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    output.update_arg(0, tuple(nodes))
    signature.output_specs[:] = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in nodes]
    return state, written


Attributes = dict[tuple[Any, str], Any]


def _is_container(value: object) -> bool:
    return type(value) in (list, dict, OrderedDict)


def attributes(model: Any) -> Attributes:
    """Every submodule's attributes, with lists and dicts copied. Those include its buffers and its hooks."""
    return {
        (module, name): copy.copy(value) if _is_container(value) else value
        for module in model.modules()
        for name, value in vars(module).items()
    }


def changed_attributes(model: Any, before: Attributes) -> list[str]:
    def parts(value: Any) -> list[int]:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return [id(item) for item in items]

    return [
        key[1] for key, value in attributes(model).items() if key not in before or parts(before[key]) != parts(value)
    ]


@contextmanager
def unchanged(model: Any, state: list[Any]) -> Iterator[None]:
    """Undoes what running the model in the block does to it.

    All of it must go: some models install a hook and set a flag that says so, and half of that breaks them.
    """
    before, values = attributes(model), [tensor.detach().clone() for tensor in state]
    originals = {(module, name): module.__dict__[name] for module, name in before}
    try:
        yield
    finally:
        for module, name in attributes(model).keys() - before.keys():
            del module.__dict__[name]
        for (module, name), original in originals.items():
            module.__dict__[name] = original
            if type(original) is list:
                original[:] = before[module, name]
            elif _is_container(original):
                original.clear()
                original.update(before[module, name])
        with torch.no_grad():
            for tensor, value in zip(state, values, strict=True):
                tensor.copy_(value)
