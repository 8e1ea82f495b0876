"""The planted bugs: each with what it declares, its cause, and a call on which it is wrong.

`functions.py` has those that show on plain square calls. These need a form, a backward pass or a
feature. `python benchmarks/planted_bugs.py bugs` counts how many the checker catches.
"""

from dataclasses import dataclass, field

import numpy as np
from array_api_compat import array_namespace
from conformance.functions import (
    ALL,
    LISTED,
    UNLISTED,
    as_if_contiguous,
    correct,
    formula,
    hide,
    softmax,
    times,
)
from conformance.with_features import draw, featured


@dataclass(frozen=True)
class Bug:
    fn: object
    cause: str | None
    evidence: str  # A part of the message
    # The call that shows it, as the arguments of `witness.differs`.
    witness: dict = field(default_factory=dict)
    backend: str = "numpy"
    declared: dict = field(default_factory=dict)  # Keywords of `check`
    dtype: str = "float32"


def only(when, wrong):
    """Right, except on the calls for which `when(q, k, v)` holds."""
    return lambda q, k, v: (wrong if when(q, k, v) else correct)(q, k, v)


def single(q, k, v):
    return q.shape[2] == 1 < k.shape[2]


def chunk(q, k, v):
    return 1 < q.shape[2] < k.shape[2]


def shares_heads(q, k, v):
    return k.shape[1] < q.shape[1]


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
        None,
        "L < S",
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
        only(single, formula(lambda i, j: j > i - 512)), None, "L = 1", SINGLE | {"keys": 600}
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
        split_keys(512, lambda lse: 1 / len(lse)), None, "L = 1", SINGLE | {"keys": 600}
    ),
    "split keys are joined without a maximum": Bug(
        split_keys(256, lambda lse: np.exp(lse) / np.exp(lse).sum(0)),
        "no-max-subtraction",
        "L = 1",
        SINGLE | {"keys": 300, "gain": 100},
    ),
    "the scale uses Dv": Bug(
        lambda q, k, v: formula(scale=lambda q: v.shape[-1] ** -0.5)(q, k, v),
        "scale",
        "1/sqrt(Dv)",
        {"value_dim": 8},
    ),
    "values wider than D are cut": Bug(
        lambda q, k, v: times(0, ALL, ALL, ALL, slice(q.shape[-1], None))(correct(q, k, v)),
        None,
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


def backward(step, position, when=lambda q, k, v: True):
    """Right in value. `step` changes the gradient of q, k or v, or with position 3, d_out."""

    def attention(*inputs):
        if not (inputs[0].requires_grad and when(*inputs)):
            return correct(*inputs)
        inputs = [x.view_as(x) for x in inputs]
        out = correct(*inputs)
        [*inputs, out][position].register_hook(step)
        return out.view_as(out)

    return attention


def misspelt(gradient):
    return gradeint  # noqa: F821


def checkpointed(q, k, v):
    """Reentrant checkpointing passes no gradient to a tensor that comes in by closure."""
    from torch.utils.checkpoint import checkpoint

    if not q.requires_grad:
        return correct(q, k, v)
    keys = k.detach()
    return checkpoint(lambda q, v: correct(q, keys, v), q, v, use_reentrant=True)


def saved_in_place(q, k, v):
    def weigh(s, visible):
        weights = hide(s, visible).softmax(-1)
        return weights.mul_(1)

    return formula(weigh=weigh)(q, k, v)


def in_memory_order(d_out):
    return d_out.as_strided(d_out.shape, d_out.new_empty(d_out.shape).stride())


def backward_bug(fn, evidence, cause="gradient", **witness):
    return Bug(fn, cause, evidence, witness | {"backward": True}, "torch")


def gradient_of(other):
    """The value of `correct`, with the gradients of `other`."""
    return lambda *qkv: correct(*qkv).detach() + ((x := other(*qkv)) - x.detach())


BACKWARD = {
    "detached k": backward_bug(lambda q, k, v: correct(q, k.detach(), v), "k is zero everywhere"),
    "detached output": backward_bug(lambda q, k, v: correct(q, k, v).detach(), "detached"),
    "dq without the scale": backward_bug(backward(lambda g: 8 * g, 0), "a common factor of 8"),
    "one head of dv, 2%": backward_bug(backward(times(1.02, ALL, 1), 2), "only at head 1"),
    "one row of a long dk": backward_bug(
        backward(times(1.03, ALL, ALL, 256), 1), "key 256", keys=260
    ),
    "unmasked backward pass": backward_bug(
        gradient_of(LISTED["no mask"][0]), "the backward pass leaks", "gradient-leak"
    ),
    "the backward pass has a NameError": backward_bug(
        backward(misspelt, 0), "NameError", "backward-raises"
    ),
    "the backward pass raises for grouped heads": backward_bug(
        backward(lambda g: g[0], 1, shares_heads), "grouped heads", "backward-raises", kv_heads=2
    ),
    "a saved tensor is written to": backward_bug(saved_in_place, "inplace", "backward-raises"),
    "no dk under reentrant checkpointing": backward_bug(checkpointed, "k is zero everywhere"),
    "dq at D = 128": backward_bug(
        backward(times(0, ALL, ALL, ALL, slice(64, None)), 0, lambda q, k, v: q.shape[3] == 128),
        "with D = 128",
        head_dim=128,
    ),
    "dk with Dv != D": backward_bug(
        backward(lambda g: 1.1 * g, 1, lambda q, k, v: v.shape[3] != q.shape[3]),
        "Dv",
        value_dim=8,
    ),
    "a strided d_out": backward_bug(
        backward(in_memory_order, 3), "Contiguous copies are right", None, views=True
    ),
    "dk is averaged over a group": backward_bug(
        backward(lambda g: g / 2, 1, shares_heads), "a common factor of 0.5", kv_heads=2
    ),
    "the backward pass of chunks is top-left": backward_bug(
        only(chunk, gradient_of(formula(top_left=True))), "L < S", None, queries=5
    ),
    "dv past 4096 keys": backward_bug(
        backward(times(0, ALL, ALL, slice(4096, None)), 2), "key 4096", queries=2, keys=4100
    ),
    "the backward pass scales d_out in place": backward_bug(
        backward(lambda g: g.mul_(2) / 2, 3), "d_out is changed", "writes-input"
    ),
}


def with_option(name, change, when=lambda options, q, k: True):
    """`featured`, with one keyword changed on the way in. None drops it."""

    def edit(options, q, k):
        if name not in options or not when(options, q, k):
            return options
        value = change(options[name])
        return {key: x for key, x in (options | {name: value}).items() if x is not None}

    return featured(edit=edit)


def feature_bug(fn, features, cause, evidence="", backend="numpy", **witness):
    features = tuple(features.split())
    return Bug(
        fn, cause, evidence, witness | {"features": features}, backend, {"features": features}
    )


def first_item(x):
    return array_namespace(x).broadcast_to(x[:1], x.shape)


def other_pattern_in_backward(weights, keep, rate):
    dropped, other = weights * keep / (1 - rate), weights * keep.flip(-1) / (1 - rate)
    return dropped.detach() + (other - other.detach())


def tiled_pattern(seed, shape):
    return draw(seed, (*shape[:3], 64))[..., np.arange(shape[3]) % 64]


FEATURES = {
    "lengths are inclusive": feature_bug(
        featured(length_rule=lambda j, n: j <= n), "kv_lengths", "kv-lengths", "wrong keys"
    ),
    "every item has the first length": feature_bug(
        with_option("kv_lengths", first_item), "kv_lengths", "kv-lengths", "batch item 1"
    ),
    "lengths are rounded up to a tile": feature_bug(
        featured(length_rule=lambda j, n: j < np.where(n > 64, -(-n // 16) * 16, n)),
        "kv_lengths",
        "kv-lengths",
        keys=150,
    ),
    "decoding ignores lengths": feature_bug(
        with_option("kv_lengths", lambda n: None, lambda _, q, k: q.shape[2] == 1),
        "kv_lengths",
        "kv-lengths",
        "L = 1",
        queries=1,
    ),
    "padding is filled with -1e4": feature_bug(
        featured(use_padding=lambda s, real: hide(s, real, -1e4)),
        "kv_lengths",
        "finite-fill",
        "about -10000",
        gain=1e5,
    ),
    "later documents see earlier ones": feature_bug(
        featured(segment_rule=lambda a, b: a >= b), "segment_ids", "segment-ids"
    ),
    "document 0 is seen by all": feature_bug(
        featured(segment_rule=lambda a, b: (a == b) | (b == 0)), "segment_ids", "segment-ids"
    ),
    "lengths switch documents off": feature_bug(
        with_option("segment_ids", lambda ids: None, lambda options, *_: "kv_lengths" in options),
        "kv_lengths segment_ids",
        "features",
        "kv_lengths and segment_ids",
    ),
    "the mask is inverted": feature_bug(with_option("mask", lambda m: ~m), "mask", "mask"),
    "all heads have the first mask": feature_bug(
        with_option("mask", lambda m: m[:, :1]), "mask", "mask", "with dense mask"
    ),
    "the mask is multiplied in": feature_bug(featured(use_mask=np.multiply), "mask", "mask"),
    "a mask over keys alone is dropped": feature_bug(
        with_option("mask", lambda m: None, lambda o, q, k: o["mask"].shape[2] < q.shape[2]),
        "mask",
        "mask",
        "broadcast over heads and queries",
        key_mask=True,
    ),
    "the bias is scaled": feature_bug(
        with_option("bias", lambda b: b / 8), "bias", "bias", "multiplied by the scale"
    ),
    "the bias replaces the mask": feature_bug(
        with_option("mask", lambda m: None, lambda options, *_: "bias" in options),
        "mask bias",
        "features",
    ),
    "the bias has no gradient": feature_bug(
        featured(add_bias=lambda s, bias: s + bias.detach()),
        "bias",
        "gradient",
        "bias is zero everywhere",
        "torch",
        backward=True,
    ),
    "ALiBi has the wrong sign": feature_bug(
        with_option("alibi", np.negative), "alibi", "alibi", "wrong sign"
    ),
    "ALiBi of chunks counts from 0": feature_bug(
        featured(distance=lambda p, j: abs(p - p.min() - j)), "alibi", "alibi", "(L ", queries=5
    ),
    "ALiBi slopes follow key heads": feature_bug(
        featured(
            edit=lambda o, q, k: (
                o and {"alibi": o["alibi"][np.arange(q.shape[1]) * k.shape[1] // q.shape[1]]}
            )
        ),
        "alibi",
        "alibi",
        "head",
        kv_heads=2,
    ),
    "sinks are ignored": feature_bug(
        with_option("sinks", lambda s: None), "sinks", "sinks", "sinks is ignored"
    ),
    "sinks miss the row maximum": feature_bug(
        featured(sink_term=lambda sinks, row_max, xp: xp.exp(sinks)), "sinks", "sinks"
    ),
    "sinks have no gradient": feature_bug(
        with_option("sinks", lambda s: s.detach()),
        "sinks",
        "gradient",
        "sinks is zero",
        "torch",
        backward=True,
    ),
    "lse is in base 2": feature_bug(
        featured(make_lse=lambda m, total, xp: (m + xp.log(total)) / 0.6931471805599453),
        "lse",
        "lse",
        "a common factor of 1.4427",
    ),
    "lse lacks the row maximum": feature_bug(
        featured(make_lse=lambda m, total, xp: xp.log(total)), "lse", "lse"
    ),
    "lse overflows": feature_bug(
        featured(make_lse=lambda m, total, xp: xp.log(xp.exp(m) * total)),
        "lse",
        "no-max-subtraction",
        "lse of query",
        gain=100,
    ),
    "lse passes no gradient": feature_bug(
        featured(make_lse=lambda m, total, xp: (m + xp.log(total)).detach()),
        "lse",
        "lse-gradient",
        backend="torch",
        backward=True,
    ),
    "dropout does not rescale": feature_bug(
        featured(drop=lambda w, keep, rate: w * keep), "dropout", "dropout", "1 - dropout"
    ),
    "dropout keeps with probability p": feature_bug(
        featured(drop=lambda w, keep, rate: w * (1 - keep) / (1 - rate)), "dropout", "dropout-rate"
    ),
    "dropout is the same in each head": feature_bug(
        featured(uniform=lambda seed, shape: draw(seed, (shape[0], 1, *shape[2:]))),
        "dropout",
        "dropout-pattern",
        "from one head to the next",
    ),
    "dropout repeats in each tile": feature_bug(
        featured(uniform=tiled_pattern), "dropout", "dropout-pattern", "64 further", keys=100
    ),
    "dropout ignores the seed": feature_bug(
        featured(uniform=lambda seed, shape: draw(0, shape)), "dropout", "dropout-seed", "two seeds"
    ),
    "dropout is drawn again for the backward pass": feature_bug(
        featured(drop=other_pattern_in_backward),
        "dropout",
        "gradient",
        backend="torch",
        backward=True,
    ),
}

# The calls that show the bugs of `functions.py`, where the default one does not.
_WITNESSES = {
    "renormalised": {"gain": 1e3},
    "maximum sees the future": {"gain": 1e3},
    "fill -1e4": {"gain": 1e5},
    "no maximum": {"gain": 1e3},
    "no rescaling": {"keys": 100},
    "no rescaling, tiles of 16": {"keys": 100},
    "no rescaling, tiles of 1024": {"keys": 1200},
    "window of 1024": {"keys": 1030},
    "hard-coded": {"head_dim": 16},
    "cycled": {"kv_heads": 2},
    "only v is cycled": {"kv_heads": 2},
    "strides": {"views": True},
    "one far cell": {"keys": 901},
    "one tile edge": {"keys": 513},
    "one skipped tile": {"keys": 800},
    "whole tiles only": {"keys": 128},
    "zero scores are masked": {"gain": 0},
    "one row, 2%": {"keys": 201},
    "one column, 5%": {"head_dim": 64},
    "one head sees ahead": {"heads": 3},
    "dropped tile of many": {"keys": 130},
    "ninth head": {"heads": 9},
    "fifth item": {"batch": 5},
    "scale of one row": {"keys": 1001},
    "scale of long, later items": {"keys": 1025},
    "scale of padded D": {"head_dim": 40},
    "scale of the first call": {"head_dim": 24},
    "one score": {"keys": 151},
    "tail of D": {"head_dim": 136},
    "faint leak": {"later_values": 1e12},
    "leak through a norm of q": {"gain": 100},
    "top 200 keys": {"keys": 250},
    "small weights dropped": {"gain": 4},
    "clamp": {"gain": 1e3},
    "clamp from below": {"gain": 1e4},
    "clamp of values": {"later_values": 1e3},
    "maximum starts at 0": {"gain": 1e3},
    "decoding misses itself": SINGLE,
    "squeezed": SINGLE,
    "leak of values": {"later_values": 1e12},
}
PLAIN = {name: Bug(*entry, _WITNESSES.get(name, {})) for name, entry in (LISTED | UNLISTED).items()}
BUGS = PLAIN | FORMS | BACKWARD | FEATURES
