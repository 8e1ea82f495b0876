"""What runs on a GPU, as far as it can be tested without one.

Meta tensors take the accelerator's route and have no values, so a read on the host would raise.
"""

from collections import Counter

import numpy as np
import pytest
from backends import assert_close, need, normal, tiles

import xattn
from xattn.conformance._reference import reference_attention


@pytest.fixture
def torch():
    return need("torch")


def meta(torch, *shape, dtype="bfloat16"):
    return torch.empty(shape, device="meta", dtype=getattr(torch, dtype))


@pytest.fixture
def sdpa_calls(torch, monkeypatch):
    from xattn._kernels import sdpa_calls as kernels

    calls, real = [], kernels.scaled_dot_product_attention

    def spy(q, k, v, mask, **options):
        calls.append({"q": q.shape, "k": k.shape, "mask": mask, **options})
        return real(q, k, v, mask, **options)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", spy)
    return calls


def test_plain_causal_is_one_unmasked_sdpa_call(torch, sdpa_calls):
    q, k = meta(torch, 2, 16, 4096, 128), meta(torch, 2, 4, 4096, 128)
    out = xattn.attention(q, k, k, causal=True)
    assert (out.shape, out.device, out.dtype) == (q.shape, q.device, q.dtype)
    (call,) = sdpa_calls
    assert call["is_causal"] and call["enable_gqa"] and call["mask"] is None


def test_decoding_reads_only_the_filled_keys_once_for_each_group(torch, sdpa_calls):
    q, k = meta(torch, 1, 32, 1, 128), meta(torch, 1, 8, 8192, 128)
    xattn.attention(q, k, k, causal=True, kv_lengths=100, q_offset=99)
    (call,) = sdpa_calls
    assert (call["q"], call["k"], call["mask"]) == ((1, 8, 4, 128), (1, 8, 100, 128), None)


def test_a_window_is_a_few_wide_calls_that_skip_most_pairs(torch, sdpa_calls):
    q = meta(torch, 1, 16, 16384, 128)
    xattn.attention(q, q, q, causal=True, window=(1023, 0))
    assert 1 < len(sdpa_calls) <= 32
    assert sum(call["q"][2] * call["k"][2] for call in sdpa_calls) < 16384**2 / 8


@pytest.mark.parametrize(
    ("cause", "dtype", "depth", "options"),
    [
        ("softcap", "bfloat16", 64, {"softcap": 30.0}),
        ("alibi", "bfloat16", 64, {"alibi": [0.5, 0.25]}),
        ("sinks", "bfloat16", 64, {"sinks": [0.5, 0.25]}),
        ("dropout", "bfloat16", 64, {"dropout": 0.1, "seed": 0}),
        ("return_lse", "bfloat16", 64, {"return_lse": True}),
        ("float64", "float64", 64, {}),
        ("multiple of 8", "float16", 20, {}),
    ],
)
def test_what_sdpa_cannot_do_is_refused_or_tiled(torch, sdpa_calls, cause, dtype, depth, options):
    q = meta(torch, 1, 2, 256, depth, dtype=dtype)
    with pytest.raises(ValueError, match=cause):
        xattn.attention(q, q, q, implementation="fused", **options)
    result = xattn.attention(q, q, q, **options)
    assert (result[0] if isinstance(result, tuple) else result).device == q.device
    assert not sdpa_calls


@pytest.mark.parametrize("implementation", ["auto", "tiled", "dense"])
def test_every_rule_and_gradient_stays_on_the_device(torch, implementation):
    q = meta(torch, 2, 4, 3000, 64).requires_grad_()
    out = xattn.attention(
        *(q, q[:, :2], q[:, :2]),
        causal=True,
        q_offset=[0, 5],
        kv_lengths=meta(torch, 2, dtype="int64"),
        segment_ids=np.zeros((2, 3000), int),
        mask=meta(torch, 3000, 3000, dtype="bool"),
        implementation=implementation,
    )
    (dq,) = torch.autograd.grad(out.sum(), q)
    assert (dq.device, dq.dtype, dq.shape) == (q.device, q.dtype, q.shape)


def test_tiles_are_sized_for_the_device(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    ran = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran[op.overloadpacket.__name__] += 1
            return op(*args, **(kwargs or {}))

    q = meta(torch, 1, 16, 4096, 128)
    with Count():
        xattn.attention(q, q, q, causal=True, softcap=50.0)
    assert 2 < ran["bmm"] <= 16


@pytest.mark.parametrize("implementation", ["auto", "tiled"])
def test_host_reads_do_not_grow_with_the_tiles(torch, monkeypatch, implementation):
    from xattn._frameworks.torch import ops

    reads = []
    monkeypatch.setattr(ops, "to_host", reads.append)
    for length in (4096, 32768):
        reads.clear()
        q, ids = meta(torch, 2, 4, length, 64), meta(torch, 2, length, dtype="int64")
        xattn.attention(q, q, q, causal=True, implementation=implementation)
        assert not reads
        options = {"segment_ids": ids, "kv_lengths": meta(torch, 2, dtype="int64")}
        xattn.attention(q, q, q, causal=True, implementation=implementation, **options)
        assert len(reads) == 2  # the lengths, and one survey of the segments


@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "q_offset": 0},
        {"causal": True, "q_offset": -2},
        {"window": (5, 2)},
        {"kv_lengths": [0, 90], "q_offset": [7, 20], "causal": True},
        {"mask": np.random.default_rng(0).random((4, 1, 160)) < 0.3},
        {"mask": np.random.default_rng(0).random((2, 1, 1, 160)) < 0.3, "causal": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_route_through_public_sdpa_gives_the_right_numbers(
    torch, monkeypatch, sdpa_calls, rows, options
):
    """The CPU's tensors are sent the way that a GPU's go."""
    from xattn._kernels.sdpa import SdpaStrips

    monkeypatch.setattr(SdpaStrips, "unsupported_reason", lambda *_: None)
    arrays = normal((2, 4, rows, 8), (2, 2, 160, 8), (2, 2, 160, 8), (2, 4, rows, 8))
    *inputs, d_out = (torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in arrays)
    with tiles(130, 16):
        out = xattn.attention(*inputs, implementation="fused", **options)
        grads = torch.autograd.grad(out, inputs, d_out)
    expected = reference_attention(*inputs, **options)[0]
    assert sdpa_calls
    wanted = expected, *torch.autograd.grad(expected, inputs, d_out.double())
    for got, want in zip((out, *grads), wanted, strict=True):
        assert_close(got.detach().numpy(), want.detach().numpy(), "float32")


@pytest.fixture
def jax_with_cudnn(monkeypatch):
    """JAX as on a GPU machine, with XLA's attention standing in for cuDNN's."""
    jax = need("jax")
    if jax.default_backend() != "cpu":
        pytest.skip("the real kernel is tested in the matrix")
    from xattn._kernels import cudnn

    calls, real = [], jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **options):
        calls.append(implementation)
        return real(*(x.astype("float32") for x in arrays), **options).astype(arrays[0].dtype)

    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cudnn, "_has_kernel", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    yield jax, calls
    jax.clear_caches()


@pytest.mark.parametrize("implementation", ["cudnn", "fused", "auto"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": (3, 0)}])
def test_jax_hands_cudnn_the_right_call(jax_with_cudnn, implementation, options):
    jax, calls = jax_with_cudnn
    arrays = [x.astype(np.float16) for x in normal((2, 4, 20, 8), (1, 2, 20, 8), (1, 2, 20, 8))]

    def attend(*arrays):
        return xattn.attention(*arrays, implementation=implementation, **options)

    out, pullback = jax.vjp(attend, *map(jax.numpy.asarray, arrays))
    assert set(calls) == {"cudnn"}
    assert_close(np.asarray(out), reference_attention(*arrays, **options)[0], "float16")
    assert [g.shape for g in pullback(out)] == [x.shape for x in arrays]


@pytest.mark.parametrize(
    ("cause", "dtype", "options"),
    [
        ("float32", "float32", {}),
        ("q_offset", "float16", {"causal": True, "q_offset": 3}),
        ("window", "float16", {"window": (2, 2)}),
        ("kv_lengths", "float16", {"kv_lengths": 3}),
        ("return_lse", "float16", {"return_lse": True}),
    ],
)
def test_jax_keeps_from_cudnn_what_it_cannot_do(jax_with_cudnn, cause, dtype, options):
    jax, calls = jax_with_cudnn
    q = jax.numpy.ones((1, 2, 16, 8), dtype)
    with pytest.raises(ValueError, match=cause):
        xattn.attention(q, q, q, implementation="cudnn", **options)
    assert (jax.tree.leaves(xattn.attention(q, q, q, **options))[0] == 1).all()
    assert not calls


def test_jax_lowers_for_a_gpu_with_full_precision_and_large_tiles(jax_with_cudnn):
    jax, _ = jax_with_cudnn
    q = jax.ShapeDtypeStruct((1, 16, 8192, 128), "float32")
    step = jax.jit(jax.grad(lambda q: xattn.attention(q, q, q, causal=True).sum()))
    program = step.trace(q).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line and "16x" in line for line in products)
