"""`xattn check` outlives a function that crashes or hangs, names the call and writes its files."""

import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from xattn.cli import main

SOURCE = """
import ctypes, os, time
from conformance.functions import correct

def breaking(how):
    def attention(q, k, v):
        if q.dtype == "float64" and q.shape[2] == 1:
            how()
        return correct(q, k, v)
    return attention

segfault = breaking(lambda: ctypes.string_at(0))
leaves = breaking(lambda: os._exit(0))
hangs = breaking(lambda: time.sleep(600))

def noisy(q, k, v):
    os.write(1, b"from C")
    return correct(q, k, v) * 2
"""
QUICK = ["--dtype", "float32,float64", "--effort", "quick", "--max-length", "12", "--head-dim", "8"]


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "fatal.py").write_text("import os; os._exit(3)")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["check", *arguments])
        return status, *capfd.readouterr()

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("segfault", "crash", "signal 11"),
        ("leaves", "crash", "exited with status 0"),
        ("hangs", "hang", "no result in 2 s"),
    ],
)
def test_the_call_is_named_and_the_reports_are_written(command, name, cause, words):
    files = "--junit-xml", "a.xml", "--save-input", "bad.npz"
    status, out, _ = command(f"mine.py:{name}", *QUICK, *files, "--json", "--timeout", "2")
    (report,) = json.loads(out)["reports"]
    *earlier, last = report["results"]
    assert status == 1 and (last["status"], last["cause"], last["dtype"]) == (
        "fail",
        cause,
        "float64",
    )
    assert words in last["message"] and "in a forward call at batch 2" in last["message"]
    assert "L 1, S 12" in last["message"] and {r["dtype"] for r in earlier} == {"float32"}
    assert ET.parse("a.xml").find(".//failure").get("type") == cause
    with np.load("bad.npz") as saved:
        assert saved["q"].shape[2] == 1


@pytest.mark.slow
def test_a_crash_is_a_failure_in_the_text_too(command):
    status, out, err = command("mine.py:segfault", *QUICK, "--dtype", "float64")
    assert status == 1 and "cause: crash" in out and out.splitlines()[-1].startswith("FAIL")
    assert "mine.py" in err  # The Python stack at the crash


def test_what_native_code_prints_stays_out_of_the_json(command):
    _, out, err = command("mine.py:noisy", *QUICK, "--json")
    assert not json.loads(out)["passed"] and "from C" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fatal.py:f", "exited with status 3 while it imported"),
        ("mine.py:absent", "has no absent"),
        ("mine.py:hangs --timeout 0", "above 0"),
        ("mine.py:hangs --storage packed", "hangs(q, k, v, cu_seqlens_q, cu_seqlens_k)"),
    ],
)
def test_misuse_in_the_child_is_one_line_too(command, arguments, message):
    status, out, err = command(*arguments.split())
    (line,) = err.splitlines()
    assert (status, out) == (2, "") and message in line
