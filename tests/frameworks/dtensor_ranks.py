"""What each Gloo rank of `test_dtensor.py` runs."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import xattn
from xattn.integrations.torch import scaled_dot_product_attention

_meshes = {}


def _place(x, axes):
    if "mesh" not in _meshes:
        _meshes["mesh"] = init_device_mesh("cpu", (2, 2))
    placements = [Replicate() if a is None else Shard(a) for a in axes]
    return distribute_tensor(x, _meshes["mesh"], placements, src_data_rank=None)


def _plain(q, k, v, sinks, lengths, **options):
    return [xattn.attention(q, k, v, causal=True, **options)]


def _with_options(q, k, v, sinks, lengths):
    options = {"dropout": 0.3, "seed": 5, "alibi": torch.linspace(0, 0.3, 8), "sinks": sinks}
    return xattn.attention(q, k, v, kv_lengths=lengths, return_lse=True, **options)


def _drop_in(q, k, v, sinks, lengths):
    return [scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)]


def _weights(q, k, v, sinks, lengths):
    return [xattn.attention_weights(q, k, causal=True, sinks=sinks, kv_lengths=lengths)]


def _by_pullback(q, k, v, sinks, lengths):
    out, pullback = xattn.attention_vjp(q, k, v, causal=True)
    return [out, *pullback(out)]


def compare(name, q_axes, kv_axes, kv_heads=4, batch=4, **options):
    """Check results and gradients against one process. Return the count of collectives."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(batch, 8, 12, 8), torch.randn(2, batch, kv_heads, 12, 8)
    whole = q.double(), k.double(), v.double(), torch.randn(8).double(), torch.arange(batch) * 3
    by_item = [0 if a == 0 else None for a in q_axes]
    placed = list(map(_place, whole, (q_axes, kv_axes, kv_axes, (None, None), by_item)))

    def results(arrays):
        leaves = [x.requires_grad_() for x in arrays[:4]]
        found = globals()[f"_{name}"](*arrays, **options)
        grads = torch.autograd.grad(found, leaves, found, allow_unused=True)
        return [*found, *(x for x in grads if x is not None)]

    with CommDebugMode() as traffic:
        found = results(placed)
    assert all(isinstance(x, DTensor) for x in found)
    assert 2 in q_axes or found[0].placements == placed[0].placements
    torch.testing.assert_close([x.full_tensor() for x in found], results(whole))
    return traffic.get_total_counts()


def compare_statistics(axes):
    """Check them and the weights against one process. Return the count of collectives."""
    torch.manual_seed(0)
    whole = torch.randn(4, 8, 12, 8), torch.randn(4, 4, 12, 8)

    def results(q, k):
        options = {"causal": True, "alibi": torch.linspace(0, 0.3, 8)}
        stats = xattn.attention_stats(q, k, key_mass=True, **options)
        return [*stats, xattn.attention_weights(q, k, **options)]

    placed = [_place(x, axes) for x in whole]
    with CommDebugMode() as traffic:
        found = results(*placed)
    assert all(x.placements == placed[0].placements for x in found)
    torch.testing.assert_close([x.full_tensor() for x in found], results(*whole))
    return traffic.get_total_counts()


def compare_projected(x_axes, w_axes):
    """Check `self_attention` against one process. Return the count of collectives."""
    torch.manual_seed(0)
    x, weights = torch.randn(16, 6, 16), torch.randn(3, 16, 16) / 4  # the batch is as long as w
    placed = _place(x, x_axes), *(_place(w, w_axes) for w in weights)
    with CommDebugMode() as traffic:
        found = xattn.self_attention(*placed, heads=2, causal=True)
    expected = xattn.self_attention(x, *weights, heads=2, causal=True)
    torch.testing.assert_close(found.full_tensor(), expected)
    return traffic.get_total_counts()
