"""What was really compiled: one row for each kernel that a call runs."""

from collections import Counter
from dataclasses import dataclass, replace

from shark.tables import Table


@dataclass(frozen=True)
class Dispatch:
    op: str
    shape: str
    source: str  # "config", "untuned" for shark's own choice, or "IREE" for IREE's own codegen
    entries: tuple[int, ...] = ()  # places in the config's options
    matmuls: int = 0  # how many of the model's matmuls this kernel computes
    indices: tuple[int, ...] = ()  # of the matmuls that it computes or prepares, as a config's `index` gives them
    pipeline: str = ""
    work_group_tile_sizes: tuple[int, ...] = ()
    work_group_sizes: tuple[int, ...] = ()
    vector_tile_sizes: tuple[int, ...] = ()
    pipeline_depth: int | None = None
    split_k: int = 1
    precision: str = ""  # of the operands, where it is narrower than the model's
    error: float | None = None  # with a precision: the whole model's, the largest that was measured
    elements: int | None = None  # that it reads and writes, roughly, unless that is dynamic
    notes: tuple[str, ...] = ()  # what was adapted to the device
    flops: int = 0  # of its matmuls, for the example inputs
    location: str = ""  # the line of the model, where it is known
    layer: str = ""
    kernel: str = ""  # its name in the binary

    @property
    def narrowed(self) -> bool:
        return bool(self.precision)


_HEADINGS = (
    "count",
    "op",
    "shape",
    "pipeline",
    "tile",
    "threads",
    "vector",
    "depth",
    "split_k",
    "precision",
    "model error",
    "from",
    "notes",
)


class Dispatches(tuple[Dispatch, ...]):
    """The rows in the order that they run. Printing merges equal rows and counts them."""

    def table(self) -> Table:
        entries: dict[tuple[str, ...], set[int]] = {}
        for row in self:
            entries.setdefault(_cells(row), set()).update(row.entries)
        rows = []
        for cells, count in Counter(map(_cells, self)).items():
            *settings, source, notes = cells
            rows.append([str(count), *settings, source + _list_entries(sorted(entries[cells])), notes])
        return Table(_HEADINGS, rows).without_empty_columns()

    def with_error(self, error: float) -> "Dispatches":
        return Dispatches(replace(row, error=error) if row.narrowed else row for row in self)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _list_entries(entries: list[int]) -> str:
    listed = ", ".join(map(str, entries[:3])) + (", ..." if len(entries) > 3 else "")
    return f" options[{listed}]" if entries else ""


def _cells(row: Dispatch) -> tuple[str, ...]:
    sizes = (row.work_group_tile_sizes, row.work_group_sizes, row.vector_tile_sizes)
    return (
        row.op,
        row.shape,
        row.pipeline,
        *("x".join(map(str, size)) for size in sizes),
        "" if row.pipeline_depth is None else str(row.pipeline_depth),
        str(row.split_k) if row.split_k > 1 else "",
        row.precision,
        "" if row.error is None else f"{row.error:.1e}",
        row.source,
        "; ".join(row.notes),
    )
