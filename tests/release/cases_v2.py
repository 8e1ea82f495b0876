"""The calls behind `recorded/v2/`, the second version of the stored formats. Never change one."""

import itertools
from functools import partial

import numpy as np
from array_api_compat import array_namespace
from backends import normal
from release import cases
from release.cases import QKV

import xattn

# Caches: (dtype, layout, whether it rolls, the tokens that each item has been given).
CAPACITY, CHUNK, MOST_TOKENS = 7, 4, 11
WINDOW = (3, 0)
CACHES = [
    *itertools.product(["float32"], ["bhsd", "bshd"], [False], [(5, 5), (5, 2)]),
    *itertools.product(["float32"], ["bhsd", "bshd"], [True], [(5, 5), (11, 11), (11, 2), (9, 11)]),
    ("float16", "bhsd", False, (5, 5)),
    ("float16", "bhsd", True, (11, 11)),
    ("bfloat16", "bshd", False, (5, 2)),
    ("bfloat16", "bshd", True, (11, 2)),
]


def cache_tokens(dtype):
    """Return q, k and v, heads first. The last token is the one that follows the stored ones."""
    tokens = MOST_TOKENS + 1
    return normal((2, 4, tokens, 4), (2, 2, tokens, 4), (2, 2, tokens, 3), dtype=dtype)


def relative(score, b, h, q_idx, kv_idx, *, table):
    xp = array_namespace(score)
    return 2.0 * xp.tanh(score) + table[h, xp.clip(q_idx - kv_idx, -2, 2) + 2]


def grouped(b, h, q_idx, kv_idx, *, groups, period):
    return (groups[b, q_idx] == groups[b, kv_idx]) | (kv_idx % period == 0)


# Programs: the first version's, and these. Each is traced with inputs that need gradients.
_TABLE = normal((4, 5), seed=2)[0]
_GROUPS = np.array([[0, 0, 1, 1, 1, 2, 2, 0, 1], [3, 3, 3, 3, 4, 4, 4, 4, 3]])
_FUNCTIONS = {"table": _TABLE, "groups": _GROUPS}
NEW_PROGRAMS = {
    "layout": {"causal": True, "layout": "bshd"},
    "learnt-scale": {"causal": True, "scale": np.array(0.3), "return_lse": True},
    "functions": _FUNCTIONS | {"return_lse": True},
    "packed": _FUNCTIONS | {"causal": True, "cu_seqlens": np.array([0, 4, 9])},
    "drawn-seed": {"causal": True, "dropout": 0.3},
    "seed-operator": {"causal": True, "dropout": 0.3},  # by `draw_seed`, as `torch.compile` draws
}
PROGRAMS = cases.PROGRAMS | NEW_PROGRAMS
WITH_BACKWARD = [name for name in PROGRAMS if name != "packed"]  # it has no `attention_vjp`


def _laid_out(name, x):
    if name == "packed":
        return x[0].swapaxes(0, 1)
    return cases.laid_out(x, PROGRAMS[name].get("layout"))


def program_inputs(name, seed):
    """Return a program's inputs by name: q, k, v and the options that are arrays."""
    qkv = {key: _laid_out(name, x) for key, x in zip("qkv", normal(*QKV, seed=seed), strict=True)}
    return qkv | {key: x for key, x in PROGRAMS[name].items() if isinstance(x, np.ndarray)}


def cotangents(name):
    """Return d_out, and d_lse if the program returns lse."""
    d_out, d_lse = normal(QKV[0], QKV[0][:-1], seed=9)
    return [_laid_out(name, d_out), d_lse][: 2 if "return_lse" in PROGRAMS[name] else 1]


def with_functions(options):
    """Return the options, with the functions that read the tables in place of the tables."""
    options = dict(options)
    if "table" in options:
        options["score_mod"] = partial(relative, table=options.pop("table"))
        options["mask_mod"] = partial(grouped, groups=options.pop("groups"), period=3)
    return options


def run(name, inputs, d_results):
    """Return attention's results, or, given their cotangents, `(dq, dk, dv)`."""
    options = with_functions(PROGRAMS[name] | inputs)
    q, k, v = (options.pop(key) for key in "qkv")
    with_lse = "return_lse" in options
    if name == "packed":
        bounds = options.pop("cu_seqlens")
        return (xattn.varlen_attention(q, k, v, bounds, bounds, **options),)
    if not d_results:
        results = xattn.attention(q, k, v, **options)
        return results if with_lse else (results,)
    _, pullback = xattn.attention_vjp(q, k, v, **options)
    return pullback(d_results if with_lse else d_results[0])
