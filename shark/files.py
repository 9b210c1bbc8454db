"""Reading and writing users' files."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shark.errors import SharkError

PathLike = str | os.PathLike[str]


def cache_dir() -> Path:
    import platformdirs  # Running a saved model must not need it.

    return Path(os.environ.get("SHARK_CACHE_DIR") or platformdirs.user_cache_dir("shark")).expanduser()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` only if the block completes."""
    destination = Path(path).expanduser().resolve()
    scratch = destination.parent / f".{uuid.uuid4().hex}{destination.suffix}"
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(destination)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise SharkError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def write_atomically(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def check_writable(path: PathLike) -> None:
    """Fails now, and not after the work whose result goes there."""
    destination = Path(path).expanduser()
    if destination.is_dir():
        raise SharkError(f"Cannot write {path}: it is a folder. Name a file.")
    with replacing(probe := destination.parent / f".{uuid.uuid4().hex}") as scratch:
        scratch.touch()
    probe.unlink()
