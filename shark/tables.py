"""Tables that read well in a terminal and in a notebook."""

import html
import io
from collections.abc import Sequence
from dataclasses import dataclass

import rich.box
import rich.console
import rich.table
from rich.text import Text


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def without_empty_columns(self) -> "Table":
        used = [column for column in range(len(self.headings)) if any(row[column] for row in self.rows)]
        return Table([self.headings[c] for c in used], [[row[c] for c in used] for row in self.rows])

    def __rich__(self) -> rich.table.Table:
        table = rich.table.Table(*self.headings, box=rich.box.SIMPLE_HEAD, show_edge=False, padding=0)
        for row in self.rows:
            table.add_row(*(Text(cell + " ") for cell in row))
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        console = rich.console.Console(file=text, width=1000, color_system=None, force_jupyter=False)
        console.print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"
