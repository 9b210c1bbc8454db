"""Reading from the compiler which kernels a call runs."""

import dataclasses
import re
from collections.abc import Container, Iterator, Mapping

from iree.compiler import ir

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
        row = generated[label] if label else _iree_row(name)
        layer = next((each for each in location_names(op.location) if not each.startswith("shark.")), "")
        location = ":".join(map(str, source_line(op.location) or ()))
        rows.append(dataclasses.replace(row, kernel=name, layer=layer, location=row.location or location))
    return Dispatches(rows)


def _iree_row(name: str) -> Dispatch:
    # IREE names a kernel like main_dispatch_3_conv_64x56x56_f32.
    parts = re.search(r"dispatch_\d+_?(.*?)(?:_((?:\d+|D)(?:x(?:\d+|D))*)(?:[_x]\w+)?)?$", name)
    return Dispatch((parts and parts[1]) or "generic", (parts and parts[2]) or "", "IREE")
