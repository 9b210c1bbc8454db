"""A binary loaded on a device, called with flat lists of arrays."""

import math
import threading
from collections.abc import Sequence

import iree.runtime as rt
import numpy as np

from shark.errors import DeviceError
from shark.runtime.devices import Device
from shark.runtime.executable import Executable
from shark.runtime.tensors import Array, TensorSpec, aligned_bytes
from shark.runtime.weights import SCOPE

_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "bfloat16": "BFLOAT_16",
    **{f"int{bits}": f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"COMPLEX_{bits}" for bits in (64, 128)},
}
DTYPES = tuple(_ELEMENT_TYPES)

_instance = rt.VmInstance()


class Session:
    def __init__(self, executable: Executable, device: Device) -> None:
        device.require(executable.target)
        signature = executable.signature
        self._device = device.open()
        self._lock = threading.Lock()  # IREE's contexts have no lock of their own.
        self._result_specs = [*signature.outputs, *(check.spec for check in signature.index_checks)]
        try:
            module = rt.VmModule.copy_buffer(_instance, executable.binary)
            provider = executable.weights.parameter_index().create_provider(scope=SCOPE)
            parameters = rt.create_io_parameters_module(_instance, provider)
            hal = rt.create_hal_module(_instance, self._device)
            self._context = rt.VmContext(_instance, [parameters, hal, module])
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"The {device.kind} device could not load the model: {error}") from error
        self._function = module.lookup_function(executable.entry_point)
        self._arguments = rt.VmVariantList(len(signature.inputs))
        self._inputs = [self._bind_input(spec) for spec in signature.inputs]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Calls the program. The results are the caller's own."""
        results = rt.VmVariantList(len(self._result_specs))
        with self._lock:
            for place, array in zip(self._inputs, arrays, strict=True):
                place[...] = array
            try:
                self._context.invoke(self._function, self._arguments, results)
            except (RuntimeError, ValueError, IndexError) as error:
                raise DeviceError(f"The model failed while it ran: {error}") from error
            return [
                self._download(results.get_as_object(i, rt.HalBufferView), spec)
                for i, spec in enumerate(self._result_specs)
            ]

    def _bind_input(self, spec: TensorSpec) -> Array:
        """Memory that every call reuses. Copying into it settles strides, alignment and byte order."""
        nbytes = _nbytes(spec)
        memory = aligned_bytes(max(nbytes, 1))
        buffer = self._device.allocator.import_host_allocation(
            memory, rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE, rt.BufferUsage.DEFAULT
        )
        element_type = getattr(rt.HalElementType, _ELEMENT_TYPES[spec.dtype])
        self._arguments.push_ref(rt.HalBufferView(buffer, spec.shape, element_type))
        return memory[:nbytes].view(spec.dtype).reshape(spec.shape)

    def _download(self, view: rt.HalBufferView, spec: TensorSpec) -> Array:
        if not (nbytes := _nbytes(spec)):
            return np.empty(spec.shape, spec.dtype)
        memory: Array = view.map().asarray((nbytes,), np.dtype(np.uint8))
        return memory.view(spec.dtype).reshape(spec.shape).copy()


def _nbytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
