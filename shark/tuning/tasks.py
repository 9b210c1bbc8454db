"""A model's distinct dispatches, each cut out as a small program of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from shark.annotate.assign import Assignment
from shark.annotate.config import Entry, Precision
from shark.bundle.cases import Data, Seeded
from shark.frontends.mlir_types import tensor_spec
from shark.graph.expr import Op, find, tensors_read
from shark.graph.matmuls import MatmulShape
from shark.graph.read import FUNCTIONS, Graph, blocks_of, read_graph
from shark.graph.sizes import example
from shark.iree_utils import operations, parse, serialize
from shark.kernels.cpu.methods import winograd_for
from shark.kernels.cpu.plan import find_groups
from shark.kernels.forms import Contraction, form_of
from shark.kernels.groups import Group
from shark.kernels.splice import erase_unused, move_before
from shark.kernels.triton.candidates import has_triton
from shark.kernels.triton.plan import triton_groups
from shark.program import Program, weight_names
from shark.runtime.formats import FORMATS
from shark.runtime.signature import Signature
from shark.targets import CpuTarget, Target

_MAX_EPILOGUES = 3


@dataclass(frozen=True)
class Task:
    """The dispatches that one config entry addresses, or two entries for attention."""

    op: str
    shapes: tuple[MatmulShape, ...]
    widths: tuple[int, ...]  # of matmuls that run as one
    parts: frozenset[MatmulShape]  # the matmuls' own shapes
    calls: float  # how often the model runs what `program` does
    program: Program  # one of each epilogue, already in linalg
    weights: dict[str, Data]
    inputs: list[Data]
    is_in_attention: bool = False  # whose fused kernel is a task too
    # Where formats were chosen: each shape's entry, and the indices of the matmuls that have it.
    narrowed: tuple[Entry | None, ...] = ()
    indices: tuple[tuple[int, ...], ...] = ()
    product: MatmulShape | None = None  # what a convolution's tiles cut up, if Winograd's algorithm runs it

    @property
    def shape(self) -> str:
        formats = dict.fromkeys(f" in {entry.precision}" for entry in self.narrowed if entry)
        return ", ".join(shape.dimensions for shape in self.shapes) + ",".join(formats)

    def __str__(self) -> str:
        return f"{self.op} {self.shape}"


def find_tasks(linalg: bytes, target: Target, narrowed: Mapping[int, Entry] = {}) -> list[Task]:
    """`narrowed` has the entries that give single ops a precision, by index."""
    places: dict[tuple[tuple[MatmulShape, ...], tuple[Precision | None, ...]], list[int]] = {}
    graph = read_graph(parse(linalg), for_cpu=isinstance(target, CpuTarget))
    groups, numbers = _groups(graph, target), {value: number for number, value in enumerate(_values(graph.module))}
    for place, group in enumerate(groups):
        joint = group.joint_shape
        shapes = (joint,) if joint else tuple(matmul.shape for matmul in group.matmuls)
        formats = tuple(narrowed[each.index].precision if each.index in narrowed else None for each in group.matmuls)
        places.setdefault((shapes, formats), []).append(place)
    # On a GPU only Triton fuses attention, so it is a task beside its two matmuls.
    fused = {shape for shapes, _ in places if len(shapes) > 1 and not isinstance(target, CpuTarget) for shape in shapes}
    tasks, claimed_by_kind = [], {True: set[MatmulShape](), False: set[MatmulShape]()}
    for (shapes, formats), own in places.items():
        claimed = set() if any(formats) else claimed_by_kind[bool(fused) and len(shapes) > 1]
        if claimed.isdisjoint(shapes):  # A shape has one entry, so it can belong to one task.
            claimed.update(shapes)
            epilogues = {_epilogue(groups[place]): place for place in reversed(own)}
            chosen = sorted(epilogues.values())[:_MAX_EPILOGUES]
            first = groups[own[0]]
            op = "attention" if len(shapes) > 1 else shapes[0].op
            widths = tuple(matmul.shape.n for matmul in first.matmuls[: len(first.values)])
            parts = frozenset(matmul.shape for place in own for matmul in groups[place].matmuls)
            tasks.append(
                Task(
                    op,
                    shapes,
                    widths,
                    parts,
                    len(own) / len(chosen),
                    *_cut_out(linalg, [groups[place] for place in chosen], numbers),
                    is_in_attention=len(shapes) == 1 and shapes[0] in fused,
                    narrowed=tuple(narrowed.get(each.index) for each in first.matmuls[: len(shapes)]) * any(formats),
                    indices=tuple(
                        tuple(each.index for place in own for each in groups[place].matmuls[number :: len(shapes)])
                        for number in range(len(shapes))
                    ),
                    product=_winograd_product(first, formats[0]) if isinstance(target, CpuTarget) else None,
                )
            )
    return tasks


def _groups(graph: Graph, target: Target) -> list[Group]:
    is_cpu = isinstance(target, CpuTarget)
    groups = [g for g in find_groups(graph, Assignment(None, graph.matmuls, target), joins=is_cpu) if g.matmuls]
    if not is_cpu:  # GPUs also take entries for 16-bit matmuls, which fusion does not see into.
        groups += [Group({}, (matmul,)) for matmul in graph.matmuls if matmul.shape.dtype in ("f16", "bf16")]
    if has_triton(target):
        in_triton = triton_groups(graph, Assignment(None, graph.matmuls, target), lambda _: True)
        groups += [group for group in in_triton if len(group.matmuls) > len(group.values)]
    return [group for group in groups if is_cpu or not group.matmuls[0].shape.is_convolution]


def _winograd_product(group: Group, precision: str | None) -> MatmulShape | None:
    form = form_of(*next(iter(group.values.items())))
    winograd = winograd_for(None, form, FORMATS[precision or "f32"], []) if isinstance(form, Contraction) else None
    if winograd is None:
        return None
    product = winograd.product
    b, m, n, k = (example(var.size) for var in (product.batch, product.m, product.n, product.dot.over))
    return MatmulShape(b, m, n, k)


def _epilogue(group: Group) -> tuple[str, ...]:
    return tuple(node.name for node in find(Op, *group.values.values()))


def _values(module: ir.Module) -> list[ir.Value]:
    """Every value of every function, in an order that is the same in each copy of the module."""
    return [
        value
        for block in blocks_of(module)
        for values in (block.arguments, *(op.results for op in block.operations))
        for value in values
    ]


def _cut_out(
    linalg: bytes, groups: Sequence[Group], numbers: Mapping[ir.Value, int]
) -> tuple[Program, dict[str, Data], list[Data]]:
    """Moves the groups' ops into a function of their own, in a fresh copy of the module."""
    outputs = [tensor.value for group in groups for tensor in group.values or [group.matmuls[0].result]]
    leaves = [t.value for group in groups for t in tensors_read(*group.values.values()) if not t.weight]
    leaves += [operand for group in groups if not group.values for operand in group.matmuls[0].op.operands[:2]]
    leaves = [leaf for leaf in dict.fromkeys(leaves) if leaf not in outputs]
    module = parse(linalg)
    copies = _values(module)
    outputs, leaves = ([copies[numbers[value]] for value in values] for values in (outputs, leaves))
    old_functions = list(operations(module, *FUNCTIONS))
    with module.context, ir.Location.unknown():
        function_type = ir.FunctionType.get([leaf.type for leaf in leaves], [output.type for output in outputs])
        attributes = {"sym_name": ir.StringAttr.get("trial"), "function_type": ir.TypeAttr.get(function_type)}
        function = ir.Operation.create("util.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
        block = function.regions[0].blocks.append(*function_type.inputs)
        for leaf, argument in zip(leaves, block.arguments, strict=True):
            leaf.replace_all_uses_with(argument)
        end = ir.Operation.create("util.return", operands=outputs, ip=ir.InsertionPoint(block))
        for output in outputs:
            move_before(output, end)
    for old in old_functions:
        old.erase()
    erase_unused(module)
    signature = Signature.flat(
        [tensor_spec(t, "A tensor") for t in function_type.inputs],
        [tensor_spec(t, "A tensor") for t in function_type.results],
    )
    variables = {
        op.attributes["sym_name"].value: op.attributes["type"].value for op in operations(module, "util.global")
    }
    scale = 1 / np.sqrt(groups[0].matmuls[0].shape.k)
    weights: dict[str, Data] = {
        name: Seeded(tensor_spec(variables[symbol], "A weight"), seed, -scale, scale)
        for seed, (symbol, name) in enumerate(weight_names(module).items(), start=len(leaves))
    }
    inputs: list[Data] = [Seeded(spec, seed, -("float" in spec.dtype), 1) for seed, spec in enumerate(signature.inputs)]
    return Program(serialize(module), {}, signature, [], entry_point="trial"), weights, inputs
