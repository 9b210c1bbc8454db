"""Calls on PyTorch tensors that are already on the runner's GPU. Their values never visit the host."""

import sys
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from shark.runtime.tensors import Array, TensorSpec, framework_of
from shark.runtime.transfers import DTYPES, Transfers

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}  # as DLPack numbers them


def are_on(device: str, tensors: Sequence[Any]) -> bool:
    """Whether all of `tensors` are dense, of a type that NumPy has, and on the CUDA `device`."""
    return (
        device.startswith("cuda")
        and bool(tensors)
        and all(framework_of(each) == "torch" and str(each.device) == device and _is_plain(each) for each in tensors)
    )


def _is_plain(tensor: Any) -> bool:
    return tensor.layout == sys.modules["torch"].strided and not tensor.is_nested and _dtype(tensor) in DTYPES


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def stand_in(tensor: Any) -> Array:
    """An array of the same shape and type, without memory, for a signature to check."""
    return np.broadcast_to(np.empty((), _dtype(tensor)), tuple(tensor.shape))


def share_memory(first: Any, second: Any) -> bool:
    """Whether the stretches of memory that two tensors lie in overlap."""

    def end(tensor: Any) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return int(tensor.data_ptr() + (last + 1) * tensor.element_size())

    return bool(first.numel() and second.numel() and first.data_ptr() < end(second) and second.data_ptr() < end(first))


class DeviceTransfers:
    """Stands in for `Transfers` in one call. Values are copied within the device, between IREE's memory and PyTorch's.

    A tensor may start at any address, which IREE's kernels do not allow, and a result must outlive the next call.
    """

    def __init__(self, transfers: Transfers, where: Any) -> None:
        """`where` is the same device, as PyTorch names it."""
        self._transfers, self._where, self._torch = transfers, where, sys.modules["torch"]

    def upload(self, key: object, tensor: Any, spec: TensorSpec) -> rt.HalBufferView:
        source = None
        if tensor.numel():
            flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
            capsule = self._torch.utils.dlpack.to_dlpack(flat.view(self._torch.uint8))
            self._wait_for_pytorch()
            source = self._transfers.device.from_dlpack_capsule(capsule).get_buffer()
        return self._transfers.upload_buffer(key, source, tuple(tensor.shape), spec)

    def download(self, view: rt.HalBufferView, spec: TensorSpec) -> Any:
        dtype = getattr(self._torch, spec.dtype)
        if not view.byte_length:
            return self._torch.empty(view.shape, dtype=dtype, device=self._where)
        kind, exportable = _DEVICE_TYPES[self._where.type], self._transfers.exportable(view)
        capsule = self._transfers.device.create_dlpack_capsule(exportable, kind, self._where.index or 0)
        memory = self._torch.utils.dlpack.from_dlpack(capsule).clone()
        self._wait_for_pytorch()
        return memory.view(dtype).view(view.shape)

    def _wait_for_pytorch(self) -> None:
        """IREE has a stream of its own, which knows nothing of PyTorch's."""
        if self._where.type == "cuda":
            self._torch.cuda.current_stream(self._where).synchronize()
