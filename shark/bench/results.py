"""A comparison's result: as a table, a chart, JSON, CSV and a page."""

import csv
import dataclasses
import html
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shark.documents import DocumentFormat
from shark.errors import SharkError
from shark.files import PathLike, write_atomically
from shark.runtime.timing import Speedup
from shark.tables import Table

_FORMAT = DocumentFormat("shark comparison", 1)
_SUFFIXES = (".json", ".csv", ".html")
HEADINGS = (
    "engine",
    "median ms",
    "p90 ms",
    "speedup (95%)",
    "error",
    "peak MB",
    "compile s",
    "binary KB",
    "dispatches",
    "status",
)
_STYLE = (
    "body{font:15px system-ui,sans-serif;margin:2em;color:#222}table{border-collapse:collapse;margin:1em 0}"
    "th,td{padding:.3em .8em;text-align:left;border-bottom:1px solid #ddd}td:not(:last-child){white-space:nowrap}"
)


def suffix_of(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in _SUFFIXES:
        raise SharkError(f"Cannot tell the format of {path}. End it in {', '.join(_SUFFIXES)}.")
    return suffix


@dataclass(frozen=True)
class Row:
    engine: str
    status: str  # "ok", "compiled", "wrong", "failed", "crashed" or "hung"
    message: str = ""
    median_s: float | None = None
    p90_s: float | None = None
    speedup: Speedup | None = None  # over the first row that is timed
    error: float | None = None
    peak_bytes: int | None = None
    compile_s: float | None = None
    binary_bytes: int | None = None
    dispatches: int | None = None
    turns_s: tuple[float, ...] = ()  # the median of each round

    def cells(self) -> list[str]:
        def number(value: float | None, scale: float, form: str) -> str:
            return "" if value is None else format(value * scale, form)

        return [
            self.engine,
            *(number(seconds, 1e3, ".4g") for seconds in (self.median_s, self.p90_s)),
            str(self.speedup or ""),
            number(self.error, 1, ".1e"),
            number(self.peak_bytes, 2**-20, ".0f"),
            number(self.compile_s, 1, ".1f"),
            number(self.binary_bytes, 2**-10, ".0f"),
            number(self.dispatches, 1, ".0f"),
            f"{self.status}: {self.message}" if self.message else self.status,
        ]


@dataclass(frozen=True, repr=False)
class Comparison:
    hardware: str
    device: str
    threads: int
    versions: dict[str, str]
    rows: list[Row]
    about: dict[str, Any] = dataclasses.field(default_factory=dict)  # what a suite knows of it

    def __getitem__(self, engine: str) -> Row:
        return {row.engine: row for row in reversed(self.rows)}[engine]

    def speedup(self, engine: str, over: str) -> Speedup | None:
        """None unless both were right, and so were timed."""
        ours, theirs = self[engine].turns_s, self[over].turns_s
        return Speedup.of(ours, theirs) if ours and theirs else None

    def table(self) -> Table:
        return Table(HEADINGS, [row.cells() for row in self.rows]).without_empty_columns()

    def save(self, path: PathLike) -> None:
        """The suffix chooses the format: .json, .csv or .html."""
        write = (self._json, self._csv, self._page)[_SUFFIXES.index(suffix_of(path))]
        write_atomically(path, write())

    @staticmethod
    def load(path: PathLike) -> "Comparison":
        with _FORMAT.reading(path) as document:
            rows = [
                Row(
                    **{**row, "speedup": row["speedup"] and Speedup(**row["speedup"]), "turns_s": tuple(row["turns_s"])}
                )
                for row in document["rows"]
            ]
            return Comparison(**{**document, "rows": rows})

    def __repr__(self) -> str:
        return f"{self.table()}\n\n{self.setting}"

    def _repr_html_(self) -> str:
        return f"{self.table()._repr_html_()}{self._chart()}<p>{html.escape(self.setting)}</p>"

    @property
    def setting(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.device == "cpu" else ""
        return f"{self.device} ({self.hardware}){threads}. " + ", ".join(f"{k} {v}" for k, v in self.versions.items())

    def _chart(self) -> str:
        timed = [(row.engine, row.median_s, row.p90_s) for row in self.rows if row.median_s and row.p90_s]
        longest = max((p90 for _, _, p90 in timed), default=0)
        parts = ['<text y="14">Median time of a call, with a line to the 90th percentile. Shorter is better.</text>']
        for place, (engine, median, p90) in enumerate(timed, start=1):
            y, bar, reach = 28 * place, 480 * median / longest, 120 + 480 * p90 / longest
            colour = "#1f77b4" if engine in ("untuned", "tuned") else "#999"
            parts.append(
                f'<text y="{y + 15}">{html.escape(engine)}</text>'
                f'<rect x="120" y="{y}" width="{bar:.1f}" height="20" fill="{colour}"/>'
                f'<path d="M{120 + bar:.1f} {y + 10}H{reach:.1f}" stroke="currentColor"/>'
                f'<text x="{reach + 6:.1f}" y="{y + 15}">{median * 1e3:.4g} ms</text>'
            )
        frame = f'<svg width="700" height="{28 * len(parts)}" role="img" fill="currentColor" font-size="14">'
        return f"{frame}{''.join(parts)}</svg>" if timed else ""

    def _json(self) -> str:
        return _FORMAT.dumps(dataclasses.asdict(self))

    def _csv(self) -> str:
        def text(value: object) -> object:
            # A spreadsheet would run a cell that starts like a formula.
            return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

        records = [
            {
                "version": _FORMAT.version,
                **{key: value for key, value in vars(row).items() if key not in ("speedup", "turns_s")},
                **{f"speedup_{key}": row.speedup and getattr(row.speedup, key) for key in ("median", "low", "high")},
                "setting": self.setting,
            }
            for row in self.rows
        ]
        stream = io.StringIO()
        csv.writer(stream).writerows([*map(list, records[:1]), *([text(v) for v in each.values()] for each in records)])
        return stream.getvalue()

    def _page(self) -> str:
        head = f'<meta charset="utf-8"><title>shark comparison</title><style>{_STYLE}</style>'
        body = f"<h1>shark comparison</h1>{self._repr_html_()}"
        return f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>\n'
