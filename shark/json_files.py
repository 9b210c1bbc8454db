"""Reading the JSON files that users write, with errors that point at the fault."""

import difflib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from shark.errors import ConfigError
from shark.files import PathLike

KeysAt = Callable[[Sequence[Any]], list[str]]  # the valid keys of the object at a place

MAX_BYTES = 8 << 20
MAX_NESTING = 16
_MAX_PROBLEMS = 10
_SPACE = re.compile(r"\s*")


def read_json(path: PathLike, is_record: Callable[[object], bool] = lambda _: False) -> list[Any]:
    """One JSON value or, if the first `is_record`, all those of a JSON Lines file."""
    return _parse(_read_text(path), path, is_record)


def describe_problems(invalid: ValidationError, keys: KeysAt) -> str:
    problems = [_describe(error, keys) for error in invalid.errors()[:_MAX_PROBLEMS]]
    more = invalid.error_count() - len(problems)
    return "".join(problems) + f"\n  and {more} more" * bool(more)


def _read_text(path: PathLike) -> str:
    try:
        with Path(path).expanduser().open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the {MAX_BYTES >> 20} MB that a config may be. Is it one?")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None


def _parse(text: str, path: PathLike, is_record: Callable[[object], bool]) -> list[Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ConfigError(f"{path} has the key {key!r} twice in one object. Keep one of them.")
            found[key] = value
        return found

    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(token[0], 0)
        if depth > MAX_NESTING:
            raise ConfigError(f"{path} is nested more than {MAX_NESTING} deep, which no config is.")
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    documents: list[Any] = []
    start = _SPACE.match(text).end()  # type: ignore[union-attr]
    try:
        while start < len(text) or not documents:
            if documents and not is_record(documents[0]):
                raise json.JSONDecodeError("Extra data", text, start)
            document, end = decoder.raw_decode(text, start)
            documents.append(document)
            start = _SPACE.match(text, end).end()  # type: ignore[union-attr]
        return documents
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. "
            "It must be plain JSON: double quotes, no comments, and no comma before a closing bracket."
        ) from None
    except ValueError:
        raise ConfigError(f"{path} holds a number with thousands of digits. Correct it.") from None


def _describe(error: ErrorDetails, keys_in: KeysAt) -> str:
    path = error["loc"]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    if error["type"] == "missing":
        return f"\n  {place}: missing. Add it."
    if error["type"] == "extra_forbidden":
        keys = keys_in(path[:-1])
        return f"\n  {place}: unknown key.{_nearest(str(path[-1]), keys)} The keys here are {', '.join(keys)}."
    choices = re.findall(r"'([^']+)'", error["msg"]) if error["type"] == "literal_error" else []
    return f"\n  {place}: {error['msg']}, not {repr(error['input'])[:80]}.{_nearest(str(error['input']), choices)}"


def _nearest(word: str, choices: list[str]) -> str:
    spelt = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:100].lower(), spelt, n=1, cutoff=0.5)
    return f" Did you mean {spelt[close[0]]!r}?" if close else ""
