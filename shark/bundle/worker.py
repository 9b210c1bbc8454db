"""Measuring in a child process, so that a case that crashes or hangs is only a record."""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from shark.bundle.cases import Contest, Outcome
from shark.bundle.measure import measure
from shark.runtime.devices import Device

_WATCHDOG_STATUS = 1  # faulthandler's


class Worker:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None

    def measure(self, contest: Contest) -> list[Outcome]:
        """Outcomes in the order of the cases. If the case that the others are checked against fails, only its own."""
        lost: dict[str, Outcome] = {}
        while (rest := contest.without(set(lost))).cases and (contest.expected or contest.cases[0].name not in lost):
            running, message = rest.cases[0].name, self._exchange(rest)
            while isinstance(message, str):
                running, message = message, self._exchange()
            if message is not None:
                lost |= {outcome.name: outcome for outcome in message}
                break
            status = self.close()
            if status == _WATCHDOG_STATUS:
                lost[running] = Outcome(running, "hung", message=f"no answer in {contest.timeout_s:g} s")
            else:
                lost[running] = Outcome(
                    running, "crashed", message=str(signal.strsignal(-status) if status < 0 else status)
                )
        return [lost[case.name] for case in contest.cases if case.name in lost]

    def close(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.kill()
        with contextlib.suppress(BrokenPipeError), process:
            pass
        return process.wait()

    def _exchange(self, contest: Contest | None = None) -> Any:
        """The child's next message, after sending `contest`, or None if the child has ended."""
        if self._process is None:
            paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent, and must not look like a crash.
            )
        assert self._process.stdin and self._process.stdout
        try:
            if contest:
                pickle.dump((contest, self._device), self._process.stdin)
                self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._process.wait()
            return None


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # A driver that prints must not corrupt the replies.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            contest, device = pickle.load(sys.stdin.buffer)

            def starting(name: str, timeout_s: float = contest.timeout_s) -> None:
                replies.write(pickle.dumps(name))
                # A watchdog here also ends a hung child whose parent was killed.
                faulthandler.dump_traceback_later(timeout_s, exit=True, file=nowhere)

            outcomes = measure(contest, device, starting)
            faulthandler.cancel_dump_traceback_later()
            replies.write(pickle.dumps(outcomes))


if __name__ == "__main__":
    try:
        _serve()
    except Exception:
        traceback.print_exc()
        sys.exit(_WATCHDOG_STATUS + 1)
