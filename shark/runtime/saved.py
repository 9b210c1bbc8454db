"""The saved model: one file with the binary, the weights, and the portable program that can be built again."""

from dataclasses import dataclass

from shark.documents import DocumentFormat
from shark.files import PathLike
from shark.runtime import manifest
from shark.runtime.archive import open_archive, read_aligned, write_archive
from shark.runtime.executable import Executable

SUFFIX = ".shark"
_FORMAT = DocumentFormat("shark model", 1)


@dataclass(frozen=True)
class Source:
    """What an executable was built from, beside its weights."""

    ir: bytes  # as the frontend gave it
    config: str | None  # JSON


def write_model(path: PathLike, executable: Executable, source: Source) -> None:
    description = {"executable": manifest.describe(executable), "config": source.config}
    members = {"binary.vmfb": executable.binary, "program.mlirbc": source.ir}
    write_archive(path, _FORMAT, description, {**members, "weights.bin": executable.weights.memory})


def read_model(path: PathLike) -> tuple[Executable, Source]:
    with open_archive(path, _FORMAT) as (description, archive):
        binary, memory = archive.read("binary.vmfb"), read_aligned(archive, "weights.bin")
        source = Source(archive.read("program.mlirbc"), description["config"])
        return manifest.restore(description["executable"], binary, memory), source
