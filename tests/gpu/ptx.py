"""Reading the PTX kernels out of a CUDA binary."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[tuple[str, ...], ...]  # each a vector's elements, an address's terms, or a single name
    guard: str | None  # such as %p1 or !%p1


@dataclass(frozen=True)
class Kernel:
    threads: tuple[int, ...]
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]
    local_bytes: int  # of each thread's own memory

    @property
    def matrix_types(self):
        """The operand types of its mma.sync instructions."""
        return {each.modifiers[-2] for each in self.instructions if each.opcode == "mma"}


def modules(binary):
    return [text.decode() for text in re.findall(rb"\.version \d+\.\d+\s+\.target [^\0]+", binary)]


def kernels(binary):
    pattern = r"\.entry (\w+)\((.*?)\)\s*\.maxntid ([\d, ]+).*?^\{(.*?)^\}"
    return {
        name: _kernel(parameters, threads, body)
        for module in modules(binary)
        if ".maxntid" in module  # Triton's have .reqntid.
        for name, parameters, threads, body in re.findall(pattern, re.sub("//.*", "", module), re.DOTALL | re.MULTILINE)
    }


def _kernel(parameters, threads, body):
    instructions, labels = [], {}
    for label, guard, name, operands in re.findall(r"(\$\w+):|(?:@(\S+)\s+)?([.a-z][\w.:]*)([^;]*);", body):
        if label:
            labels[label] = len(instructions)
        elif not name.startswith("."):
            opcode, *modifiers = name.split(".")
            groups = re.split(r",(?![^{]*\})", operands)
            terms = tuple(tuple(re.findall(r"[-%$\w.]+", group)) for group in groups)
            instructions.append(Instruction(opcode, tuple(modifiers), terms, guard or None))
    names = re.findall(r"\w+_param_\d+", parameters)
    local_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", body)))
    return Kernel(tuple(map(int, threads.split(","))), names, instructions, labels, local_bytes)
