"""The inference API that SHARK's users know, as a thin front for SharkRunner."""

from typing import Any

from shark.errors import ModelError, SharkError
from shark.files import PathLike
from shark.frontends import FRONTENDS, frontend_of
from shark.runner import SharkRunner

_FRONTENDS = {alias: name for name, each in FRONTENDS.items() for alias in (name, *each.aliases)}


class SharkInference:
    """Takes SharkRunner's arguments, and compiles at `compile()` or at the first `forward()`."""

    def __init__(
        self,
        model: object,
        inputs: object = None,
        device: str = "cpu",
        model_config_path: PathLike | None = None,
        **options: Any,
    ) -> None:
        self.model, self.inputs, self.device, self.model_config_path = model, inputs, device, model_config_path
        self.shark_runner: SharkRunner | None = None
        self._options = options

    def set_frontend(self, frontend: str) -> None:
        """The frontend follows from the model, so this only checks it."""
        if frontend not in _FRONTENDS:
            raise SharkError(f"Unknown frontend {frontend!r}. Use one of {', '.join(_FRONTENDS)}.")
        actual = frontend_of(self.model)
        if actual not in (_FRONTENDS[frontend], "mlir"):
            raise ModelError(f"This is a model for the frontend {actual!r}, not {frontend!r}. Set that, or none.")

    def compile(self) -> SharkRunner:
        self.shark_runner = SharkRunner(self.model, self.inputs, self.device, self.model_config_path, **self._options)
        return self.shark_runner

    def forward(self, inputs: object) -> Any:
        return (self.shark_runner or self.compile()).forward(inputs)
