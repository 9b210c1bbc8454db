"""What IREE's CUDA driver reads from a binary to launch each kernel, by the schema cuda_executable_def.fbs."""

import re
import struct
from dataclasses import dataclass

_HEADER_BYTES = 64
_READ_ONLY = 1


@dataclass(frozen=True)
class Export:
    """The driver passes a 64-bit pointer for each binding, then 32 bits for each constant, and nothing else."""

    ptx: str
    threads: tuple[int, int, int]
    shared_bytes: int
    constants: int
    read_only: list[bool]  # for each binding


def exports(binary):
    def number(place, kind="I"):
        return struct.unpack_from(f"<{kind}", binary, place)[0] if place else 0

    def target(place):
        return place + number(place)

    def field(table, slot):
        layout = table - number(table, "i")
        offset = number(layout + 4 + 2 * slot, "H") if 4 + 2 * slot < number(layout, "H") else 0
        return offset and table + offset

    def items(place, width=4):
        return [target(place) + 4 + width * each for each in range(number(target(place)))]

    def text(place):
        return binary[target(place) + 4 :][: number(target(place))].decode()

    found = {}
    for header in re.finditer(rb"CDA1.{64}CDA1", binary, re.DOTALL):  # The identifier comes again in the table.
        root = target(header.start() + _HEADER_BYTES)
        modules = [text(field(target(module), 0)) for module in items(field(root, 1))]
        for export in map(target, items(field(root, 0))):
            found[text(field(export, 1))] = Export(
                ptx=modules[number(field(export, 0))],
                threads=struct.unpack_from("<3I", binary, field(export, 2)),
                shared_bytes=number(field(export, 3)),
                constants=number(field(export, 4)),
                read_only=[bool(number(flags, "Q") & _READ_ONLY) for flags in items(field(export, 5), 8)],
            )
    return found
