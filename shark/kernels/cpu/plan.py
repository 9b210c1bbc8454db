"""From a graph and a config to the CPU's kernels."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import cast

from shark.annotate.assign import Assignment, Choice
from shark.graph.expr import Load, Reduce, find, tensors_read
from shark.graph.matmuls import MatmulShape
from shark.graph.read import Graph
from shark.graph.sizes import Size, ceil_div, input_symbols, largest, typical
from shark.kernels.cpu.attention import DEFAULT_MAX_KEYS, MAX_KEYS, attention_kernel, rows_at_once
from shark.kernels.cpu.matmul import matmul_kernel
from shark.kernels.cpu.packing import Operand, Panels, pack_kernel
from shark.kernels.cpu.rows import row_kernel
from shark.kernels.cpu.tiles import (
    Problem,
    Tiles,
    best_register_tiles,
    entry_for,
    even_share,
    finish_time,
    fitted_tiles,
    untuned_tiles,
    within_scratch,
)
from shark.kernels.forms import Attention, Contraction, RowProgram, form_of
from shark.kernels.fusion import split_k
from shark.kernels.groups import Group, groups_of
from shark.kernels.kernel import Kernel
from shark.kernels.plan import Plan
from shark.kernels.splice import splice
from shark.runtime.dispatches import Dispatch
from shark.runtime.weights import Packing
from shark.targets import CpuTarget


def plan_cpu(
    graph: Graph, assignment: Assignment, target: CpuTarget, threads: int, packed: Mapping[str, Packing]
) -> Plan:
    """Replaces all that it can in the graph's module by generated kernels."""
    planner = Planner(target, threads, packed)
    for group in find_groups(graph, assignment):
        planner.add(group, assignment.take(group.matmuls, group.joint_shape))
    splice(graph, planner.kernels)
    return planner.plan


def find_groups(graph: Graph, assignment: Assignment, joins: bool = True) -> list[Group]:
    """Without `joins`, each group has one matmul at most."""

    def keeps_together(form: Attention) -> bool:
        # Weights would be read again for every few rows, from further away than keys and values are.
        dots = (form.scores, form.mix.dot)
        has_weights = any(tensor.constant for dot in dots for tensor in tensors_read(dot.rhs))
        return joins and not has_weights and largest(form.mix.dot.over.size, DEFAULT_MAX_KEYS) <= MAX_KEYS

    return groups_of(graph, assignment, keeps_together, lambda form: joins and bool(_rhs(form).as_matrices()))


def _spelt(*sizes: Size) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in sizes)


def _rhs(form: Contraction) -> Operand:
    return Operand(form.rhs, form.batch, form.dot.over, form.n)


class Planner:
    def __init__(self, target: CpuTarget, threads: int, packed: Mapping[str, Packing]) -> None:
        self._columns = {packing.parts: packing.columns for packing in packed.values()}
        self.plan = Plan()
        self.kernels: list[tuple[Kernel, str]] = []
        self._target, self._threads = target, threads
        self._panels: dict[object, Panels] = {}

    def add(self, group: Group, choices: Sequence[Choice | None]) -> None:
        """`choices` has the config's entry, if any, for each of the group's matmuls."""
        output, value = next(iter(group.values.items()))
        form = form_of(output, value)
        if isinstance(form, RowProgram):
            self._add_rows(form)
        elif isinstance(form, Attention):
            self._add_attention(form, group, choices)
        else:
            self._add_matmuls(group, choices)

    def _add_kernel(self, kernel: Kernel, row: Dispatch) -> None:
        label = f"shark.{len(self.kernels)}"
        self.kernels.append((kernel, label))
        self.plan.rows[label] = row

    def _record(self, shape: MatmulShape, tiles: Tiles, parts: int = 1, transposed: bool = False) -> None:
        self.plan.entries.setdefault(shape, []).append(
            entry_for(tiles, shape.is_batched or parts > 1, parts, transposed)
        )

    def _add_rows(self, form: RowProgram) -> None:
        kernel = row_kernel(form, self._target)
        length = next((node.over.size for node in find(Reduce, form.value) if not form.reduces_rows), None)
        shape = _spelt(form.output.size, length) if length else _spelt(form.row.size, form.column.size)
        self._add_kernel(kernel, Dispatch(kernel.name, shape, "untuned"))

    def _add_matmuls(self, group: Group, choices: Sequence[Choice | None]) -> None:
        choice = choices[0]
        parts = choice.entry.split_k if choice else 1
        values, sums = group.values, {}
        if parts > 1:
            pairs = [list(split_k(output, value, parts).items()) for output, value in values.items()]
            values, sums = dict(pair[0] for pair in pairs), dict(pair[1] for pair in pairs)
        forms = [cast(Contraction, form_of(output, value)) for output, value in values.items()]
        first = forms[0]
        problem = Problem.of(first.batch.size, first.m.size, tuple(f.n.size for f in forms), first.dot.over.size)
        tiles, notes = self._tiles(choice, problem, first.transposed)
        columns = self._columns.get(tuple(filter(None, (_rhs(form).as_matrices() for form in forms))))
        if columns and not choice:
            tiles = untuned_tiles(
                problem, self._target, self._threads, best_register_tiles(problem, self._target, columns)[0]
            )
        if first.run and tiles.k % first.run:
            tiles = within_scratch(dataclasses.replace(tiles, k=max(1, tiles.k // first.run) * first.run), problem)
            notes += [f"K tile rounded to whole runs of {first.run}"] * bool(choice)
        panels = self._pack([_rhs(form) for form in forms], tiles.columns)
        shape = group.joint_shape or group.matmuls[0].shape
        row = _row(shape, tiles, group, choices, notes, parts)
        if len(forms) > 1:
            row = dataclasses.replace(row, op=f"{len(forms)} {'convs' if shape.is_convolution else 'matmuls'} as one")
        self._record(shape, tiles, parts, first.transposed)
        self._add_kernel(matmul_kernel(forms, panels, tiles, self._target), row)
        for output, value in sums.items():
            self._add_rows(cast(RowProgram, form_of(output, value)))

    def _add_attention(self, form: Attention, group: Group, choices: Sequence[Choice | None]) -> None:
        mix, depth, key = form.mix, form.scores.over, form.mix.dot.over
        first, notes = self._tiles(choices[0], Problem.of(mix.batch.size, mix.m.size, (key.size,), depth.size))
        second, more = self._tiles(choices[1], Problem.of(mix.batch.size, mix.m.size, (mix.n.size,), key.size))
        # The two contractions share one work group, which spans whole rows.
        asked = [c and c.entry.work_group_tile_sizes and t for c, t in zip(choices, (first, second), strict=True)]
        share = next(filter(None, asked), None)
        batch, m = (share.batch, share.m) if share else self._attention_share(mix, rows_at_once(first, second))
        first = dataclasses.replace(first, batch=batch, m=m, n=typical(key.size), k=typical(depth.size))
        second = dataclasses.replace(second, batch=batch, m=m, n=typical(mix.n.size), k=typical(key.size))
        for tiles, given in zip((first, second), choices, strict=True):
            sizes = given and given.entry.work_group_tile_sizes
            if sizes and tuple(sizes[-3:]) != (m, tiles.n, tiles.k):
                notes.append("fused attention has one M tile and takes N and K whole")
        notes = [note for note in dict.fromkeys([*notes, *more]) if not note.startswith("tile ")]
        self.plan.limits.update({s.name: DEFAULT_MAX_KEYS for s in input_symbols(key.size) if s.high is None})
        keys = self._pack([Operand(cast(Load, form.scores.rhs), mix.batch, depth, key)], first.columns)
        values = self._pack([_rhs(mix)], second.columns)
        for matmul, tiles in zip(group.matmuls, (first, second), strict=True):
            self._record(matmul.shape, tiles)
        notes.append(f"second vector tile {second.rows}x{second.columns}x{second.unroll}")
        row = dataclasses.replace(_row(group.matmuls[0].shape, first, group, choices, notes), op="attention")
        self._add_kernel(attention_kernel(form, keys, values, first, second, self._target), row)

    def _attention_share(self, mix: Contraction, rows: int) -> tuple[int, int]:
        batch, m = mix.batch.size, mix.m.size
        if not (isinstance(batch, int) and isinstance(m, int)):
            return 1, ceil_div(24, rows) * rows

        def cost(height: int) -> float:
            return finish_time(
                batch * ceil_div(m, height), (height + 1) * typical(mix.dot.over.size * mix.n.size), self._threads
            )

        return 1, min(sorted({even_share(m, ceil_div(m, blocks), rows) for blocks in range(1, 33)}), key=cost)

    def _tiles(self, choice: Choice | None, problem: Problem, transposed: bool = False) -> tuple[Tiles, list[str]]:
        if choice is None:
            return untuned_tiles(problem, self._target, self._threads), []
        return fitted_tiles(
            choice.entry, problem, self._target, self._threads, transposed=transposed, foreign=choice.foreign
        )

    def _pack(self, operands: list[Operand], columns: int) -> Panels:
        key = (*operands, columns)
        if key not in self._panels:
            panels = self._panels[key] = Panels.for_operands(operands, columns)
            if parts := tuple(filter(None, (operand.as_matrices() for operand in operands))):
                packing = Packing(columns, parts)
                panels.tensor.weight = f"packed_{hashlib.sha256(repr(packing).encode()).hexdigest()[:16]}"
                self.plan.packings[panels.tensor.weight] = packing
            else:
                shape = f"{_spelt(panels.batches)} x {_spelt(panels.depth, operands[0].n.size)}".removeprefix("1 x ")
                self._add_kernel(pack_kernel(operands[0], panels, self._target), Dispatch("pack", shape, "untuned"))
        return self._panels[key]


def _row(
    shape: MatmulShape,
    tiles: Tiles,
    group: Group,
    choices: Sequence[Choice | None],
    notes: list[str],
    parts: int = 1,
) -> Dispatch:
    batch = (tiles.batch,) if shape.is_batched or parts > 1 else ()
    entries = tuple(dict.fromkeys(choice.number for choice in choices if choice))
    return Dispatch(
        op=shape.op,
        shape=shape.dimensions,
        source="config" if entries else "untuned",
        entries=entries,
        matmuls=len(group.matmuls),
        flops=sum(matmul.shape.flops for matmul in group.matmuls),
        pipeline="CPU",
        work_group_tile_sizes=(*batch, tiles.m, tiles.n, tiles.k),
        vector_tile_sizes=(tiles.rows, tiles.columns, tiles.unroll),
        split_k=parts,
        notes=tuple(notes),
        location=group.matmuls[0].location,
    )
