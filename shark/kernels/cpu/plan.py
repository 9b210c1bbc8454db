"""From a graph and a config to the CPU's kernels."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import cast

from shark.annotate.assign import Assignment, Choice
from shark.annotate.config import Entry
from shark.graph.expr import Load, tensors_read
from shark.graph.matmuls import MatmulShape
from shark.graph.read import Graph
from shark.graph.sizes import ceil_div, input_symbols, largest, typical
from shark.kernels.cpu.attention import MAX_KEYS, MAX_NARROW_HEAD, MAX_NARROW_KEYS, attention_kernel, rows_at_once
from shark.kernels.cpu.matmul import matmul_kernel
from shark.kernels.cpu.methods import format_for, has_narrow_depth, own_format, winograd_for
from shark.kernels.cpu.narrowing import on_words
from shark.kernels.cpu.packing import DEFAULT_MAX_KEYS, Operand, Panels
from shark.kernels.cpu.steps import Steps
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
from shark.kernels.cpu.winograd import Convolution
from shark.kernels.forms import Attention, Contraction, RowProgram, form_of
from shark.kernels.groups import Group, groups_of
from shark.kernels.layout import with_reordered_image
from shark.kernels.plan import Plan
from shark.kernels.splice import splice
from shark.runtime.dispatches import Dispatch
from shark.runtime.formats import F32, Format
from shark.runtime.packing import Packing
from shark.targets import CpuTarget


def plan_cpu(
    graph: Graph, assignment: Assignment, target: CpuTarget, threads: int, packed: Mapping[str, Packing]
) -> Plan:
    """Replaces all that it can in the graph's module by generated kernels."""
    planner = Planner(target, threads, packed)
    for group in find_groups(graph, assignment):
        planner.add(group, assignment.take(group.matmuls, group.joint_shape))
    splice(graph, planner.steps.kernels)
    return planner.plan


def find_groups(graph: Graph, assignment: Assignment, joins: bool = True) -> list[Group]:
    """Without `joins`, each group has one matmul at most."""

    def keeps_together(form: Attention) -> bool:
        # Weights would be read again for every few rows, from further away than keys and values are.
        dots = (form.scores, form.mix.dot)
        has_weights = any(tensor.constant for dot in dots for tensor in tensors_read(dot.rhs))
        return joins and not has_weights and largest(form.mix.dot.over.size, DEFAULT_MAX_KEYS) <= MAX_KEYS

    def may_join(form: Contraction) -> bool:
        return joins and bool(_rhs(form).as_matrices()) and not Convolution.of(form)

    return groups_of(graph, assignment, keeps_together, may_join)


def _rhs(form: Contraction) -> Operand:
    return Operand(form.rhs, form.batch, form.dot.over, form.n)


class Planner:
    def __init__(self, target: CpuTarget, threads: int, packed: Mapping[str, Packing]) -> None:
        self._columns = {(each.parts, each.precision, each.winograd): each.columns for each in packed.values()}
        self.steps = Steps(target)
        self.plan = self.steps.plan
        self._target, self._threads = target, threads
        self._last_read: tuple[Panels, bool] | None = None

    def add(self, group: Group, choices: Sequence[Choice | None]) -> None:
        """`choices` has the config's entry, if any, for each of the group's matmuls."""
        output, value = next(iter(group.values.items()))
        form, first = form_of(output, value), len(self.steps.kernels)
        if isinstance(form, RowProgram):
            self.steps.add_rows(form, value)
        elif isinstance(form, Attention):
            self._add_attention(form, group, choices)
        else:
            is_lone_convolution = len(group.values) == 1 and group.matmuls[0].shape.is_convolution
            if form and is_lone_convolution and (reordered := with_reordered_image(form, value)):
                copy, copying, value = reordered
                if isinstance(form_of(output, value), Contraction):
                    self.steps.add_rows(cast(RowProgram, form_of(copy, copying)), copying)
                    group = dataclasses.replace(group, values={output: value})
            self._add_matmuls(group, choices)
        self.steps.credit(first, tuple(matmul.index for matmul in group.matmuls))

    def _record(self, shape: MatmulShape, entry: Entry, choice: Choice | None) -> None:
        kept = choice.entry.model_dump(include={"precision", "winograd"}) if choice else {}
        self.plan.entries.setdefault(shape, []).append(entry.model_copy(update=kept))

    def _add_matmuls(self, group: Group, choices: Sequence[Choice | None]) -> None:
        choice = choices[0]
        parts = choice.entry.split_k if choice else 1
        forms, sums = group.split(parts)
        operands, notes = [_rhs(form) for form in forms], list[str]()
        format = format_for(choice, operands[0], self._target, notes, has_narrow_depth(operands[0]))
        if not (choice and choice.entry.precision) and all(each.rhs.tensor.is_bf16 for each in forms):
            format = own_format(forms[0], operands[0], self._target)
        winograd = winograd_for(choice, forms[0], format, notes) if operands[0].as_matrices() else None
        if winograd:
            self.steps.add_step(winograd.image_kernel(self._target), group.matmuls[0].shape.dimensions)
            forms = [winograd.product]
        first = forms[0]
        parts_packed = tuple(filter(None, (each.as_matrices() for each in operands)))
        columns = self._columns.get((parts_packed, format.name, winograd.tile if winograd else 0))
        tiles = self._matmul_tiles(choice, forms, format, columns, notes)
        panels = self.steps.pack(operands, tiles.columns, format, winograd)
        shape, row = group.shape, _row(tiles, group, choices, notes, [format], parts)
        self._record(shape, entry_for(tiles, first.batch.size != 1, parts, first.transposed), choice)
        if format.group > 1:
            rows = self.steps.narrow(first, format)
            starts = itertools.accumulate((ceil_div(f.n.size, tiles.columns) * tiles.columns for f in forms), initial=0)
            forms = [
                on_words(form, rows, panels.footer(form.batch.index, form.n.index + start))
                for form, start in zip(forms, starts, strict=False)
            ]
        # A recurrent step reads the weights of the step before, so it starts with those that are still in the cache.
        backwards = self._last_read == (panels, False)
        self._last_read = panels, backwards
        self.steps.add_kernel(matmul_kernel(forms, panels, tiles, self._target, backwards), row)
        if winograd:
            plain = self.steps.in_rows(operands[0]) if format is F32 else None
            self.steps.add_step(winograd.output_kernel(self._target, plain), shape.dimensions)
        for total in sums:
            self.steps.add_rows(*total)

    def _matmul_tiles(
        self, choice: Choice | None, forms: list[Contraction], format: Format, columns: int | None, notes: list[str]
    ) -> Tiles:
        """`columns` is the width of the panels that an earlier build has the weights in."""
        first = forms[0]
        problem = Problem.of(first.batch.size, first.m.size, [f.n.size for f in forms], first.dot.over.size, format)
        tiles = self._tiles(choice, problem, notes, first.transposed)
        fitting = best_register_tiles(problem, self._target, columns) if columns else []
        if fitting and not (choice and choice.entry.vector_tile_sizes):
            tiles = untuned_tiles(problem, self._target, self._threads, fitting[0])
        if first.run and format.group == 1 and tiles.k % first.run:
            tiles = within_scratch(dataclasses.replace(tiles, k=max(1, tiles.k // first.run) * first.run), problem)
            notes += [f"K tile rounded to whole runs of {first.run}"] * bool(
                choice and choice.entry.work_group_tile_sizes
            )
        return tiles

    def _add_attention(self, form: Attention, group: Group, choices: Sequence[Choice | None]) -> None:
        mix, depth, key, notes = form.mix, form.scores.over, form.mix.dot.over, list[str]()
        operands = Operand(cast(Load, form.scores.rhs), mix.batch, depth, key), _rhs(mix)
        is_short = largest(key.size, DEFAULT_MAX_KEYS) <= MAX_NARROW_KEYS and depth.size in range(MAX_NARROW_HEAD + 1)
        formats = [format_for(*pair, self._target, notes, is_short) for pair in zip(choices, operands, strict=False)]
        first, second = (
            self._tiles(choice, Problem.of(mix.batch.size, mix.m.size, [each.n.size], each.k.size, format), notes)
            for choice, each, format in zip(choices, operands, formats, strict=False)
        )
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
        notes = [note for note in dict.fromkeys(notes) if not note.startswith("tile ")]
        self.plan.limits.update({s.name: DEFAULT_MAX_KEYS for s in input_symbols(key.size) if s.high is None})
        keys, values = (
            self.steps.pack([each], tiles.columns, format)
            for each, tiles, format in zip(operands, (first, second), formats, strict=True)
        )
        for matmul, tiles, choice in zip(group.matmuls, (first, second), choices, strict=True):
            self._record(matmul.shape, entry_for(tiles, matmul.shape.is_batched), choice)
        notes.append(f"second vector tile {second.rows}x{second.columns}x{second.unroll}")
        row = _row(first, group, choices, notes, formats)
        self.steps.add_kernel(attention_kernel(form, keys, values, first, second, self._target), row)

    def _attention_share(self, mix: Contraction, rows: int) -> tuple[int, int]:
        batch, m = mix.batch.size, mix.m.size
        if not (isinstance(batch, int) and isinstance(m, int)):
            return 1, ceil_div(24, rows) * rows

        def cost(height: int) -> float:
            return finish_time(
                batch * ceil_div(m, height), (height + 1) * typical(mix.dot.over.size * mix.n.size), self._threads
            )

        return 1, min(sorted({even_share(m, ceil_div(m, blocks), rows) for blocks in range(1, 33)}), key=cost)

    def _tiles(self, choice: Choice | None, problem: Problem, notes: list[str], transposed: bool = False) -> Tiles:
        if choice is None:
            return untuned_tiles(problem, self._target, self._threads)
        tiles, changes = fitted_tiles(
            choice.entry, problem, self._target, self._threads, transposed=transposed, foreign=choice.foreign
        )
        notes += changes
        return tiles


def _row(
    tiles: Tiles,
    group: Group,
    choices: Sequence[Choice | None],
    notes: list[str],
    formats: Sequence[Format],
    parts: int = 1,
) -> Dispatch:
    batch = (tiles.batch,) if group.shape.is_batched or parts > 1 else ()
    return dataclasses.replace(
        group.row(choices),
        pipeline="CPU",
        work_group_tile_sizes=(*batch, tiles.m, tiles.n, tiles.k),
        vector_tile_sizes=(tiles.rows, tiles.columns, tiles.unroll),
        split_k=parts,
        precision=", ".join(dict.fromkeys(each.name for each in formats)) if set(formats) != {F32} else "",
        notes=tuple(notes),
    )
