"""SharkRunner: calls the stages in order."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from shark import pipeline
from shark.annotate.assign import check_device
from shark.annotate.config import Config
from shark.annotate.reading import read_config
from shark.errors import ConfigWarning, DeviceError, PrecisionWarning, SharkError
from shark.files import PathLike, write_atomically
from shark.frontends import read_model
from shark.frontends.dimensions import resized
from shark.frontends.saved import program_of
from shark.iree_utils import Compiler, parse
from shark.peak import peak_flops
from shark.precision.choice import Chooser
from shark.precision.samples import check_tolerance
from shark.program import Program
from shark.runtime.compiled_model import CompiledModel
from shark.runtime.devices import Device
from shark.runtime.executable import Executable
from shark.runtime.profiling import Profile, dispatch_seconds
from shark.runtime.saved import Source
from shark.runtime.session import Runs, Session, outputs_of
from shark.runtime.tensors import Array
from shark.specializing import Specializations
from shark.targets import GPU_KINDS, Target
from shark.verify import allowed_error, relative_error, verify_outputs


def prepare(
    device: str,
    model_config_path: PathLike | None,
    threads: int | None,
    target: str | None,
    repro_dir: PathLike | None,
    compile_only: bool = False,
    cuda_graphs: bool = False,
) -> tuple[Device, Compiler, Config | None]:
    """Checks all that can be checked without the model."""
    where = replace(Device.parse(device, threads), cuda_graphs=cuda_graphs)
    if cuda_graphs and where.kind != "cuda":
        raise DeviceError(f"cuda_graphs is for CUDA, and the device is {where}. Leave it out.")
    compiler = Compiler(where.target(target), repro_dir, cuda_graphs=cuda_graphs)
    if not compile_only:
        where.require(compiler.target)
    return where, compiler, checked_config(model_config_path, compiler.target)


def checked_config(path: PathLike | None, target: Target) -> Config | None:
    config = None if path is None else read_config(path)
    if config:
        check_device(config, target)
    return config


def verify_against_framework(
    session: Runs, executable: Executable, program: Program, arrays: list[Array], config: Config | None
) -> float:
    """Returns the largest relative error. Neither side's state advances."""
    assert program.reference
    actual, expected = outputs_of(session, arrays), program.reference(arrays)
    allowed = (config and config.tolerance) or allowed_error(executable.dispatches)
    verify_outputs(executable.signature.output_names, actual, expected, allowed)
    return max(map(relative_error, actual, expected))


def saved_config(program: Program, target: Target) -> Config | None:
    """The config that a saved model was built with, unless it is now built for another kind of device."""
    config = Config.model_validate_json(program.config) if program.config else None
    only_on = {"CPU": {"cpu"}, "GPU_TRITON": {"cuda"}}
    if config and any(target.device not in only_on.get(e.pipeline, set(GPU_KINDS)) for e in config.options):
        warnings.warn(
            f"The saved model's config is not for {target.device}, so it is untuned there.", ConfigWarning, stacklevel=3
        )
        return None
    return config


class SharkRunner(CompiledModel):
    """A model compiled for one device and for inputs shaped like `inputs`.

    Args:
        model: A torch.nn.Module, tf.Module, tf.function or Keras model, or the path of a model file.
        inputs: Example inputs: a tuple, or a dict of keyword inputs. An MLIR file needs none.
        device: Where the model runs.
        model_config_path: A tuning file. Nothing else about the runner changes when it is given.
        threads: CPU threads. The default is the CPUs that this process may use.
        dynamic_shapes: The axes that vary, laid out like `inputs`: `({0: "batch", 1: "seq"}, ...)`.
        tolerance: The relative L2 error that each output may have. Ops are narrowed for speed within it.
        calibration_inputs: Further typical inputs, each like `inputs`, to measure that error on.
        verify: Compare with the framework on `inputs`, and raise on a mismatch.
        target: The architecture to build for. The default is the device's own.
        compile_only: Build without running, so that `target` need not be present.
        cuda_graphs: Launch a call's kernels as one CUDA graph.
        repro_dir: Where a compiler failure leaves the files that reproduce it.

    Attributes:
        relative_error: The largest error against the framework that the comparison found, if one was made.
    """

    _is_part_of_a_model = False

    def __init__(
        self,
        model: object,
        inputs: object = None,
        device: str = "cpu",
        model_config_path: PathLike | None = None,
        *,
        threads: int | None = None,
        dynamic_shapes: object = None,
        tolerance: float | None = None,
        calibration_inputs: object = None,
        verify: bool = True,
        target: str | None = None,
        compile_only: bool = False,
        cuda_graphs: bool = False,
        repro_dir: PathLike | None = None,
    ) -> None:
        where, compiler, config = prepare(
            device, model_config_path, threads, target, repro_dir, compile_only, cuda_graphs
        )
        check_tolerance(tolerance, calibration_inputs)
        if tolerance is not None and compile_only:
            raise SharkError(
                "A tolerance is met by running the model. Choose with shark.tune on the device, and pass that config."
            )
        program = replace(read_model(model, inputs, compiler, dynamic_shapes), is_partial=self._is_part_of_a_model)
        config = config or saved_config(program, compiler.target)
        linalg = pipeline.lower(program, compiler)
        self.relative_error: float | None = None
        if tolerance is None:
            planned = pipeline.plan(linalg, program, config, compiler.target, where.threads)
            executable = pipeline.build(planned, program, compiler)
        else:
            chosen = Chooser(program, linalg, config, compiler, where, tolerance, calibration_inputs).choose()
            config, planned, executable, self.relative_error = chosen
            if chosen.error > tolerance:
                warnings.warn(
                    f"The tolerance of {tolerance:g} is not met: the model's own format gives {chosen.error:.2g}.",
                    PrecisionWarning,
                    stacklevel=2,
                )
        source = Source(program.ir, config.to_json() if config else None)
        super().__init__(executable, source, None if compile_only else where, program.returns)
        self._ir, self._is_traced_for_each_shape = planned.ir, bool(program.specialize)
        if not isinstance(self._session, Session):
            return
        if verify and program.reference:
            error = verify_against_framework(self._session, executable, program, program.example, config)
            self.relative_error = max(error, self.relative_error or 0)
        if self.relative_error is not None:
            self.executable = replace(executable, dispatches=executable.dispatches.with_error(self.relative_error))
        if program.specialize:
            build = functools.partial(_specialize, program.specialize, self.executable, config, compiler, where)
            self._session = Specializations(self._session, program.example, build)
            self._signature = replace(self._signature, dimensions=program.dimensions)
        elif program.reference:
            self._try_size_one(self._session, program)

    def _try_size_one(self, session: Session, program: Program) -> None:
        """Tracers assume that dynamic sizes exceed 1, and code such as `squeeze` acts differently at 1."""
        dimensions = list(self._signature.dimensions)
        for number, dimension in enumerate(dimensions):
            if dimension.low == 1 and not dimension.terms:
                try:
                    arrays = self._signature.arrays(resized(program.example, dimensions, {dimension.name: 1}))
                    verify_against_framework(session, self.executable, program, arrays, None)
                except SharkError:
                    dimensions[number] = replace(dimension, low=2)
        self._signature = replace(self._signature, dimensions=tuple(dimensions))
        self.executable = replace(self.executable, signature=self._signature)

    def profile(self, inputs: object = None) -> Profile:
        """Each dispatch's time in a call on `inputs`, against the CPU's measured peak, and beside untuned if tuned."""
        device, arrays = self._for_tools(inputs)
        compiler, untuned = Compiler(self.executable.target, cuda_graphs=device.cuda_graphs), None
        if self._source.config:
            program = program_of(self.executable, self._source)
            planned = pipeline.plan(pipeline.lower(program, compiler), program, None, compiler.target, device.threads)
            untuned = dispatch_seconds(pipeline.build(planned, program, compiler), device, arrays)
        return replace(super().profile(inputs), peak_flops=peak_flops(compiler, device), untuned=untuned)

    def save(self, path: PathLike) -> None:
        if self._is_traced_for_each_shape:
            raise SharkError(
                "With dynamic_shapes, a TensorFlow model is traced again for each shape, so it cannot be saved. "
                "Save a runner without them for each shape that you need."
            )
        super().save(path)

    def save_config(self, path: PathLike) -> None:
        """Writes the config that this runner was built with, which holds the formats that a tolerance chose."""
        write_atomically(path, self._source.config or Config(options=[]).to_json())

    @property
    def mlir(self) -> str:
        """The IR that went to IREE's code generation: linalg, with the generated kernels in place."""
        return str(parse(self._ir))

    def save_mlir(self, path: PathLike) -> None:
        write_atomically(path, self.mlir)


def _specialize(
    trace: Callable[[Sequence[Array]], Program],
    first: Executable,
    config: Config | None,
    compiler: Compiler,
    device: Device,
    arrays: Sequence[Array],
) -> Session:
    """A build for another shape. It reads the first build's snapshot of the weights, in place if it can."""
    program = replace(trace(arrays), is_partial=True)
    planned = pipeline.plan(
        pipeline.lower(program, compiler), program, config, compiler.target, device.threads, first.weights.packings
    )
    executable = pipeline.build_without_weights(planned, program, compiler)
    if executable.weights.spans.keys() <= first.weights.spans.keys():
        return Session(replace(executable, weights=first.weights), device)
    return Session(executable.with_weights(program.weights | first.weights.sources()), device)
