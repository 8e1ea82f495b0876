"""The compiler in a process that forbids new code, has small stacks, or is exiting.

Each of these would be a crash, so each runs in a process of its own.
"""

import sys
import textwrap

import pytest
from backends import need
from scripts import run_python

pytestmark = pytest.mark.slow

START = """
import atexit, ctypes, faulthandler, threading, time
import numpy as np

faulthandler.enable()
faulthandler.dump_traceback_later(200, exit=True)
x = np.ones((3, 2), np.float32)

def forbid_new_code():
    set_mdwe, refuse_exec_gain = 65, 1
    return ctypes.CDLL(None).prctl(set_mdwe, *map(ctypes.c_ulong, (refuse_exec_gain, 0, 0, 0))) == 0
"""


def run(code):
    return run_python(START + textwrap.dedent(code)).splitlines()


@pytest.fixture(scope="module")
def mdwe():
    if sys.platform != "linux" or run("print(forbid_new_code())") != ["True"]:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")


@pytest.fixture
def nothing_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("XATTN_CACHE_DIR", str(tmp_path))


@pytest.mark.sampled
@pytest.mark.parametrize("before", ["pass", "import xattn; xattn.attention(x, x, x, softcap=1.0)"])
def test_auto_is_tiled_where_no_memory_may_become_executable(mdwe, before):
    result, kernel, reason, refusal = run(f"""
        {before}
        forbid_new_code()
        import xattn

        out, pullback = xattn.attention_vjp(x, x, x)
        print(out.sum(), pullback(x)[2].sum())
        found = xattn.explain(x, x, x)
        print(found.kernel, found.skipped["llvm"], sep="\\n")
        try:
            xattn.attention(x, x, x, implementation="llvm")
        except ValueError as error:
            print(error)
    """)
    assert (result, kernel) == ("6.0 6.0", "tiled")
    assert "MemoryDenyWriteExecute" in reason
    assert reason in refusal


def test_pytorch_trains_where_no_memory_may_become_executable(mdwe):
    need("torch")
    assert run("""
        forbid_new_code()
        import torch, xattn

        x = torch.ones(3, 2, requires_grad=True)
        xattn.attention(x, x, x).sum().backward()
        print(round(x.grad.sum().item()), xattn.explain(x, x, x).kernel)
    """) == ["6 tiled"]


def test_the_permission_is_given_up_between_two_passes(mdwe):
    (printed,) = run("""
        import xattn

        _, pullback = xattn.attention_vjp(x, x, x, implementation="llvm")
        xattn.attention(x, x, x)
        forbid_new_code()
        assert xattn.attention(x, x, x).sum() == 6
        try:
            pullback(x)
        except (PermissionError, ValueError) as error:
            print(error)
    """)
    assert "MemoryDenyWriteExecute" in printed


@pytest.mark.skipif(sys.platform != "linux", reason="other systems round a stack up, or refuse it")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_first_call_on_a_small_stack(nothing_compiled, library):
    need(library)
    assert run(f"""
        import os
        import {library}, xattn

        x = {library}.ones((2, 300, 64), dtype={library}.float32)
        size = max(64 * 1024, os.sysconf("SC_THREAD_STACK_MIN"))

        def train():
            out, pullback = xattn.attention_vjp(x, x, x, causal=True, implementation="llvm")
            print(round(float(out.mean())), round(float(pullback(x)[2].mean())))

        threading.stack_size(size)
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        print(threading.stack_size() == size)
    """) == ["1 1", "True"]


# A daemon thread compiles for ever, and the main thread goes on once it is inside LLVM.
COMPILING = """
import xattn
from xattn._compile.llvm import jit

optimise, is_compiling = jit.optimise, threading.Event()

def optimise_and_tell(*args):
    module = optimise(*args)
    is_compiling.set()
    return module

def compile_for_ever():
    for n in range(10**6):
        xattn.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + n)

jit.optimise = optimise_and_tell
threading.Thread(target=compile_for_ever, daemon=True).start()
is_compiling.wait()
"""


@pytest.mark.parametrize("delay", [0, 0.05])
def test_exit_while_a_daemon_thread_compiles(nothing_compiled, delay):
    assert run(f"{COMPILING}time.sleep({delay}); print('done')") == ["done"]


def test_exit_while_a_daemon_thread_runs_a_kernel():
    assert run("""
        import xattn

        xattn.attention(x, x, x)
        long = np.ones((3000, 64), np.float32)

        def attend_for_ever():
            while True:
                xattn.attention(long, long, long)

        threading.Thread(target=attend_for_ever, daemon=True).start()
        time.sleep(0.2)
        print("done")
    """) == ["done"]


def test_a_first_call_in_an_exit_handler(nothing_compiled):
    """The handler is registered before xattn's own, and so runs after it."""
    assert run("""
        atexit.register(lambda: print(xattn.attention(x, x, x, implementation="llvm").sum()))
        import xattn
    """) == ["6.0"]


def test_an_exit_handler_may_wait_for_a_thread_that_compiles(nothing_compiled):
    assert run("""
        atexit.register(lambda: (is_exiting.set(), thread.join()))
        import xattn

        def attend_at_exit():
            is_exiting.wait()
            print(xattn.attention(x, x, x, implementation="llvm").sum())

        is_exiting = threading.Event()
        thread = threading.Thread(target=attend_at_exit, daemon=True)
        thread.start()
    """) == ["6.0"]
