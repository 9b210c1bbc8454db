"""Writing one kernel's MLIR. Loops are Python `for` statements whose body runs once, to be recorded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shark.graph.expr import Const, Tensor
from shark.graph.index import Digit, Index, Var
from shark.kernels.kernel import Kernel
from shark.targets import CpuTarget

_SCRATCH = "#iree_codegen.workgroup_local"


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    lanes: int | None = None  # None for a scalar

    @property
    def type(self) -> str:
        return _type(self.dtype, self.lanes)


def _type(dtype: str, lanes: int | None) -> str:
    return dtype if lanes is None else f"vector<{lanes}x{dtype}>"


def _stored(dtype: str) -> str:
    return "i8" if dtype == "i1" else dtype


class Builder:
    def __init__(self, target: CpuTarget, outputs: Sequence[Tensor]) -> None:
        self.target = target
        self._outputs = list(outputs)
        self._inputs: list[Tensor] = []
        self._scratch: list[Tensor] = []
        self._grid: list[int] = []
        self._lines: list[str] = []
        self._known: list[dict[str, Value]] = [{}]  # for each open scope, the pure ops already written
        self._count = 0

    def finish(self, name: str) -> Kernel:
        bindings = [*self._inputs, *self._outputs]
        sources = [f"stream.binding.subspan %binding{i}[%origin] : !stream.binding ->" for i in range(len(bindings))]
        sources += ["memref.alloc() alignment = 64 :"] * len(self._scratch)
        declarations = ["%origin = arith.constant 0 : index"]
        for (memory, memref), source in zip(map(self._memory, [*bindings, *self._scratch]), sources, strict=True):
            declarations.append(f"{memory} = {source} {memref}")
        body = "\n".join([*declarations, *self._lines])
        return Kernel(name, body, tuple(self._grid), tuple(self._inputs), tuple(self._outputs))

    # Values

    def op(self, name: str, *operands: Value, dtype: str | None = None, attributes: str = "") -> Value:
        """An elementwise op. Scalar operands are broadcast to meet vector ones."""
        lanes = next((x.lanes for x in operands if x.lanes), None)
        spread = [self.broadcast(x, lanes) for x in operands]
        return self._generic(name, spread, dtype or operands[-1].dtype, lanes, attributes)

    def constant(self, constant: Const) -> Value:
        if constant.dtype == "f32":
            literal = f"0x{int(np.float32(constant.number).view(np.uint32)):08X}"
        else:
            literal = str(int(constant.literal) & 1) if constant.dtype == "i1" else constant.literal
        return self._define(f"arith.constant {literal} : {constant.dtype}", constant.dtype)

    def broadcast(self, value: Value, lanes: int | None) -> Value:
        return value if value.lanes == lanes else self._generic("vector.broadcast", [value], value.dtype, lanes)

    def from_lanes(self, scalars: Sequence[Value]) -> Value:
        return self._generic("vector.from_elements", scalars, scalars[0].dtype, len(scalars))

    def lane(self, value: Value, lane: int) -> Value:
        if value.lanes is None:
            return value
        return self._define(f"vector.extract {value.name}[{lane}] : {value.dtype} from {value.type}", value.dtype)

    def first_lanes(self, value: Value, lanes: int) -> Value:
        text = f"vector.shuffle {value.name}, {value.name} {list(range(lanes))} : {value.type}, {value.type}"
        return value if value.lanes == lanes else self._define(text, value.dtype, lanes)

    def across_lanes(self, combiner: str, value: Value) -> Value:
        kind = {"arith.addf": "add", "arith.mulf": "mul"}.get(combiner, combiner.removeprefix("arith."))
        text = f"vector.reduction <{kind}>, {value.name} fastmath<reassoc,nsz> : {value.type} into {value.dtype}"
        return self._define(text, value.dtype)

    def index(self, index: Index | int) -> Value:
        index = Index.of(index)
        total = None
        for atom, weight in index.terms:
            term = Value(atom.name, "index")
            if isinstance(atom, Digit):
                term = self.op("arith.divui", self.index(atom.base), self.index(atom.divisor))
                term = self.op("arith.remui", term, self.index(atom.modulus)) if atom.modulus else term
            term = term if weight == 1 else self.op("arith.muli", term, self.index(weight))
            total = term if total is None else self.op("arith.addi", total, term)
        offset = self.constant(Const("index", str(index.constant)))
        return offset if total is None else self.op("arith.addi", total, offset) if index.constant else total

    def variable(self, value: Value, size: int) -> Index:
        """A value computed at run time, known to lie in [0, size), for use in indices."""
        return Var(value.name, size).index

    def minimum(self, index: Index, limit: int) -> Index:
        if index.upper <= limit or index.lower >= limit:
            return index if index.upper <= limit else Index.of(limit)
        return self.variable(self.op("arith.minui", self.index(index), self.index(limit)), limit + 1)

    # Memory

    def scratch(self, size: int, dtype: str = "f32") -> Tensor:
        """Memory of the worker that runs the work group."""
        self._scratch.append(Tensor(size, dtype))
        return self._scratch[-1]

    def load(self, tensor: Tensor, offset: Index, lanes: int | None = None) -> Value:
        name, memref = self._memory(tensor)
        stored, place = _stored(tensor.dtype), f"{name}[{self.index(offset).name}] : {memref}"
        text = f"memref.load {place}" if lanes is None else f"vector.load {place}, {_type(stored, lanes)}"
        value = self._define(text, stored, lanes, pure=tensor in self._inputs)
        if tensor.dtype != "i1":
            return value
        return self.op("arith.cmpi", value, self.constant(Const("i8", "0")), dtype="i1", attributes="predicate = 1")

    def store(self, value: Value, tensor: Tensor, offset: Index) -> None:
        name, memref = self._memory(tensor)
        value = self.op("arith.extui", value, dtype="i8") if tensor.dtype == "i1" else value
        place = f"{value.name}, {name}[{self.index(offset).name}] : {memref}"
        self._lines.append(f"memref.store {place}" if value.lanes is None else f"vector.store {place}, {value.type}")

    def prefetch(self, tensor: Tensor, offset: Index) -> None:
        """Into the second-level cache. The offset may lie past the end."""
        name, memref = self._memory(tensor)
        self._lines.append(f"memref.prefetch {name}[{self.index(offset).name}], read, locality<2>, data : {memref}")

    # Control flow

    def work_group(self, count: int) -> Index:
        """This work group's place along the next axis of the grid. The first axis varies fastest."""
        self._grid.append(count)
        place = self._define(f"stream.dispatch.workgroup.id[{len(self._grid) - 1}] : index", "index")
        return self.variable(place, count) if count > 1 else Index.of(0)

    def loop(self, count: Index | int) -> Iterator[Index]:
        count = Index.of(count)
        if count is Index.of(1):
            yield count * 0
        elif count.upper > 0:
            counter = self._name()
            with self._scope(f"scf.for {counter} = {self._range(count)}"):
                yield Var(counter, count.upper).index

    def fold(
        self, count: Index | int, start: Sequence[Value], step: Callable[[Index, list[Value]], list[Value]]
    ) -> list[Value]:
        """A loop that carries values from one iteration to the next."""
        count = Index.of(count)
        if count.upper <= 0:
            return list(start)
        if count is Index.of(1):
            return step(Index.of(0), list(start))
        counter, carried, results = self._name(), self._fresh(start), self._fresh(start)
        pairs = ", ".join(f"{inner.name} = {outer.name}" for inner, outer in zip(carried, start, strict=True))
        header = f"scf.for {counter} = {self._range(count)} iter_args({pairs}) -> ({_types(start)})"
        with self._scope(f"{_names(results)} = {header}"):
            self._yield(step(Var(counter, count.upper).index, carried))
        return results

    def within(self, index: Index, low: int, high: int) -> Iterator[None]:
        """Runs the body where `low <= index < high`."""
        if low <= index.lower and index.upper < high:
            yield
        elif low <= index.upper and index.lower < high and low < high:
            with self._scope(f"scf.if {self._test(index, low, high).name}"):
                yield

    def choose(self, index: Index, at_zero: Sequence[Value], otherwise: Callable[[], list[Value]]) -> list[Value]:
        if index.upper == 0:
            return list(at_zero)
        results = self._fresh(at_zero)
        with self._scope(f"{_names(results)} = scf.if {self._test(index, 0, 1).name} -> ({_types(results)})"):
            self._yield(at_zero)
        with self._scope("else"):
            self._yield(otherwise())
        return results

    def block(self, number: Index, size: int, extent: int) -> tuple[Index, Index]:
        """The start and the length of block `number`, when `extent` is cut into blocks of `size`."""
        start = number * size
        return start, Index.of(size) if extent % size == 0 else self.minimum(start * -1 + extent, size)

    def tiles(self, number: Index, block: int, extent: int, tile: int) -> Iterator[tuple[Index, int]]:
        """The start and the size of each tile in block `number`. A short last tile gets code of its own."""
        start, length = self.block(number, block, extent)
        for count in self.loop(length // tile):
            yield start + count * tile, tile
        for short in sorted({min(block, extent) % tile, extent % block % tile} - {0}):
            for _ in self.within(length % tile, short, short + 1):
                yield start + length // tile * tile, short

    def pieces(self, width: int) -> list[tuple[int, int]]:
        """The start and the lanes of the vectors that cover `width` elements."""
        lanes = self.target.lanes
        return [(start, min(lanes, width - start)) for start in range(0, width, lanes)]

    def _memory(self, tensor: Tensor) -> tuple[str, str]:
        shape = f"{tensor.size}x{_stored(tensor.dtype)}"
        if tensor in self._scratch:
            return f"%scratch{self._scratch.index(tensor)}", f"memref<{shape}, {_SCRATCH}>"
        if tensor in self._outputs:
            return f"%output{self._outputs.index(tensor)}", f"memref<{shape}>"
        if tensor not in self._inputs:
            self._inputs.append(tensor)
        return f"%input{self._inputs.index(tensor)}", f"memref<{shape}>"

    def _test(self, index: Index, low: int, high: int) -> Value:
        # As unsigned numbers, what is below `low` wraps around to above `high`.
        return self.op(
            "arith.cmpi",
            self.index(index - low),
            self.index(high - low),
            dtype="i1",
            attributes="predicate = 6",
        )

    def _range(self, count: Index) -> str:
        return f"{self.index(0).name} to {self.index(count).name} step {self.index(1).name}"

    def _yield(self, values: Sequence[Value]) -> None:
        self._lines.append(f"scf.yield {_names(values)} : {_types(values)}")

    @contextmanager
    def _scope(self, header: str) -> Iterator[None]:
        self._lines.append(header + " {")
        self._known.append({})
        yield
        self._known.pop()
        self._lines.append("}")

    def _generic(
        self, name: str, operands: Sequence[Value], dtype: str, lanes: int | None, attributes: str = ""
    ) -> Value:
        text = f'"{name}"({_names(operands)}) {{{attributes}}} : ({_types(operands)}) -> {_type(dtype, lanes)}'
        return self._define(text, dtype, lanes)

    def _define(self, text: str, dtype: str, lanes: int | None = None, pure: bool = True) -> Value:
        for scope in self._known:
            if text in scope:
                return scope[text]
        value = Value(self._name(), dtype, lanes)
        self._lines.append(f"{value.name} = {text}")
        if pure:
            self._known[-1][text] = value
        return value

    def _fresh(self, like: Sequence[Value]) -> list[Value]:
        return [Value(self._name(), value.dtype, value.lanes) for value in like]

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count:05}"  # Indices sort their terms by name, so outer loops come first.


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)
