"""The stages from a Program to an Executable."""

from shark.iree_utils import Compiler
from shark.program import Program
from shark.runtime.dispatches import Dispatches
from shark.runtime.executable import Executable
from shark.runtime.weights import Weights


def build(program: Program, compiler: Compiler) -> Executable:
    binary = compiler.finish(program.ir, None)
    weights = Weights.snapshot(program.weights)
    return Executable(binary, program.entry_point, weights, program.signature, compiler.target, Dispatches())
