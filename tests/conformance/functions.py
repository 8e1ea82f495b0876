"""Attention as people write it, right and wrong. `formula` and `online` run on every backend."""

import math

import numpy as np
from array_api_compat import array_namespace


def same(x, *_):
    return x


def causal(i, j):
    return j <= i


def softmax(s, axis=-1):
    xp = array_namespace(s)
    e = xp.exp(s - xp.max(s, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


def hide(s, visible, fill=-math.inf):
    xp = array_namespace(s)
    return xp.where(visible, s, xp.asarray(fill, dtype=s.dtype))


def grouped(x, heads):
    xp = array_namespace(x)
    return xp.take(x, xp.arange(heads) // (heads // x.shape[1]), axis=1)


def formula(
    rule=causal,
    scale=lambda q: q.shape[-1] ** -0.5,
    scores=same,
    weigh=lambda s, visible: softmax(hide(s, visible)),
    weights=same,
    output=same,
    share=grouped,
    top_left=False,
):
    """The dense formula in the inputs' dtype, with any step replaced."""

    def attention(q, k, v):
        xp = array_namespace(q)
        k, v = share(k, q.shape[1]), share(v, q.shape[1])
        queries, keys = q.shape[-2], k.shape[-2]
        i = xp.arange(queries)[:, None] + (0 if top_left else keys - queries)
        s = scores(q @ k.mT * scale(q))
        return output(weights(weigh(s, rule(i, xp.arange(keys)))) @ v)

    return attention


def online(tile=64, rescale="both", keys=same, wide=False, start=-math.inf):
    """Causal attention by an online softmax over tiles of keys."""

    def attention(q, k, v):
        xp, dtype = array_namespace(q), q.dtype
        if wide and dtype != xp.float64:
            q, k, v = (xp.astype(x, xp.float32) for x in (q, k, v))
        top = xp.full_like(q[..., :1], start)
        total, out = xp.zeros_like(top), xp.zeros((*q.shape[:-1], v.shape[-1]), dtype=q.dtype)
        i, j = xp.arange(q.shape[-2])[:, None], xp.arange(k.shape[-2])
        for first in range(0, keys(k.shape[-2]), tile):
            part = slice(first, first + tile)
            s = hide((q * q.shape[-1] ** -0.5) @ k[..., part, :].mT, j[part] <= i)
            new_top = xp.maximum(top, xp.max(s, axis=-1, keepdims=True))
            fade, p = xp.exp(top - new_top), xp.exp(s - new_top)
            total = total * (1 if rescale == "none" else fade) + xp.sum(p, axis=-1, keepdims=True)
            out = out * (fade if rescale == "both" else 1) + p @ v[..., part, :]
            top = new_top
        return xp.astype(out / total, dtype)

    return attention


def widened(fn):
    """Compute in at least float32, as kernels do."""

    def attention(q, k, v):
        xp = array_namespace(q)
        wide = xp.float64 if q.dtype == xp.float64 else xp.float32
        return xp.astype(fn(*(xp.astype(x, wide) for x in (q, k, v))), q.dtype)

    return attention


def guarded(q, k, v):
    """Keeps hidden NaN out, by multiplying only the values that a row sees."""
    rows = [
        correct(q[:, :, i, None], k[:, :, : i + 1], v[:, :, : i + 1]) for i in range(q.shape[2])
    ]
    return np.concatenate(rows, axis=2)


correct = formula()


def by_logsumexp(s, visible):
    xp, s = array_namespace(s), hide(s, visible)
    top = xp.max(s, axis=-1, keepdims=True)
    return xp.exp(s - (top + xp.log(xp.sum(xp.exp(s - top), axis=-1, keepdims=True))))


def lowest(s):
    return float(array_namespace(s).finfo(s.dtype).min)


CORRECT = {
    "formula": correct,
    "top-left": formula(top_left=True),
    "widened": widened(correct),
    "logsumexp": formula(weigh=by_logsumexp),
    "lowest fill": formula(weigh=lambda s, visible: softmax(hide(s, visible, lowest(s)))),
    "added fill": formula(weigh=lambda s, visible: softmax(s + hide(0 * s, visible, lowest(s)))),
    "split scale": lambda q, k, v: formula(scale=lambda q: 1)(
        q * q.shape[-1] ** -0.25, k * q.shape[-1] ** -0.25, v
    ),
    "online": online(),
    "online, small tiles": online(tile=16),
    "online, widened": online(tile=128, wide=True),
}


def times(factor, *index, when=lambda x: True):
    """A step that scales one part of its array, where the array has that part."""

    def step(x):
        gain = np.ones(x.shape, dtype=np.float32)
        inside = all(not isinstance(i, int) or i < n for i, n in zip(index, x.shape, strict=False))
        if inside and when(x):
            gain[index] = factor
        xp = array_namespace(x)
        return x * xp.astype(xp.asarray(gain), x.dtype)

    return step


def in_one_head(i, j):
    return (j <= i) | ((j == i + 1) & (np.arange(3) == 2)[:, None, None])


def renormalised(s, visible):
    w = softmax(s) * visible
    return w / w.sum(-1, keepdims=True)


def with_terms(terms, extra=0):
    def weigh(s, visible):
        e = terms(s, visible)
        return e / (e.sum(-1, keepdims=True) + extra)

    return weigh


def shifted(s, visible):
    s = hide(s, visible)
    return np.exp(s - s.max(-1, keepdims=True))


def writes(q, k, v):
    q *= q.shape[-1] ** -0.5
    return formula(scale=lambda q: 1)(q, k, v)


def as_if_contiguous(x):
    return np.ravel(x, order="K").reshape(x.shape)


def dropout(w, rng=np.random.default_rng(0)):  # noqa: B008
    return w * (rng.random(w.shape) > 0.1) / 0.9


def cycled(x, heads):
    return np.tile(x, (1, heads // x.shape[1], 1, 1))


def top_k(s, visible):
    s = hide(s, visible)
    return softmax(hide(s, s >= np.sort(s, axis=-1)[..., -min(200, s.shape[-1]), None]))


def filled(fill):
    return formula(weigh=lambda s, visible: softmax(hide(s, visible, fill)))


def stale_scale(q, cache={}):  # noqa: B006
    return cache.setdefault("scale", q.shape[-1] ** -0.5)


ALL = slice(None)

# name: (function, cause, a part of the message)
LISTED = {
    "no mask": (formula(lambda i, j: (i + j) == (i + j)), "no-mask", "query 0 sees key 1"),
    "one ahead": (formula(lambda i, j: j <= i + 1), "mask-one-ahead", "query 0 sees key 1"),
    "no diagonal": (formula(lambda i, j: j < i), "no-diagonal", "diagonal"),
    "transposed": (formula(lambda i, j: j >= i), "mask-transposed", "transposed"),
    "inverted": (formula(lambda i, j: j > i), "mask-inverted", "inverted"),
    "blocks of 4": (formula(lambda i, j: j // 4 <= i // 4), "block-causal", "block of 4"),
    "blocks of 64": (formula(lambda i, j: j // 64 <= i // 64), "block-causal", "block of 64"),
    "blocks of 512": (formula(lambda i, j: j // 512 <= i // 512), "block-causal", "of 512"),
    "mask added": (formula(weigh=lambda s, m: softmax(s + m)), "mask-added", "0/1 mask is added"),
    "mask multiplied": (formula(weigh=lambda s, m: softmax(s * m)), "mask-multiplied", "0/1"),
    "mask after softmax": (
        formula(weigh=lambda s, m: softmax(s) * m),
        "mask-after-softmax",
        "query 0 sum to 0.083",
    ),
    "softmax over queries": (
        formula(weigh=lambda s, m: softmax(hide(s, m), axis=-2)),
        "softmax-over-queries",
        "over queries",
    ),
    "+1": (formula(weigh=with_terms(shifted, 1)), "softmax-plus-one", "sum to 0.5"),
    "renormalised": (formula(weigh=renormalised), "renormalised", "with k from position"),
    "maximum sees the future": (
        formula(weigh=with_terms(lambda s, m: np.exp(s - s.max(-1, keepdims=True)) * m)),
        "max-includes-hidden",
        "row maximum",
    ),
    "no scale": (formula(scale=lambda q: 1), "no-scale", "scale is 1 "),
    "scaled twice": (
        formula(scale=lambda q: 1 / q.shape[-1]),
        "scaled-twice",
        "scale is 0.0156 = 1/D, expected 0.125 = 1/sqrt(D)",
    ),
    "model width": (
        formula(scale=lambda q: (q.shape[1] * q.shape[-1]) ** -0.5),
        "scale-model-width",
        "1/sqrt(H*D)",
    ),
    "length": (formula(scale=lambda q: q.shape[-2] ** -0.5), "scale-length", "1/sqrt(T)"),
    "hard-coded": (formula(scale=lambda q: 1 / 8), "scale-hard-coded", "0.125 = 1/sqrt(64)"),
    "fill -1e4": (filled(-1e4), "finite-fill", "about -10000"),
    "no maximum": (
        formula(weigh=with_terms(lambda s, m: np.exp(hide(s, m)))),
        "no-max-subtraction",
        "overflows",
    ),
    "no rescaling": (online(rescale="none"), "no-rescaling", "does not rescale"),
    "no rescaling, tiles of 16": (online(16, rescale="none"), "no-rescaling", "does not rescale"),
    "no rescaling, tiles of 1024": (online(1024, rescale="none"), "no-rescaling", "rescale"),
    "only the sum is rescaled": (online(4, rescale="sum"), "no-rescaling", "does not rescale"),
    "dropped tile": (online(keys=lambda n: n - n % 64), "dropped-tile", "partial tile"),
    "dropped tile of many": (
        online(128, keys=lambda n: n - n % 128 or n),
        "dropped-tile",
        "never seen",
    ),
    "window of 8": (formula(lambda i, j: (j <= i) & (j > i - 8)), "window", "(7, 0)"),
    "window of 1024": (formula(lambda i, j: (j <= i) & (j > i - 1024)), "window", "(1023, 0)"),
    "16-bit scores": (
        formula(scores=lambda s: s.astype(np.float16).astype(s.dtype)),
        "16-bit-scores",
        "16 bits",
    ),
    "softcap": (formula(scores=lambda s: 50 * np.tanh(s / 50)), "softcap", "softcap of about 50"),
    "cycled": (formula(share=cycled), "heads-cycled", "[0, 1, 0, 1, 0, 1]"),
    "heads mixed": (
        formula(output=lambda x: x.swapaxes(1, 2).reshape(x.shape)),
        "heads-mixed",
        "changes with head",
    ),
    "batch mixed": (lambda q, k, v: correct(q, k, v[::-1]), "batch-mixed", "batch item 0 of v"),
    "dropout": (formula(weights=dropout), "not-repeatable", "dropout"),
    "writes": (writes, "writes-input", "q is changed"),
    "strides": (lambda q, k, v: correct(q, as_if_contiguous(k), v), "strides", "transposed"),
}

UNLISTED = {
    "one cell": (
        formula(lambda i, j: (j <= i) | ((i == 5) & (j == 6))),
        "mask",
        "query 5 sees key 6",
    ),
    "one far cell": (
        formula(lambda i, j: (j <= i) & ~((i == 900) & (j == 333))),
        "mask",
        "query 900 does not see key 333",
    ),
    "one tile edge": (
        formula(lambda i, j: (j <= i) | ((j == i + 1) & (j % 512 == 0))),
        "mask",
        "query 511 sees key 512",
    ),
    "one skipped tile": (
        formula(lambda i, j: (j <= i) & ~((i // 128 == 6) & (j // 128 == 2))),
        "mask",
        "query 768 does not see key",
    ),
    "one head sees ahead": (formula(in_one_head), "mask-one-ahead", "only at head 2"),
    "two ahead": (formula(lambda i, j: j <= i + 2), "mask-ahead", "2 keys ahead"),
    "whole tiles only": (
        formula(lambda i, j: (j <= i) & ((j < len(j) - 1) | (len(j) % 128 > 0))),
        "dropped-tile",
        "query 255 does not see key 255",
    ),
    "zero scores are masked": (
        formula(weigh=lambda s, m: softmax(hide(s, s * m != 0))),
        "zero-scores-masked",
        "exactly 0",
    ),
    "softcap after the mask": (
        formula(weigh=lambda s, m: softmax(5 * np.tanh(hide(s, m) / 5))),
        "mask-finite",
        "hidden keys score -5",
    ),
    "one row, 2%": (formula(output=times(1.02, ALL, ALL, 200)), "row-sums", "query 200"),
    "one column, 5%": (formula(output=times(0.95, ALL, ALL, ALL, 33)), "row-sums", "column 33"),
    "ninth head": (formula(output=times(1.05, ALL, 8)), "row-sums", "head 8"),
    "fifth item": (formula(scores=times(1.05, 4)), "scale", "batch item 4"),
    "scale of one head": (formula(scores=times(1.03, ALL, 1)), "scale", "only at head 1"),
    "scale of one row": (formula(scores=times(1.03, ALL, ALL, 1000)), "scale", "query 1000"),
    "scale of long, later items": (
        formula(scores=times(1.03, 1, when=lambda s: s.shape[-1] > 1024)),
        "scale",
        "batch item 1",
    ),
    "scale 0.1% off": (formula(scale=lambda q: 1.001 * q.shape[-1] ** -0.5), "scale", "0.12512"),
    "scale of padded D": (
        formula(scale=lambda q: (2 ** math.ceil(math.log2(q.shape[-1]))) ** -0.5),
        "scale-hard-coded",
        "expected 0.224",
    ),
    "scale of the first call": (formula(scale=stale_scale), "scale-hard-coded", "0.125"),
    "one score": (formula(scores=times(1.05, 0, 1, 150, 64)), "scale", "query 150"),
    "tail of D": (
        lambda q, k, v: correct(times(0, ALL, ALL, ALL, slice(128, None))(q), k, v),
        "accuracy",
        "is off",
    ),
    "slight position bias": (
        formula(scores=lambda s: s + np.arange(s.shape[-1], dtype=s.dtype) / 1000),
        "unequal-weights",
        "position bias",
    ),
    "epsilon in the sum": (formula(weigh=with_terms(shifted, 1e-4)), "row-sums", "0.9999"),
    "no normalisation": (formula(weigh=shifted), "no-normalisation", "not divided"),
    "faint leak": (formula(weights=lambda w: w + 1e-12), "mask-finite", "weight 1e-12"),
    "leak of values": (
        lambda q, k, v: correct(q, k, v - v.mean(2, keepdims=True)) + v.mean(2, keepdims=True),
        "leak",
        "by rounding",
    ),
    "leak through a norm of q": (
        lambda q, k, v: correct(q * (1 + 1e-6 * q.std(2, keepdims=True)), k, v),
        "leak",
        "with q from position",
    ),
    "top 200 keys": (formula(weigh=top_k), "accuracy", "only at query 200"),
    "small weights dropped": (
        formula(weights=lambda w: w * (w > 1e-4)),
        "accuracy",
        "the output is off",
    ),
    "clamp": (formula(scores=lambda s: np.clip(s, -80, 80)), "clamp", "clamped"),
    "clamp from below": (formula(scores=lambda s: np.maximum(s, -500)), "clamp", "clamped"),
    "clamp of values": (
        lambda q, k, v: correct(q, k, np.clip(v, -100, 100)),
        "accuracy",
        "the output is off",
    ),
    "maximum starts at 0": (online(start=0), "no-max-subtraction", "underflows"),
    "16-bit values": (
        lambda q, k, v: correct(q, k, v.astype(np.float16).astype(v.dtype)),
        "accuracy",
        "the output is off",
    ),
    "q and k swapped": (lambda q, k, v: correct(k, q, v), "scale", "scores are wrong in places"),
    "only v is cycled": (
        lambda q, k, v: correct(q, k, cycled(v, q.shape[1])),
        "heads-cycled",
        "of v",
    ),
    "decoding misses itself": (
        formula(lambda i, j: (j < i) if len(i) == 1 < len(j) else (j <= i)),
        "no-diagonal",
        "does not see key 11",
    ),
    "squeezed": (formula(output=np.squeeze), "output-shape", "length 1"),
    "wrong layout": (
        lambda *qkv: correct(*(x.swapaxes(1, 2) for x in qkv)).swapaxes(1, 2),
        "layout",
        "'bshd'",
    ),
}
