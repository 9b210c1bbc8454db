"""Sorting a graph's fused tensors into kernels, for any device."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from shark.annotate.assign import Assignment, Choice
from shark.graph.expr import Dot, Expr, Tensor, find, tensors_read
from shark.graph.matmuls import Matmul, MatmulShape
from shark.graph.read import Graph
from shark.kernels.forms import Attention, Contraction, RowProgram, form_of
from shark.kernels.fusion import fuse, split_k
from shark.runtime.dispatches import Dispatch

MAX_SIDE_BY_SIDE = 4


@dataclass(frozen=True)
class Group:
    """What one kernel computes: a row program, attention, or matmuls that share their left operand."""

    values: dict[Tensor, Expr]
    matmuls: tuple[Matmul, ...]

    @property
    def joint_shape(self) -> MatmulShape | None:
        """Of matmuls that lie side by side, taken as one."""
        if len(self.values) == 1:
            return None
        return dataclasses.replace(self.matmuls[0].shape, n=sum(matmul.shape.n for matmul in self.matmuls))

    @property
    def shape(self) -> MatmulShape:
        return self.joint_shape or self.matmuls[0].shape

    def split(self, parts: int) -> tuple[list[Contraction], list[tuple[RowProgram, Expr]]]:
        """Its matmuls with K in `parts`, and the kernels that then add the parts up."""
        values, sums = self.values, {}
        if parts > 1:
            pairs = [list(split_k(output, value, parts).items()) for output, value in values.items()]
            values, sums = dict(pair[0] for pair in pairs), dict(pair[1] for pair in pairs)
        products = [cast(Contraction, form_of(output, value)) for output, value in values.items()]
        return products, [(cast(RowProgram, form_of(output, value)), value) for output, value in sums.items()]

    def row(self, choices: Sequence[Choice | None]) -> Dispatch:
        """What `runner.dispatches` says of it on any device."""
        entries, op = tuple(dict.fromkeys(choice.number for choice in choices if choice)), self.shape.op
        if len(self.values) > 1:
            op = f"{len(self.values)} {'convs' if self.shape.is_convolution else 'matmuls'} as one"
        return Dispatch(
            op="attention" if len(self.matmuls) > len(self.values) else op,
            shape=self.shape.dimensions,
            source="config" if entries else "untuned",
            entries=entries,
            matmuls=len(self.matmuls),
            indices=tuple(matmul.index for matmul in self.matmuls),
            flops=sum(matmul.shape.flops for matmul in self.matmuls),
            location=self.matmuls[0].location,
        )


def groups_of(
    graph: Graph,
    assignment: Assignment,
    keeps_together: Callable[[Attention], bool],
    may_join: Callable[[Contraction], bool],
    reorders: bool = True,
) -> list[Group]:
    """The two tests say what the device's kernels can do. `reorders` needs every group to become a kernel."""
    matmuls = {matmul.serial: matmul for matmul in graph.matmuls}

    def is_whole(form: Attention) -> bool:
        return all(assignment.split_k(dot.serial) == 1 for dot in (form.scores, form.mix.dot)) and keeps_together(form)

    order = {tensor: number for number, tensor in enumerate(graph.tensors)}
    groups: list[dict[Tensor, Expr]] = []
    open_groups: dict[object, dict[Tensor, Expr]] = {}
    for output, value in fuse(graph, is_whole, reorders).items():
        form = form_of(output, value)
        if isinstance(form, Contraction) and not form.transposed and may_join(form):
            shape = matmuls[form.dot.serial].shape
            key = (
                output.value.owner.operation.block,
                shape.is_convolution,
                form.lhs,
                form.dot.over,
                form.batch,
                form.m,
                shape.b,
                shape.m,
                assignment.settings(form.dot.serial),
            )
            group = open_groups.get(key)
            # The joint kernel runs where its first matmul did, so all that it reads must exist by then.
            if group and len(group) < MAX_SIDE_BY_SIDE:
                first = order[next(iter(group))]
                if all(t.constant or order.get(t, -1) < first for t in tensors_read(value)):
                    group[output] = value
                    continue
            groups.append({output: value})
            open_groups[key] = groups[-1]
        else:
            groups.append({output: value})
    return [Group(values, _matmuls_in(values, matmuls)) for values in groups]


def _matmuls_in(values: dict[Tensor, Expr], matmuls: Mapping[int, Matmul]) -> tuple[Matmul, ...]:
    return tuple(matmuls[serial] for serial in dict.fromkeys(dot.serial for dot in find(Dot, *values.values())))
