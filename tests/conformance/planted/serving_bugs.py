"""Four small kernels, and fifteen bugs that a model wrote without sight of the checker's probes.

Every kernel is causal, with the queries as the newest tokens, grouped heads and the default scale.
The keyword `bug` switches on one fault. Each fault is a branch that names it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

BLOCK_M = 32  # queries in a tile
BLOCK_N = 64  # keys in a tile
MIN_CASCADE = 64  # a shared prefix of this many tokens is read once for the whole batch
SPLIT_KEYS = 256  # one split for each so many keys
MAX_SPLITS = 8

# Shared pieces. Arrays are (..., heads, length, D) here.


def _cdiv(a, b):
    return -(-a // b)


def _wide(x):
    """x in the precision of the scores."""
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32, copy=False)


def _for_heads(x, heads):
    return np.repeat(_wide(x), heads // x.shape[-3], axis=-3)


def _in_memory_order(x):
    """What a kernel reads if it takes a transposed view for a contiguous array."""
    return x.ravel(order="K").reshape(x.shape)


def _product(weights, x, seen):
    """weights @ x over the seen pairs only, so that a hidden NaN stays hidden."""
    if np.isfinite(x).all():
        return weights @ x
    return np.where(seen[..., None], weights[..., None] * x[..., None, :, :], 0).sum(-2)


@np.errstate(all="ignore")
def _attend(q, positions, load, start, stop, dv, bug=None):
    """(out, lse) of a tile of queries over keys [start, stop), by online softmax."""
    q = _wide(q) * q.shape[-1] ** -0.5
    top = np.full(q.shape[:-1], -np.inf, q.dtype)
    total = np.zeros_like(top)
    acc = np.zeros((*top.shape, dv), q.dtype)
    hidden = np.finfo(q.dtype).min if bug == "finite_mask" else -np.inf
    for lo in range(start, stop, BLOCK_N):
        k, v = (_for_heads(x, q.shape[-3]) for x in load(lo, min(lo + BLOCK_N, stop)))
        keys = lo + np.arange(k.shape[-2])
        seen = (keys <= positions[:, None]) & (keys < stop)
        scores = np.where(seen, q @ k.swapaxes(-1, -2), hidden)
        new_top = np.maximum(top, scores.max(-1))
        shift = np.where(new_top == -np.inf, 0, new_top)
        p, decay = np.exp(scores - shift[..., None]), np.exp(top - shift)
        if bug == "unmasked_page_tail":
            seen = seen | (keys >= stop)  # their weights are zero, but their values are multiplied
        acc = acc * decay[..., None] + _product(p, v, seen)
        total = total * decay + p.sum(-1)
        top = new_top
    return acc / np.where(total == 0, 1, total)[..., None], top + np.log(total)


@np.errstate(all="ignore")
def _merge(parts, bug=None):
    outs, lses = (np.stack(x) for x in zip(*parts, strict=True))
    top = lses.max(0, initial=0 if bug == "merge_max_from_zero" else -np.inf)
    weights = np.exp(lses - np.where(top == -np.inf, 0, top))
    total = weights.sum(0)
    return (weights[..., None] * outs).sum(0) / np.where(total == 0, 1, total)[..., None]


def _query_tiles(n_q, n_k):
    """Each tile's rows, their positions, and how many keys the last of them sees."""
    for lo in range(0, n_q, BLOCK_M):
        hi = min(lo + BLOCK_M, n_q)
        yield slice(lo, hi), np.arange(lo, hi) + n_k - n_q, max(hi + n_k - n_q, 0)


def _load_dense(k, v, lo, hi):
    return k[..., lo:hi, :], v[..., lo:hi, :]


# Paged storage


def _load_pages(k_pages, v_pages, table, length, bug, lo, hi):
    size = k_pages.shape[1]
    if bug == "unmasked_page_tail" and hi == length:
        hi = min(lo + BLOCK_N, _cdiv(hi, size) * size)
    tokens = np.arange(lo, hi)
    pages = table[tokens // size]
    if bug == "one_page_per_tile" and size >= BLOCK_N:
        pages = np.full_like(pages, pages[0])
    if bug == "page_id_16_bits":
        pages = pages.astype(np.uint16)
    return (x[pages, tokens % size].swapaxes(0, 1) for x in (k_pages, v_pages))


def _shared_prefix(table, lengths, q_lengths, size, bug):
    """How many tokens, in whole pages, every query of the batch sees in the same pages."""
    if len(lengths) < 2:
        return 0
    limit = lengths if bug == "cascade_covers_queries" else lengths - q_lengths
    same = (table == table[0]).all(0)[: max(int(limit.min()), 0) // size]
    tokens = int(np.cumprod(same).sum()) * size
    return tokens if tokens >= MIN_CASCADE else 0


def paged(q, k_pages, v_pages, block_table, kv_lengths, cu_seqlens_q=None, *, bug=None):
    """Paged prefill and decoding, with a cascade pass for a prefix that all sequences share."""
    table, lengths = np.asarray(block_table), np.asarray(kv_lengths, np.int64)
    cu = np.arange(len(q) + 1) if cu_seqlens_q is None else np.asarray(cu_seqlens_q, np.int64)
    if bug == "pool_strides_assumed":
        k_pages, v_pages = _in_memory_order(k_pages), _in_memory_order(v_pages)
    dv = v_pages.shape[-1]
    out = np.zeros((*q.shape[:2], dv), q.dtype)
    prefix = _shared_prefix(table, lengths, np.diff(cu), k_pages.shape[1], bug)
    if prefix:  # all queries at once, with no causal mask
        load = partial(_load_pages, k_pages, v_pages, table[0], int(lengths[0]), bug)
        shared = _attend(q.swapaxes(0, 1), np.full(len(q), prefix), load, 0, prefix, dv, bug)
    for b, length in enumerate(lengths.tolist()):
        load = partial(_load_pages, k_pages, v_pages, table[b], length, bug)
        for tile, positions, stop in _query_tiles(int(cu[b + 1] - cu[b]), length):
            rows = slice(cu[b] + tile.start, cu[b] + tile.stop)
            result, lse = _attend(q[rows].swapaxes(0, 1), positions, load, prefix, stop, dv, bug)
            if prefix:
                result = _merge([[x[:, rows] for x in shared], (result, lse)])
            out[rows] = result.swapaxes(0, 1)
    return out


# Packed storage


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, *, bug=None):
    """Sequences of different lengths, end to end."""
    cu_q, cu_k = np.asarray(cu_seqlens_q).tolist(), np.asarray(cu_seqlens_k).tolist()
    if bug == "decode_guessed_from_total" and cu_q[-1] == len(cu_q) - 1:
        cu_q = list(range(len(cu_q)))
    if bug == "self_attention_guessed_from_total" and cu_q[-1] == cu_k[-1]:
        cu_k = cu_q
    dv = v.shape[-1]
    out = np.zeros((*q.shape[:2], dv), q.dtype)
    for b in range(len(cu_q) - 1):
        n_q, n_k = cu_q[b + 1] - cu_q[b], cu_k[b + 1] - cu_k[b]
        load = partial(_load_dense, *(x[cu_k[b] : cu_k[b + 1]].swapaxes(0, 1) for x in (k, v)))
        for tile, positions, stop in _query_tiles(n_q, n_k):
            if bug == "key_tiles_rounded_apart" and n_k > n_q:
                stop = min(stop, (_cdiv(tile.stop, BLOCK_N) + (n_k - n_q) // BLOCK_N) * BLOCK_N)
            rows = slice(cu_q[b] + tile.start, cu_q[b] + tile.stop)
            result, _ = _attend(q[rows].swapaxes(0, 1), positions, load, 0, stop, dv, bug)
            out[rows] = result.swapaxes(0, 1)
    return out


# Split keys


def split(q, k, v, *, bug=None):
    """Flash-decoding: each split of the keys gives (out, lse), and a second pass merges them."""
    n_q, n_k, dv = q.shape[-2], k.shape[-2], v.shape[-1]
    splits = min(max(_cdiv(n_k, SPLIT_KEYS), 1), MAX_SPLITS)
    share = n_k // splits if bug == "split_share_floored" else _cdiv(n_k, splits)
    share = _cdiv(share, BLOCK_N) * BLOCK_N
    load = partial(_load_dense, k, v)
    out = np.zeros((*q.shape[:-1], dv), q.dtype)
    for rows, positions, stop in _query_tiles(n_q, n_k):
        parts = []
        for i in range(splits):
            lo, hi = i * share, min((i + 1) * share, stop)
            result, lse = _attend(q[..., rows, :], positions, load, lo, hi, dv)
            if bug == "idle_split_keeps_zero_lse" and lo >= n_k:
                lse = np.zeros_like(lse)  # it returns early, and the workspace holds zeros
            parts.append((result, lse))
        out[..., rows, :] = _merge(parts, bug) if splits > 1 else parts[0][0]
    return out


# A hand-written backward pass


def _forward(q, k, v):
    out = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    lse = np.zeros(q.shape[:-1], q.dtype)
    load = partial(_load_dense, k, v)
    for rows, positions, stop in _query_tiles(q.shape[-2], k.shape[-2]):
        result = _attend(q[..., rows, :], positions, load, 0, stop, v.shape[-1])
        out[..., rows, :], lse[..., rows] = result
    return out, lse


@np.errstate(all="ignore")
def _backward(q, k, v, out, lse, dout, bug):
    """For each tile of keys, walk the query tiles that see it, and recompute the weights."""
    heads, kv_heads, n_q, n_k = q.shape[-3], k.shape[-3], q.shape[-2], k.shape[-2]
    offset, scale = n_k - n_q, q.shape[-1] ** -0.5
    if bug == "dout_strides_assumed":
        dout = _in_memory_order(dout)
    k, v = _for_heads(k, heads), _for_heads(v, heads)
    dq, dk, dv = (np.zeros(x.shape, x.dtype) for x in (q, k, v))
    delta = (out * dout).sum(-1, keepdims=True)
    for lo in range(0, n_k, BLOCK_N):
        cols = np.s_[..., lo : lo + BLOCK_N, :]
        first = (lo - offset) // BLOCK_M
        if bug == "first_query_tile_late":
            first = lo // BLOCK_M - int(offset / BLOCK_M)
        for row in range(max(first, 0) * BLOCK_M, n_q, BLOCK_M):
            rows = np.s_[..., row : row + BLOCK_M, :]
            positions = np.arange(row, min(row + BLOCK_M, n_q)) + offset
            seen = np.arange(lo, min(lo + BLOCK_N, n_k)) <= positions[:, None]
            scores = np.where(seen, (q[rows] * scale) @ k[cols].swapaxes(-1, -2), -np.inf)
            p = np.exp(scores - lse[..., None][rows])
            if bug != "blind_row_lse_unguarded":
                p = np.where(seen, p, 0)
            dp = np.where(seen, dout[rows] @ v[cols].swapaxes(-1, -2) - delta[rows], 0)
            ds = p * dp * scale
            dq[rows] += _product(ds, k[cols], seen)
            dk[cols] += _product(ds.swapaxes(-1, -2), q[rows], seen.T)
            dv[cols] += _product(p.swapaxes(-1, -2), dout[rows], seen.T)
    groups = (*q.shape[:-3], kv_heads, heads // kv_heads)
    return dq, *(x.reshape(*groups, *x.shape[-2:]).sum(-3) for x in (dk, dv))


def _to_numpy(x):
    return x.detach().to(torch.promote_types(x.dtype, torch.float32)).numpy()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, bug):
        out, lse = map(torch.from_numpy, _forward(*map(_to_numpy, (q, k, v))))
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.bug = bug
        return out.to(q.dtype, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dout):
        grads = _backward(*map(_to_numpy, (*ctx.saved_tensors, dout)), ctx.bug)
        return *(torch.from_numpy(x).to(dout.dtype) for x in grads), None


def backward(q, k, v, *, bug=None):
    """Dense attention on tensors. Its bugs leave the output right, and spoil only gradients."""
    return _Attention.apply(q, k, v, bug)


# Witnesses: float32, with four query heads over two key heads, and D = 16.


def _normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


def _offsets(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def paged_input(
    q_lengths, kv_lengths, size=16, *, unused=0.0, shared=0, first_page=0, head_major=False
):
    """Shuffled pages from `first_page` on. Every sequence starts with the same `shared` pages."""
    width = _cdiv(max(kv_lengths), size)
    count = len(kv_lengths) * width
    pool = (first_page + count, size, 2, 16)
    q, k, v = _normal((sum(q_lengths), 4, 16), pool, pool)
    table = first_page + np.random.default_rng(1).permutation(count).astype(np.int32)
    table = table.reshape(len(kv_lengths), width)
    table[:, :shared] = table[0, :shared]
    used = np.zeros(pool[:2], bool)
    for pages, length in zip(table, kv_lengths, strict=True):
        tokens = np.arange(length)
        used[pages[tokens // size], tokens % size] = True
    k[~used] = v[~used] = unused
    if head_major:
        k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (k, v))
    return q, k, v, table, np.array(kv_lengths, np.int32), _offsets(q_lengths)


def packed_input(q_lengths, k_lengths):
    keys = (sum(k_lengths), 2, 16)
    q, k, v = _normal((sum(q_lengths), 4, 16), keys, keys)
    return q, k, v, _offsets(q_lengths), _offsets(k_lengths)


def dense_input(n_q, n_k, *, score_shift=0.0):
    """`score_shift` is added to every score, which leaves the softmax as it is."""
    q, k, v = _normal((2, 4, n_q, 16), (2, 2, n_k, 16), (2, 2, n_k, 16))
    if score_shift:
        q[..., 0], k[..., 0] = 16, score_shift / 4
    return q, k, v


def backward_input(n_q, n_k, *, transposed=False):
    """(q, k, v, dout). A model that transposes the output to join its heads sends such a dout."""
    q, k, v = (torch.from_numpy(x).requires_grad_() for x in dense_input(n_q, n_k))
    dout = torch.randn(2, n_q, 4, 16, generator=torch.Generator().manual_seed(0)).transpose(1, 2)
    return q, k, v, dout if transposed else dout.contiguous()


class Kernel(NamedTuple):
    function: Callable
    storage: str
    backend: str


class Bug(NamedTuple):
    function: Callable
    twin: str
    description: str
    witness: Callable[[], tuple]  # the arguments; for "backward", followed by dout


CORRECT = {
    "paged": Kernel(paged, "paged", "numpy"),
    "packed": Kernel(packed, "packed", "numpy"),
    "split": Kernel(split, "dense", "numpy"),
    "backward": Kernel(backward, "dense", "torch"),
}

_FAULTS = {
    "paged": {
        "unmasked_page_tail": (
            "The last page's unused values are multiplied by zero weights, so NaN there leaks.",
            lambda: paged_input([1, 1], [37, 20], unused=np.nan),
        ),
        "one_page_per_tile": (
            "With large pages the table is read once for a tile, though a tile may straddle two.",
            lambda: paged_input([1, 3], [200, 90], size=80),
        ),
        "page_id_16_bits": (
            "Page numbers are cut to 16 bits, so a pool of over 65,536 pages wraps round.",
            lambda: paged_input([1, 1], [40, 25], size=1, first_page=2**16),
        ),
        "cascade_covers_queries": (
            "The unmasked pass over a shared prefix also takes shared pages that hold queries.",
            lambda: paged_input([40, 10], [100, 106], shared=6),
        ),
        "pool_strides_assumed": (
            "The pool is addressed as if token-major, so a head-major view is misread.",
            lambda: paged_input([1, 5], [37, 20], head_major=True),
        ),
    },
    "packed": {
        "decode_guessed_from_total": (
            "As many queries as sequences is taken to mean one query for each.",
            lambda: packed_input([2, 0, 1], [30, 12, 9]),
        ),
        "self_attention_guessed_from_total": (
            "Equal totals of queries and keys are taken to mean equal boundaries.",
            lambda: packed_input([10, 30], [25, 15]),
        ),
        "key_tiles_rounded_apart": (
            "The prefix and the chunk are rounded to tiles apart, so the last tile can be lost.",
            lambda: packed_input([40, 8], [90, 8]),
        ),
        "finite_mask": (
            "Hidden scores are finite, so a row that sees no key averages its tile's values.",
            lambda: packed_input([12, 8], [7, 8]),
        ),
    },
    "split": {
        "split_share_floored": (
            "A split's share is floored before it is rounded up to tiles, losing the newest keys.",
            lambda: dense_input(1, 577),
        ),
        "idle_split_keeps_zero_lse": (
            "A split that starts past the last key leaves lse at 0, and so dilutes the merge.",
            lambda: dense_input(1, 2100, score_shift=-8),
        ),
        "merge_max_from_zero": (
            "The merge's maximum starts at 0, so rows of very negative scores underflow to zeros.",
            lambda: dense_input(1, 600, score_shift=-120),
        ),
    },
    "backward": {
        "dout_strides_assumed": (
            "The output's gradient is read as if contiguous, so a transposed one is misread.",
            lambda: backward_input(48, 48, transposed=True),
        ),
        "first_query_tile_late": (
            "The causal offset is cut to whole tiles, so keys miss the first rows that see them.",
            lambda: backward_input(70, 90),
        ),
        "blind_row_lse_unguarded": (
            "A row that sees no key recomputes exp(-inf + inf), which puts NaN in the gradients.",
            lambda: backward_input(20, 13),
        ),
    },
}

BUGS = {
    name: Bug(partial(CORRECT[twin].function, bug=name), twin, description, witness)
    for twin, faults in _FAULTS.items()
    for name, (description, witness) in faults.items()
}
