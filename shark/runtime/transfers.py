"""Moving a call's tensors between NumPy and a device."""

from collections.abc import Sequence

import iree.runtime as rt
import numpy as np

from shark.runtime.tensors import Array, TensorSpec, aligned_bytes

_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "bfloat16": "BFLOAT_16",
    **{f"int{bits}": f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"COMPLEX_{bits}" for bits in (64, 128)},
}
DTYPES = tuple(_ELEMENT_TYPES)


class HostTransfers:
    """Every call copies into the same buffers, which settles strides, alignment and byte order."""

    def __init__(self, device: rt.HalDevice, inputs: Sequence[TensorSpec]) -> None:
        self._device = device
        self.arguments = rt.VmVariantList(len(inputs))
        self._places = []
        for spec in inputs:
            memory, buffer = self._input_buffer(_padded(spec))
            self._places.append(_as(memory, spec))
            element_type = getattr(rt.HalElementType, _ELEMENT_TYPES[spec.dtype])
            self.arguments.push_ref(rt.HalBufferView(buffer, spec.shape, element_type))

    def upload(self, arrays: Sequence[Array]) -> None:
        for place, array in zip(self._places, arrays, strict=True):
            place[...] = array

    def download(self, results: rt.VmVariantList, specs: Sequence[TensorSpec]) -> list[Array]:
        """Copies, so that results outlive later calls and their runner."""
        views = (results.get_as_object(number, rt.HalBufferView) for number in range(len(specs)))
        return [_as(self._readable(view, spec), spec).copy() for view, spec in zip(views, specs, strict=True)]

    def _input_buffer(self, nbytes: int) -> tuple[Array, rt.HalBuffer]:
        memory = aligned_bytes(nbytes)
        kind = rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE
        return memory, self._device.allocator.import_host_allocation(memory, kind, rt.BufferUsage.DEFAULT)

    def _readable(self, view: rt.HalBufferView, spec: TensorSpec) -> Array:
        return _mapped(view, spec.nbytes)


class GpuTransfers(HostTransfers):
    """Goes through host buffers that the device can reach, since its own memory cannot be mapped."""

    def __init__(self, device: rt.HalDevice, inputs: Sequence[TensorSpec]) -> None:
        self._uploads: list[tuple[rt.HalBuffer, rt.HalBuffer]] = []
        self._semaphore, self._copies = device.create_semaphore(0), 0
        super().__init__(device, inputs)

    def upload(self, arrays: Sequence[Array]) -> None:
        super().upload(arrays)
        self._copy(self._uploads)

    def _input_buffer(self, nbytes: int) -> tuple[Array, rt.HalBuffer]:
        staging = self._staging(nbytes)
        buffer = self._device.allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, nbytes)
        self._uploads.append((staging, buffer))
        return _mapped(staging, nbytes), buffer

    def _readable(self, view: rt.HalBufferView, spec: TensorSpec) -> Array:
        source = view.get_buffer()
        staging = self._staging(max(source.byte_length(), 4))
        self._copy([(source, staging)] if spec.nbytes else [])
        return _mapped(staging, spec.nbytes)

    def _staging(self, nbytes: int) -> rt.HalBuffer:
        kind = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED
        return self._device.allocator.allocate_buffer(int(kind), int(usage), nbytes)

    def _copy(self, pairs: Sequence[tuple[rt.HalBuffer, rt.HalBuffer]]) -> None:
        for source, destination in pairs:
            before, after = ([(self._semaphore, self._copies + step)] for step in (0, 1))
            self._device.queue_copy(source, destination, before, after)
            self._copies += 1
        self._semaphore.wait(self._copies)


def _padded(spec: TensorSpec) -> int:
    """Shaders read whole words, and no buffer may be empty."""
    return spec.nbytes // 4 * 4 + 4


def _mapped(buffer: rt.HalBuffer | rt.HalBufferView, nbytes: int) -> Array:
    memory: Array = buffer.map().asarray((nbytes,), np.dtype(np.uint8)) if nbytes else np.empty(0, np.uint8)
    return memory


def _as(memory: Array, spec: TensorSpec) -> Array:
    return np.ndarray(spec.shape, spec.numpy_dtype, memory)
