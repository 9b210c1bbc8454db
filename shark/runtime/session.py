"""A binary loaded on a device, called with flat lists of arrays."""

import threading
from collections.abc import Sequence

import iree.runtime as rt

from shark.errors import DeviceError, InputError
from shark.runtime.devices import Device
from shark.runtime.executable import OVERFLOW_FUNCTION, Executable
from shark.runtime.tensors import Array, TensorSpec
from shark.runtime.timing import seconds_of
from shark.runtime.transfers import GpuTransfers, HostTransfers
from shark.runtime.weights import SCOPE

_instance = rt.VmInstance()


class Session:
    def __init__(self, executable: Executable, device: Device) -> None:
        device.require(executable.target)
        signature, opened = executable.signature, device.open()
        self._lock = threading.Lock()  # IREE's contexts have no lock of their own.
        self._result_specs = [*signature.outputs, *(check.spec for check in signature.index_checks)]
        try:
            module = rt.VmModule.copy_buffer(_instance, executable.binary)
            provider = executable.weights.parameter_index().create_provider(scope=SCOPE)
            parameters = rt.create_io_parameters_module(_instance, provider)
            self._context = rt.VmContext(_instance, [parameters, rt.create_hal_module(_instance, opened), module])
            self._transfers = (HostTransfers if device.kind == "cpu" else GpuTransfers)(opened, signature.inputs)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(f"{device} could not load the model: {error}") from error
        self._function = module.lookup_function(executable.entry_point)
        self._overflow = module.lookup_function(OVERFLOW_FUNCTION)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Calls the program. The results are the caller's own."""
        with self._lock:
            self._transfers.upload(arrays)
            results = self._invoke(self._function, self._transfers.arguments, self._result_specs)
            if self._overflow and self._invoke(self._overflow, rt.VmVariantList(0), [TensorSpec((), "float32")])[0]:
                raise InputError(
                    "A value beyond 65,504 reached a matmul that the config narrows to f16. "
                    "Scale the inputs, or change that entry's pipeline from GPU_TENSORCORE to GPU."
                )
            return results

    def seconds(self, arrays: Sequence[Array]) -> float:
        """The time of one call, without its transfers."""
        with self._lock:
            self._transfers.upload(arrays)
            results = rt.VmVariantList(len(self._result_specs))
            return seconds_of(lambda: self._context.invoke(self._function, self._transfers.arguments, results))

    def _invoke(self, function: rt.VmFunction, arguments: rt.VmVariantList, specs: Sequence[TensorSpec]) -> list[Array]:
        results = rt.VmVariantList(len(specs))
        try:
            self._context.invoke(function, arguments, results)
            return self._transfers.download(results, specs)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DeviceError(f"The model failed while it ran: {error}") from error
