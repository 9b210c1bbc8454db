"""SHARK's JSON Lines files, which hold one shape to a line, as entries of today's format."""

import warnings
from typing import Any

from shark.errors import ConfigError, ConfigWarning

_IDENTIFIERS = ("matmul", "bmm", "generic")
_KEYS = ("identifier", "b", "m", "n", "k", "options")


def is_record(document: object) -> bool:
    return isinstance(document, dict) and "identifier" in document


def as_config(records: list[Any], path: object) -> dict[str, Any]:
    entries: dict[str, dict[str, Any] | None] = {}
    overridden = []
    for number, record in enumerate(records, start=1):
        options = record.get("options") if is_record(record) and record.keys() <= set(_KEYS) else None
        if (
            not (isinstance(options, list) and options and isinstance(options[0], dict | None))
            or record["identifier"] not in _IDENTIFIERS
        ):
            raise ConfigError(
                f"{path}, record {number}: each line needs just the keys {', '.join(_KEYS)}, where `identifier` "
                f"is one of {', '.join(_IDENTIFIERS)} and `options` is a list of settings."
            )
        match = {"b": record.get("b") or 1, **{key: record.get(key, 0) for key in "mnk"}}
        entry = options[0] and _entry(options[0], match)  # Only the first counts, and null asks for no tuning.
        if entries.get(repr(match), entry) != entry:
            overridden.append(number)
        entries[repr(match)] = entry
    if overridden:
        warnings.warn(
            f"{path}: records {overridden} repeat an earlier shape with other settings. As in SHARK, the last counts.",
            ConfigWarning,
            stacklevel=2,
        )
    return {"options": [entry for entry in entries.values() if entry]}


def _entry(settings: dict[str, Any], match: dict[str, Any]) -> dict[str, Any]:
    entry = {"match": match, **settings}
    tile, reduction = entry.get("work_group_tile_sizes"), entry.get("reduction_tile_sizes")
    if isinstance(tile, list) and isinstance(reduction, list):
        entry["work_group_tile_sizes"] = [*tile, *entry.pop("reduction_tile_sizes")[-1:]]
    return entry
