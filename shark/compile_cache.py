"""The compiler's outputs on disk, by a hash of everything that went in. Weights never do."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from shark.errors import SharkError
from shark.files import cache_dir, write_atomically

MAX_BYTES = 1 << 30
_DIGEST_BYTES = 32


def _path(key: Iterable[bytes]) -> Path:
    parts = b"".join(hashlib.sha256(part).digest() for part in key)
    return cache_dir() / "compiled" / hashlib.sha256(parts).hexdigest()


def lookup(key: Iterable[bytes]) -> bytes | None:
    """A damaged entry counts as missing, so the next `store` repairs it."""
    path = _path(key)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    digest, output = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return output if digest == hashlib.sha256(path.name.encode() + output).digest() else None


def store(key: Iterable[bytes], output: bytes) -> None:
    """A cache that cannot be written, or that another process prunes meanwhile, costs only time."""
    path = _path(key)
    with contextlib.suppress(OSError, SharkError):
        write_atomically(path, hashlib.sha256(path.name.encode() + output).digest() + output)
        total = 0
        entries = [(entry.stat(), entry) for entry in path.parent.iterdir()]
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
            total += status.st_size
            if total > MAX_BYTES:
                entry.unlink(missing_ok=True)
