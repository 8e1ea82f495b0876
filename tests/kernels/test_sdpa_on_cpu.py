"""On any CPU a default 16-bit call keeps every promise, since SDPA never gets it."""

import numpy as np
import pytest
from backends import assert_close, need

import xattn
from xattn.conformance._reference import reference_attention

torch = need("torch")
DEFAULTS = ["auto", "fused"]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


@pytest.fixture
def operations():
    """The name of each operation that runs within the test, with the bytes that it reads."""
    from torch.utils._python_dispatch import TorchDispatchMode

    ran = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            read = [] if op.is_view else [x.nbytes for x in args if torch.is_tensor(x)]
            ran.append((op.overloadpacket.__name__, max(read, default=0)))
            return op(*args, **(kwargs or {}))

    with Record():
        yield ran


@pytest.mark.parametrize("asked", DEFAULTS)
@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16"])
def test_the_choice_reads_no_value_and_no_capability(monkeypatch, operations, asked, dtype_name):
    x = randn(2, 70, 8).to(getattr(torch, dtype_name))
    capabilities = {"amx_bf16": True, "bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    operations.clear()
    assert xattn.explain(x, x, x, causal=True, implementation=asked).kernel == "llvm"
    assert not [name for name, read in operations if read]


@pytest.mark.parametrize("asked", [*DEFAULTS, "sdpa"])
def test_a_cache_costs_what_it_holds_and_not_its_capacity(operations, asked):
    q, k = randn(1, 2, 1, 8), randn(1, 2, 256, 8)
    cache = xattn.KVCache.empty(k, k, capacity=32768).append(k, k)
    operations.clear()
    out = cache.attend(q, implementation=asked)
    assert max(read for _, read in operations) <= k.nbytes
    assert_close(out.float(), reference_attention(q.float(), k.float(), k.float())[0], "bfloat16")


@pytest.mark.parametrize("asked", [*DEFAULTS, "sdpa"])
@pytest.mark.parametrize("overlapping", "qkv")
def test_heads_that_overlap_in_memory(asked, overlapping):
    arrays = {name: randn(1, 2, 3, 4) + n for n, name in enumerate("qkv")}
    arrays[overlapping] = randn(1, 3, 5).unfold(-1, 4, 1).transpose(1, 2)
    expected = reference_attention(*[x.float().numpy() for x in arrays.values()])[0]
    out = xattn.attention(*arrays.values(), implementation=asked)
    assert_close(out.float(), expected, "bfloat16")


@pytest.mark.parametrize("asked", DEFAULTS)
def test_a_nan_changes_no_bit_of_a_row_that_cannot_see_it(asked):
    q, v = randn(2, 2, 70, 40), randn(2, 2, 70, 40) + 1
    clean = xattn.attention(q, q, v, causal=True, implementation=asked)
    v[0, 0, 69] = np.nan
    out = xattn.attention(q, q, v, causal=True, implementation=asked)
    assert out[0, 0, 69].isnan().all()
    out[0, 0, 69] = clean[0, 0, 69]
    assert torch.equal(out, clean)


@pytest.mark.parametrize("asked", DEFAULTS)
@pytest.mark.parametrize("allowed", ["EFFICIENT_ATTENTION", "MATH"])
def test_pytorchs_choice_of_kernel_is_not_ours(operations, asked, allowed):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    x = randn(2, 2, 70, 40)
    expected = xattn.attention(x, x, x, causal=True, implementation="llvm")
    operations.clear()
    with sdpa_kernel(getattr(SDPBackend, allowed)):
        out = xattn.attention(x, x, x, causal=True, implementation=asked)
    assert not [name for name, read in operations if read]
    assert torch.equal(out, expected)


def test_without_the_compiler_only_fused_falls_back_on_sdpa(monkeypatch):
    monkeypatch.setattr("xattn._kernels.llvm.host_problem", lambda: "llvmlite is missing")
    x = randn(2, 70, 8)
    kernels = [xattn.explain(x, x, x, implementation=asked).kernel for asked in DEFAULTS]
    assert kernels == ["tiled", "sdpa"]
