"""Compile TensorFlow and PyTorch models through IREE, with kernels that a config file tunes."""

import importlib
from typing import TYPE_CHECKING, Any

from shark.errors import (
    CompileError,
    ConfigError,
    ConfigWarning,
    DeviceError,
    InputError,
    ModelError,
    PrecisionWarning,
    SharkError,
    VerificationError,
)

if TYPE_CHECKING:
    from shark.bench.comparison import compare
    from shark.runner import SharkRunner
    from shark.runtime.compiled_model import load
    from shark.shark_inference import SharkInference
    from shark.tuning.tuner import tune

__all__ = [
    "CompileError",
    "ConfigError",
    "ConfigWarning",
    "DeviceError",
    "InputError",
    "ModelError",
    "PrecisionWarning",
    "SharkError",
    "SharkInference",
    "SharkRunner",
    "VerificationError",
    "compare",
    "load",
    "tune",
]

# Loaded on first use, so that `import shark` needs no compiler.
_HOMES = {
    "SharkRunner": "shark.runner",
    "SharkInference": "shark.shark_inference",
    "compare": "shark.bench.comparison",
    "load": "shark.runtime.compiled_model",
    "tune": "shark.tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shark' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
