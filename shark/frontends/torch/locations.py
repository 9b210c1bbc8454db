"""Where each op of an exported graph came from, for errors and profiles."""

import re
from typing import Any

from iree.compiler import ir

from shark.frontends.calls import user_line


def keep_user_lines(graph: Any) -> None:
    """Notes the model's own line, out of each op's whole trace."""
    lines: dict[str, tuple[str, int] | None] = {}
    for node in graph.nodes:
        trace = node.meta.get("stack_trace") or ""
        if trace not in lines:
            frames = re.findall(r'File "([^"]+)", line (\d+)', trace)
            lines[trace] = user_line((file, int(line)) for file, line in frames)
        node.meta["user_line"] = lines[trace]


def location_of(node: Any, context: ir.Context) -> ir.Location:
    place = node.meta.get("user_line")
    line = ir.Location.file(*place, 0, context=context) if place else ir.Location.unknown(context=context)
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    layer = paths[-1].removeprefix("model").removeprefix(".") if paths else ""
    return ir.Location.name(layer, line, context=context) if layer else line
