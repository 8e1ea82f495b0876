"""`explain` names the kernel and the reasons, and does nothing else."""

import numpy as np
import pytest
from backends import need
from scripts import run_python

import xattn
from xattn._compile.llvm import jit
from xattn._kernels.table import TABLE

X = np.ones((2, 5, 8), np.float32)


def test_it_gives_a_reason_for_each_earlier_kernel(backend):
    found = xattn.explain(*backend.arrays((X, X, X)), softcap=2.0)
    names = [kernel.name for kernel in TABLE["auto"]]
    assert list(found.skipped) == names[: names.index(found.kernel)]
    assert all(len(reason.split()) > 2 for reason in found.skipped.values())
    if not backend.on_gpu:
        assert found.kernel == ("tiled" if backend.name == "strict" else "llvm")


def test_it_prints_a_line_a_kernel():
    found = xattn.explain(X, X, X)
    first, *others, _ = str(found).splitlines()
    assert first == "kernel: llvm"
    assert others == [f"  not {name}: {reason}" for name, reason in found.skipped.items()]


def test_a_named_kernel_skips_none_or_raises():
    found = xattn.explain(X, X, X, implementation="dense")
    assert (found.kernel, found.skipped) == ("dense", {})
    with pytest.raises(ValueError, match="PyTorch tensors"):
        xattn.explain(X, X, X, implementation="sdpa")


@pytest.mark.only(dtype="float32")
def test_it_runs_and_compiles_nothing(cell, monkeypatch):
    def fail(*_):
        pytest.fail("explain ran a kernel")

    monkeypatch.setattr(jit, "compiled", fail)
    for (kernel,) in (row for row in TABLE.values() if len(row) == 1):
        monkeypatch.setattr(type(kernel), "prepare", fail)
    found = []

    def explain(*args, **options):
        found.append(xattn.explain(*args, **options).kernel)

    cell.call(explain, X, X, X)
    assert found == [cell.kernel(X, X, X)]


def test_unseeded_dropout_does_not_move_the_generator():
    torch = need("torch")
    x, before = torch.tensor(X), torch.get_rng_state()
    xattn.explain(x, x, x, dropout=0.5)
    assert torch.equal(torch.get_rng_state(), before)
    xattn.attention(x, x, x, dropout=0.5, implementation="tiled")
    assert not torch.equal(torch.get_rng_state(), before)


def test_without_llvmlite():
    kernel, reason, total, error = run_python("""
        import sys
        sys.modules["llvmlite"] = None
        import numpy as np, xattn

        x = np.ones((3, 2))
        found = xattn.explain(x, x, x)
        print(found.kernel, found.skipped["llvm"], xattn.attention(x, x, x).sum(), sep="\\n")
        try:
            xattn.attention(x, x, x, implementation="llvm")
        except ValueError as error:
            print(error)
    """).splitlines()
    assert (kernel, total) == ("tiled", "6.0")
    assert "llvmlite" in reason and reason in error


def test_llvmlite_is_imported_at_first_use():
    printed = run_python("""
        import sys
        import numpy as np, xattn

        x = np.ones((3, 2), np.float32)
        for implementation in "tiled", "auto":
            xattn.attention(x, x, x, implementation=implementation)
            print("llvmlite" in sys.modules)
    """)
    assert printed.split() == ["False", "True"]
