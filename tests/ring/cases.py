"""Whole sequences in NumPy, and what one device gives on them."""

import dataclasses
from functools import partial

import numpy as np
from backends import Backend, assert_close, normal, rounded
from variants import FUNCTIONS, dense, make_tables

import xattn

LENGTH = 48  # two chunks for each of 2, 3 or 4 ranks
HEADS = 4
ORDERS = ("contiguous", "zigzag")
LEARNT = ("alibi", "sinks")
DOCUMENTS = np.stack([np.arange(LENGTH) // 20, (np.arange(LENGTH) + 9) // 14 % 2])
SINGLE = {
    "causal": {"causal": True},
    "left-window": {"causal": True, "window": (13, None)},
    "two-sided-window": {"window": (3, 5)},
    "right-window": {"window": (0, None)},
    "documents": {"segment_ids": DOCUMENTS},
    "softcap": {"softcap": 1.5, "scale": 0.7},
    "alibi": {"alibi": 2.0 ** -np.arange(2, 2 + HEADS)},
    "sinks": {"sinks": np.linspace(-1, 2, HEADS)},
    "dropout": {"dropout": 0.3, "seed": 5},
    "bshd": {"layout": "bshd"},
    "lse": {"return_lse": True},
}
EVERYTHING = {name: x for options in SINGLE.values() for name, x in options.items()} | {
    "window": (30, None)
}


@dataclasses.dataclass
class Case:
    """`arrays` are those that run along the length: q, k, v, the result's gradients, and ids."""

    arrays: dict
    options: dict
    dtype: str

    def axis(self, name):
        if name in ("lse", "d_lse", "q_ids", "k_ids"):
            return -1
        return -3 if self.options.get("layout") == "bshd" else -2

    def with_ids(self, arrays):
        """The options, with the segment ids among `arrays`."""
        ids = {"segment_ids": (arrays["q_ids"], arrays["k_ids"])} if "q_ids" in arrays else {}
        return self.options | ids

    def changed(self, **arrays):
        return dataclasses.replace(self, arrays=self.arrays | arrays)


def make_case(options, dtype="float64", queries=LENGTH, keys=LENGTH, width=4, key_batch=2):
    """A batch of 2, with 4 query heads on 2 key heads."""
    options = {n: rounded(x, dtype) if n in LEARNT else x for n, x in options.items()}
    shapes = {
        "q": (2, HEADS, queries, 4),
        "k": (key_batch, 2, keys, 4),
        "v": (key_batch, 2, keys, width),
        "d_out": (2, HEADS, queries, width),
    }
    if options.get("layout") == "bshd":
        shapes = {name: (b, s, h, d) for name, (b, h, s, d) in shapes.items()}
    if options.get("return_lse"):
        shapes["d_lse"] = (2, HEADS, queries)
    arrays = dict(zip(shapes, normal(*shapes.values(), dtype=dtype), strict=True))
    ids = options.pop("segment_ids", None)
    if ids is not None:
        arrays["q_ids"], arrays["k_ids"] = ids if isinstance(ids, tuple) else (ids, ids)
    return Case(arrays, options, dtype)


def large_equal_scores():
    """Every score is 2**28, beside which float32 rounds the log of a row's sum away."""
    case = make_case({"causal": True, "scale": 0.25}, "float32")
    return case.changed(**{name: np.full_like(case.arrays[name], 2.0**14) for name in "qk"})


def queries_before_the_keys():
    """With L > S the first queries stand before key 0, so alibi's distances start above 0."""
    return make_case(SINGLE["alibi"] | SINGLE["sinks"] | SINGLE["lse"], queries=LENGTH, keys=12)


def assert_shares_are_equal(found, case):
    """For `large_equal_scores`: row i is the mean of its i + 1 values."""
    weights = np.tri(LENGTH) / np.arange(1, LENGTH + 1)[:, None]
    assert_close(found["out"], weights @ case.arrays["v"].repeat(2, axis=1), "float32")
    by_head = weights.T @ case.arrays["d_out"]
    assert_close(found["v"], by_head[:, ::2] + by_head[:, 1::2], "float32")


def on_one_device(case):
    """Results and gradients by name, from NumPy in float64."""
    arrays, options = case.arrays, case.with_ids(case.arrays) | {"return_lse": True}
    qkv = [arrays[name] for name in "qkv"]
    (out, lse), pullback = xattn.attention_vjp(*qkv, **options)
    d_out, d_lse = arrays["d_out"], arrays.get("d_lse", np.zeros_like(lse))
    found = {"out": out, **dict(zip("qkv", pullback((d_out, d_lse)), strict=True))}

    def loss(name, step):
        out, lse = xattn.attention(*qkv, **options | {name: options[name] + step})
        return np.sum(out * d_out) + np.sum(np.where(np.isfinite(lse), lse, 0) * d_lse)

    for name in LEARNT:
        if name in options:
            at = partial(loss, name)
            found[name] = np.array([(at(h) - at(-h)) / 2e-6 for h in 1e-6 * np.eye(HEADS)])
    return found | ({"lse": lse} if "d_lse" in arrays else {})


def assert_matches(found, case):
    expected = on_one_device(case)
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        if name in LEARNT:  # sums over every pair, against finite differences
            size = max(1, np.abs(x).max())
            dtype = "float32" if case.dtype == "float64" else case.dtype
            assert_close(found[name] / size, x / size, dtype)
        else:
            assert_close(found[name], x, case.dtype)


def assert_functions_match(train, **options):
    """`train(qkv, tables)` gives out, and its squares' gradients for q, k, v and the table."""
    qkv, tables = normal((2, HEADS, LENGTH, 4), *[(2, 2, LENGTH, 4)] * 2), make_tables()
    torch = Backend("torch")
    tensors, learnt = torch.arrays((qkv, tables), "float64")
    inputs = [x.requires_grad_() for x in (*tensors, learnt["table"])]
    out, _ = dense(*tensors, learnt, **FUNCTIONS, **options)
    expected = out, *torch.module.autograd.grad(out.square().sum(), inputs)
    for x, y in zip(train(qkv, tables), map(torch.numpy, expected), strict=True):
        assert_close(x, y, "float32", factor=np.abs(y).max(initial=1))


def assert_no_leak(run, case, fills, same_bits=("out", "q")):
    """Spoil the keys and values that a query cannot see, for queries at the edges of the shards."""
    before = run(case)
    options = case.with_ids(case.arrays)
    hidden = xattn.attention_weights(case.arrays["q"], case.arrays["k"], **options) == 0
    for row in (0, 11, 12, 15, 16, 23, 24, 41, 42):
        unseen = hidden[:, :1, row, :, None]
        assert unseen.any()
        for fill in fills:
            after = run(case.changed(**{n: np.where(unseen, fill, case.arrays[n]) for n in "kv"}))
            assert not np.array_equal(after["out"], before["out"])
            for name in ("out", "q"):
                found, expected = after[name][..., row, :], before[name][..., row, :]
                assert_close(found, expected, case.dtype)
                assert name not in same_bits or np.array_equal(found, expected)
