"""The only place that runs IREE's compiler or spells its flags.

The compiler runs in a child process, so that its crashes and hangs are errors and not the user's own.
"""

import io
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from iree.compiler import ir, version
from iree.compiler.tools.binaries import find_tool

from shark import compile_cache
from shark.errors import CompileError
from shark.files import PathLike, cache_dir, write_atomically
from shark.targets import GpuTarget, Target, for_iree

VERSION = f"{version.VERSION} {version.REVISIONS}"
TIMEOUT_S = 600.0

_COMMON_FLAGS = (
    # The default narrows f64 arguments too, and then reads the caller's buffers as f32.
    "--iree-input-demote-f64-to-f32=false",
    # Folding constants at compile time starts a second compiler. They are folded at load instead.
    "--iree-opt-const-eval=false",
    "--mlir-print-op-on-diagnostic=false",
)
_CUDA_GRAPH_FLAGS = (
    # A CUDA graph cannot have its buffers bound late.
    "--iree-hal-indirect-command-buffers=false",
    # This puts commands in a chain. IREE's driver refuses over 32 side by side, as preparing weights would have.
    "--iree-stream-partitioning-favor=debug",
)


def target_flags(target: Target) -> list[str]:
    if isinstance(target, GpuTarget):
        return [f"--iree-hal-target-device={target.device}", f"--iree-{target.device}-target={for_iree(target).arch}"]
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={target.machine}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={target.llvm_cpu}",
        *[f"--iree-llvmcpu-target-cpu-features={target.llvm_features}"] * bool(target.llvm_features),
        "--iree-llvmcpu-debug-symbols=false",
    ]


@dataclass(frozen=True)
class Compiler:
    target: Target
    repro_dir: PathLike | None = None
    timeout_s: float = TIMEOUT_S
    cuda_graphs: bool = False
    caches: bool = True
    reproduces: bool = True  # Without this, a failure leaves no files.

    def advance(self, source: bytes, start: str | None, stop: str) -> bytes:
        """Takes IR from IREE's phase `start` (None for a frontend's IR) to the phase `stop`."""
        # Later phases nest constants in attributes whose bytecode loses the data, so they travel as text.
        form = "--emit-mlir-bytecode" if stop == "input" else "--mlir-print-debuginfo"
        return self._compile(source, start, [f"--compile-to={stop}", form])

    def finish(self, source: bytes, start: str | None) -> bytes:
        """Compiles the rest of the way, to a binary."""
        return self._compile(source, start, [])

    def export_constants(self, source: bytes, archive: Path, scope: str, minimum_bytes: int) -> bytes:
        """Moves the large constants of linalg IR into a parameter archive."""
        options = f'path="{scope}={archive}" minimum-size={minimum_bytes}'
        passes = f"builtin.module(iree-flow-outline-constants,iree-io-export-parameters{{{options}}})"
        return self._run("iree-opt", source, [f"--pass-pipeline={passes}", "--emit-bytecode"])

    def _compile(self, source: bytes, start: str | None, flags: list[str]) -> bytes:
        resume = [f"--compile-from={start}"] if start else []
        if self.cuda_graphs:
            flags = [*flags, *_CUDA_GRAPH_FLAGS]
        flags = [*target_flags(self.target), *_COMMON_FLAGS, *resume, *flags]
        key = [VERSION.encode(), "\n".join(flags).encode(), source]
        output = compile_cache.lookup(key) if self.caches else None
        if output is None:
            output = self._run("iree-compile", source, flags)
            if self.caches:
                compile_cache.store(key, output)
        return output

    def _run(self, tool: str, source: bytes, flags: list[str]) -> bytes:
        try:
            done = subprocess.run(
                [find_tool(tool), "-", *flags], input=source, capture_output=True, timeout=self.timeout_s
            )
        except subprocess.TimeoutExpired as expired:
            outcome, log = f"did not finish in {self.timeout_s:g} s", expired.stderr or b""
        else:
            if done.returncode == 0:
                return done.stdout
            crashed = done.returncode < 0
            outcome = f"crashed ({signal.strsignal(-done.returncode)})" if crashed else "failed"
            log = done.stderr
        diagnostics = log.decode(errors="replace")
        if not self.reproduces:
            raise CompileError(f"IREE's compiler {outcome}{_first_error(diagnostics)}")
        folder = self._write_reproducer(tool, source, flags, diagnostics)
        raise CompileError(
            f"IREE's compiler {outcome}{_first_error(diagnostics)}\n"
            f"Express that part of the model another way, or report it with {folder}, "
            "where `sh reproduce.sh` repeats the failure."
        )

    def _write_reproducer(self, tool: str, source: bytes, flags: list[str], diagnostics: str) -> Path:
        parent = Path(self.repro_dir or cache_dir() / "reproducers").expanduser()
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="compile-", dir=parent))
        except OSError:
            # The compiler's error matters more than the place for its files.
            folder = Path(tempfile.mkdtemp(prefix="shark-compile-"))
        command = shlex.join([find_tool(tool), "input.mlir", *flags, "-o", "output"])
        write_atomically(folder / "input.mlir", source)
        write_atomically(folder / "reproduce.sh", f'cd "$(dirname "$0")" && {command}\n')
        write_atomically(folder / "compiler.log", diagnostics)
        return folder


def _first_error(diagnostics: str) -> str:
    found = re.search(r"^(?:(.+?):(\d+):\d+: |<unknown>:0: )?error: (.*)", diagnostics, re.MULTILINE)
    if not found:
        return "."
    file, line, message = found.groups()
    place = f" at {file}:{line}" if file and not file.startswith("<") else ""
    return f"{place}: {message[:500]}"


def parse(source: bytes | str) -> ir.Module:
    return ir.Module.parse(source, ir.Context())


def serialize(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def operations(root: ir.Operation, *names: str) -> Iterator[ir.Operation]:
    """`root` and the ops inside it, in program order: all of them, or those with one of `names`."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return iter(found)


def source_line(location: ir.Location) -> tuple[str, int] | None:
    """The line of the model that an op came from."""
    if isinstance(location, ir.FileLineColLoc):
        return None if location.filename.startswith(("<", "-")) else (location.filename, location.start_line)
    return next(filter(None, map(source_line, _parts(location))), None)


def location_names(location: ir.Location) -> list[str]:
    """The names that an op's location carries. They survive IREE's passes, where attributes do not."""
    own = [location.name_str] if isinstance(location, ir.NameLoc) else []
    return own + [name for part in _parts(location) for name in location_names(part)]


def _parts(location: ir.Location) -> list[ir.Location]:
    if isinstance(location, ir.NameLoc):
        return [location.child_loc]
    if isinstance(location, ir.CallSiteLoc):
        return [location.callee, location.caller]
    return list(location.locations) if isinstance(location, ir.FusedLoc) else []
