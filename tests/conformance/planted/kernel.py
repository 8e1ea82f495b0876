"""A right PyTorch attention with its own backward pass, and a switch for each mistake of a kernel.

Layout (batch, heads, length, D), causal, queries aligned bottom-right, default scale.
"""

import math

import torch
from torch.nn.functional import pad

TILE, SPLIT, INF = 64, 256, math.inf


def _ceil(a, b):
    return (a + b - 1) // b


def _finite(x):
    return x.nan_to_num(0.0, 0.0, 0.0)


def _dense(x):
    """Whether x is a permutation of a contiguous tensor."""
    return x.permute(sorted(range(x.ndim), key=lambda d: -x.stride(d))).is_contiguous()


def _four(x):
    return x[(None,) * (4 - x.ndim)]


def _mix(x):
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _keep(rate, seed, *counters):
    x = _mix(torch.tensor((seed ^ (seed >> 32) ^ 0x9E3779B9) & 0xFFFFFFFF))
    for counter in counters:
        x = _mix((x + 0x9E3779B9 * (counter + 1)) & 0xFFFFFFFF)
    return (x >= int(rate * 2**32)).double() / (1 - rate)


class _Core(torch.autograd.Function):
    """Softmax and products, with a FlashAttention-style backward pass from out and lse."""

    @staticmethod
    def forward(ctx, q, k, v, bias, alibi_term, sinks, seen, keep, replay, scale, bug):
        s = (q @ k.mT * scale + bias + alibi_term).masked_fill(~seen, -INF)
        lse = torch.logaddexp(s.logsumexp(-1, keepdim=True), sinks)
        row_max = pad(s, (0, 1), value=-INF).amax(-1, keepdim=True).maximum(sinks)
        row_max = row_max.masked_fill(row_max == -INF, 0)
        p = (s - row_max).exp()
        row_sum = p.sum(-1, keepdim=True) + (sinks - row_max).exp()
        p = p / row_sum.masked_fill(row_sum == 0, 1)
        out = (p * keep) @ _finite(v)
        if not v.isfinite().all():
            out = out.masked_fill(seen.float() @ (~v.isfinite()).float() > 0, math.nan)
        ctx.save_for_backward(q, k, v, bias, alibi_term, sinks, p, out, lse)
        ctx.rest = replay, scale, bug
        return out, lse.squeeze(-1).clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dout, dlse):
        q, k, v, bias, alibi_term, sinks, p, out, lse = ctx.saved_tensors
        keep, scale, bug = ctx.rest
        if bug == "dout_strides" and _dense(dout):
            dout = dout.as_strided(out.shape, out.stride())
        width = q.shape[-1] if bug == "delta_width" else None
        delta = (dout * out)[..., :width].sum(-1, keepdim=True)
        shifted = delta - dlse[..., None]
        ds = p * (dout @ _finite(v).mT * keep - shifted)
        dq, dk, dv = ds @ _finite(k) * scale, ds.mT @ _finite(q) * scale, (p * keep).mT @ dout
        if bug == "dkv_first_tile":
            i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
            visited = i // TILE >= j // TILE
            dk, dv = (ds * visited).mT @ _finite(q) * scale, (p * keep * visited).mT @ dout
        share = (sinks - lse.masked_fill(lse == -INF, 0)).exp()
        dsinks = -share * (delta if bug == "dsinks_without_dlse" else shifted)
        dbias = ds[-1:] if bug == "dbias_overwritten" and bias.shape[0] == 1 else ds
        extra = zip((dbias, ds, dsinks), (bias, alibi_term, sinks), strict=True)
        return dq, dk, dv, *(g.sum_to_size(x.shape) for g, x in extra), *[None] * 5


def _attend(
    bug, q, k, v, *, mask=None, kv_lengths=None, q_offset=None, segment_ids=None, bias=None,
    alibi=None, sinks=None, dropout=0.0, seed=None, return_lse=False,
):  # fmt: skip
    (B,) = torch.broadcast_shapes(q.shape[:1], k.shape[:1], v.shape[:1])
    (_, H, L, D), (_, Hkv, S, _) = q.shape, k.shape
    G, dtype = H // Hkv, q.dtype
    work = torch.promote_types(dtype, torch.float32)
    if kv_lengths is not None and q_offset is None and L != S:
        raise ValueError("kv_lengths needs q_offset when L != S")
    b, h = torch.arange(B).view(B, 1, 1, 1), torch.arange(H).view(1, H, 1, 1)
    i, j = torch.arange(L).view(1, 1, L, 1), torch.arange(S).view(1, 1, 1, S)
    offset = torch.as_tensor(S - L if q_offset is None else q_offset).long().reshape(-1, 1, 1, 1)
    pos = i + offset

    seen = j <= pos
    if bug == "packed_group_rows" and L < S and 0 < L * G <= TILE:
        seen = j <= offset + (h % G * L + i) // G
    if bug == "chunk_tile_bound" and L > 1:
        seen = seen & (j // TILE <= i // TILE + offset // TILE)
    if bug == "split_remainder" and L == 1 and S > SPLIT:
        seen = seen & (j < S - S % _ceil(S, SPLIT))
    if kv_lengths is not None:
        lengths = torch.as_tensor(kv_lengths).long().reshape(-1, 1, 1, 1)
        if bug == "zero_length_unset":
            lengths = torch.where(lengths > 0, lengths, S)
        inside = j < lengths
        if bug == "lengths_on_diagonal_only":
            inside = inside | ((j // TILE < pos // TILE) & (j // TILE < _ceil(lengths, TILE)))
        seen = seen & inside
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        qi, ki = (torch.atleast_2d(torch.as_tensor(x)).long() for x in pair)
        if bug == "segments_as_runs" and not isinstance(segment_ids, tuple):
            qi = ki = (ki != ki.roll(1, -1)).cumsum(-1)
        same = qi[:, None, :, None] == ki[:, None, None, :]
        if bug == "segment_tiles_of_first_row" and same.numel():
            live = torch.nn.functional.max_pool2d(same[:1].float(), TILE, ceil_mode=True)[0, 0]
            same = same & (live[i // TILE, j // TILE] > 0)
        seen = seen & same
    if mask is not None:
        mask = _four(torch.as_tensor(mask))
        if bug == "mask_by_key_head" and mask.shape[1] > 1:
            mask = mask[:, ::G].repeat_interleave(G, 1)
        seen = seen & mask

    alibi_term = torch.zeros(1, 1, 1, 1, dtype=work)
    bias = alibi_term if bias is None else _four(torch.as_tensor(bias, dtype=work))
    seen = (seen & (bias != -INF)).expand(B, H, L, S)
    if alibi is not None:
        distance = (pos - j).abs()
        if bug == "alibi_half_positions":
            distance = (pos.to(dtype).to(work) - j.to(dtype).to(work)).abs()
        if bug == "alibi_from_capacity" and kv_lengths is not None:
            distance = (i + S - L - j).abs()
        alibi_term = -torch.as_tensor(alibi, dtype=work).view(1, H, 1, 1) * distance
    if sinks is None:
        sinks = torch.full((H,), -INF)
    sinks = torch.as_tensor(sinks, dtype=work).view(1, H, 1, 1)
    if bug == "sink_in_every_split" and L == 1 and S > SPLIT:
        sinks = sinks + math.log(_ceil(S, SPLIT))

    keep = replay = 1.0
    if dropout:
        seed = int(torch.randint(2**31, ()) if seed is None else seed)
        head = h // G if bug == "dropout_by_key_head" else h
        keep = replay = _keep(dropout, seed, b, head, pos, j).to(work)
        if bug == "dropout_replay_offset":
            replay = _keep(dropout, seed, b, head, i, j).to(work)

    if bug == "v_with_k_strides" and k.shape == v.shape and _dense(k) and _dense(v):
        v = v.as_strided(v.shape, k.stride())
    scale = (_ceil(D, 8) * 8 if bug == "padded_head_scale" else D) ** -0.5
    k, v = (x.to(work).repeat_interleave(G, 1) for x in (k, v))
    q, k, v = (x.expand(B, -1, -1, -1).contiguous() for x in (q.to(work), k, v))
    out, lse = _Core.apply(q, k, v, bias, alibi_term, sinks, seen, keep, replay, scale, bug)
    if bug == "leading_hidden_tile":  # exp(-inf - -inf) poisons the row; the epilogue zeroes it
        out = out.masked_fill(~seen[..., :TILE].any(-1, keepdim=True), 0)
    if bug == "lse_with_dropout_scale" and dropout:
        lse = lse + math.log1p(-dropout)
    return (out.to(dtype), lse) if return_lse else out.to(dtype)


def with_bug(bug):
    def attention(q, k, v, **features):
        return _attend(bug, q, k, v, **features)

    return attention


RIGHT = with_bug(None)
