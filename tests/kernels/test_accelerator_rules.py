"""What PyTorch runs on a GPU, as far as it can be tested without one.

Meta tensors take the accelerator's route and have no values, so a read on the host would raise.
"""

from collections import Counter

import numpy as np
import pytest
from backends import assert_close, need, normal

import xattn
from xattn._kernels.triton import _can_build
from xattn.conformance._reference import reference_attention


@pytest.fixture
def torch():
    return need("torch")


def meta(torch, *shape, dtype="bfloat16"):
    return torch.empty(shape, device="meta", dtype=getattr(torch, dtype))


@pytest.fixture(autouse=True)
def recent_gpu(monkeypatch):
    need("triton")
    monkeypatch.setattr("xattn._kernels.triton.has_recent_gpus", lambda: True)
    monkeypatch.setattr("xattn._kernels.triton._can_build", lambda: True)


@pytest.fixture
def sdpa_calls(torch, monkeypatch):
    from xattn._kernels import sdpa_calls as kernels

    calls, real = [], kernels.scaled_dot_product_attention

    def spy(q, k, v, **options):
        calls.append({"arrays": (q, k, v), **options})
        return real(q, k, v, **options)

    monkeypatch.setattr(kernels, "scaled_dot_product_attention", spy)
    return calls


def test_plain_causal_is_one_unmasked_sdpa_call(torch, sdpa_calls):
    q, k = meta(torch, 2, 16, 4096, 128), meta(torch, 2, 4, 4096, 128)
    out = xattn.attention(q, k, k, causal=True)
    assert (out.shape, out.device, out.dtype) == (q.shape, q.device, q.dtype)
    (call,) = sdpa_calls
    assert call["is_causal"] and call["enable_gqa"] and "attn_mask" not in call


def test_sdpa_by_name_reads_only_the_filled_keys_once_for_each_group(torch, sdpa_calls):
    q, k = meta(torch, 1, 32, 1, 128), meta(torch, 1, 8, 8192, 128)
    xattn.attention(q, k, k, causal=True, kv_lengths=100, q_offset=99, implementation="sdpa")
    ((q, k, _),) = (call["arrays"] for call in sdpa_calls)
    assert (q.shape, k.shape) == ((1, 8, 4, 128), (1, 8, 100, 128))


def test_grouped_float32_reaches_sdpa_with_no_head_stride_of_zero(torch, sdpa_calls):
    q, k = (meta(torch, 1, heads, 161, 64, dtype="float32") for heads in (8, 1))
    xattn.attention(q, k, k, causal=True)
    (call,) = sdpa_calls
    assert not call["enable_gqa"] and all(0 not in x.stride() for x in call["arrays"])


@pytest.mark.parametrize(("width", "start"), [(72, 1), (67, 0)], ids=["offset", "row-stride"])
def test_sdpa_gets_aligned_rows(torch, sdpa_calls, width, start):
    x = meta(torch, 2, 4, 256, width)[..., start : start + 64]
    xattn.attention(x, x, x)
    (call,) = sdpa_calls
    assert all(n % 8 == 0 for x in call["arrays"] for n in (x.storage_offset(), *x.stride()[:-1]))


@pytest.mark.parametrize("implementation", ["auto", "fused"])
@pytest.mark.parametrize(
    ("depth", "options"),
    [
        (64, {"softcap": 30.0}),
        (64, {"alibi": [0.5, 0.25]}),
        (64, {"sinks": [0.5, 0.25]}),
        (64, {"dropout": 0.1, "seed": 0}),
        (64, {"return_lse": True}),
        (64, {"window": (100, 0)}),
        (64, {"mask": np.ones((257, 257), bool)}),
        (64, {"bias": np.ones(257)}),
        (64, {"kv_lengths": 200}),
        (64, {"segment_ids": np.arange(257) // 99}),
        (20, {}),
        (256, {}),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else str(x),
)
def test_all_but_whole_plain_calls_go_to_triton(torch, implementation, depth, options):
    q = meta(torch, 1, 2, 257, depth)
    assert xattn.explain(q, q, q, implementation=implementation, **options).kernel == "triton"


@pytest.mark.parametrize(("dtype", "depth"), [("float64", 64), ("float16", 264)])
def test_what_triton_cannot_do_is_tiled(torch, dtype, depth):
    q = meta(torch, 1, 2, 256, depth, dtype=dtype)
    assert xattn.explain(q, q, q).kernel == "tiled"
    with pytest.raises(ValueError, match=r"triton: .*(float64|256)"):
        xattn.explain(q, q, q, implementation="fused")


def test_triton_refuses_more_rows_than_an_int32_counts(torch):
    q, k = meta(torch, 1, 4, 2**29, 8), meta(torch, 1, 1, 16, 8)
    with pytest.raises(ValueError, match="queries in all the heads that share a key head"):
        xattn.attention(q, k, k, implementation="triton")


def test_fused_still_takes_a_mask_where_there_is_no_triton(torch, monkeypatch):
    monkeypatch.setattr("xattn._kernels.triton._install_problem", lambda: "Triton is not installed")
    q = meta(torch, 1, 2, 256, 64)
    found = xattn.explain(q, q, q, window=(9, 0), implementation="fused")
    assert (found.kernel, found.skipped["triton"]) == ("tiled", "Triton is not installed")


def test_auto_goes_on_to_tiles_where_triton_cannot_build_its_launcher(torch, monkeypatch):
    monkeypatch.setattr("xattn._kernels.triton._can_build", _can_build.__wrapped__)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    found = xattn.explain(*[meta(torch, 1, 2, 256, 64)] * 3, softcap=9.0)
    assert found.kernel == "tiled" and "C compiler" in found.skipped["triton"]


def test_ready_made_functions_copy_nothing_from_the_host(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class NoCopies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            assert not (op is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta)
            return result

    q, table = meta(torch, 1, 2, 256, 64), meta(torch, 32, 2)
    first, second = (xattn.mods.relative_bias(table) for _ in range(2))
    assert first.keywords["buckets"] is second.keywords["buckets"]
    with NoCopies():
        xattn.attention(q, q, q, score_mod=second, mask_mod=xattn.mods.prefix_lm(9))


def test_deterministic_mode_avoids_atomic_sums(torch, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    q = meta(torch, 2, 2, 256, 64)
    biases = meta(torch, 2, 256, 256), meta(torch, 2, 2, 256, 256)
    assert [xattn.explain(q, q, q, bias=x).kernel for x in biases] == ["tiled", "triton"]


def test_the_cpu_gets_triton_only_by_name_and_under_the_interpreter(torch, monkeypatch):
    q = torch.ones(1, 2, 4, 8)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        xattn.attention(q, q, q, implementation="triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("xattn._kernels.llvm.host_problem", lambda: "llvmlite is missing")
    assert xattn.explain(q, q, q).kernel == "tiled"


def test_the_steps_of_a_cache_give_sdpa_no_shape_to_plan_for(torch, sdpa_calls):
    q, k = meta(torch, 1, 8, 1, 64), meta(torch, 1, 2, 1, 64)
    cache = xattn.KVCache.empty(k, k, capacity=100)
    for _ in range(100):
        cache = cache.append(k, k)
        assert cache.attend(q).shape == q.shape
    assert not sdpa_calls


@pytest.fixture
def operations(torch):
    """The name of each operation that runs within the test, with the size of its result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    ran = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            is_new = torch.is_tensor(result) and not op.is_view
            ran.append((op.overloadpacket.__name__, result.nbytes if is_new else 0))
            return result

    with Record():
        yield ran


def test_a_mask_is_not_copied_for_each_key_head(torch, operations):
    q, k = (meta(torch, 1, n, 32769, 128, dtype="float32").requires_grad_() for n in (32, 8))
    mask = meta(torch, 32769, 32769, dtype="bool")
    operations.clear()
    xattn.attention(q, k, k, mask=mask).sum().backward()
    assert max(size for _, size in operations) == q.nbytes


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


def test_tiles_are_sized_for_the_device(torch, operations):
    q = meta(torch, 1, 16, 4096, 128)
    xattn.attention(q, q, q, causal=True, softcap=50.0, implementation="tiled")
    assert 2 < Counter(name for name, _ in operations)["bmm"] <= 16


@pytest.fixture
def host_reads(torch, monkeypatch):
    from xattn._frameworks.torch import ops

    reads = []
    monkeypatch.setattr(ops, "to_host", reads.append)
    monkeypatch.setattr("xattn._frameworks.torch.to_host", reads.append)
    return reads


@pytest.mark.parametrize(("implementation", "expected"), [("auto", 0), ("tiled", 2)])
def test_host_reads_do_not_grow_with_the_tiles(torch, host_reads, implementation, expected):
    for length in (4096, 32768):
        host_reads.clear()
        q, ids = meta(torch, 2, 4, length, 64), meta(torch, 2, length, dtype="int64")
        xattn.attention(q, q, q, causal=True, implementation=implementation)
        assert not host_reads
        options = {"segment_ids": ids, "kv_lengths": meta(torch, 2, dtype="int64")}
        xattn.attention(q, q, q, causal=True, implementation=implementation, **options)
        assert len(host_reads) == expected  # the lengths, and the segments


def test_the_ring_gives_its_pairs_to_triton_and_reads_no_segment(torch, host_reads, monkeypatch):
    from xattn._api.checks.call import check_call
    from xattn._api.layout import arrange
    from xattn._compile.triton.plan import Plan
    from xattn._ring import schedule

    class Alone(schedule.Ring):
        def rank(self):
            return 0

    passes = []
    monkeypatch.setattr(Plan, "run", lambda *arguments: passes.append(arguments))
    q, ids = meta(torch, 2, 4, 512, 64), meta(torch, 2, 512, dtype="int64")
    framework, request, sizes, given = check_call(
        dict.fromkeys("qkv", q), causal=True, segment_ids=ids
    )
    schedule.forward(Alone(request, 1, "zigzag"), arrange(given, sizes, framework))
    assert len(passes) == 3 and not host_reads


class OnCuda:
    """What `xattn._frameworks.torch.ops` asks of a tensor before it touches the device."""

    is_cuda, is_meta, is_cpu, device, _python_dispatch = True, False, False, "cuda", False

    def __init__(self, dtype):
        self.dtype = dtype


def test_tiles_read_nothing_while_a_cuda_graph_is_captured(torch, monkeypatch):
    from xattn._frameworks.torch import ops

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(ops, "is_wrapper", lambda x: False)
    assert ops.to_host(OnCuda(torch.int32)) is None


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tiles_step_around_tf32_whatever_the_inputs_dtype(torch, monkeypatch, operations, dtype):
    from xattn._frameworks.torch import ops

    monkeypatch.setattr(ops, "_tf32_allowed", lambda: True)
    x = meta(torch, 4, 4, dtype="float32")
    ops.DenseOps(OnCuda(getattr(torch, dtype))).matmul(x, x)
    assert ("mm", 4 * 4 * 8) in operations


def test_the_core_calls_no_clip_which_makes_cupy_wait(monkeypatch):
    xp = need("array_api_strict")
    monkeypatch.delattr(xp, "clip")
    arrays = normal(*[(2, 19, 8)] * 3)
    options = {"window": (5, 2), "alibi": [0.5, 0.25], "softcap": 2.0, "kv_lengths": 17}
    out = xattn.attention(*map(xp.asarray, arrays), **options)
    assert_close(np.from_dlpack(out), reference_attention(*arrays, **options)[0], "float64")
