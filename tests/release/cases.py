"""The calls behind the recorded dropout patterns, caches and programs. Never change one."""

import itertools

import numpy as np
from backends import normal

# Dropout: 2 items, 4 query heads over 2 key heads, 11 queries and 40 keys.
SCORES = (2, 4, 11, 40)
DROPOUT = {
    "seed 0": {"dropout": 0.5, "seed": 0},
    "low rate": {"dropout": 0.1, "seed": 12345},
    "high rate": {"dropout": 0.9, "seed": 7},
    "negative seed": {"dropout": 0.5, "seed": -9},
    "unsigned 32-bit seed": {"dropout": 0.5, "seed": 2**32 - 1},
    "64-bit seed": {"dropout": 0.5, "seed": 2**40 + 3},
    "unsigned 64-bit seed": {"dropout": 0.5, "seed": 2**63 + 5},
    "negative 64-bit seed": {"dropout": 0.5, "seed": -(2**50) - 1},
    "array seed": {"dropout": 0.5, "seed": np.array(-77, np.int32)},
    "offset": {"dropout": 0.5, "seed": 1, "q_offset": 2**20},
    "offset per item": {"dropout": 0.5, "seed": 1, "q_offset": np.array([-3, 17])},
}

# Caches: (dtype, layout, the tokens that each item holds). A 16-bit cache may be stored wider.
PREFILL = 5
CACHES = [
    *itertools.product(["float32"], ["bhsd", "bshd"], [(5, 5), (5, 2)]),
    ("float16", "bhsd", (5, 5)),
    ("bfloat16", "bshd", (5, 2)),
]


def cache_tokens(dtype):
    """Return q, k and v of the prefill and of one more token, heads first."""
    return normal((2, 4, 6, 4), (2, 2, 6, 4), (2, 2, 6, 3), dtype=dtype)


def laid_out(x, layout):
    return x.swapaxes(1, 2) if layout == "bshd" else x


# Programs: options that are arrays become inputs, and the others constants.
QKV = (2, 4, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8)
_PADDED = {
    "causal": True,
    "kv_lengths": np.array([9, 6]),
    "q_offset": np.array([0, -1]),
    "mask": np.arange(81).reshape(9, 9) % 4 != 1,
    "segment_ids": np.arange(9) // 5,
}
PROGRAMS = {
    "causal": {"causal": True, "implementation": "fused"},
    "padded": _PADDED | {"implementation": "fused"},
    "window": {"window": (3, 1), "kv_lengths": 8, "q_offset": 1, "implementation": "tiled"},
    "scored": {
        "scale": 0.4,
        "softcap": 3.0,
        "bias": normal((4, 1, 9), seed=1)[0],
        "alibi": np.array([0.5, 0.25, 0.125, 0.0625]),
        "sinks": np.array([0.0, 1.0, -1.0, 2.0]),
        "return_lse": True,
    },
    "dropout": {"causal": True, "dropout": 0.3, "seed": 2**40 + 3},
    "lse": {"causal": True, "return_lse": True, "implementation": "fused"},
}


def program_inputs(name, seed):
    """Return a program's inputs by name: q, k, v and the options that are arrays."""
    qkv = dict(zip("qkv", normal(*QKV, seed=seed), strict=True))
    return qkv | {key: x for key, x in PROGRAMS[name].items() if isinstance(x, np.ndarray)}


def cotangents(name):
    """Return d_out, and d_lse if the program returns lse."""
    return normal(QKV[0], QKV[0][:-1], seed=9)[: 2 if "return_lse" in PROGRAMS[name] else 1]
