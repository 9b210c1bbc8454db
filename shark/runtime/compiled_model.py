"""The calling side of a runner, which needs neither a framework nor the compiler."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from shark.errors import DeviceError
from shark.files import PathLike
from shark.runtime import dlpack
from shark.runtime.devices import Device
from shark.runtime.dispatches import Dispatches
from shark.runtime.executable import Executable
from shark.runtime.profiling import Profile, benchmark_command, dispatch_seconds
from shark.runtime.saved import Source, read_model, write_model
from shark.runtime.session import Runs, Session
from shark.runtime.signature import as_arguments
from shark.runtime.tensors import Array, framework_of, from_numpy

_COMPILE_ONLY = "This runner was built with compile_only=True. Build it without that to run it."


class CompiledModel:
    def __init__(self, executable: Executable, source: Source, device: Device | None, returns: str = "numpy") -> None:
        """`returns` is the kind of tensor that the model gives for NumPy inputs."""
        device = device and dataclasses.replace(device, cuda_graphs=executable.cuda_graphs)
        self.executable = executable
        self._signature = executable.signature
        self._session: Runs | None = Session(executable, device) if device else None
        self._source, self._device, self._returns = source, device, returns
        self._place = str(device)

    @property
    def dispatches(self) -> Dispatches:
        """One row for each kernel: its op, its shape, the settings compiled, and where they came from."""
        return self.executable.dispatches

    def forward(self, inputs: object) -> Any:
        """Runs the model on a tuple or a dict of inputs. Returns its output, with NumPy arrays as leaves."""
        outputs = self._run(self._signature.tensors(*as_arguments(inputs)))
        return self._signature.results.build(iter(outputs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the model: the same arguments, structure and kind of tensor."""
        tensors = self._signature.tensors(args, kwargs)
        framework = framework_of(tensors[0]) if tensors else None
        if framework == "torch" and dlpack.are_on(self._place, tensors) and isinstance(self._session, Session):
            self._signature.arrays([dlpack.stand_in(tensor) for tensor in tensors])
            outputs = self._session.run([tensor.detach() for tensor in tensors], on_device=True)
            return self._signature.results.build(iter(outputs))
        if framework is None or framework == "numpy":
            framework = self._returns
        return self._signature.results.build(iter([from_numpy(a, framework) for a in self._run(tensors)]))

    def reset(self) -> None:
        """Puts the model's state, such as a cache in a buffer, back to what it was when the runner was built."""
        if self._session:
            self._session.reset()

    def save(self, path: PathLike) -> None:
        """Writes one file, which `shark.load` opens without a framework or the compiler."""
        write_model(path, self.executable, self._source)

    def save_vmfb(self, path: PathLike) -> None:
        """Writes the binary for IREE's own tools, and beside it the weights, as an .irpa archive."""
        self.executable.write_for_tools(path)

    def profile(self, inputs: object = None) -> Profile:
        """Each dispatch's time in a call on `inputs`."""
        return Profile(dispatch_seconds(self.executable, *self._for_tools(inputs)))

    def benchmark_command(self, inputs: object, folder: PathLike) -> str:
        """The `iree-benchmark-module` command line that equals this runner. Its files are written into `folder`."""
        return shlex.join(benchmark_command(self.executable, *self._for_tools(inputs), Path(folder).resolve()))

    def _for_tools(self, inputs: object) -> tuple[Device, list[Array]]:
        if self._device is None:
            raise DeviceError(_COMPILE_ONLY)
        signature = self.executable.signature
        arrays = signature.arrays(signature.tensors(*as_arguments(() if inputs is None else inputs)))
        return self.executable.suited(self._device), arrays

    def _run(self, tensors: list[Any]) -> list[Array]:
        if self._session is None:
            raise DeviceError(_COMPILE_ONLY)
        arrays = self._signature.arrays(tensors)
        outputs = self._session.run(arrays)
        for place in self._signature.written:  # The array of a tensor on a GPU is only a copy.
            if framework_of(tensors[place]) == "torch" and not tensors[place].is_cpu:
                tensors[place].detach().copy_(from_numpy(arrays[place], "torch"))
        return outputs


def load(path: PathLike, device: str | None = None, *, threads: int | None = None) -> CompiledModel:
    """A runner from a file that `save` wrote. The file holds native code, which this runs."""
    executable, source = read_model(path)
    try:
        return CompiledModel(executable, source, Device.parse(device or executable.target.device, threads))
    except DeviceError as error:
        raise DeviceError(
            f"{error}\nWith the compiler installed, shark.SharkRunner({str(path)!r}) builds it again."
        ) from error
