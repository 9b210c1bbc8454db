"""One step of a matmul in each number format: the instruction that the CPU has for it, or plain vector arithmetic."""

from shark.graph.expr import const
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder, Value
from shark.runtime.formats import Format
from shark.targets import CpuTarget


def limits_pairs(format: Format, target: CpuTarget) -> bool:
    """Whether two products are added in 16 bits, which the weights must leave room for."""
    return format.name == "int8" and "pmadd" in target.dots and "vnni" not in target.dots


def has_instruction(format: Format, target: CpuTarget) -> bool:
    return bool({"pmadd", "vnni"} & set(target.dots)) if format.is_integer else format.name in ("f32", *target.dots)


def registers_for_sums(format: Format, target: CpuTarget) -> int:
    """The registers that are left beside those that a step needs for its products."""
    is_fused = format.name in ("f32", *target.dots) or (format.is_integer and "vnni" in target.dots)
    spare = 0 if is_fused else 1 if has_instruction(format, target) else 4
    return target.registers - spare


def multiply_add(builder: Builder, format: Format, lhs: Value, rhs: Value, total: Value) -> Value:
    """`total` plus, in each lane, the products of the values in the word `lhs` and those in the lane's word."""
    if format.name == "f32":
        return builder.op(vector_math.FMA, lhs, rhs, total)
    target, bits = builder.target, builder.target.lanes * 32
    if not has_instruction(format, target):
        return _one_by_one(builder, format, lhs, rhs, total)
    element = {"int16": "i16", "int8": "i8", "bf16": "bf16"}[format.name]
    left, right = (builder.reinterpret(builder.broadcast(word, target.lanes), element) for word in (lhs, rhs))
    if format.name == "bf16":
        return builder.intrinsic(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", [total, left, right], "f32", target.lanes)
    if "vnni" in target.dots:
        name = "vpdpwssd" if format.name == "int16" else "vpdpbusd"
        return builder.intrinsic(f"llvm.x86.avx512.{name}.{bits}", [total, left, right], "i32", target.lanes)
    if format.name == "int8":
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[target.lanes]
        left = builder.intrinsic(f"llvm.x86.{name}", [left, right], "i16", target.lanes * 2)
        right = builder.broadcast(builder.constant(const(1, "i16")), left.lanes)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[target.lanes]
    return builder.op("arith.addi", total, builder.intrinsic(f"llvm.x86.{name}", [left, right], "i32", target.lanes))


def _one_by_one(builder: Builder, format: Format, lhs: Value, rhs: Value, total: Value) -> Value:
    """Slower than f32. It lets a config that was chosen on one CPU give the same answers on any other."""
    bits = 32 // format.group

    def shifted(name: str, word: Value, distance: int) -> Value:
        return builder.op(name, word, builder.constant(const(distance, "i32")))

    for place in range(format.group):
        left, right = (shifted("arith.shli", word, 32 - bits * (place + 1)) for word in (lhs, rhs))
        left = shifted("arith.shrui" if format.name == "int8" else "arith.shrsi", left, 32 - bits)
        right = shifted("arith.shrsi", right, 32 - bits)
        if format.is_integer:
            total = builder.op("arith.addi", total, builder.op("arith.muli", left, right))
        else:
            halves = (builder.op("arith.bitcast", shifted("arith.shli", x, bits), dtype="f32") for x in (left, right))
            total = builder.op(vector_math.FMA, *halves, total)
    return total
