"""The files that `xattn check` writes: a JUnit report and a failing input."""

import contextlib
import sys
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from xattn._backends.loading import Native
from xattn._text import one_line
from xattn.cli._console import UsageError
from xattn.conformance._report import Report


def require_writable(junit: Path | None, saved_input: Path | None) -> None:
    """Refuse a bad path before the work, and any that would destroy a file of another kind."""
    if junit and saved_input and junit.resolve() == saved_input.resolve():
        raise UsageError(f"--junit-xml and --save-input both name {junit}: give each its own file")
    for path in filter(None, (junit, saved_input)):
        with _reported(path):
            if path.is_dir():
                raise UsageError(f"{path} is a directory: name a file in it")
            if not (folder := next(p for p in path.resolve().parents if p.exists())).is_dir():
                raise UsageError(f"cannot write {path}: {folder} is not a directory")
            if path is saved_input and path.exists():
                raise UsageError(f"{path} exists: remove it, or choose another name")
            if path.is_file() and path.stat().st_size and not _is_junit(path):
                raise UsageError(f"{path} exists and is no JUnit report: choose another name")


def _is_junit(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<testsuite" in file.read(512)


@contextlib.contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    with _reported(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file


def write_junit(path: Path, reports: Sequence[Report]) -> None:
    """One suite a report, and one case a check and dtype. What is unsupported is skipped."""
    root = ET.Element("testsuites", _counts(reports), name="xattn check")
    for report in reports:
        name = one_line(f"{report.name} ({report.backend} on {report.device})")
        suite = ET.SubElement(root, "testsuite", _counts([report]), name=name)
        properties = ET.SubElement(suite, "properties")
        facts = {"seed": report.seed, "hardware": report.hardware}
        facts["not checked"] = "; ".join(report.not_checked)
        for key, value in (facts | report.versions | report.conventions).items():
            ET.SubElement(properties, "property", name=key, value=one_line(value))
        for result in report.results:
            case = ET.SubElement(suite, "testcase", classname=name)
            case.set("name", f"{result.check} [{result.dtype}]")
            if result.status == "fail":
                failure = ET.SubElement(case, "failure", message=result.message)
                failure.set("type", str(result.cause))
                failure.text = result.explain()
            elif result.status == "unsupported":
                ET.SubElement(case, "skipped", message=result.message)
            elif result.status == "warn":
                ET.SubElement(case, "system-out").text = f"warning: {result.explain()}"
    ET.indent(root)
    with _created(path) as file:
        ET.ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _counts(reports: Sequence[Report]) -> dict[str, str]:
    return {
        "tests": str(sum(len(report.results) for report in reports)),
        "failures": str(sum(len(report.failures) for report in reports)),
        "errors": "0",
        "skipped": str(sum(len(report.unsupported) for report in reports)),
    }


def write_input(path: Path, reports: Sequence[Report]) -> None:
    """The input of the first failure: q, k, v, its options and, for a pair, `changed_q` etc."""
    for result in (result for report in reports for result in report.failures):
        if example := result.example:
            changed = {f"changed_{name}": x for name, x in (example.changed or {}).items()}
            arrays: dict[str, Native] = example.inputs | changed | example.flat_options()
            with _created(path) as file:
                np.savez_compressed(file, dtype=result.dtype, **arrays)
            return
    print(f"xattn: no input failed, so {one_line(path)} is not written", file=sys.stderr)
