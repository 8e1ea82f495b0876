"""`benchmarks/tables.py` rewrites a page's marked tables, and nothing else."""

import shlex
import subprocess
import sys

import pytest
from scripts import ROOT

BENCHMARK = """
import sys
print("Some CPU, 2 cores\\n")
for name in sys.argv[1:]:
    print(f"| {name} | Time |\\n|---|---|\\n| new | 5 µs |\\n")
    if name == "crash":
        sys.exit(3)
print("A note.")
"""
OLD = "| Old |\n|---|\n| 1 |\n\nMeasured on another CPU.\n"


def run_tables(*arguments):
    command = [sys.executable, ROOT / "benchmarks/tables.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def mark(command, body=OLD):
    return f"<!-- table: {command} -->\n{body}<!-- end of table -->\n"


def measured(command, name, note=""):
    table = f"| {name} | Time |\n|---|---|\n| new | 5 µs |\n"
    return mark(
        command, f"\n{table}\n{note}Measured by `python {command}` on Some CPU, 2 cores.\n\n"
    )


@pytest.fixture
def script(tmp_path):
    (tmp_path / "bench.py").write_text(BENCHMARK, encoding="utf-8")
    return shlex.quote(str(tmp_path / "bench.py"))


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.md"


def test_only_the_chosen_tables_change(script, page):
    both, other = f"{script} First Second", f"{script} Third"
    around = "# Speed\n\n{}\nProse.\n\n| By hand |\n|---|\n\n{}\n{}\nThe end.\n"
    page.write_text(around.format(mark(both), mark(other), mark(both)), encoding="utf-8")

    assert run_tables(page, "--only", "Second").returncode == 0
    new = measured(both, "First"), mark(other), measured(both, "Second", "A note.\n\n")
    assert page.read_text(encoding="utf-8") == around.format(*new)


@pytest.mark.parametrize("has_own", [True, False])
def test_a_table_of_another_cpu_is_kept(script, page, has_own):
    command = f"{script} First"
    other, own = mark(f"{command} (if Other CPU)"), mark(f"{command} (if Some CPU)")
    page.write_text(other + own * has_own, encoding="utf-8")

    result = run_tables(page)
    assert result.returncode == 0 and ("no table for this hardware" in result.stdout) != has_own
    new = measured(command, "First", "A note.\n\n").replace(" -->", " (if Some CPU) -->", 1)
    assert page.read_text(encoding="utf-8") == other + new * has_own


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (mark("{} crash"), "exited with 3"),
        (mark("{} First Second"), "printed 2 tables, but the page marks 1"),
        ("<!-- table: {0} First -->\nProse.\n" + mark("{0} Second"), "has no line"),
        ("Prose.\n", "no marked table"),
    ],
    ids=["crash", "too many", "no end", "no mark"],
)
def test_a_failure_leaves_the_page_as_it_was(script, page, text, message):
    page.write_text(text.format(script), encoding="utf-8")
    result = run_tables(page)
    assert result.returncode == 1 and message in result.stderr
    assert page.read_text(encoding="utf-8") == text.format(script)


def test_the_marks_in_the_docs_name_their_benchmarks():
    result = run_tables("--list", *sorted((ROOT / "docs").glob("*.md")))
    assert result.returncode == 0, result.stderr
    scripts = {line.partition(": python ")[2].split()[0] for line in result.stdout.splitlines()}
    assert "benchmarks/models.py" in scripts
    assert [name for name in scripts if not (ROOT / name).exists()] == []
