"""The stages from a Program to an Executable. Each returns a value that can be inspected alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shark.annotate.assign import Assignment
from shark.annotate.config import Config
from shark.annotate.readback import read_dispatches
from shark.graph.matmuls import Matmul
from shark.graph.read import read_graph
from shark.iree_utils import Compiler, parse, serialize
from shark.kernels.cpu.plan import plan_cpu
from shark.kernels.gpu_plan import GpuPlan, attach, plan_gpu, read_back
from shark.kernels.plan import Plan
from shark.kernels.triton.link import link
from shark.program import Program, weight_names
from shark.runtime.dispatches import Dispatches
from shark.runtime.executable import Executable
from shark.runtime.packing import Packing
from shark.runtime.signature import Signature
from shark.runtime.weights import Weights
from shark.targets import CpuTarget, Target


@dataclass(frozen=True)
class Planned:
    """Linalg IR with the config applied and the generated kernels in place."""

    ir: bytes
    signature: Signature  # with the limits that the kernels need
    plan: Plan
    weights: list[str]  # those that the IR reads
    matmuls: list[Matmul]  # in the order of a positional config


def lower(program: Program, compiler: Compiler) -> bytes:
    """The program in linalg, where the frontends converge."""
    return compiler.advance(program.ir, None, "input")


def plan(
    linalg: bytes,
    program: Program,
    config: Config | None,
    target: Target,
    threads: int,
    packed: Mapping[str, Packing] = {},
) -> Planned:
    """Weights that are `packed` already keep that layout, unless the config says otherwise."""
    signature = program.signature
    while (graph := read_graph(parse(linalg), signature, isinstance(target, CpuTarget))).shapes.wanted_limits:
        signature = signature.limited(graph.shapes.wanted_limits)
    assignment = Assignment(config, graph.matmuls, target)
    if isinstance(target, CpuTarget):
        decided = plan_cpu(graph, assignment, target, threads, packed)
    else:
        decided = plan_gpu(graph, assignment, target)
    assignment.finish(expects_all=not program.is_partial)
    weights = list(reversed(weight_names(graph.module).values()))
    return Planned(
        serialize(graph.module),
        signature.limited(decided.limits),
        decided,
        weights,
        graph.matmuls,
    )


def unplanned(linalg: bytes, program: Program) -> Planned:
    """For stock IREE: no config and no generated kernels."""
    return Planned(linalg, program.signature, Plan(), list(weight_names(parse(linalg)).values()), [])


def generate_code(planned: Planned, compiler: Compiler, lists_all: bool = True) -> tuple[bytes, Dispatches]:
    """The binary, and the kernels in it. Listing IREE's own too takes a second run of the compiler."""
    source, phase, decided = planned.ir, "input", planned.plan
    if not (lists_all or isinstance(decided, GpuPlan)):
        return compiler.finish(source, phase), Dispatches(decided.rows.values())
    if isinstance(decided, GpuPlan):
        module = parse(compiler.advance(source, phase, "dispatch-creation"))
        attached = attach(module, decided)
        source, phase = module.operation.get_asm(binary=True, enable_debug_info=True), "dispatch-creation"
    source = compiler.advance(source, phase, "executable-configurations")
    module = parse(source)
    rows = read_back(module, decided, attached) if isinstance(decided, GpuPlan) else decided.rows
    if isinstance(decided, GpuPlan) and decided.triton:
        rows |= link(module, decided.triton, compiler)
        source = module.operation.get_asm(binary=True, enable_debug_info=True)
    return compiler.finish(source, "executable-configurations"), read_dispatches(module, rows)


def build_without_weights(planned: Planned, program: Program, compiler: Compiler, lists_all: bool = True) -> Executable:
    """The weights are laid out, but have no memory yet."""
    binary, dispatches = generate_code(planned, compiler, lists_all)
    packings = {name: packing for name, packing in planned.plan.packings.items() if name in planned.weights}
    names = [*planned.weights, *(name for name, _ in program.signature.state)]
    layout = Weights(np.empty(0, np.uint8), dict.fromkeys(names, (0, 0)), packings)
    return Executable(
        binary, program.entry_point, layout, planned.signature, compiler.target, dispatches, compiler.cuda_graphs
    )


def build(planned: Planned, program: Program, compiler: Compiler) -> Executable:
    return build_without_weights(planned, program, compiler).with_weights(program.weights)
