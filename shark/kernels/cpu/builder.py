"""Writing one kernel's MLIR: its values, and its memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shark.graph.expr import Const, Tensor
from shark.graph.index import Digit, Index, Var
from shark.graph.sizes import Size, Symbol, at_most, input_symbols, terms_of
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


def names_of(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def types_of(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def _type(dtype: str, lanes: int | None) -> str:
    return dtype if lanes is None else f"vector<{lanes}x{dtype}>"


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("bfi"))


def _stored(tensor: Tensor) -> str:
    return "i16" if tensor.is_bf16 else "i8" if tensor.dtype == "i1" else tensor.dtype


class Builder:
    def __init__(self, target: CpuTarget, outputs: Sequence[Tensor]) -> None:
        self.target = target
        self._outputs = list(outputs)
        self._inputs: list[Tensor] = []
        self._scratch: list[Tensor] = []
        self._symbols: list[Symbol] = []
        self._grid: list[Size] = []
        self._lines: list[str] = []
        self._known: list[dict[str, Value]] = [{}]  # for each open scope, the pure ops already written
        self._count = 0

    def finish(self, name: str) -> Kernel:
        body, self._lines, self._known = self._lines, [], [{}]
        for number, tensor in enumerate([*self._inputs, *self._outputs]):
            (memory, memref), origin = self._memory(tensor), self.index(0).name
            extent = "" if isinstance(tensor.size, int) else f"{{{self.index(tensor.size).name}}}"
            self._lines.append(
                f"{memory} = stream.binding.subspan %binding{number}[{origin}] : !stream.binding -> {memref}{extent}"
            )
        for memory, memref in map(self._memory, self._scratch):
            self._lines.append(f"{memory} = memref.alloc() alignment = 64 : {memref}")
        text = "\n".join([*self._lines, *body])
        return Kernel(name, text, tuple(self._grid), tuple(self._inputs), tuple(self._symbols), tuple(self._outputs))

    def work_group(self, count: Size) -> Index:
        """This work group's place along the next axis of the grid. The first axis varies fastest."""
        self._grid.append(count)
        place = self._define(f"stream.dispatch.workgroup.id[{len(self._grid) - 1}] : index", "index")
        return Index.of(0) if count == 1 else self.variable(place, count)

    @contextmanager
    def scope(self, header: str) -> Iterator[None]:
        self._lines.append(header + " {")
        self._known.append({})
        yield
        self._known.pop()
        self._lines.append("}")

    def give(self, values: Sequence[Value]) -> None:
        """Makes `values` the results of the open scope."""
        self._lines.append(f"scf.yield {names_of(values)} : {types_of(values)}")

    def fresh(self, dtype: str, lanes: int | None = None) -> Value:
        self._count += 1
        return Value(f"%v{self._count:05}", dtype, lanes)  # Indices sort terms by name, so outer loops come first.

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

    def shuffle(self, value: Value, order: Sequence[int]) -> Value:
        text = f"vector.shuffle {value.name}, {value.name} {list(order)} : {value.type}, {value.type}"
        return self._define(text, value.dtype, len(order))

    def first_lanes(self, value: Value, lanes: int) -> Value:
        return value if value.lanes == lanes else self.shuffle(value, range(lanes))

    def reinterpret(self, vector: Value, dtype: str) -> Value:
        """The same bits, as another number of lanes."""
        return self._generic(
            "vector.bitcast", [vector], dtype, (vector.lanes or 1) * _bits(vector.dtype) // _bits(dtype)
        )

    def intrinsic(self, name: str, operands: Sequence[Value], dtype: str, lanes: int | None) -> Value:
        call = f'intrin = "{name}", op_bundle_sizes = array<i32>, operandSegmentSizes = array<i32: {len(operands)}, 0>'
        return self._generic("llvm.call_intrinsic", operands, dtype, lanes, call)

    def first_lanes_mask(self, count: Index, lanes: int) -> Value:
        limit = self.op("arith.index_cast", self.index(self.minimum(count, lanes)), dtype="i32")
        steps = self._define(f"arith.constant dense<{list(range(lanes))}> : {_type('i32', lanes)}", "i32", lanes)
        return self.op("arith.cmpi", steps, limit, dtype="i1", attributes="predicate = 2")

    def across_lanes(self, combiner: str, value: Value) -> Value:
        kind = {"arith.addf": "add", "arith.mulf": "mul", "arith.ori": "or"}.get(
            combiner, combiner.removeprefix("arith.")
        )
        flags = f"fastmath<reassoc,nsz{',nnan' * (kind == 'maxnumf')}>" if value.dtype == "f32" else ""
        text = f"vector.reduction <{kind}>, {value.name} {flags} : {value.type} into {value.dtype}"
        return self._define(text, value.dtype)

    # Indices

    def index(self, index: Index | Size) -> Value:
        index = Index.of(index)
        total = None
        for atom, weight in index.terms:
            term = Value(atom.name, "index")
            if isinstance(atom, Digit):
                term = self.op("arith.divui", self.index(atom.base), self.index(atom.divisor))
                term = self.op("arith.remui", term, self.index(atom.modulus)) if atom.modulus else term
            term = term if weight == 1 else self.op("arith.muli", term, self.index(weight))
            total = term if total is None else self.op("arith.addi", total, term)
        for symbols, coefficient in terms_of(index.constant) if index.constant or total is None else ():
            term = self.constant(Const("index", str(coefficient)))
            for symbol in symbols:
                term = self.op("arith.muli", term, self._symbol(symbol))
            total = term if total is None else self.op("arith.addi", total, term)
        assert total
        return total

    def variable(self, value: Value, size: Size) -> Index:
        """A value computed at run time, known to lie in [0, size), for use in indices."""
        return Var(value.name, size).index

    def size(self, value: Value, high: int) -> Size:
        """A value computed at run time, known to lie in [1, high], for use as a size."""
        return Symbol(value.name, 1, high, high).size

    def _symbol(self, symbol: Symbol) -> Value:
        if not any(each.name.startswith("%") for each in input_symbols(symbol.size)):
            if symbol not in self._symbols:
                self._symbols.append(symbol)
            return Value(f"%size{self._symbols.index(symbol)}", "index")
        if symbol.dividend is None:
            return Value(symbol.name, "index")
        return self.op("arith.divui", self.index(symbol.dividend), self.index(symbol.divisor))

    def minimum(self, index: Index, limit: Size) -> Index:
        if at_most(index.upper, limit) and at_most(0, index.lower):
            return index
        return Index.of(limit) if at_most(limit, index.lower) else self.least(index, Index.of(limit), limit + 1)

    def least(self, left: Index, right: Index, size: Size) -> Index:
        return self.variable(self.op("arith.minui", self.index(left), self.index(right)), size)

    # Memory

    def scratch(self, size: int, dtype: str = "f32") -> Tensor:
        """Memory of the worker that runs the work group."""
        self._scratch.append(Tensor(size, dtype))
        return self._scratch[-1]

    def load(self, tensor: Tensor, offset: Index, lanes: int | None = None, mask: Value | None = None) -> Value:
        name, memref = self._memory(tensor)
        stored, place = _stored(tensor), f"{name}[{self.index(offset).name}]"
        if mask:
            zeros = self.broadcast(self.constant(Const(stored, "0")), lanes)
            types = f"{memref}, {mask.type}, {zeros.type} into {zeros.type}"
            text = f"vector.maskedload {place}, {mask.name}, {zeros.name} : {types}"
        else:
            text = (
                f"vector.load {place} : {memref}, {_type(stored, lanes)}"
                if lanes
                else f"memref.load {place} : {memref}"
            )
        value = self._define(text, stored, lanes, pure=tensor in self._inputs)
        if tensor.is_bf16:
            bits = self.op("arith.shli", self.op("arith.extui", value, dtype="i32"), self.constant(Const("i32", "16")))
            return self.op("arith.bitcast", bits, dtype="f32")
        if tensor.dtype != "i1":
            return value
        return self.op("arith.cmpi", value, self.constant(Const("i8", "0")), dtype="i1", attributes="predicate = 1")

    def store(self, value: Value, tensor: Tensor, offset: Index, mask: Value | None = None) -> None:
        name, memref = self._memory(tensor)
        value = self.op("arith.extui", value, dtype="i8") if tensor.dtype == "i1" else value
        if tensor.is_bf16:  # The expression has rounded it already.
            bits = self.op(
                "arith.shrui", self.op("arith.bitcast", value, dtype="i32"), self.constant(Const("i32", "16"))
            )
            value = self.op("arith.trunci", bits, dtype="i16")
        place = f"{name}[{self.index(offset).name}]"
        if mask:
            self._lines.append(
                f"vector.maskedstore {place}, {mask.name}, {value.name} : {memref}, {mask.type}, {value.type}"
            )
        elif value.lanes:
            self._lines.append(f"vector.store {value.name}, {place} : {memref}, {value.type}")
        else:
            self._lines.append(f"memref.store {value.name}, {place} : {memref}")

    def prefetch(self, tensor: Tensor, offset: Index) -> None:
        """Into the second-level cache. The offset may lie past the end."""
        name, memref = self._memory(tensor)
        self._lines.append(f"memref.prefetch {name}[{self.index(offset).name}], read, locality<2>, data : {memref}")

    def _memory(self, tensor: Tensor) -> tuple[str, str]:
        shape = f"{tensor.size if isinstance(tensor.size, int) else '?'}x{_stored(tensor)}"
        if tensor in self._scratch:
            return f"%scratch{self._scratch.index(tensor)}", f"memref<{shape}, {_SCRATCH}>"
        if tensor in self._outputs:
            return f"%output{self._outputs.index(tensor)}", f"memref<{shape}>"
        if tensor not in self._inputs:
            self._inputs.append(tensor)
        return f"%input{self._inputs.index(tensor)}", f"memref<{shape}>"

    def _generic(
        self, name: str, operands: Sequence[Value], dtype: str, lanes: int | None, attributes: str = ""
    ) -> Value:
        text = f'"{name}"({names_of(operands)}) {{{attributes}}} : ({types_of(operands)}) -> {_type(dtype, lanes)}'
        return self._define(text, dtype, lanes)

    def _define(self, text: str, dtype: str, lanes: int | None = None, pure: bool = True) -> Value:
        for scope in self._known:
            if text in scope:
                return scope[text]
        value = self.fresh(dtype, lanes)
        self._lines.append(f"{value.name} = {text}")
        if pure:
            self._known[-1][text] = value
        return value
