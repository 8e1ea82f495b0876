"""`xattn check`: its three modes, its files and its exit status."""

import inspect
import json
import re
import sys
import xml.etree.ElementTree as ET
from dataclasses import replace

import numpy as np
import pytest
from backends import need
from scripts import read_table

import xattn
from xattn._backends import loading
from xattn.cli import check as check_command
from xattn.cli import main
from xattn.cli._check_work import work
from xattn.conformance import check
from xattn.conformance._runner import suite
from xattn.conformance._runner.target import Watcher

SOURCE = """
import numpy as np
from conformance.functions import LISTED, correct, formula
from conformance.with_features import featured

print("imported")
ahead = LISTED["one ahead"][0]
windowed = formula(lambda i, j: (j <= i) & (j >= i - 3))
filled = LISTED["fill -1e4"][0]
number = 3

def swapped(*qkv):
    return windowed(*(x.swapaxes(1, 2) for x in qkv)).swapaxes(1, 2)

def joined(q, k, v):
    return q.reshape(len(q), q.shape[2], -1)

def needs_more(q, k, v, mask): ...

def shouts(q, k, v):
    raise RuntimeError("[bold]<a&b> \\x1b[2J\\x00\\nsecond line")

def model(x): ...

padded = featured(length_rule=lambda j, lengths: j <= lengths)

class Layer: ...
"""
QUICK = ["--dtype", "float32", "--max-length", "20"]
ONE_CELL = ["--dtype", "float32", "--implementation", "tiled", "--storage", "dense"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def supervised(capfd):
    def run(*arguments):
        status = main(["check", *arguments])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def command(supervised, monkeypatch):
    """The command without its child process, which is quicker and lets a test patch the checks."""
    monkeypatch.setattr(check_command, "supervise", lambda job, *_, **__: work(job, Watcher()))
    return supervised


def cells(text, first):
    rows = [[cell.strip() for cell in line.split("|")] for line in text.splitlines()]
    return [row for row in rows if row[0] == first]


@pytest.mark.slow
def test_the_matrix_has_errors_tolerances_entropy_and_versions(command):
    need("torch")
    status, out, err = command(
        *("--backend", "numpy,torch", "--dtype", "bfloat16", "--implementation", "auto,sdpa"),
        *("--storage", "dense"),
    )
    assert (status, err) == (0, ""), out
    auto, sdpa, *entropy = cells(out, "numpy")
    assert auto[:4] == ["numpy", "bfloat16", "auto", "pass"] and sdpa[3] == "n/a"
    assert auto[-2].endswith(" / 2e-2") and auto[-1].endswith(" / 4e-2")
    assert [row[1] for row in entropy] == ["16", "64", "256"]
    assert cells(out, "torch")[1][2] == "sdpa" and " / " in cells(out, "torch")[1][-3]
    assert "ceiling for 12 causal rows is 1.67" in out
    assert f"xattn {xattn.__version__}" in out and f"numpy {np.__version__}" in out
    assert out.splitlines()[-1].startswith("PASS") and "\x1b" not in out


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda *qkv, **options: xattn.attention(*qkv, scale=1.0, **options), "no scale"),
        (lambda *qkv, **options: 1 / 0, "ZeroDivisionError"),
        (lambda *qkv, **options: xattn.attention(*qkv, **options).astype(float), "is float64"),
    ],
)
def test_a_broken_xattn_fails(command, monkeypatch, broken, message):
    monkeypatch.setitem(suite._FUNCTIONS, "dense", broken)
    status, out, _ = command("--backend", "numpy", *ONE_CELL)
    assert status == 1 and message in out and cells(out, "numpy")[0][3] == "FAIL"


@pytest.mark.slow
def test_each_kernel_runs_once_with_every_feature(command):
    status, out, _ = command("--backend", "numpy", "--dtype", "float32", "--json")
    document = json.loads(out)
    assert status == 0 and [r["name"] for r in document["reports"]] == [
        "llvm",
        "tiled",
        "dense",
        "llvm packed",
        "llvm paged",
    ]
    features = {
        "dense mask",
        "kv_lengths",
        "segment_ids",
        "bias",
        "alibi",
        "sinks",
        "dropout",
        "lse",
    }
    for report in document["reports"][:3]:
        assert features <= {r["check"] for r in report["results"] if r["status"] == "pass"}
    assert "kernels that cannot run there (triton, sdpa, cudnn)" in document["not_checked"]


@pytest.mark.slow
def test_a_kernel_that_drops_an_option_fails(command, monkeypatch):
    def attention(*qkv, segment_ids=None, **options):
        return xattn.attention(*qkv, **options)

    monkeypatch.setitem(suite._FUNCTIONS, "dense", attention)
    status, out, _ = command("--backend", "numpy", *ONE_CELL)
    assert status == 1 and "fail: visibility with segment_ids" in out


@pytest.mark.slow
def test_features_require_and_allow_are_flags(command):
    flags = "mine.py:padded", "--features", "kv_lengths,lse", "--require", "decode,dv", *QUICK
    status, out, _ = command(*flags, "--save-input", "bad.npz")
    assert status == 1 and "with kv_lengths" in out
    with np.load("bad.npz") as saved:
        assert saved["kv_lengths"].shape == saved["q"].shape[:1]
    status, out, _ = command("mine.py:filled", "--allow", "finite-fill", *QUICK)
    assert status == 0 and "warn: magnitude" in out
    assert command("mine.py:windowed", "--window", "3,0", "--require", "gradients", *QUICK)[0] == 1


def test_every_keyword_of_check_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    flags = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    keywords = list(inspect.signature(check).parameters)[1:]
    assert {name.replace("_", "-").replace("dtypes", "dtype") for name in keywords} <= flags


@pytest.mark.slow
def test_the_last_line_and_the_json_say_what_was_not_checked(command):
    arguments = "mine.py:windowed", "--window", "3,0", *QUICK
    gaps = json.loads(command(*arguments, "--json")[1])["not_checked"]
    assert {"gradients", "more than 20 keys"} <= set(gaps)
    verdict = command(*arguments)[1].splitlines()[-1]
    assert verdict.startswith("PASS") and verdict.endswith(f"not checked: {'; '.join(gaps)}")


def test_backends_that_disagree_fail():
    outputs = {"numpy": np.ones(3), "torch": np.ones(3), "jax": np.ones(3) + 1e-4}
    (result,) = suite._against_others("numpy", outputs, "float32")
    assert result.status == "fail" and "from jax's" in result.message


@pytest.mark.slow
def test_jax_runs_beside_the_others_and_is_compared_with_them(command):
    need("jax")
    status, out, _ = command(
        *("--backend", "jax,numpy", "--dtype", "float64", "--implementation", "dense"),
        *("--storage", "dense", "--json"),
    )
    reports = json.loads(out)["reports"]
    assert status == 0 and [report["backend"] for report in reports] == ["jax", "numpy"]
    assert {"gradients", "agreement"} <= {result["check"] for result in reports[0]["results"]}


@pytest.mark.slow
def test_the_peers_are_as_the_docs_show(command):
    need("torch")
    status, out, _ = command("--peers", "--backend", "torch", "--dtype", "float32")
    assert status == 0
    documented = read_table("check.md", "finding")
    for row in (r for r in documented if r["finding"] not in ("float64", "float16", "bfloat16")):
        expected = [row["finding"], row["xattn on torch"], row["PyTorch SDPA"]]
        assert cells(out, row["finding"]) == [expected]


def test_the_gpu_plan_adds_model_sized_shapes_and_names_the_card(command, monkeypatch):
    """No GPU is needed: NumPy stands in for one, with the long shapes cut down."""
    card = loading.LoadedFramework(np)
    card.gpu, card.hardware, shapes = True, "Test Card", set()

    def attention(q, k, v, **options):
        shapes.add((q.shape[1], k.shape[1], q.shape[2], q.shape[3]))
        return xattn.attention(q, k, v, **options)

    monkeypatch.setattr(loading, "load", lambda name, device: card)
    monkeypatch.setitem(suite._FUNCTIONS, "dense", attention)
    monkeypatch.setattr(suite, "_XATTN", replace(suite._XATTN, max_length=50))
    status, out, _ = command("--backend", "torch", "--device", "cuda", *ONE_CELL)
    assert status == 0 and "Test Card" in out
    assert shapes >= {(12, 12, 50, 64), (32, 8, 50, 128), (32, 8, 1, 128)}


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_on_a_gpu(command, backend):
    need(backend)
    try:
        card = loading.load(backend, "cuda")
    except loading.UnavailableError as error:
        pytest.skip(str(error))
    status, out, _ = command("--device", "cuda", "--backend", backend)
    assert status == 0 and card.hardware in out, out


@pytest.mark.parametrize("target", ["mine.py:swapped", "mine:swapped"])
@pytest.mark.slow
def test_a_function_passes_with_its_declarations(command, target):
    status, out, _ = command(target, "--layout", "bshd", "--window", "3,0", *QUICK)
    assert status == 0 and cells(out, "window") == [["window", "(3, 0)"]]
    assert "warn: hidden NaN" in out
    assert command(target, "--layout", "bshd", "--window", "3,0", "--strict", *QUICK)[0] == 1


def test_a_failure_is_explained_in_text_junit_and_a_saved_input(command):
    status, out, _ = command("mine.py:ahead", "--junit-xml", "ci/a.xml", "--save-input", "bad.npz")
    assert status == 1
    assert "query 0 sees key 1" in out and "recovered" in out and "reproduce: seed 0" in out
    root = ET.parse("ci/a.xml").getroot()
    failures = root.findall("testsuite/testcase/failure")
    assert len(failures) == int(root.get("failures")) == 4
    assert len(root.findall("testsuite/testcase")) == int(root.get("tests"))
    assert failures[0].get("type") == "mask-one-ahead"
    with np.load("bad.npz") as saved:
        out = sys.modules["_xattn_target"].ahead(saved["q"], saved["k"], saved["v"])
    assert out[0, 0, 0, 1] == 0.5
    assert command("mine.py:ahead", "--junit-xml", "ci/a.xml")[0] == 1


def test_json_is_all_that_goes_to_stdout(supervised):
    status, out, err = supervised("mine.py:ahead", "--json", "--seed", "5", *QUICK)
    document = json.loads(out)
    assert (status, err) == (1, "imported\n")
    assert (document["passed"], document["mode"], document["seed"]) == (False, "target", 5)
    assert document["reports"][0]["results"][-1]["cause"] == "mask-one-ahead"


def test_a_targets_text_stays_text(command):
    status, out, _ = command("mine.py:shouts", "--junit-xml", "a.xml")
    shown = r"[bold]<a&b> \x1b[2J\x00 second line"
    assert status == 1 and shown in out
    assert shown in ET.parse("a.xml").find(".//failure").get("message")


def test_a_terminal_gets_colour_and_progress(supervised, monkeypatch):
    for name, value in (("FORCE_COLOR", "1"), ("TERM", "xterm")):
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, err = supervised("mine.py:ahead", *QUICK)
    assert "\x1b[1;31mFAIL" in out and "float32, mask" in err


def test_the_backend_is_the_one_that_the_target_imports(command, tmp_path):
    need("torch")
    (tmp_path / "t.py").write_text("from torch import nn\ndef f(q, k, v): return nn.Tanh()(v)")
    assert json.loads(command("t.py:f", "--json")[1])["reports"][0]["backend"] == "torch"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mine.py", "FILE.py:FUNCTION"),
        ("absent.py:f", "no Python file absent.py"),
        ("absent.module:f", "install it, or give a file"),
        ("broken.py:f", "SystemExit"),
        ("mine.py:ahed", "did you mean ahead?"),
        ("mine.py:number", "name a function"),
        ("mine.py:Layer", "make an instance"),
        ("mine.py:needs_more", "wrap it"),
        ("mine.py:joined", "expected (2, 3, 12, 64)"),
        ("mine.py:ahead --window 128", "127,0"),
        ("mine.py:ahead --scale nan", "positive, finite"),
        ("mine.py:ahead --peers", "leave out the target"),
        ("mine.py:ahead --implementation dense", "without target"),
        ("mine.py:ahead --junit-xml mine.py", "no JUnit report"),
        ("mine.py:ahead --junit-xml mine.py/a.xml", "not a directory"),
        ("mine.py:ahead --save-input mine.py", "exists"),
        ("--window 3,0", "describes your own function"),
        ("--dtype int8", "'int8' is not one of"),
        ("--device tpu", "'cuda:N'"),
        ("--device cuda:99", "cuda:99"),
        ("--device cuda --backend numpy", "CPU only"),
        ("--peers --backend numpy", "no attention of its own"),
        ("--backend numpy --implementation cudnn", "nothing to check"),
        ("mine.py:model", "use check_causal"),
        ("mine.py:ahead --features padding", "'padding' is not one of mask, kv_lengths"),
        ("mine.py:ahead --allow finite-fil", "did you mean finite-fill?"),
        ("--require decode", "describes your own function"),
        ("--seed -1", "at least 0"),
    ],
)
def test_misuse_gets_one_line_and_status_2(command, tmp_path, arguments, message):
    status, out, err = command(*arguments.split())
    (line,) = err.removeprefix("imported\n").splitlines()
    assert (status, out) == (2, "")
    assert line.startswith("xattn: error: ") and message in line
    assert (tmp_path / "mine.py").read_text() == SOURCE
