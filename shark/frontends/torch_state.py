"""What a PyTorch model changes when it runs: its buffers, its inputs, and its plain attributes."""

import copy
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


def attributes(model: Any) -> dict[tuple[Any, str], Any]:
    """The plain attributes of every submodule, with lists and dicts copied."""
    return {
        (module, name): copy.copy(value) if type(value) in (list, dict) else value
        for module in model.modules()
        for name, value in vars(module).items()
        if not isinstance(value, dict) or not name.startswith("_")
    }


def changed_attributes(model: Any, before: dict[tuple[Any, str], Any]) -> list[str]:
    def is_same(old: Any, new: Any) -> bool:
        if type(old) in (list, dict) and type(old) is type(new):
            items = (old.values(), new.values()) if type(old) is dict else (old, new)
            return len(old) == len(new) and all(a is b for a, b in zip(*items, strict=True))
        return old is new

    after = attributes(model)
    return [key[1] for key in after if key not in before or not is_same(before[key], after[key])]


def restore_attributes(model: Any, before: dict[tuple[Any, str], Any]) -> None:
    for module, name in attributes(model).keys() - before.keys():
        del vars(module)[name]
    for (module, name), value in before.items():
        current = vars(module).get(name)
        if type(value) is list and type(current) is list:
            current[:] = value
        elif type(value) is dict and type(current) is dict:
            current.clear()
            current.update(value)
        else:
            vars(module)[name] = value


@contextmanager
def unchanged(model: Any, state: list[Any]) -> Iterator[None]:
    """Undoes what running the model in the block does to it."""
    before, values = attributes(model), [tensor.detach().clone() for tensor in state]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    try:
        yield
    finally:
        restore_attributes(model, before)
        for module, own in buffers:
            module._buffers.update(own)
        with torch.no_grad():
            for tensor, value in zip(state, values, strict=True):
                tensor.copy_(value)
