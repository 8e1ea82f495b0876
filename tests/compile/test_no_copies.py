"""The kernel reads the caller's arrays where they lie, and writes the arrays that are returned."""

import tracemalloc

import numpy as np
import pytest
from backends import normal

import xattn

pytestmark = pytest.mark.only(backend=("numpy", "torch"))


def allocated(backend, function):
    """The bytes that the framework allocates in `function`: NumPy's peak, or PyTorch's total."""
    function()  # compiles
    if backend.name == "torch":
        with backend.module.autograd.profiler.profile(profile_memory=True) as profile:
            function()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        return sum(max(event.nbytes(), 0) for event in events)
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def gradients(backend, q, k, v, d_out, **options):
    if backend.name == "numpy":
        return xattn.attention_vjp(q, k, v, **options)[1](d_out)
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    return backend.module.autograd.grad(xattn.attention(*inputs, **options), inputs, d_out)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_only_the_output_is_allocated(backend, layout, precision):
    (packed,) = backend.arrays(normal((2, 256, 16, 128)), precision)
    q, k, v = (packed[:, :, heads] for heads in (slice(8), slice(8, 12), slice(12, 16)))
    if layout == "bhsd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    size = allocated(
        backend, lambda: xattn.attention(q, k, v, layout=layout, implementation="llvm")
    )
    assert q.nbytes <= size < 1.2 * q.nbytes


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_only_the_output_and_the_gradients_are_allocated(backend, layout):
    (x,) = backend.arrays(normal((2, 48, 48, 128)))
    options = {"layout": layout, "implementation": "llvm"}
    size = allocated(backend, lambda: gradients(backend, x, x, x, x, **options))
    kept = 1 if backend.name == "numpy" else 0  # `attention_vjp` keeps its own copy of the output
    assert 4 * x.nbytes <= size < (4.3 + kept) * x.nbytes


@pytest.mark.parametrize("batch", [(2, 32), (1, 64)])
def test_keys_that_items_share_are_not_copied_for_each(backend, batch):
    q, k = backend.arrays((np.ones((*batch, 2, 1, 64)), np.ones((batch[0], 1, 2, 4096, 64))))
    forward = allocated(backend, lambda: xattn.attention(q, k, k, implementation="llvm"))
    assert forward < k.nbytes / 4
    both = allocated(backend, lambda: gradients(backend, q, k, k, q, implementation="llvm"))
    assert 2 * k.nbytes <= both < 2.5 * k.nbytes
