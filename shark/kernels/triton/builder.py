"""Writing a Triton function that evaluates expressions on two-dimensional blocks.

Only numbers and names of the builder's own go into the source, never text from a model.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

from shark.graph.expr import Const, Expr, Gather, Load, Op, Position, Tensor, find, indices_in, tensors_read, walk
from shark.graph.index import Index, Var
from shark.graph.sizes import Size, example
from shark.kernels.gpu.function import F16_OVERFLOW
from shark.kernels.triton import ops
from shark.kernels.triton.kernel import FUNCTION, TritonKernel

DOWN, ACROSS = "[:, None]", "[None, :]"

# Booleans are stored as bytes. `index` is absent, because its width in memory is IREE's own choice.
_POINTERS = {"f32": "*fp32", "i1": "*i8", **{f"i{bits}": f"*i{bits}" for bits in (8, 16, 32, 64)}}
_MAX_32_BIT_SIZE = 1 << 30  # leaves room for the offsets of a ragged block's unused lanes


def can_write(values: Mapping[Tensor, Expr]) -> bool:
    """Whether all sizes are fixed, and Triton has all the types and ops."""
    tensors, nodes = [*values, *tensors_read(*values.values())], walk(*values.values())
    return (
        all(isinstance(tensor.size, int) and tensor.size and tensor.dtype in _POINTERS for tensor in tensors)
        and all(index.is_fixed for index in indices_in(*nodes))
        and all(isinstance(node.bound.size, int) for node in nodes if node.bound)
        and all(node.name in ops.OPS for node in find(Op, *nodes))
    )


def covering(size: Size) -> int:
    """The shortest side of a block that holds `size`."""
    return 1 << (example(size) - 1).bit_length()


def blocks(var: Var, length: int) -> int:
    return -(-example(var.size) // length)


def choice(tests: Sequence[str], options: Sequence[object]) -> str:
    """The option of the first of `tests` that holds, or else the last option."""
    if len(set(options)) == 1:
        return str(options[0])
    return f"tl.where({tests[0]}, {options[0]}, {choice(tests[1:], options[1:])})"


@dataclass(frozen=True)
class Block:
    """What is known at one place in the function. Each value is the name that the source has for it."""

    coordinates: Mapping[Var, str] = field(default_factory=dict)
    masks: Mapping[Var, str] = field(default_factory=dict)  # of the variables that may run past their end
    values: dict[Expr, str] = field(default_factory=dict)

    def at(self, var: Var, coordinate: str, mask: str | None = None) -> Block:
        masks = {each: name for each, name in {**self.masks, var: mask}.items() if name}
        values = {node: name for node, name in self.values.items() if var not in node.variables}
        return Block({**self.coordinates, var: coordinate}, masks, values)


class Builder:
    def __init__(self, values: Mapping[Tensor, Expr]) -> None:
        """`values` has each output, and all that it is computed from."""
        self._inputs, self._outputs = tuple(tensors_read(*values.values())), tuple(values)
        self._pointers = {tensor: f"input{number}" for number, tensor in enumerate(self._inputs)}
        self._pointers |= {tensor: f"output{number}" for number, tensor in enumerate(self._outputs)}
        is_large = any(example(tensor.size) > _MAX_32_BIT_SIZE for tensor in self._pointers)
        self._widen = ".to(tl.int64)" * is_large
        self._lines: list[str] = []
        self._depth, self._work_groups = 1, 1

    def finish(self, name: str, warps: int, stages: int) -> TritonKernel:
        header = f"@triton.jit\ndef {FUNCTION}({', '.join(self._pointers.values())}):"
        source = "\n".join([ops.PRELUDE, "", header, *self._lines, ""])
        pointers = tuple(_POINTERS[tensor.dtype] for tensor in self._pointers)
        return TritonKernel(
            name, source, (self._work_groups,), self._inputs, (), self._outputs, pointers, warps, stages
        )

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def define(self, text: str, role: str = "v") -> str:
        name = f"{role}{len(self._lines)}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def inside(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, var: Var, step: int) -> Iterator[str]:
        name = f"start{len(self._lines)}"
        with self.inside(f"for {name} in range(0, {var.size}, {step})"):
            yield f"(tl.full((), 0, tl.int64) + {name})" if self._widen else name

    # Coordinates

    def work_group(self, *counts: int) -> list[str]:
        """This work group's place in a grid of `counts`. All of it lies along x, whose length has no low limit."""
        self._work_groups = math.prod(counts)
        number = self.define(f"tl.program_id(0){self._widen}", "group")
        return [
            self.define(f"{number} // {math.prod(counts[place + 1 :])} % {count}", "group")
            for place, count in enumerate(counts)
        ]

    def places(self, start: str, length: int, side: str) -> str:
        return self.define(f"({start} + tl.arange(0, {length}){self._widen}){side}", "place")

    def span(self, block: Block, var: Var, start: str, length: int, side: str) -> Block:
        """`block` with `var` running from `start`, a multiple of `length`, along the side DOWN or ACROSS."""
        name = self.places(start, length, side)
        return block.at(var, name, self.define(f"{name} < {var.size}", "mask") if example(var.size) % length else None)

    # Values

    def evaluate(self, block: Block, root: Expr) -> str:
        """The block must already have the values of the reductions and matmuls in `root`."""
        for node in walk(root, opaque=block.values.__contains__):
            if node not in block.values:
                block.values[node] = self.define(self._text(block, node))
        return block.values[root]

    def operand(
        self, block: Block, options: Sequence[Expr], sides: Sequence[Var], precision: str, tests: Sequence[str] = ()
    ) -> str:
        """A whole block of a matmul's operand, with zeros past the ends of `sides`. `tests` choose among the loads."""
        loads = cast(Sequence[Load], options)
        pointer = choice(tests, [self._pointers[each.tensor] for each in loads])
        offset = choice(tests, [_spread(block, each.offset, sides) for each in loads])
        value = self.define(_load(block, pointer, offset, sides))
        if precision == "f16":
            # Infinity would come out of a tanh or a softmax looking like an answer. NaN does not.
            overflows = f"(tl.abs({value}) >= {F16_OVERFLOW}) & (tl.abs({value}) < float('inf'))"
            value = self.define(f"tl.where({overflows}, float('nan'), {value})")
        return self.narrowed(value, precision)

    def narrowed(self, value: str, precision: str) -> str:
        dtype = {"f16": "tl.float16", "bf16": "tl.bfloat16"}.get(precision)
        return self.define(f"{value}.to({dtype})") if dtype else value

    def dot(self, lhs: str, rhs: str, sums: str, precision: str) -> str:
        # Triton's default is TF32.
        return f"tl.dot({lhs}, {rhs}, {sums}, input_precision={'tf32' if precision == 'tf32' else 'ieee'!r})"

    def store(self, block: Block, value: Expr, tensor: Tensor, offset: Index, sides: Sequence[Var]) -> None:
        result = self.evaluate(block, value) + ".to(tl.int8)" * (tensor.dtype == "i1")
        place = f"{self._pointers[tensor]} + ({_spread(block, offset, sides)})"
        self.line(f"tl.store({', '.join([place, result, *_mask(block, sides)])})")

    def _text(self, block: Block, node: Expr) -> str:
        operands = [block.values[operand] for operand in node.operands]
        if isinstance(node, Const):
            return ops.constant(node)
        if isinstance(node, Position):
            return f"tl.full((), 0, tl.int64) + ({_index(block, node.value)})"
        if isinstance(node, Op):
            return ops.elementwise(node, operands)
        assert isinstance(node, Load | Gather)
        offset = _index(block, node.offset)
        for coordinate, (size, stride) in zip(operands, node.axes if isinstance(node, Gather) else (), strict=True):
            # The frontends report a bad index. Here it must only not read stray memory.
            offset += f" + tl.minimum({ops.unsigned(coordinate, 'index')}, {size - 1}).to(tl.int64) * {stride}"
        return _load(block, self._pointers[node.tensor], offset, node.variables) + " != 0" * (node.dtype == "i1")


def _load(block: Block, pointer: str, offset: str, variables: Iterable[Var]) -> str:
    arguments = [f"{pointer} + ({offset})", *(f"{mask}, other=0" for mask in _mask(block, variables))]
    return f"tl.load({', '.join(arguments)})"


def _spread(block: Block, offset: Index, sides: Sequence[Var]) -> str:
    """`offset` in the shape of the whole block, even if it does not move along a side."""
    idle = [f"{block.coordinates[var]} * 0" for var in sides if var not in offset.variables]
    return " + ".join([_index(block, offset), *idle])


def _mask(block: Block, variables: Iterable[Var]) -> list[str]:
    """The argument that leaves out the lanes past the end of any of `variables`, if there can be some."""
    masks = sorted(block.masks[var] for var in variables if var in block.masks)
    return [f"mask={' & '.join(masks)}"] if masks else []


def _index(block: Block, index: Index) -> str:
    terms = []
    for atom, weight in index.terms:
        if isinstance(atom, Var):
            text = block.coordinates[atom]
        else:
            text = f"({_index(block, atom.base)})" + f" // {atom.divisor}" * (atom.divisor != 1)
            text += f" % {atom.modulus}" if atom.modulus else ""
        terms.append(text + f" * {weight}" * (weight != 1))
    return " + ".join([*terms, str(index.constant)] if index.constant or not terms else terms)
