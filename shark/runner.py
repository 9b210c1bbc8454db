"""SharkRunner: calls the stages in order."""

import warnings

from shark import pipeline
from shark.annotate.assign import check_device
from shark.annotate.config import Config
from shark.annotate.reading import read_config
from shark.errors import ConfigWarning
from shark.files import PathLike, write_atomically
from shark.frontends import read_model
from shark.iree_utils import Compiler, parse
from shark.program import Program
from shark.runtime.compiled_model import CompiledModel
from shark.runtime.devices import Device
from shark.runtime.executable import Executable
from shark.runtime.saved import Source
from shark.runtime.session import Session
from shark.targets import Target
from shark.verify import NARROWED, relative_error, verify_outputs


def prepare(
    device: str,
    model_config_path: PathLike | None,
    threads: int | None,
    target: str | None,
    repro_dir: PathLike | None,
    compile_only: bool = False,
) -> tuple[Device, Compiler, Config | None]:
    """Checks all that can be checked without the model."""
    where = Device.parse(device, threads)
    compiler = Compiler(where.target(target), repro_dir)
    if not compile_only:
        where.require(compiler.target)
    return where, compiler, checked_config(model_config_path, compiler.target)


def checked_config(path: PathLike | None, target: Target) -> Config | None:
    config = None if path is None else read_config(path)
    if config:
        check_device(config, target)
    return config


def verify_against_framework(session: Session, executable: Executable, program: Program) -> float:
    """Returns the largest relative error on the example inputs."""
    assert program.reference
    actual = executable.signature.checked_outputs(session.run(program.example))
    expected = program.reference(program.example)
    narrows = any(row.narrowed for row in executable.dispatches)
    verify_outputs(executable.signature.output_names, actual, expected, NARROWED if narrows else 0)
    return max(map(relative_error, actual, expected))


def saved_config(program: Program, target: Target) -> Config | None:
    """The config that a saved model was built with, unless it is now built for another kind of device."""
    config = Config.model_validate_json(program.config) if program.config else None
    if config and any((entry.pipeline == "CPU") != (target.device == "cpu") for entry in config.options):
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
        verify: Compare with the framework on `inputs`, and raise on a mismatch.
        target: The architecture to build for. The default is the device's own.
        compile_only: Build without running, so that `target` need not be present.
        repro_dir: Where a compiler failure leaves the files that reproduce it.

    Attributes:
        relative_error: The largest error against the framework that the comparison found, if one was made.
    """

    def __init__(
        self,
        model: object,
        inputs: object = None,
        device: str = "cpu",
        model_config_path: PathLike | None = None,
        *,
        threads: int | None = None,
        verify: bool = True,
        target: str | None = None,
        compile_only: bool = False,
        repro_dir: PathLike | None = None,
    ) -> None:
        where, compiler, config = prepare(device, model_config_path, threads, target, repro_dir, compile_only)
        program = read_model(model, inputs, compiler)
        config = config or saved_config(program, compiler.target)
        linalg = pipeline.lower(program, compiler)
        planned = pipeline.plan(linalg, config, compiler.target, where.threads)
        source = Source(program.ir, config.to_json() if config else None)
        super().__init__(
            pipeline.build(planned, program, compiler), source, None if compile_only else where, program.returns
        )
        self._ir = planned.ir
        self.relative_error: float | None = None
        if verify and program.reference and self._session:
            self.relative_error = verify_against_framework(self._session, self.executable, program)

    @property
    def mlir(self) -> str:
        """The IR that went to IREE's code generation: linalg, with the generated kernels in place."""
        return str(parse(self._ir))

    def save_mlir(self, path: PathLike) -> None:
        write_atomically(path, self.mlir)
