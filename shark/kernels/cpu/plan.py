"""From a graph and a config to the CPU's kernels."""

import dataclasses
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import cast

from shark.annotate.assign import Assignment, Choice
from shark.annotate.config import Entry
from shark.graph.expr import Expr, Load, Reduce, Tensor, find, load, replace, tensors_read
from shark.graph.index import Var
from shark.graph.matmuls import MatmulShape
from shark.graph.read import Graph
from shark.graph.sizes import Size, ceil_div, input_symbols, largest, typical
from shark.kernels.cpu.attention import MAX_KEYS, MAX_NARROW_HEAD, MAX_NARROW_KEYS, attention_kernel, rows_at_once
from shark.kernels.cpu.dots import limits_pairs
from shark.kernels.cpu.matmul import matmul_kernel
from shark.kernels.cpu.methods import format_for, own_format, winograd_for
from shark.kernels.cpu.narrowing import NarrowRows, left_rows, narrow_kernel, narrowing_row_kernel, on_words
from shark.kernels.cpu.packing import DEFAULT_MAX_KEYS, Operand, Panels, pack_kernel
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
from shark.kernels.cpu.windows import Window, window_kernel
from shark.kernels.cpu.winograd import Convolution, Winograd
from shark.kernels.forms import Attention, Contraction, RowProgram, form_of
from shark.kernels.fusion import split_k
from shark.kernels.groups import Group, groups_of
from shark.kernels.kernel import Kernel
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
    splice(graph, planner.kernels)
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


def _spelt(*sizes: Size) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in sizes)


def _rhs(form: Contraction) -> Operand:
    return Operand(form.rhs, form.batch, form.dot.over, form.n)


class Planner:
    def __init__(self, target: CpuTarget, threads: int, packed: Mapping[str, Packing]) -> None:
        self._columns = {(each.parts, each.precision): each.columns for each in packed.values()}
        self.plan = Plan()
        self.kernels: list[tuple[Kernel, str]] = []
        self._target, self._threads = target, threads
        self._panels: dict[object, Panels] = {}
        self._narrow_rows: dict[object, NarrowRows] = {}
        self._indices: tuple[int, ...] = ()  # of the matmuls in the group being added
        self._last_read: tuple[Panels, bool] | None = None
        self._stored: dict[Tensor, Expr] = {}
        self._row_programs: dict[Tensor, tuple[int, RowProgram]] = {}  # with their places in `kernels`

    def add(self, group: Group, choices: Sequence[Choice | None]) -> None:
        """`choices` has the config's entry, if any, for each of the group's matmuls."""
        output, value = next(iter(group.values.items()))
        form, self._indices = form_of(output, value), tuple(matmul.index for matmul in group.matmuls)
        if isinstance(form, RowProgram):
            self._add_rows(form, value)
        elif isinstance(form, Attention):
            self._add_attention(form, group, choices)
        else:
            self._add_matmuls(group, choices)

    def _add_kernel(self, kernel: Kernel, row: Dispatch) -> None:
        label = f"shark.{len(self.kernels)}"
        self.kernels.append((kernel, label))
        # A table that is looked up in is not read whole, so no input counts for more than weights would.
        sizes = [tensor.size for tensor in (*kernel.outputs, *kernel.inputs)]
        elements = sum(sizes) if row.matmuls else sum(min(typical(size), 16 * typical(sizes[0])) for size in sizes)
        is_fixed = all(isinstance(size, int) for size in sizes)
        self.plan.rows[label] = dataclasses.replace(
            row, indices=self._indices, elements=typical(elements) if is_fixed else None
        )

    def _add_step(self, kernel: Kernel, shape: str) -> None:
        self._add_kernel(kernel, Dispatch(kernel.name.replace("_", " "), shape, "untuned"))

    def _record(self, shape: MatmulShape, entry: Entry, choice: Choice | None) -> None:
        kept = choice.entry.model_dump(include={"precision", "winograd"}) if choice else {}
        self.plan.entries.setdefault(shape, []).append(entry.model_copy(update=kept))

    def _add_rows(self, form: RowProgram, value: Expr) -> None:
        length = next((node.over.size for node in find(Reduce, form.value) if not form.reduces_rows), None)
        window = Window.of(form.output, value, self._stored) if length else None
        self._stored[form.output] = value
        if not length:
            self._row_programs[form.output] = len(self.kernels), form
        shape = _spelt(form.output.size, length) if length else _spelt(form.row.size, form.column.size)
        if window:
            window = dataclasses.replace(window, form=self._with_packed_filters(window.form))
            self._add_step(window_kernel(window, self._target), shape)
        else:
            self._add_step(row_kernel(self._with_packed_filters(form) if length else form, self._target), shape)

    def _with_packed_filters(self, form: RowProgram) -> RowProgram:
        """A depthwise filter comes channel by channel, and vectors need it tap by tap."""
        (taps,), channel, packed = {node.over for node in find(Reduce, form.value)}, form.column, dict[Expr, Expr]()
        for node in find(Load, form.value):
            operand = Operand(node, Var("b", 1), taps, channel)
            if node.variables == {taps, channel} and node.offset.stride(channel) != 1 and operand.as_matrices():
                panels = self._pack([operand], typical(channel.size), F32)
                packed[node] = load(panels.tensor, taps.index * channel.size + channel.index)
        return dataclasses.replace(form, value=replace(form.value, packed))

    def _add_matmuls(self, group: Group, choices: Sequence[Choice | None]) -> None:
        choice = choices[0]
        parts = choice.entry.split_k if choice else 1
        values, sums = group.values, {}
        if parts > 1:
            pairs = [list(split_k(output, value, parts).items()) for output, value in values.items()]
            values, sums = dict(pair[0] for pair in pairs), dict(pair[1] for pair in pairs)
        forms = [cast(Contraction, form_of(output, value)) for output, value in values.items()]
        operands, notes = [_rhs(form) for form in forms], list[str]()
        format = format_for(choice, operands[0], self._target, notes)
        if not (choice and choice.entry.precision) and all(each.rhs.tensor.is_bf16 for each in forms):
            format = own_format(forms[0], operands[0], self._target)
        winograd = winograd_for(choice, forms[0], format, notes) if operands[0].as_matrices() else None
        if winograd:
            self._add_step(winograd.image_kernel(self._target), group.matmuls[0].shape.dimensions)
            forms = [winograd.product]
        first = forms[0]
        tiles = self._matmul_tiles(choice, forms, operands, format, notes)
        panels = self._pack(operands, tiles.columns, format, winograd)
        shape = group.joint_shape or group.matmuls[0].shape
        row = _row(shape, tiles, group, choices, notes, [format], parts)
        if len(forms) > 1:
            row = dataclasses.replace(row, op=f"{len(forms)} {'convs' if shape.is_convolution else 'matmuls'} as one")
        self._record(shape, entry_for(tiles, first.batch.size != 1, parts, first.transposed), choice)
        if format.group > 1:
            rows = self._narrow(first, format)
            starts = itertools.accumulate((ceil_div(f.n.size, tiles.columns) * tiles.columns for f in forms), initial=0)
            forms = [
                on_words(form, rows, panels.footer(form.batch.index, form.n.index + start))
                for form, start in zip(forms, starts, strict=False)
            ]
        # A recurrent step reads the weights of the step before, so it starts with those that are still in the cache.
        backwards = self._last_read == (panels, False)
        self._last_read = panels, backwards
        self._add_kernel(matmul_kernel(forms, panels, tiles, self._target, backwards), row)
        if winograd:
            self._add_step(winograd.output_kernel(self._target), shape.dimensions)
        for output, value in sums.items():
            self._add_rows(cast(RowProgram, form_of(output, value)), value)

    def _matmul_tiles(
        self, choice: Choice | None, forms: list[Contraction], operands: list[Operand], format: Format, notes: list[str]
    ) -> Tiles:
        first = forms[0]
        problem = Problem.of(first.batch.size, first.m.size, [f.n.size for f in forms], first.dot.over.size, format)
        tiles = self._tiles(choice, problem, notes, first.transposed)
        columns = self._columns.get((tuple(filter(None, (each.as_matrices() for each in operands))), format.name))
        if columns and not (choice and choice.entry.vector_tile_sizes):
            registers = best_register_tiles(problem, self._target, columns)[0]
            tiles = untuned_tiles(problem, self._target, self._threads, registers)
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
        formats = [
            format_for(*pair, self._target, notes, may_narrow=is_short) for pair in zip(choices, operands, strict=False)
        ]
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
            self._pack([each], tiles.columns, format)
            for each, tiles, format in zip(operands, (first, second), formats, strict=True)
        )
        for matmul, tiles, choice in zip(group.matmuls, (first, second), choices, strict=True):
            self._record(matmul.shape, entry_for(tiles, matmul.shape.is_batched), choice)
        notes.append(f"second vector tile {second.rows}x{second.columns}x{second.unroll}")
        row = dataclasses.replace(_row(group.matmuls[0].shape, first, group, choices, notes, formats), op="attention")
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

    def _tiles(self, choice: Choice | None, problem: Problem, notes: list[str], transposed: bool = False) -> Tiles:
        if choice is None:
            return untuned_tiles(problem, self._target, self._threads)
        tiles, changes = fitted_tiles(
            choice.entry, problem, self._target, self._threads, transposed=transposed, foreign=choice.foreign
        )
        notes += changes
        return tiles

    def _pack(self, operands: list[Operand], columns: int, format: Format, winograd: Winograd | None = None) -> Panels:
        tile = winograd.tile if winograd else 0
        key = (*operands, columns, format, tile)
        if key not in self._panels:
            batches, k = next((each.batches for each in operands if each.batches != 1), 1), operands[0].k.size
            if winograd:
                batches, k = winograd.product.batch.size, winograd.product.dot.over.size
            panels = self._panels[key] = Panels.of(batches, [each.n.size for each in operands], k, columns, format)
            if parts := tuple(filter(None, (operand.as_matrices() for operand in operands))):
                packing = Packing(columns, parts, format.name, limits_pairs(format, self._target), tile)
                panels.tensor.weight = f"packed_{hashlib.sha256(repr(packing).encode()).hexdigest()[:16]}"
                self.plan.packings[panels.tensor.weight] = packing
            else:
                shape = f"{_spelt(batches)} x {_spelt(k, operands[0].n.size)}".removeprefix("1 x ")
                self._add_step(pack_kernel(operands[0], panels, self._target), shape)
        return self._panels[key]

    def _narrow(self, form: Contraction, format: Format) -> NarrowRows:
        """The left operand in `format`. A row program that produces it narrows it too."""
        key, k = (form.lhs, form.batch, form.m, form.dot.over, format), form.dot.over
        if key not in self._narrow_rows:
            rows = self._narrow_rows[key] = left_rows(form, format)
            place, producer = self._row_programs.get(form.lhs.tensor, (0, None))
            is_plain = form.lhs.offset is form.m.index * k.size + k.index
            if producer and is_plain and (producer.row.size, producer.column.size) == (form.m.size, k.size):
                del self._row_programs[producer.output]
                self.kernels[place] = narrowing_row_kernel(producer, rows, self._target), self.kernels[place][1]
            else:
                self._add_step(narrow_kernel(form, rows, self._target), _spelt(form.m.size, k.size))
        return self._narrow_rows[key]


def _row(
    shape: MatmulShape,
    tiles: Tiles,
    group: Group,
    choices: Sequence[Choice | None],
    notes: list[str],
    formats: Sequence[Format],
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
        precision=", ".join(dict.fromkeys(each.name for each in formats)) if set(formats) != {F32} else "",
        notes=tuple(notes),
        location=group.matmuls[0].location,
    )
