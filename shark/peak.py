"""A kernel of nothing but multiply-adds, to measure what the CPU can do."""

from shark.graph.expr import Tensor, const
from shark.graph.index import Index
from shark.iree_utils import Compiler
from shark.kernels import vector_math
from shark.kernels.cpu.builder import Builder
from shark.kernels.cpu.loops import fold
from shark.runtime.devices import Device
from shark.runtime.dispatches import Dispatches
from shark.runtime.executable import Executable
from shark.runtime.session import Session
from shark.runtime.signature import Signature
from shark.runtime.tensors import TensorSpec
from shark.runtime.weights import Weights
from shark.targets import CpuTarget

_STEPS = 200_000
_CHAINS = 12  # independent ones: more than any core has in flight, and few enough for the registers


def peak_flops(compiler: Compiler, device: Device) -> float | None:
    if not isinstance(compiler.target, CpuTarget):
        return None
    text, size, operations = _module(compiler.target, device.threads)
    signature, weights = Signature.flat([], [TensorSpec((size,), "float32")]), Weights.snapshot([], {}, {})
    binary = compiler.finish(text.encode(), "input")
    session = Session(Executable(binary, "main", weights, signature, compiler.target, Dispatches()), device)
    return operations / min(session.seconds([]) for _ in range(50))


def _module(target: CpuTarget, threads: int) -> tuple[str, int, int]:
    """A module whose `main` takes nothing, the size of its result, and the operations that it does."""
    groups, lanes = 4 * threads, target.lanes
    output = Tensor(groups * _CHAINS * lanes, "f32")
    builder = Builder(target, [output])
    first = builder.work_group(groups) * (_CHAINS * lanes)
    factor, *start = (builder.broadcast(builder.constant(const(0.5 + n / 64)), lanes) for n in range(_CHAINS + 1))
    sums = fold(
        builder, Index.of(_STEPS), start, lambda _, sums: [builder.op(vector_math.FMA, factor, x, factor) for x in sums]
    )
    for number, total in enumerate(sums):
        builder.store(total, output, first + number * lanes)
    result = f"tensor<{output.size}xf32>"
    main = f"""util.func public @main() -> {result} {{
      %sums = flow.dispatch @peak::@peak() : () -> {result}
      util.return %sums : {result}
    }}"""
    size = groups * _CHAINS * lanes
    return f"{builder.finish('peak').executable('peak')}\n{main}", size, 2 * size * _STEPS
