"""Bugs that need a form of call: a chunk, one query, shared heads, a view."""

import numpy as np
from conformance.functions import (
    ALL,
    as_if_contiguous,
    correct,
    formula,
    softmax,
    times,
)
from conformance.planted.base import Bug, chunk, only, shares_heads, single


def split_keys(size, combine):
    """Flash decoding: attend to each run of keys, then weigh the runs by `combine(lse)`."""

    def attention(q, k, v):
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        outs, lses = [], []
        for start in range(0, k.shape[2], size):
            s = q @ k[:, :, start : start + size].mT * q.shape[-1] ** -0.5
            row_max = s.max(-1, keepdims=True)
            lses.append(row_max + np.log(np.exp(s - row_max).sum(-1, keepdims=True)))
            outs.append(softmax(s) @ v[:, :, start : start + size])
        return (combine(np.stack(lses)) * np.stack(outs)).sum(0)

    return only(lambda q, k, v: single(q, k, v) and k.shape[2] > size, attention)


def keeps_its_buffer(q, k, v, buffers={}):  # noqa: B006
    out = correct(q, k, v)
    buffer = buffers.setdefault((out.shape, out.dtype), out)
    buffer[...] = out
    return buffer


def rolled_heads(q, k, v):
    return correct(q, np.roll(k, 1, axis=1), np.roll(v, 1, axis=1))


def whole_blocks(q, k, v):
    return correct(q, k[:, :, :-64], v[:, :, :-64])


SINGLE, CHUNK = {"queries": 1}, {"queries": 5}
FORMS = {
    "a single query sees only key 0": Bug(
        only(single, formula(top_left=True)), "alignment", "a single query (L = 1)", SINGLE
    ),
    "chunks see every key": Bug(
        only(chunk, formula(lambda i, j: i + j >= 0)), "alignment", "chunk of queries", CHUNK
    ),
    "chunks stand at S, not S - L": Bug(
        only(chunk, formula(lambda i, j: j <= i + len(i))), "alignment", "wrong offset", CHUNK
    ),
    "chunks see one key ahead": Bug(
        only(chunk, formula(lambda i, j: j <= i + 1)), "mask-one-ahead", "L < S", CHUNK
    ),
    "long chunks restart each tile": Bug(
        only(chunk, formula(lambda i, j: j <= i[0] + (i - i[0]) % 64)),
        "mask",
        "query 64 does not see key",
        {"queries": 70, "keys": 100},
    ),
    "grouped heads at L = 1": Bug(
        only(lambda *x: single(*x) and shares_heads(*x), rolled_heads),
        "heads-mixed",
        "a single query (L = 1) and grouped heads",
        SINGLE | {"kv_heads": 2},
    ),
    "one key head": Bug(
        only(
            lambda q, k, v: k.shape[1] == 1 < q.shape[1], lambda q, k, v: correct(q[:, ::-1], k, v)
        ),
        "heads-mixed",
        "one key head",
        {"kv_heads": 1},
    ),
    "decoding forgets keys before the last 512": Bug(
        only(single, formula(lambda i, j: j > i - 512)), "mask", "L = 1", SINGLE | {"keys": 600}
    ),
    "decoding stops at 4096 keys": Bug(
        only(single, formula(lambda i, j: j < 4096 + 0 * i)),
        "dropped-tile",
        "from 4096 on",
        SINGLE | {"keys": 4100},
    ),
    "decoding drops a full last block": Bug(
        only(lambda *x: single(*x) and x[1].shape[2] % 128 == 0, whole_blocks),
        "dropped-tile",
        "L = 1",
        SINGLE | {"keys": 128},
    ),
    "split keys are averaged": Bug(
        split_keys(512, lambda lse: 1 / len(lse)), "accuracy", "L = 1", SINGLE | {"keys": 600}
    ),
    "split keys are joined without a maximum": Bug(
        split_keys(256, lambda lse: np.exp(lse) / np.exp(lse).sum(0)),
        "no-max-subtraction",
        "L = 1",
        SINGLE | {"keys": 300, "gain": 100},
    ),
    "only the last split is masked": Bug(
        only(chunk, formula(lambda i, j: (j <= i) | (j < (len(j) - 1) // 512 * 512))),
        "mask",
        "L < S",
        {"queries": 5, "keys": 514},
    ),
    "the scale uses Dv": Bug(
        lambda q, k, v: formula(scale=lambda q: v.shape[-1] ** -0.5)(q, k, v),
        "scale",
        "1/sqrt(Dv)",
        {"value_dim": 8},
    ),
    "values wider than D are cut": Bug(
        lambda q, k, v: times(0, ALL, ALL, ALL, slice(q.shape[-1], None))(correct(q, k, v)),
        "row-sums",
        "Dv > D",
        {"value_dim": 32},
    ),
    "grouped heads at D = 128": Bug(
        only(lambda *x: shares_heads(*x) and x[0].shape[3] == 128, rolled_heads),
        "heads-mixed",
        "D = 128 and grouped heads",
        {"kv_heads": 2, "head_dim": 128},
    ),
    "decoding reads a view as contiguous": Bug(
        only(single, lambda q, k, v: correct(q, k, as_if_contiguous(v))),
        "strides",
        "L = 1",
        SINGLE | {"views": True},
    ),
    "the output buffer is reused": Bug(keeps_its_buffer, "reuses-output", "overwrites"),
}
