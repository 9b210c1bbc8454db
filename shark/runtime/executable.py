"""The product of compiling: all that is needed to run a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from shark.files import PathLike, replacing, write_atomically
from shark.runtime.devices import Device
from shark.runtime.dispatches import Dispatches
from shark.runtime.signature import Signature
from shark.runtime.tensors import Array
from shark.runtime.weights import Weights
from shark.targets import Target

# A binary that has this function reports through it whether the last call overflowed f16.
OVERFLOW_FUNCTION = "shark_overflowed"

# Typical costs on a server core, in seconds.
_FLOP_S, _ELEMENT_S, _WAKING_S, _BARRIER_S = 1e-11, 8e-11, 6e-5, 8e-6


@dataclass(frozen=True)
class Executable:
    binary: bytes
    entry_point: str
    weights: Weights
    signature: Signature
    target: Target
    dispatches: Dispatches
    cuda_graphs: bool = False  # built to run as a CUDA graph

    def with_weights(self, sources: Mapping[str, Array]) -> "Executable":
        """With a snapshot of `sources`, laid out as this binary reads them."""
        return replace(self, weights=Weights.snapshot(self.weights.spans, self.weights.packings, sources))

    def suited(self, device: Device) -> Device:
        """`device`, but with no worker threads if waking them and their barriers would cost more than they save."""
        if device.threads == 1 or any(row.elements is None for row in self.dispatches):
            return device
        alone_s = sum(max(row.flops * _FLOP_S, (row.elements or 0) * _ELEMENT_S) for row in self.dispatches)
        saved_s, lost_s = alone_s * (1 - 1 / device.threads), _WAKING_S + len(self.dispatches) * _BARRIER_S
        return replace(device, threads=1) if self.dispatches and saved_s < lost_s else device

    def write_for_tools(self, path: PathLike) -> None:
        """Writes the binary, and beside it the weights, as an .irpa archive."""
        write_atomically(path, self.binary)
        with replacing(Path(path).with_suffix(".irpa")) as scratch:
            self.weights.parameter_index().create_archive_file(str(scratch))
