"""A binary loaded on a device, called with flat lists of arrays."""

import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import iree.runtime as rt
import numpy as np

from shark.errors import DeviceError, InputError
from shark.runtime import dlpack
from shark.runtime.devices import Device, keep_forever
from shark.runtime.executable import OVERFLOW_FUNCTION, Executable
from shark.runtime.tensors import Array, TensorSpec
from shark.runtime.timing import seconds_of
from shark.runtime.transfers import Transfers
from shark.runtime.weights import SCOPE

_RUNTIME_ERRORS = (RuntimeError, ValueError, IndexError)  # IREE's statuses arrive as these

_instance = rt.VmInstance()
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Runs(Protocol):
    def run(self, arrays: Sequence[Array]) -> list[Array]: ...

    def reset(self) -> None: ...


def outputs_of(session: Runs, arrays: Sequence[Array]) -> list[Array]:
    """A trial call, which changes neither the inputs nor the model's state."""
    try:
        return session.run([array.copy() for array in arrays])
    finally:
        session.reset()


class Session:
    def __init__(self, executable: Executable, device: Device) -> None:
        device.require(executable.target)
        self._executable, self._device, self._signature = executable, executable.suited(device), executable.signature
        signature = self._signature
        returned = [*(signature.inputs[place] for place in signature.written), *signature.outputs]
        self._returned = list(enumerate(returned, start=len(signature.state)))
        self._lock = threading.RLock()  # IREE's contexts have no lock of their own.
        self._is_forked = False
        self._state: list[rt.HalBufferView] = []
        self._load()
        self._is_plain = not (signature.state or signature.written or signature.index_checks or self._overflow)
        self.reset()
        _sessions.add(self)

    def reset(self) -> None:
        """Puts the model's state back to what it was when the model was read."""
        weights, state = self._executable.weights, self._signature.state
        self._set_state([np.ndarray(spec.shape, spec.numpy_dtype, weights[name]) for name, spec in state])

    def run(self, arrays: Sequence[Any], on_device: bool = False) -> list[Any]:
        """Calls the program. The outputs are the caller's own. A call that raises changes no state.

        Inputs and outputs are NumPy's arrays or, with `on_device`, PyTorch's tensors on this device.
        """
        signature = self._signature
        for place in signature.written:
            name, overlap = signature.input_names[place], dlpack.share_memory if on_device else np.shares_memory
            if not (on_device or arrays[place].flags.writeable):
                raise InputError(f"The model writes to {name}, which is read-only. Pass a copy.")
            if any(other != place and overlap(arrays[place], each) for other, each in enumerate(arrays)):
                raise InputError(f"The model writes to {name}, which shares memory with another input. Pass a copy.")
        with self._lock:
            try:
                results = rt.VmVariantList(1)
                arguments = self._arguments(arrays, on_device)
                self._context.invoke(self._function, arguments, results)
                download = self._on_device(arrays).download if on_device else self._transfers.download
                outputs = []
                for number, spec in self._returned:
                    outputs.append(download(results.get_as_object(number, rt.HalBufferView), spec))
                if self._is_plain:
                    return outputs
                views = [results.get_as_object(number, rt.HalBufferView) for number in range(len(results))]
                if self._overflow:
                    self._refuse_overflow()
                for check, view in zip(signature.index_checks, views[len(self._state) + len(outputs) :], strict=True):
                    check.enforce(self._transfers.download(view, check.spec))
            except _RUNTIME_ERRORS as error:
                raise DeviceError(f"The model failed while it ran: {error}") from error
            finally:
                self._transfers.in_use.clear()
            self._state = views[: len(self._state)]
        for place, values in zip(signature.written, outputs, strict=False):
            arrays[place][...] = values
        return outputs[len(signature.written) :]

    def seconds(self, arrays: Sequence[Array]) -> float:
        """The time of one call, without its transfers."""
        with self._lock:
            arguments = self._arguments(arrays)
            self._transfers.in_use.clear()
            return seconds_of(lambda: self._context.invoke(self._function, arguments, rt.VmVariantList(0)))

    def _load(self) -> None:
        opened = self._device.open()
        try:
            module = rt.VmModule.copy_buffer(_instance, self._executable.binary)
            provider = self._executable.weights.parameter_index().create_provider(scope=SCOPE)
            parameters = rt.create_io_parameters_module(_instance, provider)
            self._context = rt.VmContext(_instance, [parameters, rt.create_hal_module(_instance, opened), module])
        except _RUNTIME_ERRORS as error:
            raise DeviceError(f"{self._device} could not load the model: {error}") from error
        self._transfers = Transfers(
            opened, self._device.kind == "cpu", lends=not (self._signature.state or self._signature.written)
        )
        self._function = module.lookup_function(self._executable.entry_point)
        self._overflow = module.lookup_function(OVERFLOW_FUNCTION)

    def _set_state(self, arrays: Sequence[Array]) -> None:
        with self._lock:
            pairs = zip(self._signature.state, arrays, strict=True)
            self._state = [self._transfers.upload(name, array, spec) for (name, spec), array in pairs]

    def _on_device(self, tensors: Sequence[Any]) -> dlpack.DeviceTransfers:
        return dlpack.DeviceTransfers(self._transfers, tensors[0].device)

    def _arguments(self, arrays: Sequence[Any], on_device: bool = False) -> rt.VmVariantList:
        if self._is_forked:
            self._load_after_fork()
        arguments = rt.VmVariantList(len(self._state) + len(arrays))
        for view in self._state:
            arguments.push_ref(view)
        upload = self._on_device(arrays).upload if on_device else self._transfers.upload
        for place, spec in enumerate(self._signature.inputs):
            arguments.push_ref(upload(place, arrays[place], spec))
        return arguments

    def _refuse_overflow(self) -> None:
        flag = rt.VmVariantList(1)
        self._context.invoke(self._overflow, rt.VmVariantList(0), flag)
        if self._transfers.download(flag.get_as_object(0, rt.HalBufferView), TensorSpec((), "float32")):
            raise InputError(
                "A value beyond 65,504 reached a matmul that the config narrows to f16. "
                "Scale the inputs, or give that entry another precision or pipeline."
            )

    def _load_after_fork(self) -> None:
        if self._device.kind != "cpu":
            raise DeviceError("A GPU does not survive fork. Start the process with 'spawn', and load the model there.")
        pairs = zip(self._state, self._signature.state, strict=True)
        state = [self._transfers.download(view, spec) for view, (_, spec) in pairs]
        self._load()
        self._set_state(state)
        self._is_forked = False


def _mark_forked() -> None:
    for session in _sessions:
        keep_forever(dict(vars(session)))
        session._lock, session._is_forked = threading.RLock(), True


def _wait_for_calls() -> None:
    """A daemon thread that is inside IREE when Python ends aborts the process. These locks are never released."""
    for session in list(_sessions):
        session._lock.acquire()


atexit.register(_wait_for_calls)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)
