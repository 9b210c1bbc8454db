"""The tuner's memory: an SQLite file that processes can share. Runners never read it."""

import hashlib
import math
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from shark import iree_utils
from shark.documents import check_version
from shark.errors import SharkError
from shark.runtime.timing import Speedup

VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS trials (
    hardware TEXT, threads INTEGER, compiler TEXT, op TEXT, shape TEXT, candidate TEXT,
    status TEXT, seconds REAL, ratio REAL, rounds INTEGER, cost_s REAL, message TEXT,
    PRIMARY KEY (hardware, threads, compiler, op, shape, candidate));
CREATE TABLE IF NOT EXISTS verdicts (
    hardware TEXT, threads INTEGER, compiler TEXT, model TEXT, config TEXT, median REAL, low REAL, high REAL,
    PRIMARY KEY (hardware, threads, compiler, model, config));
"""


def compiler_version() -> str:
    """IREE's version, and a hash of the code that decides what a candidate compiles to."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("kernels/**/*.py"), *package.glob("graph/*.py"), package / "iree_utils.py"])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    return f"IREE {iree_utils.VERSION.split()[0]}, kernels {digest}"


@dataclass(frozen=True)
class Trial:
    candidate: str
    status: str
    seconds: float | None
    ratio: float | None  # to the untuned time in the same rounds, which cancels the machine's drift
    rounds: int
    cost_s: float  # of the budget
    message: str = ""


class Database:
    """The view of one kind of hardware, so that timings from different ones never meet."""

    def __init__(self, path: Path, hardware: str, threads: int, compiler: str | None = None) -> None:
        self._path, self._scope = path, (hardware, threads, compiler or compiler_version())
        with self._transaction() as connection:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            check_version(path, found, VERSION)
            if found < VERSION:
                connection.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;")

    def add(self, op: str, shape: str, trials: Iterable[Trial]) -> None:
        rows = [(*self._scope, op, shape, *astuple(trial)) for trial in trials]
        with self._transaction() as connection:
            connection.executemany(
                "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
                "status = excluded.status, seconds = MIN(excluded.seconds, IFNULL(seconds, 1e9)), "
                " ratio = excluded.ratio, "
                "rounds = excluded.rounds, cost_s = cost_s + excluded.cost_s, message = excluded.message",
                rows,
            )

    def trials(self, op: str, shape: str) -> list[Trial]:
        rows = self._query(
            "SELECT candidate, status, seconds, ratio, rounds, cost_s, message FROM trials "
            "WHERE hardware = ? AND threads = ? AND compiler = ? AND op = ? AND shape = ? ORDER BY rowid",
            (*self._scope, op, shape),
        )
        return [Trial(*row) for row in rows]

    def earlier_winners(self, op: str, shape: str, count: int = 3) -> list[str]:
        """The best candidates under other versions of the compiler."""
        rows = self._query(
            "SELECT candidate FROM trials WHERE hardware = ? AND threads = ? AND compiler != ? AND op = ? "
            "AND shape = ? AND ratio < 1 GROUP BY candidate ORDER BY MIN(ratio) LIMIT ?",
            (*self._scope, op, shape, count),
        )
        return [candidate for (candidate,) in rows]

    def nearest_winners(self, op: str, shape: str, count: int = 2) -> list[str]:
        """The best candidate of each of the most similar shapes."""
        rows = self._query(
            "SELECT shape, candidate, MIN(ratio) FROM trials WHERE hardware = ? AND threads = ? AND op = ? "
            "AND shape != ? AND ratio IS NOT NULL AND candidate != '[]' GROUP BY shape",
            (*self._scope[:2], op, shape),
        )

        def distance(other: str) -> float:
            sizes = zip(
                *(re.findall(r"(?<![a-z\d])\d+|(?<=x)\d+", text)[::-1] for text in (shape, other)), strict=False
            )
            return sum(abs(math.log(int(ours) / int(theirs))) for ours, theirs in sizes)

        return [candidate for _, candidate, _ in sorted(rows, key=lambda row: distance(row[0]))[:count]]

    def add_verdict(self, model: str, config: str, speedup: Speedup) -> None:
        with self._transaction() as connection:
            row = (*self._scope, model, config, *astuple(speedup))
            connection.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def verdict(self, model: str, config: str) -> Speedup | None:
        """The whole model's gain, if this config was timed in it."""
        rows = self._query(
            "SELECT median, low, high FROM verdicts "
            "WHERE hardware = ? AND threads = ? AND compiler = ? AND model = ? AND config = ?",
            (*self._scope, model, config),
        )
        return Speedup(*rows[0]) if rows else None

    def _query(self, statement: str, parameters: tuple[Any, ...]) -> list[Any]:
        with self._transaction() as connection:
            return connection.execute(statement, parameters).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise SharkError(
                f"Cannot use the tuning database {self._path}: {error}. Move it away, or set SHARK_CACHE_DIR."
            ) from error
