"""From a kernel's source to PTX that IREE can launch. The only place that runs Triton.

Triton runs in a child process, so that its crashes and hangs are errors, and its LLVM never meets a framework's.
"""

import atexit
import contextlib
import dataclasses
import functools
import importlib.metadata
import io
import json
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from shark import compile_cache
from shark.child import Child, ChildFailure
from shark.errors import CompileError
from shark.iree_utils import Compiler
from shark.kernels.triton.kernel import FUNCTION, WARP, TritonKernel

ALIGNMENT = 16  # of a pointer, in bytes, for wide loads and asynchronous copies
PTX_VERSION = 80  # CUDA 12.0's, and the first that has Hopper's instructions

_REGISTERS_PER_THREAD, _REGISTERS_PER_WORK_GROUP = 255, 1 << 16
# Line numbers would put the path of a temporary file into the binary.
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1", "TRITON_DUMP_PTXAS_LOG": "1"}


@dataclass(frozen=True)
class Ptx:
    text: str  # its entry is FUNCTION
    shared_bytes: int
    spilled_bytes: int  # for each thread, by the ptxas that comes with Triton


@dataclass(frozen=True)
class _Job:
    source: str
    pointers: tuple[str, ...]
    aligned: tuple[bool, ...]
    warps: int
    stages: int
    capability: int


@functools.cache
def triton_version() -> str | None:
    """None if it is not installed."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def compile_ptx(kernel: TritonKernel, aligned: Sequence[bool], capability: int, compiler: Compiler) -> Ptx:
    """`aligned` says which pointers are multiples of ALIGNMENT at every launch."""
    job = _Job(kernel.body, kernel.pointers, tuple(aligned), kernel.warps, kernel.stages, capability)
    key = [f"triton {triton_version()}".encode(), Path(__file__).read_bytes(), repr(job).encode()]
    if compiler.caches and (stored := compile_cache.lookup(key)):
        return Ptx(**json.loads(stored))
    try:
        child = _idle.pop()
    except IndexError:
        child = Child(_ENVIRONMENT, is_quiet=True)
    try:
        ptx = child.call(_compile, job, timeout_s=compiler.timeout_s)
    except ChildFailure as failure:
        child.close()
        raise CompileError(
            f"Triton {failure.status} on a {kernel.name} kernel ({str(failure)[-500:]}). "
            "Try other tile sizes or the pipeline GPU, and please report this."
        ) from None
    _idle.append(child)
    if compiler.caches:
        compile_cache.store(key, json.dumps(dataclasses.asdict(ptx)).encode())
    return ptx


def load_source(source: str, folder: Path) -> ModuleType:
    """Triton reads a function's source from its file."""
    path = folder / f"{FUNCTION}.py"
    path.write_text(source)
    module = ModuleType(FUNCTION)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _compile(job: _Job) -> Ptx:
    ptx = _compile_within(job, None)
    # Left to itself, ptxas spills a few bytes to stay within a round number of registers.
    registers = min(_REGISTERS_PER_THREAD, _REGISTERS_PER_WORK_GROUP // (job.warps * WARP))
    return _compile_within(job, registers) if ptx.spilled_bytes else ptx


def _compile_within(job: _Job, registers: int | None) -> Ptx:
    import triton
    from triton.backends.compiler import GPUTarget

    # Without fusion the PTX rounds each product, so no softmax's argument can exceed its own maximum.
    options = {"num_warps": job.warps, "num_stages": job.stages, "ptx_version": PTX_VERSION, "enable_fp_fusion": False}
    options |= {"maxnreg": registers} if registers else {}
    hints = {(place,): [["tt.divisibility", ALIGNMENT]] for place, is_aligned in enumerate(job.aligned) if is_aligned}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as log:
        os.environ["TRITON_CACHE_DIR"] = folder
        function = getattr(load_source(job.source, Path(folder)), FUNCTION)
        signature = dict(zip(function.arg_names, job.pointers, strict=True))
        compiled = triton.compile(
            triton.compiler.ASTSource(function, signature, attrs=hints),
            GPUTarget("cuda", job.capability, WARP),
            options,
        )
        text = compiled.asm["ptx"]
    if compiled.metadata.num_warps != job.warps:
        raise CompileError(f"it wants {compiled.metadata.num_warps} warps, and would be launched with {job.warps}")
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue())))
    return Ptx(without_scratch(text, len(job.pointers)), compiled.metadata.shared, spilled)


def without_scratch(text: str, count: int) -> str:
    """Leaves the first `count` parameters. Triton adds two for scratch memory, which IREE would not pass."""
    entry = re.search(rf"\.entry {FUNCTION}\((.*?)\s*\)", text, re.DOTALL)
    assert entry
    parameters = entry[1].split(",")
    text = text[: entry.start(1)] + ",".join(parameters[:count]) + text[entry.end(1) :]
    if any(re.search(rf"\b{parameter.split()[-1]}\b", text) for parameter in parameters[count:]):
        raise CompileError("it uses scratch memory, which IREE does not provide")
    return text


# Starting Triton takes longer than most kernels do, so its processes wait for the next.
_idle: list[Child] = []


@atexit.register
def _close_idle() -> None:
    for child in _idle:
        child.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
