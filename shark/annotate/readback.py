"""Reading from the compiler which kernels a call runs."""

import dataclasses
import math
import re
from collections.abc import Container, Iterator, Mapping

from iree.compiler import ir

from shark.graph.linalg import number_of
from shark.iree_utils import location_names, operations, source_line
from shark.runtime.dispatches import Dispatch, Dispatches


def launches(module: ir.Module) -> Iterator[tuple[str, ir.Operation]]:
    """The kernel's name and the op for each dispatch of a call, at the phase `executable-configurations`."""
    for function in operations(module, "util.func"):
        for op in operations(function, "stream.cmd.dispatch"):
            yield ir.SymbolRefAttr(op.attributes["entry_points"][0]).value[-1], op


def label_of(op: ir.Operation, labels: Container[str]) -> str | None:
    return next((name for name in location_names(op.location) if name in labels), None)


def read_dispatches(module: ir.Module, generated: Mapping[str, Dispatch]) -> Dispatches:
    """`generated` has the rows that shark knows more about, by the label in their location."""
    rows = []
    for name, op in launches(module):
        label = label_of(op, generated)
        row = generated[label] if label else _iree_row(name, op)
        layer = next((each for each in location_names(op.location) if not each.startswith("shark.")), "")
        location = ":".join(map(str, source_line(op.location) or ()))
        rows.append(dataclasses.replace(row, kernel=name, layer=layer, location=row.location or location))
    return Dispatches(rows)


def _iree_row(name: str, launch: ir.Operation) -> Dispatch:
    # IREE names a kernel like main_dispatch_3_conv_64x56x56_f32.
    parts = re.search(r"dispatch_\d+_?(.*?)(?:_((?:\d+|D)(?:x(?:\d+|D))*)(?:[_x]\w+)?)?$", name)
    op, shape = (parts and parts[1]) or "generic", (parts and parts[2]) or ""
    if shape:
        return Dispatch(op, shape, "IREE", elements=None if "D" in shape else math.prod(map(int, shape.split("x"))))
    # A kernel without a shape in its name, such as a copy, is taken to touch its buffers once.
    numbers = [number_of(operand) for operand in launch.operands if str(operand.type) == "index"]
    is_fixed = all(number is not None for number in numbers)
    lengths = [number.value for number in numbers[-len(launch.attributes["resource_accesses"]) :] if number is not None]
    return Dispatch(op, shape, "IREE", elements=min(lengths, default=0) // 4 if is_fixed else None)
