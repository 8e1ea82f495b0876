"""Each excerpt of the worked example in architecture.md is found in what its call really gives."""

import re

import numpy as np
import pytest
from backends import has_gpu, need
from compile.dumping import dumped
from scripts import ROOT

import xattn
from xattn._api.checks.call import check_call

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
EXCERPTS = dict(re.findall(r"<!-- excerpt: (\S+) -->\n```text\n(.*?)```", PAGE, re.DOTALL))
NUMBERED = r"%[vs]?\d+|\bb\d+\b|\b[a-z_]+_\d+\b"  # as in %29, %v1705, b7 and exp_57
MOST_LEFT_OUT = 40  # lines, for one `...`


def pattern_of(excerpt):
    """A name may have any number, but the same throughout. So may the lanes of a vector."""
    groups = {}

    def part(text):
        if text == "...":
            return r"[^\n]*"
        if text == "<16 x":
            return r"<\d+ x"
        if not re.fullmatch(NUMBERED, text):
            return re.escape(text)
        if text in groups:
            return rf"(?P={groups[text]})\b"
        groups[text] = f"name{len(groups)}"
        return rf"(?P<{groups[text]}>{re.escape(text.rstrip('0123456789'))}\d+)\b"

    def line(text):
        if text == "...":
            return rf"(?:[^\n]*\n){{0,{MOST_LEFT_OUT}}}?"
        return "".join(map(part, re.split(rf"(\.\.\.|<16 x|{NUMBERED})", text))) + r"\n"

    return "".join(map(line, bare_lines(excerpt)))


def bare_lines(text):
    """Without LLVM's comments, and with single spaces."""
    return [" ".join(line.partition(";")[0].split()) for line in text.splitlines()]


def holds(text, excerpt):
    return re.search(pattern_of(excerpt), "\n".join(bare_lines(text)) + "\n") is not None


def test_the_core_is_quoted():
    source = (ROOT / "src/xattn/_core/forward.py").read_text(encoding="utf-8")
    assert holds(source, EXCERPTS["forward.py"])


def test_the_llvm_excerpts(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    with dumped(tmp_path) as files:
        exec(example, {})
    for name in ("program.txt", "plan.txt", "kernel.ll"):
        assert holds(files["forward"][name], EXCERPTS[f"llvm/{name}"]), f"{name}, in {tmp_path}"


@pytest.mark.slow
def test_the_triton_excerpt(tmp_path, monkeypatch):
    need("triton")
    if not has_gpu("torch"):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    x = need("torch").ones(1, 2, 256, 64, device="cuda" if has_gpu("torch") else "cpu")
    with dumped(tmp_path) as files:
        xattn.attention(x, x, x, causal=True, implementation="triton")
    assert holds(files["forward"]["kernel.py"], EXCERPTS["triton/kernel.py"]), tmp_path


def test_the_text_of_a_function():
    x = np.ones((4, 4))
    checked = check_call({"q": x, "k": x}, mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < q_idx)
    assert checked.call.spec.mask_mod == EXCERPTS["mask_mod"].strip()


def test_an_excerpt_that_mixes_up_its_values_is_not_found():
    excerpt = "%1 = exp(%0)\n...\n%2 = sum(%1)\n"
    assert holds("%7 = exp(%6)\nother\n%9 = sum(%7)\n", excerpt)
    assert not holds("%7 = exp(%6)\nother\n%9 = sum(%6)\n", excerpt)
    assert not holds("%7 = log(%6)\n%9 = sum(%7)\n", excerpt)
