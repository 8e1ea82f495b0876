"""What mypy says of a user's program, with xattn found as an installed package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from backends import need

import xattn

pytestmark = pytest.mark.slow

ARRAYS = {"numpy": "NDArray[np.float32]", "torch": "torch.Tensor", "jax": "jax.Array"}
HEADER = """\
from typing import assert_type
import jax, numpy as np, torch, xattn
from numpy.typing import NDArray
"""
# `x` is an array of type `A`.
VALID = """\
assert_type(xattn.attention(x, x, x), A)
assert_type(xattn.attention(x, x, x, return_lse=False, layout="bshd"), A)
assert_type(xattn.attention(x, x, x, causal=True, return_lse=True), tuple[A, A])
assert_type(xattn.attention(x, x, x, return_lse=flag), A | tuple[A, A])
xattn.attention(x, x, x, window=(3, None), q_offset=[1, 2], kv_lengths=np.int64(3), mask=x)
xattn.attention(x, x, x, window=[3, 0], alibi=[0.5, 0.25], sinks=np.ones(2), bias=[[0.0]])
xattn.attention(x, x, x, segment_ids=(x, x), scale=x, softcap=30, dropout=0.1, seed=x)
xattn.attention(x, x, x, scale=np.float32(1), seed=3, implementation="llvm")
assert_type(xattn.attention_weights(x, x, causal=True), A)
assert_type(xattn.attention_stats(x, x, causal=True).entropy, A)
assert_type(xattn.attention_stats(x, x, key_mass=True).key_mass, A | None)
xattn.plot_weights(x, x, item=(0, 1), head=2, window=(3, 0)).set_title("")
assert_type(xattn.row_entropy(x), A)
assert_type(xattn.attention_vjp(x, x, x)[0], A)
assert_type(xattn.attention_vjp(x, x, x, causal=True)[1](x), tuple[A, A, A])
assert_type(xattn.attention_vjp(x, x, x, return_lse=True)[1]((x, x)), tuple[A, A, A])
assert_type(xattn.merge([xattn.attention(x, x, x, return_lse=True)] * 2), tuple[A, A])
assert_type(xattn.self_attention(x, x, x, x, causal=True, heads=2), A)
assert_type(xattn.self_attention(x, x, x, x, x, causal=True, return_weights=True), tuple[A, A])
cache = xattn.KVCache.empty(x, x, capacity=8).append(x, x, counts=[1, 2])
assert_type(cache.attend(x, window=(3, 0)), A)
assert_type(cache.attend(x, return_lse=True), tuple[A, A])
assert_type(xattn.ring_attention(x, x, x, causal=True, order="zigzag"), A)
assert_type(xattn.ring_unshard([xattn.ring_shard(x, 2, 0, axis=0)], axis=0), A)
assert_type(xattn.explain(x, x, x, causal=True).skipped, dict[str, str])
""".splitlines()
INVALID = """\
xattn.attention("a", None, 3)
xattn.attention([[1.0]], [[1.0]], [[1.0]])
xattn.attention(x, x)
xattn.attention(x, x, x, casual=True)
xattn.attention(x, x, x, window=128)
xattn.attention(x, x, x, layout="bsh")
xattn.attention(x, x, x, implementation="flash")
xattn.attention(x, x, x, return_lse=True).shape
xattn.attention_vjp(x, x, x, casual=True)
xattn.self_attention(x, x, x, x)
xattn.KVCache.empty(x, x, capacity=8).attend(x, casual=True)
xattn.explain(x, x, x, casual=True)
""".splitlines()


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's errors by framework and line of code, from one run."""
    for module in "mypy", *ARRAYS:
        need(module)
    folder = tmp_path_factory.mktemp("types")
    # On the interpreter's path mypy treats it as installed, and so insists on py.typed.
    shutil.copytree(Path(xattn.__file__).parent, folder / "site" / "xattn")
    lines, places = HEADER.splitlines(), {}
    for name, array in ARRAYS.items():
        lines.append(f"def with_{name}(x: {array}, flag: bool) -> None:")
        for line in VALID + INVALID:
            lines.append("    " + re.sub(r"\bA\b", array, line))
            places[len(lines)] = name, line
    (folder / "program.py").write_text("\n".join(lines), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--config-file=", "program.py"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder / "site")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    found = re.findall(r"^program\.py:(\d+): error: (.*)", result.stdout, re.MULTILINE)
    assert all(int(number) in places for number, _ in found), result.stdout
    return {places[int(number)]: message for number, message in found}


@pytest.mark.parametrize("name", ARRAYS)
def test_valid_calls_pass_and_keep_the_array_type(errors, name):
    assert {line: errors[name, line] for line in VALID if (name, line) in errors} == {}


@pytest.mark.parametrize("name", ARRAYS)
def test_mistakes_are_errors(errors, name):
    assert [line for line in INVALID if (name, line) not in errors] == []
