"""Runs score and mask functions on a cell, and on whole float64 arrays as the reference.

`tables` holds a test's arrays by name. A function gets those that it has keywords for.
"""

import inspect
from functools import partial

import numpy as np
from array_api_compat import array_namespace
from backends import Backend, assert_close, normal

import xattn
from xattn.conformance._reference import reference_attention

SHAPES = (2, 4, 19, 8), (2, 2, 26, 8), (2, 2, 26, 8)


def bind(function, tables):
    if function is None:
        return None
    wanted = inspect.signature(function).parameters
    return partial(function, **{name: x for name, x in tables.items() if name in wanted})


def attend(q, k, v, tables, score_mod=None, mask_mod=None, **options):
    functions = {"score_mod": bind(score_mod, tables), "mask_mod": bind(mask_mod, tables)}
    return xattn.attention(q, k, v, return_lse=True, **functions, **options)


def dense(q, k, v, tables, score_mod=None, mask_mod=None, **options):
    """`(out, lse)` of tensors `(B, H, L, D)`. The functions get real tensors: nothing is traced."""
    xp, (items, heads, queries, depth), keys = array_namespace(q), q.shape, k.shape[-2]
    b, h = xp.arange(items)[:, None, None, None], xp.arange(heads)[:, None, None]
    offset = xp.reshape(xp.asarray(options.get("q_offset", keys - queries)), (-1, 1, 1, 1))
    i, j = offset + xp.arange(queries)[:, None], xp.arange(keys)

    s = q @ k.repeat_interleave(heads // k.shape[1], 1).mT * options.pop("scale", depth**-0.5)
    if cap := options.pop("softcap", None):
        s = cap * xp.tanh(s / cap)
    s = s + options.pop("bias", 0)
    if "alibi" in options:
        s = s - options.pop("alibi")[:, None, None] * abs(i - j)
    if score_mod:
        s = bind(score_mod, tables)(s, b, h, i, j)
    if mask_mod:
        options["mask"] = bind(mask_mod, tables)(b, h, i, j) & options.get("mask", True)
    return reference_attention(q, k, v, scale=0.0, bias=s, **options)


def _with_gradients(backend, function, qkv, tables, cotangents, **options):
    xp = array_namespace(*qkv)
    learnt = {n: x for n, x in tables.items() if xp.isdtype(x.dtype, "real floating")}
    inputs = dict(zip("qkv", qkv, strict=True)) | learnt

    def run(inputs):
        out, lse = function(*map(inputs.get, "qkv"), tables | inputs, **options)
        return out, xp.astype(lse, out.dtype)

    if backend.framework == "jax":
        (out, lse), pullback = backend.module.vjp(run, inputs)
        (gradients,) = pullback(cotangents)
    elif backend.framework == "torch":
        leaves = [x.requires_grad_() for x in inputs.values()]
        out, lse = run(inputs)
        found = backend.module.autograd.grad((out, lse), leaves, cotangents, materialize_grads=True)
        gradients = dict(zip(inputs, found, strict=True))
    else:  # no autodiff, so the tables get no gradient
        options |= {name: bind(options.get(name), tables) for name in ("score_mod", "mask_mod")}
        (out, lse), pullback = xattn.attention_vjp(*qkv, return_lse=True, **options)
        found = pullback((cotangents[0], xp.astype(cotangents[1], lse.dtype)))
        gradients = dict(zip("qkv", found, strict=True))
    return {"out": out, "lse": lse, **gradients}


def _cotangents(qkv, dtype):
    rows = qkv[0].shape[:-1]
    return tuple(normal((*rows, qkv[2].shape[-1]), rows, dtype=dtype, seed=5))


def results(cell, qkv, tables, **options):
    """The cell's out, lse and gradients by name, in NumPy."""
    function = partial(_with_gradients, cell.backend, attend)
    found = cell.call(function, qkv, tables, _cotangents(qkv, cell.dtype), **options)
    return {name: cell.backend.numpy(x) for name, x in found.items()}


def expected_results(qkv, tables, dtype, **options):
    torch = Backend("torch")
    args, options = torch.arrays(((qkv, tables, _cotangents(qkv, dtype)), options), "float64")
    found = _with_gradients(torch, dense, *args, **options)
    return {name: torch.numpy(x) for name, x in found.items()}


def assert_results(found, expected, dtype):
    """A gradient is a sum of many terms, so its tolerance is relative to its largest entry."""
    for name, x in found.items():
        size = 1 if name in ("out", "lse") else np.abs(expected[name]).max(initial=1)
        assert_close(x, expected[name], dtype, factor=size)


def check(cell, qkv, tables, keep=None, **options):
    expected = expected_results(qkv, tables, cell.dtype, keep=keep, **options)
    assert_results(results(cell, qkv, tables, **options), expected, cell.dtype)


def seen_pairs(cell, shape, mask_mod, tables=None, **options):
    """The mask of `shape`, `(B, H, L, S)`, that the cell's kernel applies: v is the identity."""
    *heads, queries, keys = shape
    q, k = np.zeros((*heads, queries, 8)), np.zeros((*heads, keys, 8))
    v = np.broadcast_to(np.eye(keys), (*heads, keys, keys))
    out, _ = cell.call(attend, q, k, v, tables or {}, mask_mod=mask_mod, **options)
    return cell.backend.numpy(out) > 0


# One pair of functions serves most tests, since each new one costs a compilation.


def learnt_bias(score, b, h, q_idx, kv_idx, *, table, gain):
    xp = array_namespace(score)
    return xp.tanh(score) * gain[b] + score + table[h, xp.clip(q_idx - kv_idx, -5, 5) + 5]


def striped_prefix(b, h, q_idx, kv_idx, *, prefix):
    return ((kv_idx <= q_idx) & ((q_idx - kv_idx + h) % 7 != 3)) | (kv_idx < prefix[b])


FUNCTIONS = {"score_mod": learnt_bias, "mask_mod": striped_prefix}


def make_tables(dtype="float32", seed=1):
    table, gain = normal((4, 11), (2,), dtype=dtype, seed=seed)
    return {"table": table, "gain": gain, "prefix": np.array([2, 11]) + seed}
