"""A model's inputs and outputs as .npy and .npz files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from shark.errors import InputError, SharkError
from shark.files import replacing
from shark.runtime.tensors import Array


def read_inputs(files: Sequence[str]) -> tuple[Array, ...] | dict[str, Array] | None:
    """Each of `files` is `x.npy`, `name=x.npy` or `all.npz`."""
    positional: list[Array] = []
    named: list[tuple[str, Array]] = []
    for file in files:
        name, _, path = file.partition("=")
        if not (path and name.isidentifier()) or Path(file).exists():
            name, path = "", file
        for key, array in _read(path, name).items():
            if not key or key.startswith("arr_"):  # as np.savez names positional arrays
                positional.append(array)
            else:
                named.append((key, array))
    if (positional and named) or len(dict(named)) < len(named):
        raise InputError("Give every input a name of its own, as in name=file.npy, or give none a name.")
    return dict(named) or tuple(positional) or None


def _read(path: str, name: str) -> Mapping[str, Array]:
    try:
        content = np.load(Path(path).expanduser(), allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {name: content}
        with content:
            return {key: content[key] for key in content.files}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers. Write it with np.save or np.savez."
        ) from None


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    is_single = path.lower().endswith(".npy")
    if is_single and len(outputs) > 1:
        raise SharkError(f"The model has {len(outputs)} outputs, and a .npy file holds one. Write an .npz file.")
    # NumPy's formats have no bfloat16, and float32 holds it exactly.
    arrays = {name: a.astype(np.float32) if a.dtype.name == "bfloat16" else a for name, a in outputs.items()}
    with replacing(path) as scratch, scratch.open("wb") as stream:
        if is_single:
            np.save(stream, next(iter(arrays.values())))
        else:
            np.savez(stream, allow_pickle=False, **arrays)
