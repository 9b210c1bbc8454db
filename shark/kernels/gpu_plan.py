"""Applying a config on a GPU: rewrite each matmul, attach its schedule, and check that it survived."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen, linalg

from shark.annotate.assign import Assignment
from shark.annotate.readback import label_of, launches
from shark.errors import CompileError
from shark.graph.nan_flow import hides_nan
from shark.graph.read import Graph
from shark.iree_utils import operations
from shark.kernels.gpu import canonical
from shark.kernels.gpu.schedule import Schedule, schedule_for
from shark.kernels.plan import Plan
from shark.kernels.splice import erase_unused, splice
from shark.kernels.triton.plan import Launch, TritonPlanner, is_triton
from shark.runtime.dispatches import Dispatch
from shark.targets import GpuTarget

_MATMUL_OPS = ("linalg.generic", "linalg.matmul", "linalg.batch_matmul", "linalg.vecmat", "linalg.matvec")


@dataclass(frozen=True)
class GpuPlan(Plan):
    schedules: dict[str, Schedule] = dataclasses.field(default_factory=dict)  # by label
    triton: dict[str, Launch] = dataclasses.field(default_factory=dict)  # by label


def plan_gpu(graph: Graph, assignment: Assignment, target: GpuTarget) -> GpuPlan:
    plan, scheduled = GpuPlan(), {}
    triton = TritonPlanner(graph, assignment, target, plan)
    plan.triton.update(triton.launches)
    plan.rows.update({label: launch.row for label, launch in triton.launches.items()})
    for matmul in (each for each in graph.matmuls if each.serial not in triton.precisions):
        (choice,) = assignment.take([matmul])
        if choice and is_triton(choice):
            raise choice.error(
                "match",
                f"{choice.entry.pipeline} takes f32 matmuls whose operands and epilogue have fixed sizes, "
                f"and cannot take {matmul.shape}. Leave it out of the match.",
            )
        label, shape = f"shark.{matmul.serial}", matmul.shape
        row = Dispatch(
            shape.op,
            shape.dimensions,
            "IREE",
            matmuls=1,
            indices=(matmul.index,),
            flops=shape.flops,
            location=matmul.location,
        )
        if choice:
            schedule = plan.schedules[label] = schedule_for(choice, canonical.compiled_shape(matmul), target)
            scheduled[label] = matmul
            row = dataclasses.replace(
                row,
                source="config",
                entries=(choice.number,),
                pipeline=schedule.pipeline,
                work_group_tile_sizes=(1,) * (canonical.compiled_shape(matmul).b * schedule.split_k > 1)
                + schedule.tile,
                work_group_sizes=schedule.threads,
                pipeline_depth=schedule.depth,
                split_k=schedule.split_k,
                precision=schedule.operand_type if schedule.operand_type != shape.dtype else "",
                notes=schedule.notes,
            )
            plan.entries.setdefault(shape, []).append(choice.entry)
        else:
            with graph.module.context:
                matmul.op.location = ir.Location.name(label, matmul.op.location)
        plan.rows[label] = row
    narrowed = [matmul for label, matmul in scheduled.items() if plan.rows[label].precision == "f16"]
    in_triton = [matmul for matmul in graph.matmuls if triton.precisions.get(matmul.serial) == "f16"]
    results = [matmul.result for matmul in (*narrowed, *in_triton)]
    reports_overflow = bool(results) and hides_nan(graph, results)
    if reports_overflow:
        canonical.declare_overflow_flag(graph.module)
        for matmul in in_triton:
            canonical.scan_operands(matmul, triton.stored_operands(matmul))
    splice(graph, [(launch.kernel, label) for label, launch in plan.triton.items()])
    for label, matmul in scheduled.items():
        canonical.rewrite(matmul, label, plan.schedules[label], reports_overflow)
    erase_unused(graph.module)
    return plan


def attach(module: ir.Module, plan: GpuPlan) -> dict[str, ir.Attribute]:
    """At the phase `dispatch-creation`: attached any earlier, IREE's rewrites drop the attribute in silence."""
    attached = {}
    for op in operations(module, *_MATMUL_OPS):
        label = label_of(op, plan.schedules)
        if label and linalg.isa_contraction_op(op):
            found = linalg.infer_contraction_dimensions(op)
            roles = {
                loop: role
                for role, loops in zip("bmnk", (found.batch, found.m, found.n, found.k), strict=True)
                for loop in list(loops)
            }
            loops = "".join(roles[loop] for loop in sorted(roles))
            if loops in ("mnk", "bmnk"):
                text = plan.schedules[label].attribute(loops)
                attached[label] = op.attributes["compilation_info"] = ir.Attribute.parse(text, module.context)
    _require(plan, attached)
    return attached


def read_back(module: ir.Module, plan: GpuPlan, attached: Mapping[str, ir.Attribute]) -> dict[str, Dispatch]:
    """At the phase `executable-configurations`: the rows, from what each kernel really has."""
    kernels = {function.attributes["sym_name"].value: function for function in operations(module, "func.func")}
    rows, kept = {}, set()
    for name, launch in launches(module):
        label = label_of(launch, plan.rows)
        if not label or label in plan.triton or "translation_info" not in kernels[name].attributes:
            continue
        translation = iree_codegen.TranslationInfoAttr(kernels[name].attributes["translation_info"])
        configured = [op for op in operations(kernels[name], *_MATMUL_OPS) if "lowering_config" in op.attributes]
        if label in attached:
            asked = iree_codegen.CompilationInfoAttr(attached[label])
            # As text, because the two modules have contexts of their own.
            lowerings = [str(op.attributes["lowering_config"]) for op in configured]
            if str(translation) == str(asked.translation_info) and str(asked.lowering_config) in lowerings:
                kept.add(label)
                rows[label] = plan.rows[label]
        elif any(map(linalg.isa_contraction_op, configured)):
            pipeline = str(translation.pass_pipeline).rpartition("<")[2].rstrip(">")
            threads = tuple(translation.workgroup_size)
            rows[label] = dataclasses.replace(plan.rows[label], pipeline=pipeline, work_group_sizes=threads)
    _require(plan, kept)
    return rows


def _require(plan: GpuPlan, present: Mapping[str, object] | set[str]) -> None:
    for label in plan.schedules:
        if label not in present:
            row = plan.rows[label]
            raise CompileError(
                f"IREE did not keep the config entry options[{row.entries[0]}] on {row.op} {row.shape}"
                f"{row.location and ' at '}{row.location}. Remove the entry, and please report this."
            )
