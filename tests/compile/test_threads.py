"""Compiled kernels beside threads, thread limits, ``fork`` and Ctrl-C."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from backends import Backend, need, normal
from compile.jobs import assert_same_bits, in_new_process, watch_jobs
from scripts import run_python

import xattn
from xattn._compile.llvm import jit
from xattn._core.call import Result
from xattn._frameworks import cores
from xattn._frameworks.lookup import framework_of
from xattn._kernels import table

SHAPES = [(2, 700, 32)] * 3
posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork and signals")


def train(q, k, v):
    out, pullback = xattn.attention_vjp(q, k, v, causal=True, implementation="llvm")
    return np.stack([out, *pullback(out)])


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_first_calls_from_several_threads(backend, monkeypatch):
    calls = [backend.arrays(normal(*SHAPES, seed=seed)) for seed in range(4)]
    monkeypatch.setattr(jit, "_compiled", {})
    with watch_jobs(3), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: train(*inputs), calls * 3))
        assert_same_bits(found, [train(*inputs) for inputs in calls] * 3)


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("limit", [1, 3])
def test_numpy_obeys_threadpoolctl(backend, monkeypatch, limit):
    if not any(pool["user_api"] == "blas" for pool in threadpoolctl.threadpool_info()):
        pytest.skip("threadpoolctl cannot steer this BLAS")
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    with threadpoolctl.threadpool_limits(limit), watch_jobs() as jobs:
        train(*backend.arrays(normal(*SHAPES)))
    assert [job.threads for job in jobs] == [limit] * 2


@pytest.mark.only(backend="torch")
@pytest.mark.parametrize("limit", [1, 3])
def test_pytorch_obeys_set_num_threads(backend, limit):
    torch = backend.module
    before = torch.get_num_threads()
    torch.set_num_threads(limit)
    try:
        with watch_jobs() as jobs:
            train(*backend.arrays(normal(*SHAPES)))
    finally:
        torch.set_num_threads(before)
    assert [job.threads for job in jobs] == [limit] * 2


def test_the_work_is_done_when_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    inputs = [x.astype(np.float32) for x in normal(*SHAPES)]
    with watch_jobs(4):
        expected = train(*inputs)
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert_same_bits(train(*inputs), expected)


def test_the_callers_denormals_survive():
    train(*[np.ones((3, 2), np.float32)] * 3)
    assert np.float32(2.0**-126) / np.float32(2) > 0


def interrupt(name, phase):
    """The call would take hours, so only a kernel that stops ends before the alarm."""
    signal.alarm(30)
    backend, length = Backend(name), 2**21
    x = backend.array(np.zeros((1, 8)))
    train(x, x, x)
    x = backend.module.broadcast_to(x, (length, 8))
    with pytest.MonkeyPatch.context() as patch:
        # The pullback needs some result, and a real forward pass would not end.
        patch.setattr(table, "forward", lambda c, _: Result(c.q, c.q[..., :1], c.q[..., :1]))
        pullback = xattn.attention_vjp(x, x, x, implementation="llvm")[1]

    def press_ctrl_c():
        while not jobs:
            time.sleep(0.01)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with watch_jobs() as jobs, pytest.raises(KeyboardInterrupt):
        (helper := threading.Thread(target=press_ctrl_c, daemon=True)).start()
        pullback(x) if phase == "backward" else xattn.attention(x, x, x, implementation="llvm")
    helper.join()
    print(threading.active_count(), float(xattn.attention(x[:2], x[:2], x[:2] + 1).mean()))


@posix
@pytest.mark.slow
@pytest.mark.only(backend=("numpy", "torch"))
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_ctrl_c_stops_a_long_call_and_leaves_no_thread(backend, phase):
    assert in_new_process(interrupt, backend.name, phase) == "1 1.0"


def costly(score, b, h, q_idx, kv_idx):
    xp = score.__array_namespace__()
    for _ in range(40):
        score = xp.sin(score) + xp.tanh(score)
    return score


@pytest.mark.slow
@pytest.mark.only(backend=("numpy", "torch"))
def test_a_costly_function_makes_a_call_one_that_ctrl_c_stops(backend, monkeypatch):
    """Such a call leaves the calling thread free, as the test above shows."""
    x, long_calls = backend.array(np.zeros((4096, 8)), "float32"), []
    native, real = framework_of(x).native, framework_of(x).native.run_long
    monkeypatch.setattr(native, "run_long", lambda *args: long_calls.append(real(*args)))
    monkeypatch.setattr(native, "thread_limit", lambda: 1)
    xattn.attention(x[:1024], x, x)
    assert not long_calls
    xattn.attention(x[:1024], x, x, score_mod=costly)
    assert long_calls


def test_without_openmp_a_short_call_takes_one_thread(monkeypatch):
    torch = need("torch")
    q, k = torch.ones(12, 1, 64), torch.ones(12, 128, 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("xattn._frameworks.torch.native.is_forked_child", lambda: True)
    with watch_jobs() as jobs:
        xattn.attention(q, k, k)
        xattn.attention(k, k, k)
    assert [job.threads for job in jobs] == [1, 2]


@posix
@pytest.mark.slow
@pytest.mark.only(backend="torch")
@pytest.mark.parametrize("before", ["attend()", "x @ x.mT"])
def test_a_forked_child_of_pytorch_can_call(backend, before):
    """Either way the parent has started OpenMP's threads, which the child does not inherit."""
    printed = run_python(f"""
        import os, signal
        import torch, xattn

        torch.set_num_threads(2)
        x = torch.ones(2, 700, 16)

        def attend():
            return xattn.attention(x, x, x, causal=True, implementation="llvm").numpy()

        {before}
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int(abs(attend() - 1).max() > 1e-5))
        print(os.waitpid(child, 0)[1])
    """)
    assert printed == "0"


def fork_during_a_compilation():
    x, optimise, compiling = np.ones((3, 2), np.float32), jit.optimise, threading.Event()
    jit.optimise = lambda *args: compiling.set() or optimise(*args)
    threading.Thread(target=xattn.attention, args=(x, x, x)).start()
    compiling.wait()
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(int(xattn.attention(x, x, x, softcap=1.0).sum() != 6))
    print(os.waitpid(child, 0)[1])


@posix
@pytest.mark.slow
def test_fork_while_another_thread_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("XATTN_CACHE_DIR", str(tmp_path))
    assert in_new_process(fork_during_a_compilation) == "0"
