"""Calling functions in a child process, whose crashes and hangs are then only exceptions."""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

from shark.errors import SharkError

Result = TypeVar("Result")
_WATCHDOG_STATUS = 1  # faulthandler's


class ChildFailure(SharkError):
    def __init__(self, status: str, message: str, stage: str) -> None:
        super().__init__(message)
        self.status = status  # "failed", "crashed" or "hung"
        self.stage = stage  # what the child last announced


class Child:
    """It starts at the first call, and again after a crash. Unlike multiprocessing, it never imports `__main__`."""

    def __init__(self, environment: Mapping[str, str] = {}, is_quiet: bool = False) -> None:
        self._environment, self._is_quiet = environment, is_quiet
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def call(self, function: Callable[..., Result], *arguments: Any, timeout_s: float) -> Result:
        """`timeout_s` starts again each time that the function calls `announce`."""
        process, stage = self._process or self._start(), ""
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments, timeout_s), process.stdin)
            process.stdin.flush()
            while (reply := pickle.load(process.stdout))[0] == "stage":
                stage = reply[1]
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = process.wait()
            self.close()
            if status == _WATCHDOG_STATUS:
                raise ChildFailure("hung", f"no answer in {timeout_s:g} s", stage) from None
            raise ChildFailure("crashed", str(signal.strsignal(-status) if status < 0 else status), stage) from None
        if reply[0] == "error":
            raise ChildFailure("failed", reply[1], stage)
        result: Result = reply[1]
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass

    def _start(self) -> "subprocess.Popen[bytes]":
        paths = [str(Path(__file__).parents[1]), *(str(Path(path).resolve()) for path in sys.path)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from shark.child import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._is_quiet else None,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **self._environment},
            start_new_session=True,  # Ctrl-C is for the parent, and must not look like a crash.
        )
        return self._process


_parent: list[tuple[IO[bytes], IO[str], float]] = []  # in a child: the replies, a sink, and the call's timeout


def announce(stage: str) -> None:
    """Tells the parent, if there is one, what a failure from now on belongs to."""
    for replies, nowhere, timeout_s in _parent:
        _send(replies, "stage", stage)
        # A watchdog on this side also ends a hung child whose parent was killed.
        faulthandler.dump_traceback_later(timeout_s, exit=True, file=nowhere)


def serve() -> None:
    replies, nowhere = os.fdopen(os.dup(1), "wb"), Path(os.devnull).open("w")  # noqa: SIM115 - for the process's life
    os.dup2(2, 1)  # A library that prints must not corrupt the replies.
    with contextlib.suppress(EOFError, BrokenPipeError):
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            try:
                function, arguments, timeout_s = pickle.load(sys.stdin.buffer)
                _parent[:] = [(replies, nowhere, timeout_s)]
                announce("")
                reply = "result", function(*arguments)
            except Exception as error:
                text = str(error) if isinstance(error, SharkError) else traceback.format_exception_only(error)[0]
                reply = "error", text.strip()
            faulthandler.cancel_dump_traceback_later()
            _send(replies, *reply)


def _send(replies: IO[bytes], kind: str, content: object) -> None:
    replies.write(pickle.dumps((kind, content)))
    replies.flush()
