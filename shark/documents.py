"""The JSON that shark writes for itself. Each document names its format and that format's version."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shark.errors import SharkError
from shark.files import PathLike


def check_version(path: PathLike, found: int, known: int, error: type[SharkError] = SharkError) -> None:
    if found > known:
        raise error(f"{path} has format version {found}, and this shark reads {known}. Upgrade shark.")


@dataclass(frozen=True)
class DocumentFormat:
    name: str
    version: int

    def dumps(self, content: Mapping[str, Any]) -> str:
        return json.dumps({"format": self.name, "version": self.version, **content}, indent=1) + "\n"

    def loads(self, text: bytes, path: PathLike) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(text)
        if (name := content.pop("format")) != self.name:
            raise SharkError(f"{path} is a {name}, not a {self.name}. Check the path.")
        check_version(path, content.pop("version"), self.version)
        return content

    @contextmanager
    def reading(self, path: PathLike) -> Iterator[dict[str, Any]]:
        """Yields the content. Whatever goes wrong in taking it apart becomes a SharkError."""
        try:
            yield self.loads(Path(path).expanduser().read_bytes(), path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise SharkError(f"Cannot read {path} as a {self.name} file ({error}). Use one that shark wrote.") from None
