"""Reading the SPIR-V kernels out of a Vulkan binary."""

import re
import struct
from dataclasses import dataclass

# From the SPIR-V specification.
_MAGIC = struct.pack("<I", 0x07230203)
_EXECUTION_MODE, _VARIABLE, _COOPERATIVE_MATRIX_MUL_ADD = 16, 59, 4459
_LOCAL_SIZE, _WORKGROUP = 17, 4


@dataclass(frozen=True)
class Kernel:
    threads: tuple[int, ...]
    multiplies_matrices: bool
    uses_shared_memory: bool


def kernels(binary):
    found = []
    for magic in re.finditer(re.escape(_MAGIC) + rb"\x00[\x00-\x06]\x01\x00", binary):
        (length,) = struct.unpack_from("<I", binary, magic.start() - 4)  # A FlatBuffer's vector starts with it.
        code = list(_instructions(struct.unpack_from(f"<{length}I", binary, magic.start())))
        (threads,) = (words[2:] for opcode, words in code if opcode == _EXECUTION_MODE and words[1] == _LOCAL_SIZE)
        multiplies = any(opcode == _COOPERATIVE_MATRIX_MUL_ADD for opcode, _ in code)
        shares = any(opcode == _VARIABLE and words[2] == _WORKGROUP for opcode, words in code)
        found.append(Kernel(threads, multiplies, shares))
    return found


def _instructions(words):
    place = 5  # past the header
    while place < len(words):
        length, opcode = divmod(words[place], 1 << 16)
        yield opcode, words[place + 1 : place + length]
        place += length
