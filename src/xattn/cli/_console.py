"""What the commands share: the error for misuse, and output in which users' text stays text."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from xattn._text import one_line

_PIPE_WIDTH = 1000  # A pipe has no width, and a wrapped line defeats grep.


class UsageError(Exception):
    """The command was misused: `main` prints the message as one line and exits with 2."""


def make_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, with colour on a terminal and plain text in a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def make_table(
    console: Console,
    headers: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    *,
    numeric: Iterable[int] = (),
) -> Table:
    """A table that is ruled on a terminal and Markdown in a pipe. `numeric` columns align right."""
    style = box.SIMPLE_HEAD if console.is_terminal else box.MARKDOWN
    table = Table(box=style, show_edge=False, pad_edge=False)
    right = set(numeric)
    for index, header in enumerate(headers):
        justify: JustifyMethod = "right" if index in right else "left"
        table.add_column(Text(one_line(header)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row))
    return table
