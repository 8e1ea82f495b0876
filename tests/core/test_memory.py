"""Nothing of size L x S is made, forward or backward; "dense" shows that the probes see it."""

import contextlib
import itertools
import math
import re
import tracemalloc

import numpy as np
import pytest
import threadpoolctl
from backends import normal, tiles

import xattn

LENGTH = 2048
TILES = (256, 256)

pytestmark = pytest.mark.slow


def options_at(length):
    documents = np.arange(length) // (length // 3)
    return {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (300, 0)},
        "padded": {"causal": True, "kv_lengths": np.array([length - 9])},
        "documents": {"causal": True, "segment_ids": documents},
        "shuffled": {"segment_ids": np.arange(length) % 3},
        "key-mask": {"causal": True, "mask": np.arange(length) % 5 > 0},
        "key-bias": {"causal": True, "bias": np.ones(length)},
        "row-bias": {"bias": np.ones((length, 1))},
        "scored": {"softcap": 9.0, "alibi": np.ones(1), "sinks": np.ones(1)},
        "dropout": {"dropout": 0.1, "seed": 0},
    }


CASES = list(options_at(LENGTH))


def numpy_peak(function):
    function()  # compiles
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def numpy_training_peak(backend, length, case, implementation):
    (x,) = backend.arrays(normal((1, 1, length, 8)))
    options = backend.arrays(options_at(length)[case]) | {"implementation": implementation}
    # Each thread holds a tile, so the limit keeps the figure the same on every machine.
    with tiles(*TILES), threadpoolctl.threadpool_limits(1):
        return numpy_peak(lambda: xattn.attention_vjp(x, x, x, **options)[1](x))


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("case", CASES)
def test_numpy_peak_is_under_a_byte_a_score(backend, case):
    assert numpy_training_peak(backend, LENGTH, case, "auto") < LENGTH**2


@pytest.mark.only(backend="numpy")
def test_numpy_dense_is_quadratic(backend):
    assert numpy_training_peak(backend, LENGTH, "causal", "dense") > LENGTH**2


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("q_shape", [(1, 64, 1, 64), (64, 1, 1, 64)], ids=["heads", "batch"])
def test_numpy_does_not_copy_keys_for_each_reader(backend, q_shape):
    q, k = backend.arrays(normal(q_shape, (1, 1, 8192, 64)))
    with threadpoolctl.threadpool_limits(1):
        assert numpy_peak(lambda: xattn.attention(q, k, k)) < 8 * k.nbytes


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("kernel", ["llvm", "tiled"])
def test_numpy_statistics_take_under_a_byte_a_score(backend, kernel):
    (x,), options = backend.arrays(normal((LENGTH, 8))), {"causal": True, "implementation": kernel}
    with tiles(*TILES), threadpoolctl.threadpool_limits(1):
        peak = numpy_peak(lambda: xattn.attention_stats(x, x, key_mass=True, **options))
    assert peak < LENGTH**2


@pytest.mark.only(backend="numpy", dtype=("float32", "float16"))
def test_numpy_weights_take_little_more_than_the_result(backend, dtype):
    (x,) = backend.arrays(normal((LENGTH, 8)), dtype)
    peak = numpy_peak(lambda: xattn.attention_weights(x, x, causal=True))
    assert peak < 1.05 * LENGTH**2 * x.itemsize


def torch_peak(backend, case, implementation, mode, length=LENGTH):
    """The profiler sees each allocation, those inside kernels and those kept for backward too."""
    torch, (x,) = backend.module, backend.arrays(normal((1, 1, length, 8)))
    options = backend.arrays(options_at(length)[case]) | {"implementation": implementation}
    # PyTorch's kernel holds a buffer a thread.
    with (
        tiles(*TILES),
        one_torch_thread(torch),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        if mode == "jvp":
            torch.func.jvp(lambda x: xattn.attention(x, x, x, **options), (x,), (x,))
        else:
            if "bias" in options:
                options["bias"].requires_grad_()
            xattn.attention(x.requires_grad_(), x, x, **options).sum().backward()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@contextlib.contextmanager
def one_torch_thread(torch):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@pytest.mark.only(backend="torch")
@pytest.mark.parametrize(
    ("case", "implementation"), [*((case, "auto") for case in CASES), ("key-bias", "tiled")]
)
def test_torch_peak_is_under_a_byte_a_score(backend, implementation, case):
    assert torch_peak(backend, case, implementation, "backward") < LENGTH**2


@pytest.mark.only(backend="torch")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torch_forward_mode_is_linear_and_dense_is_quadratic(backend):
    # Forward mode works on strips of queries with all their keys, so its growth is the measure:
    # twice the length takes twice the memory, where L x S would take four times.
    short, long = (torch_peak(backend, "causal", "tiled", "jvp", n) for n in (LENGTH, 2 * LENGTH))
    assert long < 2.5 * short
    assert torch_peak(backend, "causal", "dense", "backward") > LENGTH**2


def jax_largest_array(backend, length, case, implementation, mode):
    """Return the most elements that any array has in the program, which is never run."""
    jax = backend.module
    options = backend.arrays(options_at(length)[case]) | {"implementation": implementation}
    inputs = {"x": backend.array(np.ones((1, 1, length, 8)))}
    inputs |= {name: options.pop(name) for name in ("bias", "alibi", "sinks") if name in options}

    def loss(inputs):
        x, learned = inputs["x"], {name: a for name, a in inputs.items() if name != "x"}
        return xattn.attention(x, x, x, **learned, **options).sum()

    function = jax.grad(loss) if mode == "backward" else lambda x: jax.jvp(loss, (x,), (x,))
    shapes = re.findall(r"tensor<((?:\d+x)+)", jax.jit(function).lower(inputs).as_text())
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


@pytest.mark.only(backend="jax")
@pytest.mark.parametrize(
    ("case", "mode"), [*((case, "backward") for case in CASES), ("scored", "jvp")]
)
def test_jax_makes_no_large_array(backend, case, mode):
    length = 2**16
    assert jax_largest_array(backend, length, case, "auto", mode) <= 64 * length


@pytest.mark.only(backend="jax")
def test_jax_dense_is_quadratic(backend):
    assert jax_largest_array(backend, LENGTH, "causal", "dense", "backward") >= LENGTH**2
