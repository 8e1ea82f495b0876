"""A call leaves its inputs and the process as it found them, from any thread or forked child."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from backends import TORCH, UNJITTED, assert_close, cases, map_leaves, normal
from mixes import every_option
from scripts import run_python

import xattn

# Long enough for the NumPy backend to use its threads.
LONG = [(1, 4, 1100, 16)] * 3
OPTIONS = {"causal": {"causal": True}, "every-option": every_option("float32")}


def process_state(backend):
    state = {
        "threads": {
            pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()
        },
        "errors": np.geterr(),
        "random": (random.getstate(), repr(np.random.get_state())),
        "environment": dict(os.environ),
    }
    if backend.framework == "torch":
        torch, cuda = backend.module, backend.module.backends.cuda
        state["torch"] = (
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(backend.device.type),
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        )
    if backend.framework == "jax":
        state["jax"] = dict(backend.module.config.values)
    return state


def assert_state_kept(backend, before):
    after = process_state(backend)
    # A call may load a library, with a pool of its own.
    after["threads"] = {path: after["threads"][path] for path in before["threads"]}
    assert after == before


@pytest.mark.only(backend=("strict", *TORCH), dtype=("float32", "float64"))
@pytest.mark.parametrize("case", cases(OPTIONS))
@pytest.mark.uses("return_lse")
@pytest.mark.slow
def test_inputs_are_never_written(cell, small_tiles, case):
    """NumPy's arrays are read-only in every test, and JAX's cannot be written."""
    q, k, v, d_out = cell.normal(*[(2, 4, 19, 8)] * 4)
    k[..., -1, :] = v[..., -1, :] = np.nan  # tempts the NaN guard to clean up in place
    given = ((q, k, v, d_out), OPTIONS[case])
    args, options = held = cell.backend.arrays(given, cell.dtype)
    cell.attention(*args[:3], **options)
    cell.vjp(*args, **options)
    after = map_leaves(lambda x: cell.backend.numpy(x) if hasattr(x, "shape") else x, held)
    np.testing.assert_equal(after, given)


@pytest.mark.only(backend=("numpy", *TORCH), dtype="float32")
@pytest.mark.uses("D%8")
def test_the_result_shares_no_memory_with_the_inputs(cell):
    inputs = cell.backend.arrays(cell.normal(*[(1, 1, 1, 4)] * 3))  # one key: out equals v
    before = [cell.backend.numpy(x) for x in inputs]
    cell.call(xattn.attention, *inputs)[...] = 7
    np.testing.assert_equal([cell.backend.numpy(x) for x in inputs], before)


@pytest.mark.only(backend=UNJITTED, dtype="float32", implementation=("tiled", "auto"))
@pytest.mark.parametrize("options", [{}, {"dropout": 0.1, "seed": 1}], ids=["plain", "seeded"])
@pytest.mark.on_jax(implementation=("tiled", "llvm", "auto"))
def test_settings_and_random_state_are_left_as_found(cell, options):
    inputs = cell.backend.arrays(cell.normal(*LONG))
    before = process_state(cell.backend)
    cell.vjp(*inputs, inputs[0], causal=True, **options)
    assert_state_kept(cell.backend, before)


@pytest.mark.only(backend="numpy")
def test_the_users_thread_limit_survives(backend):
    inputs = backend.arrays(normal(*LONG))
    expected = xattn.attention(*inputs, causal=True)
    with threadpoolctl.threadpool_limits(1):
        before = process_state(backend)
        assert_close(xattn.attention(*inputs, causal=True), expected, "float32")
        assert_state_kept(backend, before)


@pytest.mark.only(backend="numpy", dtype=("float32", "float16"), implementation=("tiled", "dense"))
def test_numpy_may_be_set_to_raise_on_every_floating_point_event(cell):
    q, k, v = cell.normal(*[(1, 2, 600, 8)] * 3)
    inputs = cell.backend.arrays((q, k, v, q), cell.dtype)
    options = {"causal": True, "q_offset": -3, "scale": 40.0}  # empty rows, and underflow
    with np.errstate(all="raise"):
        results = cell.vjp(*inputs, **options)
    assert all(np.isfinite(x).all() for x in results)


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.slow
def test_calls_from_several_threads(backend):
    calls = [backend.arrays(normal(*LONG, seed=seed)) for seed in range(4)]

    def run(inputs):
        return backend.numpy(xattn.attention(*inputs, causal=True, implementation="tiled"))

    expected = [run(inputs) for inputs in calls]
    before = process_state(backend)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, calls * 2)), expected * 2)
    assert_state_kept(backend, before)


@pytest.mark.slow
def test_overlapping_calls_in_a_new_process_restore_the_thread_count():
    """threadpoolctl obeys only the first thread that sets a limit, so the process must be new."""
    printed = run_python("""
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, threadpoolctl, xattn

        def attend(length):
            x = np.ones((4, length, 16), np.float32)
            xattn.attention(x, x, x, causal=True)

        before = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(attend, (1500, 4000)))
            restored = threadpoolctl.threadpool_info() == before
            with threadpoolctl.threadpool_limits(1):
                counts = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        print(restored, counts <= {1})
    """)
    assert printed == "True True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("busy", [False, True], ids=["idle-parent", "busy-parent"])
@pytest.mark.slow
def test_a_forked_child_can_call(busy):
    printed = run_python(f"""
        import os, signal, threading
        import numpy as np, xattn

        x = np.random.default_rng(0).standard_normal({LONG[0]}, dtype=np.float32)
        expected = xattn.attention(x, x, x, causal=True)
        done = threading.Event()
        signal.alarm(60)  # a deadlock ends as a failure

        def keep_calling():
            while {busy} and not done.is_set():
                xattn.attention(x, x, x, causal=True)

        threading.Thread(target=keep_calling).start()
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.alarm(30)
                out = xattn.attention(x, x, x, causal=True)
                os._exit(not np.allclose(out, expected, atol=1e-5))
            print(os.waitpid(child, 0)[1], flush=True)
        done.set()
    """)
    assert printed.split() == ["0"] * 3


@pytest.mark.only(backend="torch", dtype="float32", implementation="tiled")
def test_strided_segment_ids_raise_no_warning(cell):
    torch = cell.backend.module
    x, ids = torch.ones(8, 4), (torch.arange(16) // 6)[::2]
    torch.set_warn_always(True)
    try:
        assert (xattn.attention(x, x, x, segment_ids=ids) == 1).all()
    finally:
        torch.set_warn_always(False)
