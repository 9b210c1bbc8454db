"""Compiling a module's Triton kernels, and putting their PTX into it.

This waits for IREE's phase `executable-configurations`, when the place of each tensor in its buffer is known.
A slice or a part of a concatenation may start anywhere, and a kernel that assumed alignment would fault there.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from iree.compiler import ir

from shark.errors import CompileError
from shark.graph.linalg import number_of
from shark.iree_utils import Compiler, operations
from shark.kernels.triton.kernel import FUNCTION
from shark.kernels.triton.plan import Launch
from shark.kernels.triton.ptx import ALIGNMENT, Ptx, compile_ptx
from shark.runtime.dispatches import Dispatch
from shark.targets import GpuTarget


def link(module: ir.Module, launches: Mapping[str, Launch], compiler: Compiler) -> dict[str, Dispatch]:
    """Changes `module`. Returns the row for each label of `launches`, with what was really compiled."""
    labels = defaultdict(list)
    for label, launch in launches.items():
        labels[launch.kernel.object_name].append(label)
    alignments = _alignments(module)
    rows: dict[str, Dispatch] = {}
    for variant in operations(module, "hal.executable.variant"):
        for export in operations(variant, "hal.executable.export") if "objects" in variant.attributes else ():
            objects = str(variant.attributes["objects"])
            own = [label for name, each in labels.items() if name in objects for label in each]
            if not own:
                continue
            name = export.attributes["sym_name"].value
            ptx, stages = _fitted(launches[own[0]], alignments[name], compiler)
            code = ptx.text.replace(FUNCTION, name).encode()
            data = f'dense<"0x{code.hex()}"> : vector<{len(code)}xi8>'
            with module.context:
                variant.attributes["objects"] = ir.Attribute.parse(
                    f'[#hal.executable.object<{{path = "{name}.ptx", data = {data}}}>]'
                )
                export.attributes["workgroup_local_memory"] = ir.IntegerAttr.get(ir.IndexType.get(), ptx.shared_bytes)
            rows |= {label: _as_compiled(launches[label], ptx, stages, alignments[name]) for label in own}
    return rows


def _fitted(launch: Launch, aligned: list[bool], compiler: Compiler) -> tuple[Ptx, int]:
    """The PTX with the most stages that fit shared memory. Only compiling tells exactly how much they take."""
    target = compiler.target
    assert isinstance(target, GpuTarget) and target.triton_arch
    for stages in range(launch.kernel.stages, 0, -1):
        ptx = compile_ptx(dataclasses.replace(launch.kernel, stages=stages), aligned, target.triton_arch, compiler)
        if ptx.shared_bytes <= target.shared_memory:
            return ptx, stages
    problem = f"needs {ptx.shared_bytes} bytes of shared memory, and {target.arch} has {target.shared_memory}"
    if launch.choice:
        raise launch.choice.error("work_group_tile_sizes", f"{problem}. Shrink it.")
    raise CompileError(f"Triton's kernel for {launch.row.op} {launch.row.shape} {problem}. Please report this.")


def _as_compiled(launch: Launch, ptx: Ptx, stages: int, aligned: list[bool]) -> Dispatch:
    row, notes = launch.row, list(launch.row.notes)
    if launch.choice:
        row = dataclasses.replace(row, pipeline_depth=stages)
        if (asked := launch.choice.entry.pipeline_depth) and stages < asked:
            notes.append(f"pipeline_depth {asked} cut to {stages} to fit shared memory")
    notes += ["an operand is not aligned for wide loads"] * (not all(aligned))
    notes += [f"spills {ptx.spilled_bytes} bytes of registers"] * bool(ptx.spilled_bytes)
    return dataclasses.replace(row, notes=tuple(notes))


def _alignments(module: ir.Module) -> dict[str, list[bool]]:
    """For each kernel, which of its bindings start at a multiple of ALIGNMENT in every launch."""
    # Buffers start aligned, and IREE has folded views of them into the launches' offsets. One that is left could be
    # behind any binding.
    views = [op for op in operations(module, "stream.resource.subview") if not _is_aligned(op.operands[2])]
    are_whole = all(use.owner.name == "stream.tensor.export" for view in views for use in view.result.uses)
    found: dict[str, list[bool]] = {}
    for op in operations(module, "stream.cmd.dispatch"):
        name = ir.SymbolRefAttr(op.attributes["entry_points"][0]).value[-1]
        count = len(op.attributes["resource_accesses"])
        offsets = list(op.operands)[-2 * count : -count]  # The lengths follow them.
        before = found.get(name, [are_whole] * count)
        found[name] = [was and _is_aligned(offset) for was, offset in zip(before, offsets, strict=True)]
    return found


def _is_aligned(offset: ir.Value) -> bool:
    number = number_of(offset)
    return number is not None and number.value % ALIGNMENT == 0
