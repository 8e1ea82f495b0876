"""`XATTN_DUMP_DIR` shows each kernel's IR and code."""

import ast
import re

import numpy as np
import pytest
from compile.cpu_units import on_unit
from compile.dumping import dumped

import xattn

X = np.ones((1, 2, 8, 16), np.float32)


def undefined_values(program):
    """The values that a listing uses before it defines them."""
    defined, missing = set(), set()
    for line in program.splitlines():
        names = re.findall(r"%\d+", line)
        is_definition = line.lstrip().startswith("%")
        missing |= set(names[is_definition:]) - defined
        defined |= set(names[:is_definition])
    return missing


@pytest.mark.slow
@pytest.mark.only(backend="torch", dtype="bfloat16", implementation=("llvm", "triton"))
def test_both_passes_are_shown_with_a_users_functions(cell, tmp_path):
    import torch

    q, table = torch.from_numpy(X).bfloat16().requires_grad_(), torch.ones(8, requires_grad=True)
    # A matrix unit's plan has the most kinds of instruction.
    with on_unit("software-amx"), dumped(tmp_path / "new folder") as files:
        xattn.attention(
            *(q, q, q),
            score_mod=lambda s, b, h, i, j: torch.sin(s) + table[j],
            mask_mod=lambda b, h, i, j: j <= i,
            implementation=cell.implementation,
        ).sum().backward()

    forward, backward = files["forward"], files["backward"]
    assert "= sin(" in forward["program.txt"] and "= cos(" not in forward["program.txt"]
    assert "= cos(" in backward["program.txt"] and "d_floats[%" in backward["program.txt"]
    for found in (forward, backward):
        assert not undefined_values(found["program.txt"])
        if cell.implementation == "triton":
            assert ast.parse(found["kernel.py"]).body[-1].name.startswith("xattn_")
            continue
        definitions = re.findall(r"%\d+ = \w+\(.*\)", found["plan.txt"])
        assert definitions and all(x in found["program.txt"] for x in definitions)
        assert "Once for a panel:" in found["plan.txt"]


def test_a_kernel_from_the_disk_cache_is_shown_too(tmp_path):
    expected = xattn.attention(X, X, X, implementation="llvm")
    with dumped(tmp_path) as files:
        np.testing.assert_array_equal(xattn.attention(X, X, X, implementation="llvm"), expected)
    assert set(files["forward"]) == {"program.txt", "plan.txt", "kernel.ll", "kernel.s"}
    assert "@work(" in files["forward"]["kernel.ll"] and "work:" in files["forward"]["kernel.s"]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"XATTN_DUMP_DIR.*file"), dumped(tmp_path / "file"):
        xattn.attention(X, X, X, implementation="llvm")
