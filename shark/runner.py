"""SharkRunner: calls the stages in order."""

from shark.frontends import read_model
from shark.iree_utils import Compiler
from shark.pipeline import build
from shark.runtime.compiled_model import CompiledModel
from shark.runtime.devices import Device
from shark.verify import verify_outputs


class SharkRunner(CompiledModel):
    def __init__(
        self, model: object, inputs: object = None, device: str = "cpu", *, threads: int | None = None, verify: bool = True
    ) -> None:
        where = Device.parse(device, threads)
        compiler = Compiler(where.target())
        program = read_model(model, inputs, compiler)
        super().__init__(build(program, compiler), where, program.returns)
        if verify and program.reference:
            expected = program.reference(program.example)
            verify_outputs(program.signature.output_names, self._run(program.example), expected)
