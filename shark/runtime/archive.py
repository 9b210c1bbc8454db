"""The container of saved models and bundles: a ZIP file, whose checksums guard every member, with a manifest."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shark.documents import DocumentFormat
from shark.errors import SharkError
from shark.files import PathLike, replacing
from shark.runtime.tensors import Array, aligned_bytes

_MANIFEST = "manifest.json"
_CHUNK = 1 << 20


def write_archive(
    path: PathLike, format: DocumentFormat, manifest: Mapping[str, Any], members: Mapping[str, bytes | Array]
) -> None:
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(_MANIFEST, format.dumps(manifest))
        for name, content in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(content if isinstance(content, bytes) else content.data)


@contextmanager
def open_archive(path: PathLike, format: DocumentFormat) -> Iterator[tuple[dict[str, Any], zipfile.ZipFile]]:
    """Yields the manifest and the archive. Whatever goes wrong in reading them becomes a SharkError."""
    try:
        stream = Path(path).expanduser().open("rb")
    except OSError as error:
        raise SharkError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            if any(
                member.compress_type or member.file_size > Path(stream.name).stat().st_size
                for member in archive.infolist()
            ):
                raise zipfile.BadZipFile("its members are not stored as shark stores them")
            yield format.loads(archive.read(_MANIFEST), path), archive
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        RuntimeError,
    ) as error:
        raise SharkError(
            f"{path} is damaged, or is not a {format.name} ({error}). Copy it again, or write it anew."
        ) from error


def read_aligned(archive: zipfile.ZipFile, name: str) -> Array:
    memory = aligned_bytes(archive.getinfo(name).file_size)
    with archive.open(name) as member:
        for start in range(0, memory.size, _CHUNK):
            chunk = memory[start : start + _CHUNK]
            chunk.data[:] = member.read(chunk.size)
    return memory
