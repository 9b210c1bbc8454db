"""Narrowing operands that are known only at run time. `runtime/formats.py` does the same for weights.

Integer formats scale each row of the left operand and each column of the right. A NaN or an infinity makes that
scale NaN, so it shows in every result that the row or the column enters.
"""

import dataclasses
from dataclasses import dataclass

from shark.graph.expr import Dot, Expr, Load, Op, Reduce, Tensor, apply, const, load, replace, substitute
from shark.graph.index import Index, Var
from shark.graph.sizes import Size, ceil_div, example, typical
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.kernels.cpu.evaluate import Point, evaluate, hoist
from shark.kernels.cpu.loops import Piece, block, count_of, loop
from shark.kernels.cpu.rows import ELEMENTS_PER_WORK_GROUP, row_kernel, run_reductions, write_row
from shark.kernels.forms import Contraction, RowProgram
from shark.kernels.kernel import Kernel
from shark.runtime import formats
from shark.runtime.formats import Format
from shark.targets import CpuTarget

_WHOLE = 1.5 * 2**23  # Adding this rounds to a whole number, and leaves it in the low bits.
_SPARE = 128  # elements after a row, which its padding may use
# Scaling the largest value to 4 keeps the factor a normal number over all of f32's range.
_TOP, _SMALLEST = 4.0, 2e-38


def low_bits(value: Expr, format: Format, factor: Expr, zero: int = 0) -> Expr:
    """An i32 that ends in `value * factor` in the format. bf16 needs no factor."""
    if format.is_integer:
        return apply("arith.bitcast", apply(vector_math.FMA, value, factor, _WHOLE + zero), dtype="i32")
    return apply("arith.shrui", apply("arith.bitcast", vector_math.rounded_to_bf16(value), dtype="i32"), 16)


def scaling(value: Expr, over: Var, format: Format) -> tuple[Expr, Expr, Expr]:
    """`value` in a safe range, the factor that takes that to whole numbers, and the scale that undoes both."""
    if not format.is_integer:
        return value, const(1), const(1)
    top = apply("arith.maximumf", Reduce("f32", "arith.maximumf", over, apply("math.absf", value)), _SMALLEST)
    safe = apply(vector_math.ROUNDED, apply("arith.mulf", value, apply("arith.divf", _TOP, top)))
    step: Expr = const(_TOP / formats.INT8_LARGEST)
    if format.name == "int16":
        squares = Reduce("f32", "arith.addf", over, apply("arith.mulf", safe, safe))
        norm = apply("math.sqrt", apply("arith.maximumf", squares, _TOP * _TOP))
        step = apply("arith.mulf", norm, 1 / formats.INT16_ROW_NORM)
    # An infinite `top` leaves NaN here, as it must.
    scale = apply("arith.mulf", apply("arith.mulf", step, 1 / _TOP), apply(vector_math.FMA, top, 0.0, top))
    return safe, apply("arith.divf", 1.0, step), scale


@dataclass(frozen=True)
class NarrowRows:
    """Rows of words. The last word of each is its scale."""

    tensor: Tensor
    depth: Size  # in values
    format: Format
    pitch: int

    @staticmethod
    def pitch_for(longest: int, format: Format) -> int:
        return ceil_div(format.words(longest) + 9, 16) * 16

    @staticmethod
    def in_scratch(builder: Builder, count: int, longest: int, depth: Size, format: Format) -> "NarrowRows":
        pitch = NarrowRows.pitch_for(longest, format)
        return NarrowRows(builder.scratch(count * pitch, "i32"), depth, format, pitch)

    def word(self, row: Index, place: Index) -> Load:
        return load(self.tensor, row * self.pitch + place)

    def scale(self, row: Index) -> Expr:
        return apply("arith.bitcast", self.word(row, Index.of(self.pitch - 1)), dtype="f32")

    def write(self, builder: Builder, point: Point, row: Index, source: Load, k: Var, run: int | None = None) -> None:
        """Narrows `source` along `k`. It keeps one stride for `run` steps, or for all."""
        buffer, format = builder.scratch(self.pitch * self.format.group + _SPARE), self.format
        inner = Var("inner", run or k.size)
        for number in loop(builder, Index.of(k.size) // run if run else 1):
            place = number * inner.size + inner.index
            write_row(builder, point, substitute(source, {k: place}), inner, load(buffer, place), Index.of(0), None)
        length = format.words(example(k.size)) * format.group if format.name == "int8" else k.size
        pad(builder, buffer, Index.of(k.size), example(length - k.size))
        if format.name == "int8":
            _rotate(builder, buffer, example(length), format.rotation(example(k.size)))
        over, inner_point = Var("value", length), Point({})
        program = Op("f32", "tuple", scaling(load(buffer, over.index), over, format), None)
        safe, factor, scale = run_reductions(builder, inner_point, vector_math.lower(program), lambda: None).operands
        zero = formats.INT8_ZERO * (format.name == "int8")
        self.store(builder, inner_point, row, low_bits(safe, format, factor, zero), over)
        bits = evaluate(builder, [inner_point], apply("arith.bitcast", scale, dtype="i32"))[0]
        builder.store(bits, self.tensor, row * self.pitch + (self.pitch - 1))

    def store(self, builder: Builder, point: Point, row: Index, bits: Expr, over: Var) -> None:
        """`bits` is read in whole vectors, so what it reads must be padded."""
        lanes, group = builder.target.lanes, self.format.group
        hoist(builder, [point], bits, over)
        for number in loop(builder, count_of(over.size, lanes)):
            each = point.across(over, Piece(number * lanes, lanes))
            narrow = builder.op("arith.trunci", evaluate(builder, [each], bits)[0], dtype=f"i{32 // group}")
            builder.store(builder.reinterpret(narrow, "i32"), self.tensor, row * self.pitch + number * (lanes // group))


def pad(builder: Builder, tensor: Tensor, end: Index, count: int = 0) -> None:
    """Writes zeros after a row: `count` of them at least, and enough to finish a vector."""
    lanes = builder.target.lanes
    if count or end % lanes is not Index.of(0):
        for offset in range(0, max(count, 1), lanes):
            builder.store(builder.broadcast(builder.constant(const(0)), lanes), tensor, end + offset)


def _rotate(builder: Builder, buffer: Tensor, length: int, size: int) -> None:
    """Multiplies each block by signs and then by a Hadamard matrix, in butterflies."""
    lanes, signs = builder.target.lanes, formats.signs(size)

    def constants(numbers: list[float]) -> Value:
        return builder.from_lanes([builder.constant(const(number)) for number in numbers])

    for number in loop(builder, length // size):
        places = [number * size + offset for offset in range(0, size, lanes)]
        values = []
        for place, own in zip(places, signs.reshape(-1, lanes), strict=True):
            value = builder.op("arith.mulf", builder.load(buffer, place, lanes), constants(own.tolist()))
            for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
                partners = builder.shuffle(value, [lane ^ bit for lane in range(lanes)])
                sides = constants([-1 if lane & bit else 1 for lane in range(lanes)])
                value = builder.op(vector_math.FMA, value, sides, partners)
            values.append(value)
        for bit in (1 << shift for shift in range(len(values).bit_length() - 1)):
            values = [
                builder.op("arith.subf" if i & bit else "arith.addf", values[i & ~bit], values[i | bit])
                for i in range(len(values))
            ]
        for place, value in zip(places, values, strict=True):
            builder.store(value, buffer, place)


def left_rows(form: Contraction, format: Format) -> NarrowRows:
    pitch = NarrowRows.pitch_for(example(form.dot.over.size), format)
    return NarrowRows(Tensor(_left_row(form).upper * pitch + pitch, "i32"), form.dot.over.size, format, pitch)


def _left_row(form: Contraction) -> Index:
    return form.m.index + form.batch.index * (form.m.size if form.batch in form.lhs.variables else 0)


def narrow_kernel(form: Contraction, rows: NarrowRows, target: CpuTarget) -> Kernel:
    """For a left operand that no row program can narrow as it produces it. A convolution's windows become rows."""
    builder = Builder(target, [rows.tensor])
    height = max(1, ELEMENTS_PER_WORK_GROUP // typical(rows.depth))
    first, count = block(builder, builder.work_group(ceil_div(form.m.size, height)), height, form.m.size)
    batch = builder.work_group(form.batch.size if form.batch in form.lhs.variables else 1)
    for step in loop(builder, count):
        point = Point({form.batch: batch, form.m: first + step})
        rows.write(builder, point, _left_row(form).substitute(point.place), form.lhs, form.dot.over, form.run)
    return builder.finish("narrow")


def narrowing_row_kernel(form: RowProgram, rows: NarrowRows, target: CpuTarget) -> Kernel:
    def narrow(builder: Builder, point: Point, written: Load) -> None:
        rows.write(builder, point, point.place[form.row], written, form.column)

    return row_kernel(form, target, [rows.tensor], narrow)


def on_words(form: Contraction, rows: NarrowRows, footer: list[Load]) -> Contraction:
    """`form` as a matmul on words, whose epilogue starts by undoing the scales. `footer` is that of its column."""
    format, row = rows.format, _left_row(form)
    k = Var("k", format.words(example(rows.depth)))
    dot = Dot(format.sum_type, form.dot.serial, k, rows.word(row, k.index), form.rhs)
    value = replace(form.value, {form.dot: widened(dot, rows.scale(row), footer)})
    return dataclasses.replace(form, dot=dot, value=value)


def widened(total: Expr, row_scale: Expr, footer: list[Load]) -> Expr:
    if not footer:
        return total
    whole = apply("arith.sitofp", apply("arith.subi", total, footer[1]) if footer[1:] else total, dtype="f32")
    return apply("arith.mulf", apply("arith.mulf", whole, apply("arith.bitcast", footer[0], dtype="f32")), row_scale)
