"""How much of the model's error each op causes, measured without compiling.

One op's weights at a time are rounded inside the full-precision build. That stands for its activations too, since
rounding either side disturbs a product in proportion to the norms of both.
"""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from shark.errors import InputError
from shark.precision.ops import Op
from shark.precision.samples import error_of
from shark.runtime.devices import Device
from shark.runtime.executable import Executable
from shark.runtime.formats import FORMATS, narrow_columns, widen_columns
from shark.runtime.session import Session, outputs_of
from shark.runtime.tensors import Array
from shark.runtime.weights import Weights


def sensitivities(
    wide: Executable, device: Device, ops: Mapping[tuple[int, ...], Op], precision: str, arrays: Sequence[Array]
) -> dict[tuple[int, ...], float]:
    """Squared errors. An op without weights counts as an average one."""
    before, found = outputs_of(Session(wide, device), arrays), {}
    for key, op in ops.items():
        packed = [name for name, each in wide.weights.packings.items() if each.parts[0].weight in op.weights]
        kept = {name: wide.weights[name].copy() for name in packed or op.weights & wide.weights.spans.keys()}
        try:
            for name in kept:
                _round(wide.weights, name, precision)
            if kept:
                found[key] = min(error_of(outputs_of(Session(wide, device), arrays), before), 1.0) ** 2
        except InputError:
            found[key] = 1.0
        finally:
            for name, values in kept.items():
                wide.weights[name][...] = values
    average = statistics.mean(found.values() or [1.0])
    return {key: found.get(key, average) for key in ops}


def _round(weights: Weights, name: str, precision: str) -> None:
    values = weights[name].view(np.float32)
    if name in weights.packings:
        depth, columns = weights.packings[name].shape[2:]
        panels, format = values.reshape(-1, depth, columns), FORMATS[precision]
        panels[...] = widen_columns(narrow_columns(panels, format, limits_pairs=False), format, depth)
    else:
        with np.errstate(over="ignore"):
            values[...] = values.astype("bfloat16" if precision in ("bf16", "int8") else np.float16)
