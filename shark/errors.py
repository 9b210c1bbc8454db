"""Every error that a user can cause or meet."""


class SharkError(Exception):
    """The base of shark's errors. The message names the cause and the cure."""


class ModelError(SharkError):
    """The model cannot be read."""


class InputError(SharkError):
    """A call's inputs are not what the runner was built for."""


class ConfigError(SharkError):
    """A config file is invalid, or does not fit the model or the device."""


class CompileError(SharkError):
    """IREE's compiler failed, crashed or hung."""


class DeviceError(SharkError):
    """The device is missing, or cannot run the program."""


class VerificationError(SharkError):
    """The compiled model disagrees with its framework."""


class ConfigWarning(UserWarning):
    """Part of a config file has no effect on this model."""


class PrecisionWarning(UserWarning):
    """Number formats were chosen on little evidence, or a model's weights were rounded before."""
