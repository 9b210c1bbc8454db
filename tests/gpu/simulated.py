"""A CUDA build run without a GPU: the host's side is followed in IREE's IR, and each kernel is interpreted.

IREE's own kernels run from their PTX, and Triton's from their source.
"""

import itertools
import re
from unittest import mock

import numpy as np
from gpu import interpreter, ptx, triton_interpreter
from gpu.exports import exports
from iree.compiler import ir

import shark
from shark.iree_utils import Compiler, operations, parse
from shark.kernels.triton import link
from shark.kernels.triton.kernel import FUNCTION
from shark.kernels.triton.ptx import ALIGNMENT, compile_ptx
from shark.runtime.executable import OVERFLOW_FUNCTION

_ORDERING_ONLY = ("stream.timepoint.", "stream.resource.dealloca", "stream.yield", "stream.cmd.flush")
_CHECKS = ("hal.buffer_view.assert", "hal.element_type", "hal.encoding_type")


class SimulatedCuda:
    def __init__(self, model, inputs, config, target="sm_80", **options):
        compiled = []

        def compile_and_record(kernel, aligned, *rest):
            compiled.append((kernel, aligned, compile_ptx(kernel, aligned, *rest)))
            return compiled[-1][-1]

        with (
            mock.patch.object(Compiler, "finish", autospec=True, side_effect=Compiler.finish) as finish,
            mock.patch.object(link, "compile_ptx", compile_and_record),
        ):
            self.runner = shark.SharkRunner(model, inputs, "cuda", config, target=target, compile_only=True, **options)
        self.exports = exports(self.runner.executable.binary)
        # A kernel is known by the PTX that the binary has under its name.
        self.triton = {
            name: (kernel, aligned, code)
            for name, export in self.exports.items()
            for kernel, aligned, code in compiled
            if export.ptx == code.text.replace(FUNCTION, name)
        }
        compiler, source, phase = finish.call_args.args
        self._module = parse(compiler.advance(source, phase, "executable-targets"))
        self._declarations = {_symbol(op): op for op in operations(self._module, "hal.executable.export")}
        self.kernels = ptx.kernels(self.runner.executable.binary)

    def forward(self, inputs):
        """The model's outputs, as a flat list."""
        executable, self._values, self._globals = self.runner.executable, {}, {}
        for initializer in operations(self._module, "util.initializer"):
            self._run(initializer, [])
        signature = executable.signature
        arrays = signature.arrays(signature.tensors(inputs, {}))
        results = self._call(executable.entry_point, [array.flatten().view(np.uint8) for array in arrays])
        return [
            result.view(spec.numpy_dtype)[: np.prod(spec.shape, dtype=int)].reshape(spec.shape)
            for result, spec in zip(results[: len(signature.outputs)], signature.outputs, strict=True)
        ]

    @property
    def most_side_by_side(self):
        """The most commands that have no barrier between them."""
        waves = operations(self._module, "stream.cmd.concurrent")
        return max((len(wave.regions[0].blocks[0].operations) - 1 for wave in waves), default=1)

    def overflowed(self):
        """What the runtime would be told of the last call."""
        return bool(self._call(OVERFLOW_FUNCTION, [])[0].view(np.float32)[0])

    def _call(self, name, arguments):
        functions = {_symbol(op): op for op in operations(self._module, "util.func")}
        return self._run(functions.get(f"{name}$async") or functions[name], arguments)

    def _run(self, parent, arguments):
        """Runs the body of `parent`. A value is a number, an array of bytes, or None where it does not matter."""
        (block,) = parent.regions[0].blocks
        self._values.update(itertools.zip_longest(block.arguments, arguments))
        for op in (view.operation for view in block.operations):
            operands = [self._values.get(operand) for operand in op.operands]
            if op.name.endswith(".return"):
                return operands
            if not op.name.startswith(_ORDERING_ONLY + _CHECKS):
                self._values.update(zip(op.results, self._results(op, operands) or (), strict=False))
            elif op.name == "stream.timepoint.await":
                self._values.update(zip(op.results, operands, strict=False))

    def _results(self, op, operands):
        buffers = [operand for operand in operands if isinstance(operand, np.ndarray)]
        numbers = [operand for operand in operands if isinstance(operand, int)]
        match op.name:
            case "arith.constant" | "util.buffer.constant":
                return [op.attributes["value"].value]
            case "util.global.load":
                return [self._globals.get(op.attributes["global"].value)]
            case "util.global.store":
                self._globals[op.attributes["global"].value] = operands[0]
            case "stream.resource.alloc" | "stream.resource.alloca":
                return [np.full(numbers[0], 0xFF, np.uint8)]
            case "stream.tensor.import" | "stream.tensor.export":
                return buffers
            case "stream.resource.subview":
                return [buffers[0][numbers[1] :][: numbers[2]]]
            case "stream.cmd.parameter.load":
                _scope, *keys = (operand for operand in operands if isinstance(operand, str))
                return [self.runner.executable.weights[key] for key in keys]
            case "stream.cmd.execute" | "stream.cmd.concurrent":
                self._run(op, buffers)
            case "stream.cmd.copy":
                source, _, start, target, _, offset, length = operands
                target[offset:][:length] = source[start:][:length]
            case "stream.cmd.fill":
                target, _, offset, length, pattern = operands
                target[offset:][:length].view(f"i{op.operands[-1].type.width // 8}")[:] = pattern
            case "stream.cmd.dispatch":
                self._launch(op, buffers, numbers)
            case _:
                raise NotImplementedError(str(op))

    def _launch(self, op, buffers, numbers):
        name = ir.SymbolRefAttr(op.attributes["entry_points"][0]).value[-1]
        export, count = self._declarations[name], len(buffers)
        constants, offsets, lengths = numbers[: -3 * count], numbers[-2 * count : -count], numbers[-count:]
        buffers = [each[start:][:length] for each, start, length in zip(buffers, offsets, lengths, strict=True)]
        if name in self.triton:
            kernel, aligned, _ = self.triton[name]
            assert not constants
            if any(assumed and each.ctypes.data % ALIGNMENT for each, assumed in zip(buffers, aligned, strict=True)):
                raise interpreter.KernelFault("a binding is misaligned")
            return triton_interpreter.launch(kernel, self._run(export, []), buffers)
        shared = (
            export.attributes["workgroup_local_memory"].value if "workgroup_local_memory" in export.attributes else 0
        )
        interpreter.launch(
            self.kernels[re.sub(r"\W", "_", name)],
            grid=self._run(export, []),
            block=[size.value for size in export.attributes["workgroup_size"]],
            shared_bytes=shared,
            buffers=buffers,
            constants=constants,
        )


def _symbol(op):
    return op.attributes["sym_name"].value
