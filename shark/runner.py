"""SharkRunner: calls the stages in order."""

from shark import pipeline
from shark.annotate.assign import check_device
from shark.annotate.config import Config
from shark.annotate.reading import read_config
from shark.files import PathLike, write_atomically
from shark.frontends import read_model
from shark.iree_utils import Compiler, parse
from shark.runtime.compiled_model import CompiledModel
from shark.runtime.devices import Device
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
    config = None if model_config_path is None else read_config(model_config_path)
    if config:
        check_device(config, compiler.target)
    return where, compiler, config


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
        linalg = pipeline.lower(program, compiler)
        planned = pipeline.plan(linalg, config, compiler.target, where.threads)
        super().__init__(pipeline.build(planned, program, compiler), None if compile_only else where, program.returns)
        self._ir = planned.ir
        self.relative_error: float | None = None
        if verify and program.reference and not compile_only:
            narrows = any(row.narrowed for row in self.dispatches)
            actual = self._run(program.example)
            expected = program.reference(program.example)
            verify_outputs(program.signature.output_names, actual, expected, NARROWED if narrows else 0)
            self.relative_error = max(map(relative_error, actual, expected))

    @property
    def mlir(self) -> str:
        """The IR that went to IREE's code generation: linalg, with the generated kernels in place."""
        return str(parse(self._ir))

    def save_mlir(self, path: PathLike) -> None:
        write_atomically(path, self.mlir)
