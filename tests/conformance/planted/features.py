"""Bugs in padding, documents, masks, biases, sinks, dropout and lse."""

import numpy as np
from array_api_compat import array_namespace
from conformance.functions import (
    hide,
)
from conformance.planted.base import Bug
from conformance.with_features import draw, featured


def with_option(name, change, when=lambda options, q, k: True):
    """`featured`, with one keyword changed on the way in. None drops it."""

    def edit(options, q, k):
        if name not in options or not when(options, q, k):
            return options
        value = change(options[name])
        return {key: x for key, x in (options | {name: value}).items() if x is not None}

    return featured(edit=edit)


def feature_bug(fn, features, cause, evidence, backend="numpy", **witness):
    features = tuple(features.split())
    return Bug(fn, cause, evidence, witness | {"features": features}, backend, features)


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
        "the wrong keys are visible",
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
        featured(segment_rule=lambda a, b: a >= b), "segment_ids", "segment-ids", "sees key 0"
    ),
    "document 0 is seen by all": feature_bug(
        featured(segment_rule=lambda a, b: (a == b) | (b == 0)),
        "segment_ids",
        "segment-ids",
        "sees key 0",
    ),
    "lengths switch documents off": feature_bug(
        with_option("segment_ids", lambda ids: None, lambda options, *_: "kv_lengths" in options),
        "kv_lengths segment_ids",
        "features",
        "kv_lengths and segment_ids",
    ),
    "the mask is inverted": feature_bug(
        with_option("mask", lambda m: ~m), "mask", "mask", "does not see key"
    ),
    "all heads have the first mask": feature_bug(
        with_option("mask", lambda m: m[:, :1]), "mask", "mask", "with dense mask"
    ),
    "the mask is multiplied in": feature_bug(
        featured(use_mask=np.multiply), "mask", "mask", "sees key 0"
    ),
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
        "with bias and dense mask",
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
        featured(sink_term=lambda sinks, row_max, xp: xp.exp(sinks)),
        "sinks",
        "sinks",
        "the output is off",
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
        featured(make_lse=lambda m, total, xp: xp.log(total)),
        "lse",
        "lse",
        "lse is not the natural log",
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
        "through lse is wrong",
        backend="torch",
        backward=True,
    ),
    "dropout does not rescale": feature_bug(
        featured(drop=lambda w, keep, rate: w * keep), "dropout", "dropout", "1 - dropout"
    ),
    "dropout keeps with probability p": feature_bug(
        featured(drop=lambda w, keep, rate: w * (1 - keep) / (1 - rate)),
        "dropout",
        "dropout-rate",
        "drops 0.7",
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
        "with dropout, the gradient of q",
        backend="torch",
        backward=True,
    ),
}
