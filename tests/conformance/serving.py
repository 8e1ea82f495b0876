"""Packed and paged attention as loops over sequences, with a hook at each step. NumPy only.

`packed()` and `paged()` are right, and each argument replaces one step.
"""

from itertools import pairwise

import numpy as np


def sequence(q, k, v, window=None, offset=None):
    """Causal attention of `(L, H, D)` queries, which are the newest of `(S, Hkv, D)` keys."""
    wide = np.promote_types(q.dtype, np.float32)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    q, k, v = (x.astype(wide).swapaxes(0, 1) for x in (q, k, v))
    i, j = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    ahead = j - i - (len(j) - len(i) if offset is None else offset)
    visible = (ahead <= 0) & (window is None or ahead >= -window)
    s = np.where(visible, q @ k.mT * q.shape[-1] ** -0.5, -np.inf)
    row_max = s.max(-1, keepdims=True, initial=-np.inf)
    terms = np.exp(s - np.where(row_max == -np.inf, 0, row_max))
    row_sum = terms.sum(-1, keepdims=True)
    return (terms / np.where(row_sum == 0, 1, row_sum) @ v).swapaxes(0, 1)


def packed(attend=sequence, stops=lambda queries, keys: False, key_bounds=lambda q, k: k):
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k):
        out = np.zeros((*q.shape[:2], v.shape[2]), q.dtype)
        bounds = pairwise(cu_seqlens_q), pairwise(key_bounds(cu_seqlens_q, cu_seqlens_k))
        for (start, stop), (first, last) in zip(*bounds, strict=True):
            if stops(stop - start, last - first):
                break
            out[start:stop] = attend(q[start:stop], k[first:last], v[first:last])
        return out

    return attention


def gather(pages, row, tokens):
    return pages[row[tokens // pages.shape[1]], tokens % pages.shape[1]]


def paged(attend=sequence, gather=gather, table=lambda table, lengths: table, window=None):
    def attention(q, k_pages, v_pages, block_table, kv_lengths, cu_seqlens_q):
        out = np.zeros((*q.shape[:2], v_pages.shape[3]), q.dtype)
        rows = table(block_table, kv_lengths)
        for (start, stop), row, length in zip(
            pairwise(cu_seqlens_q), rows, kv_lengths, strict=True
        ):
            oldest = 0 if window is None else max(length - (stop - start) - window, 0)
            k, v = (gather(x, row, np.arange(oldest, length)) for x in (k_pages, v_pages))
            out[start:stop] = attend(q[start:stop], k, v)
        return out

    return attention
