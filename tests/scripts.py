"""Reach the repository's pages and examples, and run code in a fresh interpreter."""

import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(code):
    """Run code in a new process, where nothing is imported yet, and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def read_table(page, first_header):
    """Return the rows of the page's table that starts with this header, as dicts by header."""
    lines = (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines()
    (start,) = (n for n, line in enumerate(lines) if line.startswith(f"| {first_header} |"))
    end = [*lines, ""].index("", start)
    header, _, *rows = (
        [text.strip() for text in line.strip("|").split("|")] for line in lines[start:end]
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def implementations(route, entry="yes"):
    """Return the implementations that have this entry in a row of the table in training.md."""
    (row,) = (row for row in read_table("training.md", "Route") if row["Route"] == route)
    return [header.strip("`") for header, text in row.items() if text == entry]
