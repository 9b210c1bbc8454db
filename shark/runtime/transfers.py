"""Moving a call's tensors between NumPy and a device."""

from collections.abc import Sequence
from dataclasses import dataclass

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
_MIN_LENT_BYTES = 256 << 10


@dataclass
class _Slot:
    """Where one argument goes."""

    memory: Array
    buffer: rt.HalBuffer
    staging: rt.HalBuffer | None
    place: Array  # `memory`, in the shape of the last call
    view: rt.HalBufferView


class Transfers:
    """A call copies into the same buffers, which settles strides, alignment and byte order.

    A GPU's own memory cannot be mapped, so there the copies go through host buffers that it can reach.
    """

    def __init__(self, device: rt.HalDevice, is_host: bool, lends: bool = False) -> None:
        """With `lends`, large arrays are not copied on the host. The program must then keep nothing after a call."""
        self.device, self._is_host, self._lends = device, is_host, lends and is_host
        self.in_use: list[Array] = []  # the large arrays of this call, which no further output may share memory with
        self._slots: dict[object, _Slot] = {}
        self._outbox: rt.HalBuffer | None = None
        self._semaphore, self._copies = device.create_semaphore(0), 0

    def upload(self, key: object, array: Array, spec: TensorSpec) -> rt.HalBufferView:
        """The view is valid until the next upload with the same `key`."""
        is_large = self._lends and array.nbytes >= _MIN_LENT_BYTES
        if is_large and array.flags.carray and array.dtype.isnative and array.ctypes.data % 64 == 0:
            self.in_use.append(array)
            return _view(self._imported(array.reshape(-1).view(np.uint8)), array.shape, spec)
        slot = self._slot(key, array.shape, spec)
        slot.place[...] = array
        if is_large:
            self.in_use.append(slot.place)
        if slot.staging:
            self._copy(slot.staging, slot.buffer)
        return slot.view

    def upload_buffer(
        self, key: object, source: rt.HalBuffer | None, shape: tuple[int, ...], spec: TensorSpec
    ) -> rt.HalBufferView:
        """As `upload`, from the device's own memory. An empty tensor has no `source`."""
        slot = self._slot(key, shape, spec)
        if source:
            self._copy(source, slot.buffer)
        return slot.view

    def download(self, view: rt.HalBufferView, spec: TensorSpec) -> Array:
        """An array of the caller's own, which outlives later calls and its runner."""
        shape, nbytes = view.shape, view.byte_length
        if not nbytes:
            return np.empty(shape, spec.numpy_dtype)
        readable = view
        if not self._is_host:
            readable = self._staging(view.get_buffer().byte_length())
            self._copy(view.get_buffer(), readable)
        array: Array = np.ndarray(shape, spec.numpy_dtype, readable.map())
        if self._lends and nbytes >= _MIN_LENT_BYTES and not any(np.may_share_memory(array, x) for x in self.in_use):
            self.in_use.append(array)
            return array
        return array.copy()

    def exportable(self, view: rt.HalBufferView) -> rt.HalBufferView:
        """A copy of its bytes, valid until the next one. IREE cannot export the pooled memory of results on CUDA."""
        buffer = view.get_buffer()
        if self._outbox is None or self._outbox.byte_length() < buffer.byte_length():
            self._outbox = self.device.allocator.allocate_buffer(
                rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, buffer.byte_length()
            )
        self._copy(buffer, self._outbox)
        return rt.HalBufferView(self._outbox, [view.byte_length], rt.HalElementType.UINT_8)

    def _copy(self, source: rt.HalBuffer, destination: rt.HalBuffer) -> None:
        before, after = ([(self._semaphore, self._copies + step)] for step in (0, 1))
        self.device.queue_copy(source, destination, before, after)
        self._copies += 1
        self._semaphore.wait(self._copies)

    def _slot(self, key: object, shape: tuple[int, ...], spec: TensorSpec) -> _Slot:
        slot = self._slots.get(key)
        if slot is None or slot.place.shape != shape:
            slot = self._slots[key] = self._reshaped(slot, shape, spec)
        return slot

    def _reshaped(self, old: _Slot | None, shape: Sequence[int], spec: TensorSpec) -> _Slot:
        # Shaders read whole words, and no buffer may be empty.
        nbytes = TensorSpec(tuple(shape), spec.dtype).nbytes // 4 * 4 + 4
        allocator, usage = self.device.allocator, rt.BufferUsage.DEFAULT
        if old and old.memory.size >= nbytes:
            memory, buffer, staging = old.memory, old.buffer, old.staging
        elif self._is_host:
            memory, staging = aligned_bytes(nbytes), None
            buffer = self._imported(memory)
        else:
            staging, buffer = (
                self._staging(nbytes),
                allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, usage, nbytes),
            )
            memory = _mapped(staging, nbytes)
        return _Slot(memory, buffer, staging, np.ndarray(shape, spec.numpy_dtype, memory), _view(buffer, shape, spec))

    def _imported(self, memory: Array) -> rt.HalBuffer:
        kind = rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE
        return self.device.allocator.import_host_allocation(memory, kind, rt.BufferUsage.DEFAULT)

    def _staging(self, nbytes: int) -> rt.HalBuffer:
        kind = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        usage = rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED
        return self.device.allocator.allocate_buffer(int(kind), int(usage), nbytes)


def _view(buffer: rt.HalBuffer, shape: Sequence[int], spec: TensorSpec) -> rt.HalBufferView:
    return rt.HalBufferView(buffer, shape, getattr(rt.HalElementType, _ELEMENT_TYPES[spec.dtype]))


_BYTE = np.dtype(np.uint8)


def _mapped(buffer: rt.HalBuffer | rt.HalBufferView, nbytes: int) -> Array:
    memory: Array = buffer.map().asarray((nbytes,), _BYTE)
    return memory
