"""What the `shark` command and the examples share: the flags of a runner, and how errors are shown."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shark.errors import SharkError


def add_flag(parser: argparse.ArgumentParser, name: str, *aliases: str, **settings: Any) -> None:
    """Adds `--some_name`, which may also be spelt `--some-name`."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]), **settings)


def whole_number(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return number


def add_runner_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "device", help="cpu (the default), cuda or gpu, cuda:N, vulkan or vulkan:N")
    add_flag(parser, "model_config_path", metavar="FILE", help="a tuning file")
    add_flag(parser, "threads", type=whole_number(1), help="CPU threads (default: all that this process may use)")
    add_flag(parser, "target", help="the architecture to build for (default: the device's own)")
    add_flag(parser, "repro_dir", metavar="FOLDER", help="where a compiler failure leaves its files")


def add_tuning_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "budget_s", type=float, default=60.0, help="seconds to tune for (default: 60)")
    add_flag(parser, "tensor_cores", action="store_true", help="let the tuner narrow f32 operands to f16 on a GPU")


def add_tolerance_flag(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "tolerance", type=float, help="the relative error to allow for speed, such as 2e-3")


def runner_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("model_config_path", "threads", "target", "repro_dir")}
    return {"device": options.device or "cpu", **given}


@contextmanager
def step(description: str) -> Iterator[None]:
    """Shows progress on standard error: a spinner in a terminal, and then the time taken."""
    from rich.console import Console  # A bundle runs on machines that lack it.
    from rich.markup import escape

    console, start = Console(stderr=True, highlight=False, soft_wrap=True), time.perf_counter()
    if not console.is_terminal:
        console.print(f"{description}...", markup=False)
    with console.status(escape(description)):
        yield
    console.print(f"{description}: {time.perf_counter() - start:.1f} s", markup=False, style="dim")


def run_command(command: Callable[[], None]) -> int:
    """Returns the exit status. An error of shark's own is printed without a traceback."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            command()
            sys.stdout.flush()
        except SharkError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except BrokenPipeError:  # The reader has had enough, as `head` does. Python would flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            return 130
    return 0
