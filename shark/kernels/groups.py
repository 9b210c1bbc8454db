"""Sorting a graph's fused tensors into kernels, for any device."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shark.annotate.assign import Assignment
from shark.graph.expr import Dot, Expr, Tensor, find, tensors_read
from shark.graph.matmuls import Matmul, MatmulShape
from shark.graph.read import Graph
from shark.kernels.forms import Attention, Contraction, form_of
from shark.kernels.fusion import fuse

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
