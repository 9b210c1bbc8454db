"""Finding and reading a config file."""

import os
from pathlib import Path

from pydantic import ValidationError

from shark.annotate import json_lines
from shark.annotate.config import VERSION, Config, keys_at
from shark.documents import check_version
from shark.errors import ConfigError
from shark.files import PathLike
from shark.json_files import describe_problems, read_json

_SHIPPED = [folder / "tuned_configs" for folder in Path(__file__).parents[1:3]]  # in a wheel, and in a checkout


def read_config(path: PathLike) -> Config:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"model_config_path must be the path of a JSON file, not a {type(path).__name__}.")
    documents = read_json(_located(path), json_lines.is_record)
    document = json_lines.as_config(documents, path) if json_lines.is_record(documents[0]) else documents[0]
    if not isinstance(document, dict):
        raise ConfigError(f'{path} must hold an object, such as {{"version": 1, "options": [...]}}.')
    if type(version := document.get("version")) is int:
        check_version(path, version, VERSION, ConfigError)
    try:
        return Config.model_validate(document)
    except ValidationError as invalid:
        raise ConfigError(f"{path} is not a valid config:{describe_problems(invalid, keys_at)}") from None


def _located(path: PathLike) -> PathLike:
    """The configs that come with shark have the same name inside a checkout and outside it."""
    file = Path(path)
    places = [file, *(folder / file.name for folder in _SHIPPED)] if file.parent == Path("tuned_configs") else []
    return next(filter(os.path.exists, places), path)
