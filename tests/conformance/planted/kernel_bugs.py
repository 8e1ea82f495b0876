"""The mistakes of `kernel.py`, each with a call that shows it.

A model wrote these without sight of the checker's probes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from conformance.planted.kernel import RIGHT, with_bug


@dataclass(frozen=True)
class Bug:
    fn: Callable
    features: tuple[str, ...]
    description: str
    witness: Callable
    dtype: str


BUGS: dict[str, Bug] = {}


def _randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _plant(name, features, description, *, L=12, S=None, Hkv=4, D=16, Dv=None, edit=None, **kw):
    def witness():
        shapes = (2, 4, L, D), (2, Hkv, S or L, D), (2, Hkv, S or L, Dv or D)
        args = tuple(_randn(*shape, seed=n + 1) for n, shape in enumerate(shapes))
        return (tuple(edit(*args)) if edit else args), dict(kw)

    dtype = str(witness()[0][0].dtype).removeprefix("torch.")
    BUGS[name] = Bug(with_bug(name), tuple(features.split()), description, witness, dtype)


def _bshd(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


_SLOPES, _SINKS = 2.0 ** -torch.arange(1, 5), torch.tensor([1.0, 4.0, 6.0, -1.0])

# fmt: off
_plant("chunk_tile_bound", "",
       "Chunked prefill floors the offset to whole tiles when it bounds the key loop",
       L=24, S=74)
_plant("split_remainder", "",
       "Split-K decoding takes S // splits keys in each split and loses the newest remainder",
       L=1, S=257, edit=lambda q, k, v: (q, torch.cat([k[:, :, 1:], q], 2), v))
_plant("packed_group_rows", "",
       "Short grouped chunks fold heads into rows head-major but mask them token-major",
       L=4, S=10, Hkv=2)
_plant("mask_by_key_head", "mask",
       "With grouped heads, a per-head mask is read at the first head of each group",
       Hkv=2, mask=_randn(2, 4, 12, 12) > -0.5)
_plant("leading_hidden_tile", "mask",
       "A row whose first key tile is wholly hidden (long left padding) comes out as zeros",
       L=80, mask=torch.arange(80) >= 70)
_plant("padded_head_scale", "",
       "The default scale is taken after the head size is padded to a multiple of 8",
       D=12)
_plant("delta_width", "",
       "The backward pass sums out * dout over D channels, too few when Dv > D",
       Dv=32)
_plant("v_with_k_strides", "",
       "v is read with k's strides, wrong when only one of the two is a transposed view",
       edit=lambda q, k, v: (q, k, _bshd(v)))
_plant("dout_strides", "",
       "The backward pass reads a transposed output gradient with the output's strides")
_plant("dkv_first_tile", "",
       "The dk/dv loop starts at the query tile of the top-left diagonal, ignoring S - L",
       L=24, S=80)
_plant("zero_length_unset", "kv_lengths",
       "A key length of 0 is taken for 'not given', so an empty slot sees the whole cache",
       kv_lengths=torch.tensor([7, 0]))
_plant("lengths_on_diagonal_only", "kv_lengths",
       "Tiles below the diagonal skip the length test, so late queries see the last tile's pad",
       L=80, kv_lengths=torch.tensor([80, 30]))
_plant("segments_as_runs", "segment_ids",
       "Segment ids become cumulative lengths, so an id that comes back starts a new document",
       segment_ids=torch.tensor([[0] * 4 + [1] * 4 + [0] * 4] * 2))
_plant("segment_tiles_of_first_row", "segment_ids",
       "The table of tiles to skip is built from the first batch item's documents",
       L=144, segment_ids=(torch.arange(144) >= torch.tensor([[70], [20]])).long())
_plant("dbias_overwritten", "bias",
       "The gradient of a bias shared by the batch is stored, not added: the last item wins",
       bias=_randn(1, 4, 12, 12))
_plant("alibi_half_positions", "alibi",
       "ALiBi positions are held in the input dtype, which rounds them beyond 256 in bfloat16",
       L=4, S=600, alibi=_SLOPES, edit=lambda *xs: (x.bfloat16() for x in xs))
_plant("alibi_from_capacity", "alibi kv_lengths lse",
       "With a padded cache, ALiBi distance counts from the capacity, which shifts only lse",
       L=2, S=12, alibi=_SLOPES, kv_lengths=torch.tensor([12, 7]),
       q_offset=torch.tensor([10, 5]), return_lse=True)
_plant("sink_in_every_split", "sinks",
       "Split-K decoding adds the sink to every split's denominator",
       L=1, S=300, sinks=_SINKS, edit=lambda q, k, v: (q, k, v + 2))
_plant("dsinks_without_dlse", "sinks lse",
       "The gradient of the sinks leaves out what flows back from lse",
       sinks=_SINKS, return_lse=True)
_plant("dropout_by_key_head", "dropout",
       "The dropout counter uses the key head, so the heads of a group drop the same weights",
       Hkv=2, dropout=0.3, seed=5)
_plant("dropout_replay_offset", "dropout",
       "The backward pass replays dropout by query index, not position: wrong when L != S",
       L=6, S=14, dropout=0.3, seed=5)
_plant("lse_with_dropout_scale", "dropout lse",
       "1 / (1 - p) is folded into the denominator before lse is written",
       dropout=0.2, seed=5, return_lse=True)
# fmt: on


def _observe(fn, args, kwargs):
    """The output, lse if asked for, and the gradient of every floating-point input."""
    args = [x.detach().requires_grad_() for x in args]
    learnt = {
        name: kwargs[name].detach().requires_grad_()
        for name in ("bias", "alibi", "sinks")
        if name in kwargs
    }
    results = fn(*args, **{**kwargs, **learnt})
    results = results if isinstance(results, tuple) else (results,)
    # Transposed, as the gradient arrives when a model joins the heads.
    cotangents = [_bshd(_randn(*x.shape, seed=9).to(x.dtype)) for x in results]
    grads = torch.autograd.grad(results, [*args, *learnt.values()], cotangents)
    return [x.detach().double() for x in (*results, *grads)]


def differs(bug: Bug) -> bool:
    """Whether the output, lse or a gradient is clearly not RIGHT's on the bug's witness."""
    got, want = (_observe(fn, *bug.witness()) for fn in (bug.fn, RIGHT))
    return any(
        not torch.allclose(x, y, rtol=0.02, atol=0.05, equal_nan=True)
        for x, y in zip(got, want, strict=True)
    )
