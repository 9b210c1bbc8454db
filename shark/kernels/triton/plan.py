"""From a graph and a config to Triton's kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from shark.annotate.assign import Assignment, Choice
from shark.graph.expr import tensors_read
from shark.graph.matmuls import Matmul, MatmulShape
from shark.graph.read import Graph
from shark.graph.sizes import example
from shark.kernels.forms import Attention, Contraction, RowProgram, form_of
from shark.kernels.groups import MAX_SIDE_BY_SIDE, Group, groups_of
from shark.kernels.plan import Plan
from shark.kernels.triton.attention import attention_kernel, fits_one_kernel
from shark.kernels.triton.builder import can_write
from shark.kernels.triton.kernel import MAX_BINDINGS, WARP, TritonKernel
from shark.kernels.triton.layout import with_k_innermost
from shark.kernels.triton.matmul import matmul_kernel
from shark.kernels.triton.ptx import triton_version
from shark.kernels.triton.rows import row_kernel, suits_triton
from shark.kernels.triton.settings import (
    PIPELINE,
    Settings,
    attention_settings,
    matmul_settings,
    precision_of,
    side_for,
)
from shark.runtime.dispatches import Dispatch
from shark.targets import GpuTarget


@dataclass(frozen=True)
class Launch:
    kernel: TritonKernel
    row: Dispatch
    choice: Choice | None = None  # the entry that has its tile


def is_triton(choice: Choice | None) -> bool:
    return choice is not None and choice.entry.pipeline == PIPELINE


def triton_groups(graph: Graph, assignment: Assignment, takes: Callable[[int], bool]) -> list[Group]:
    """The groups that Triton can compute. Attention is one if Triton `takes` the serials of both its matmuls."""

    def keeps_together(form: Attention) -> bool:
        return takes(form.scores.serial) and takes(form.mix.dot.serial) and fits_one_kernel(form)

    def may_join(form: Contraction) -> bool:
        """Its share of the bindings: its output, and all that it reads but the left operand."""
        return len(tensors_read(form.value)) <= (MAX_BINDINGS - 1) // MAX_SIDE_BY_SIDE

    groups = groups_of(graph, assignment, keeps_together, may_join, reorders=False)
    return [group for group in groups if can_write(group.values)]


class TritonPlanner:
    """Takes the matmuls whose entries name Triton and, if there are any, the row programs between them."""

    def __init__(self, graph: Graph, assignment: Assignment, target: GpuTarget, plan: Plan) -> None:
        self.launches: dict[str, Launch] = {}  # by label, in program order
        self.precisions: dict[int, str] = {}  # by the serial of each matmul that was taken
        self._values_of: dict[int, int] = {}  # by a fused attention's second matmul: the place of its values
        self._target, self._plan = target, plan
        if not any(map(is_triton, assignment.choices)):
            return

        groups = triton_groups(graph, assignment, lambda serial: is_triton(assignment.chosen(serial)))
        named = [g for g in groups if g.matmuls and all(map(is_triton, assignment.offer(g.matmuls, g.joint_shape)))]
        for group in groups if named else ():
            form = form_of(*next(iter(group.values.items())))
            if isinstance(form, RowProgram) and suits_triton(form):
                self._add_rows(form)
            elif any(group is each for each in named):
                choices = cast(list[Choice], assignment.take(group.matmuls, group.joint_shape))
                for matmul, choice in zip(group.matmuls, choices, strict=True):
                    self.precisions[matmul.serial] = precision_of(choice, target)
                if triton_version() is None:
                    raise choices[0].error("pipeline", f"{PIPELINE} needs Triton. Install shark's `cuda` extra.")
                if isinstance(form, Attention):
                    self._add_attention(form, group, choices)
                else:
                    self._add_matmuls(group, choices)

    def stored_operands(self, matmul: Matmul) -> list[int]:
        """The places of its operands, but for a softmax's weights, which exist only inside the kernel."""
        return [self._values_of[matmul.serial]] if matmul.serial in self._values_of else [0, 1]

    def _add(self, launch: Launch) -> None:
        self.launches[f"shark.triton.{len(self.launches)}"] = launch

    def _add_rows(self, form: RowProgram) -> None:
        kernel = row_kernel(form)
        threads = (kernel.warps * WARP, 1, 1)
        self._add(
            Launch(
                kernel, Dispatch(kernel.name, form.dimensions, "untuned", pipeline=PIPELINE, work_group_sizes=threads)
            )
        )

    def _add_matmuls(self, group: Group, choices: Sequence[Choice]) -> None:
        settings = matmul_settings(choices[0], group.shape, self._target)
        if settings.precision == "tf32":
            pairs = zip(group.values.items(), group.matmuls, strict=True)
            values = {output: with_k_innermost(output, value, matmul.op) for (output, value), matmul in pairs}
            group = dataclasses.replace(group, values=values)
        forms, sums = group.split(choices[0].entry.split_k)
        kernel = matmul_kernel(forms, settings.transposed() if forms[0].transposed else settings)
        self._add(Launch(kernel, self._row(settings, group, choices), choices[0]))
        for form, _ in sums:
            self._add_rows(form)

    def _add_attention(self, form: Attention, group: Group, choices: Sequence[Choice]) -> None:
        scores, mix = group.matmuls
        # A model may write either matmul as its transpose.
        queries, keys, width = (example(var.size) for var in (form.mix.m, form.mix.dot.over, form.mix.n))
        shapes = [MatmulShape(1, queries, keys, scores.shape.k), MatmulShape(1, queries, width, keys)]
        settings = attention_settings(choices[0], choices[1], shapes, self._target)
        row = self._row(settings, group, choices)
        second = dataclasses.replace(settings, n=side_for(width), k=settings.n, precision=self.precisions[mix.serial])
        self._plan.entries.setdefault(mix.shape, []).append(second.entry(mix.shape))
        self._values_of[mix.serial] = int(not form.mix.transposed)
        self._add(Launch(attention_kernel(form, settings, second.precision), row, choices[0]))

    def _row(self, settings: Settings, group: Group, choices: Sequence[Choice]) -> Dispatch:
        """Also records the settings, as the entry for the group's shape."""
        entry = settings.entry(group.shape, choices[0].entry.split_k)
        self._plan.entries.setdefault(group.shape, []).append(entry)
        precisions = dict.fromkeys(self.precisions[matmul.serial] for matmul in group.matmuls)
        return dataclasses.replace(
            group.row(choices),
            pipeline=PIPELINE,
            work_group_tile_sizes=tuple(entry.work_group_tile_sizes or ()),
            work_group_sizes=tuple(entry.work_group_sizes or ()),
            pipeline_depth=settings.stages,
            split_k=entry.split_k,
            precision="" if list(precisions) == ["f32"] else ", ".join(precisions),
            notes=settings.notes,
        )
