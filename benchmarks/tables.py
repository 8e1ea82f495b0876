"""Measures a page's tables again, and writes them into the page.

    python benchmarks/tables.py docs/performance.md [--only TEXT] [--list]

A page marks each table with the command that prints it:

    <!-- table: benchmarks/startup.py -->
    ...
    <!-- end of table -->

The command prints a line that names the hardware, and then Markdown tables. Marks that share a
command take its tables in order. Only the text between the marks changes. A mark that ends with
``(if AMD)`` is rewritten only when the line that names the hardware holds that text.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
START = re.compile(r"^<!-- table: (.+?)(?: \(if (.+)\))? -->\n", re.MULTILINE)
END = "<!-- end of table -->"
HEADER = re.compile(r"^(?=\|.*\|\n\|[-:| ]+\|$)", re.MULTILINE)  # where a table begins


class TableError(Exception):
    """The page's marks, or what a command printed, do not fit."""


class Mark(NamedTuple):
    command: str
    hardware: str  # a part of its name, or "" for any
    place: slice  # of the page, which holds the table


def marked(page: str) -> list[Mark]:
    found = []
    for start in START.finditer(page):
        end = page.find(END, start.end())
        if end < 0 or START.search(page, start.end(), end):
            raise TableError(f"the table of {start[1]!r} has no line {END!r} after it")
        found.append(Mark(start[1], start[2] or "", slice(start.end(), end)))
    return found


def captioned_tables(command: str, output: str) -> tuple[str, list[str]]:
    """The hardware, and each table with the notes that follow it and a caption."""
    preamble, *tables = HEADER.split(output)
    hardware = " ".join(preamble.split()).rstrip(".")
    if not hardware:
        raise TableError(f"{command!r} printed no line that names the hardware")
    caption = f"Measured by `python {command}` on {hardware}."
    return hardware, [f"\n{table.strip()}\n\n{caption}\n\n" for table in tables]


def rewrite(page: str, command: str, output: str) -> str:
    hardware, tables = captioned_tables(command, output)
    places = [x.place for x in marked(page) if x.command == command and x.hardware in hardware]
    if not places:
        print("The page has no table for this hardware, so it keeps the figures that it has.")
        return page
    if len(tables) != len(places):
        raise TableError(
            f"{command!r} printed {len(tables)} tables, but the page marks {len(places)}"
        )
    for place, table in reversed(list(zip(places, tables, strict=True))):
        page = page[: place.start] + table + page[place.stop :]
    return page


def run(command: str) -> str:
    """What the command prints, which is also shown as it comes."""
    arguments = [sys.executable, "-X", "utf8", *shlex.split(command)]
    lines = []
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise TableError(f"{command!r} exited with {process.returncode}")
    return "".join(lines)


def commands_of(path: Path, only: str) -> list[str]:
    commands = (x.command for x in marked(path.read_text(encoding="utf-8")))
    return [command for command in dict.fromkeys(commands) if only in command]


def update(path: Path, command: str) -> None:
    output = run(command)
    page = path.read_text(encoding="utf-8")  # only now, so that edits made meanwhile are kept
    path.write_text(rewrite(page, command, output), encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages", type=Path, nargs="+", metavar="PAGE")
    parser.add_argument("--only", default="", help="run the commands that hold this text")
    parser.add_argument("--list", action="store_true", help="name the commands, and run none")
    args = parser.parse_args()
    try:
        work = [(path, command) for path in args.pages for command in commands_of(path, args.only)]
        if not work:
            raise TableError(f"no marked table has {args.only!r} in its command")
        for path, command in work:
            print(f"{path}: python {command}", flush=True)
            if not args.list:
                update(path, command)
    except (TableError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
