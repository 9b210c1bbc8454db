"""The kernels of a call so far, and those that need no tiles: row programs, and the preparing of operands."""

import dataclasses
import hashlib

from shark.graph.expr import Expr, Load, Tensor, find, load, replace
from shark.graph.index import Var
from shark.graph.sizes import spelt, typical
from shark.kernels.cpu.dots import limits_pairs
from shark.kernels.cpu.narrowing import NarrowRows, left_rows, narrow_kernel, narrowing_row_kernel
from shark.kernels.cpu.packing import Operand, Panels, pack_kernel
from shark.kernels.cpu.rows import row_kernel
from shark.kernels.cpu.windows import Window, window_kernel
from shark.kernels.cpu.winograd import Winograd
from shark.kernels.forms import Contraction, RowProgram
from shark.kernels.kernel import Kernel
from shark.kernels.plan import Plan
from shark.runtime.dispatches import Dispatch
from shark.runtime.formats import F32, Format
from shark.runtime.packing import Packing
from shark.targets import CpuTarget


class Steps:
    def __init__(self, target: CpuTarget) -> None:
        self.plan = Plan()
        self.kernels: list[tuple[Kernel, str]] = []
        self._target = target
        self._panels: dict[object, Panels] = {}
        self._narrow_rows: dict[object, NarrowRows] = {}
        self._stored: dict[Tensor, Expr] = {}
        self._row_programs: dict[Tensor, tuple[int, RowProgram]] = {}  # with their places in `kernels`

    def add_kernel(self, kernel: Kernel, row: Dispatch) -> None:
        label = f"shark.{len(self.kernels)}"
        self.kernels.append((kernel, label))
        # A table that is looked up in is not read whole, so no input counts for more than weights would.
        sizes = [tensor.size for tensor in (*kernel.outputs, *kernel.inputs)]
        elements = sum(sizes) if row.matmuls else sum(min(typical(size), 16 * typical(sizes[0])) for size in sizes)
        is_fixed = all(isinstance(size, int) for size in sizes)
        self.plan.rows[label] = dataclasses.replace(row, elements=typical(elements) if is_fixed else None)

    def credit(self, first: int, indices: tuple[int, ...]) -> None:
        """The kernels from the place `first` on compute or prepare the matmuls at `indices`."""
        for _, label in self.kernels[first:]:
            self.plan.rows[label] = dataclasses.replace(self.plan.rows[label], indices=indices)

    def add_step(self, kernel: Kernel, shape: str) -> None:
        self.add_kernel(kernel, Dispatch(kernel.name.replace("_", " "), shape, "untuned"))

    def add_rows(self, form: RowProgram, value: Expr) -> None:
        length, shape = form.terms, form.dimensions
        window = Window.of(form.output, value, self._stored) if length else None
        self._stored[form.output] = value
        if not length:
            self._row_programs[form.output] = len(self.kernels), form
        if window:
            window = dataclasses.replace(window, form=self._with_packed_filters(window.form))
            self.add_step(window_kernel(window, self._target), shape)
        else:
            self.add_step(row_kernel(self._with_packed_filters(form) if length else form, self._target), shape)

    def _with_packed_filters(self, form: RowProgram) -> RowProgram:
        """A depthwise filter comes channel by channel, and vectors need it tap by tap."""
        taps, channel, packed = form.over, form.column, dict[Expr, Expr]()
        assert taps
        for node in find(Load, form.value):
            operand = Operand(node, Var("b", 1), taps, channel)
            if node.variables == {taps, channel} and node.offset.stride(channel) != 1 and operand.as_matrices():
                packed[node] = self.in_rows(operand)
        return dataclasses.replace(form, value=replace(form.value, packed))

    def in_rows(self, operand: Operand) -> Load:
        """A weight as one plain K x N matrix."""
        panels = self.pack([operand], typical(operand.n.size), F32)
        return load(panels.tensor, operand.k.index * operand.n.size + operand.n.index)

    def pack(self, operands: list[Operand], columns: int, format: Format, winograd: Winograd | None = None) -> Panels:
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
                shape = f"{spelt(batches)} x {spelt(k, operands[0].n.size)}".removeprefix("1 x ")
                self.add_step(pack_kernel(operands[0], panels, self._target), shape)
        return self._panels[key]

    def narrow(self, form: Contraction, format: Format) -> NarrowRows:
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
                self.add_step(narrow_kernel(form, rows, self._target), spelt(form.m.size, k.size))
        return self._narrow_rows[key]
