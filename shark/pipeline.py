"""The stages from a Program to an Executable. Each returns a value that can be inspected alone."""

from dataclasses import dataclass

from shark.annotate.assign import Assignment
from shark.annotate.config import Config, Entry, Hardware, Match
from shark.annotate.readback import read_dispatches
from shark.graph.matmuls import MatmulShape
from shark.graph.read import read_graph
from shark.iree_utils import Compiler, parse, serialize
from shark.kernels.cpu.plan import Planner, find_groups
from shark.kernels.splice import splice
from shark.program import Program, weight_names
from shark.runtime.dispatches import Dispatch
from shark.runtime.executable import Executable
from shark.runtime.tensors import Array
from shark.runtime.weights import Derived, Weights
from shark.targets import Target


@dataclass(frozen=True)
class Planned:
    """Linalg IR with the config applied and the generated kernels in place."""

    ir: bytes
    weights: dict[str, Array | Derived]
    rows: dict[str, Dispatch]  # by the label that each kernel's dispatch carries
    matmuls: list[MatmulShape]  # in the order of a positional config
    settings: dict[MatmulShape, Dispatch]

    def config(self, target: Target) -> Config:
        """The current choices, as a config to edit."""
        entries = [
            Entry.model_validate(
                {
                    "match": Match.exactly(shape),
                    "pipeline": row.pipeline,
                    "work_group_tile_sizes": row.work_group_tile_sizes,
                    "vector_tile_sizes": row.vector_tile_sizes,
                    "split_k": row.split_k,
                }
            )
            for shape, row in self.settings.items()
        ]
        hardware = Hardware.model_validate({"device": target.device, "arch": target.arch})
        return Config(target=hardware, options=entries)


def lower(program: Program, compiler: Compiler) -> bytes:
    """The program in linalg, where the frontends converge."""
    return compiler.advance(program.ir, None, "input")


def plan(linalg: bytes, weights: dict[str, Array], config: Config | None, target: Target, threads: int) -> Planned:
    module = parse(linalg)
    graph = read_graph(module)
    assignment = Assignment(config, graph.matmuls, target)
    planner = Planner(weights, target, threads)
    for group in find_groups(graph, assignment):
        planner.add(group, assignment.take(group.matmuls, group.joint_shape))
    assignment.finish()
    steps = {f"shark.{number}": step for number, step in enumerate(planner.plan.steps)}
    splice(module, [(kernel, label) for label, (kernel, _) in steps.items()])
    available: dict[str, Array | Derived] = {**weights, **planner.plan.packed}
    return Planned(
        serialize(module),
        {name: available[name] for name in reversed(weight_names(module).values()) if name in available},
        {label: row for label, (_, row) in steps.items()},
        [matmul.shape for matmul in graph.matmuls],
        planner.plan.settings,
    )


def build(planned: Planned, program: Program, compiler: Compiler) -> Executable:
    configured = compiler.advance(planned.ir, "input", "executable-configurations")
    dispatches = read_dispatches(parse(configured), planned.rows)
    binary = compiler.finish(configured, "executable-configurations")
    weights = Weights.snapshot(planned.weights)
    return Executable(binary, program.entry_point, weights, program.signature, compiler.target, dispatches)
