"""Random calls that mix every option, shape and layout of the contract."""

import dataclasses
import os
from random import Random

import hypothesis
import numpy as np
from backends import normal, rounded
from hypothesis import strategies as st

import xattn

LENGTHS = (19, 13, 8, 5, 26, 2, 1, 19, 13, 0)
# Multiplies the number of mixes. Above 1, Triton is also interpreted and compiled on all cases.
EFFORT = int(os.environ.get("XATTN_TEST_EFFORT", "1"))


@dataclasses.dataclass
class Mix:
    """q, k, v and options in NumPy. `scores` is the shape `(..., Hq, L, S)` or `(L, S)`."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    options: dict
    scores: tuple

    @property
    def qkv(self):
        return self.q, self.k, self.v

    @property
    def keep(self):
        return keep_pattern(self.scores, **self.options)


def keep_pattern(scores, dropout=0.0, seed=None, q_offset=None, **_):
    """Read the dropout pattern off NumPy's weights for equal scores, with no key hidden."""
    if not dropout:
        return None
    *heads, queries, keys = scores
    q, k = np.zeros((*heads, queries, 1)), np.zeros((*heads, keys, 1))
    options = {"dropout": dropout, "seed": seed, "q_offset": q_offset}
    return xattn.attention_weights(q, k, implementation="dense", **options) != 0


def for_mixes(cell, check, examples, on_jax, lse=False, lengths=None):
    """Call `check(mix)` on `examples` mixes that the cell's kernel must take.

    JAX, which compiles each, gets `on_jax` of them. With `lse`, about half ask for it.
    `lengths` is a pair: the numbers of queries, and of keys, to choose from.
    """
    few = cell.backend.framework == "jax"
    name = f"{cell} {check.__qualname__}"
    # Hypothesis starts with the simplest choices, which a short run would never get past.
    uniform = st.integers(0, 999).map(lambda n: Random(f"{name} {n}"))

    def draw(random):
        for _ in range(10_000):
            mix = draw_mix(random, cell.dtype, lengths)
            if lse and len(mix.options) % 2:
                mix.options["return_lse"] = True
            if cell.kernel(*mix.qkv, **mix.options):
                return mix
            random = Random(random.random())  # Hypothesis's own may repeat one choice for ever
        raise AssertionError(f"{cell} takes no mix")

    @hypothesis.seed(name)
    @hypothesis.settings(max_examples=EFFORT * (on_jax if few else examples))
    @hypothesis.given(uniform if few else uniform | st.randoms())
    def run(random):
        mix = draw(random)
        hypothesis.note(f"shapes {[x.shape for x in mix.qkv]}, options {mix.options}")
        check(mix)

    run()


def draw_mix(random, dtype, lengths=None):
    one_head = random.randint(0, 7) == 7
    batch = () if one_head else random.choice([(2,), (), (3, 2), (1,)])
    q_heads, kv_heads = (1, 1) if one_head else random.choice([(2, 2), (4, 2), (3, 1), (1, 1)])
    queries = random.choice(LENGTHS)
    keys = random.choice([queries, random.choice(LENGTHS)])
    if lengths:
        queries, keys = map(random.choice, lengths)
    depth = random.choice([4, 1, 7, 16])
    options = {"layout": random.choice(["bhsd", "bshd"])}

    def shape(batch, heads, length, depth):
        if one_head:
            return (length, depth)
        middle = (heads, length) if options["layout"] == "bhsd" else (length, heads)
        return (*batch, *middle, depth)

    batches = [batch if random.randint(0, 3) < 3 else _broadcasts_to(random, batch) for _ in "qkv"]
    batch = np.broadcast_shapes(*batches)
    q, k, v = normal(
        shape(batches[0], q_heads, queries, depth),
        shape(batches[1], kv_heads, keys, depth),
        shape(batches[2], kv_heads, keys, random.choice([depth, depth, 3])),
        dtype=dtype,
        seed=random.randint(0, 999),
    )
    scores = (queries, keys) if one_head else (*batch, q_heads, queries, keys)
    options |= _draw_options(random, dtype, batch, q_heads, scores)
    return Mix(q, k, v, options, scores)


def _broadcasts_to(random, shape):
    shape = [random.choice([n, n, 1]) for n in shape]
    return tuple(shape[random.choice([0, random.randint(0, len(shape))]) :])


def _draw_options(random, dtype, batch, heads, scores):
    rng = np.random.default_rng(random.randint(0, 999))
    queries, keys = scores[-2:]

    def per_item(low, high):
        if random.choice([False, True]):
            return random.randint(low, high)
        return np.asarray(rng.integers(low, high + 1, batch))

    def segment_ids():
        leading, in_runs = random.choice([batch, ()]), random.choice([True, False])
        pair = [rng.integers(-1, 3, (*leading, length)) for length in (queries, keys)]
        pair = tuple(np.sort(ids) if in_runs else ids for ids in pair)
        return pair[0] if queries == keys and random.choice([True, False]) else pair

    def bias():
        shape = _broadcasts_to(random, scores)
        hidden = rng.random(shape) < random.choice([0, 0.3])
        return rounded(np.where(hidden, -np.inf, rng.standard_normal(shape)), dtype)

    def mask():
        return np.asarray(rng.random(_broadcasts_to(random, scores)) < random.choice([0.7, 0.1]))

    makers = {
        "causal": lambda: True,
        "window": lambda: tuple(random.choice([3, 0, None, 9, 40]) for _ in "lr"),
        "q_offset": lambda: per_item(-6, keys + 3),
        "kv_lengths": lambda: per_item(0, keys),
        "segment_ids": segment_ids,
        "mask": mask,
        "scale": lambda: random.choice([0.3, 0.05, -0.4, 0.0]),
        "softcap": lambda: random.choice([1.5, 30.0]),
        "bias": bias,
        "alibi": lambda: rounded(rng.uniform(0, 0.5, heads), dtype),
        "sinks": lambda: rounded(rng.standard_normal(heads), dtype),
        "dropout": lambda: random.choice([0.1, 0.5]),
    }
    rarity = random.choice([2, 5])
    options = {name: make() for name, make in makers.items() if random.randint(0, rarity) == 1}
    if "dropout" in options:
        options["seed"] = random.randint(0, 99)
    if "kv_lengths" in options and queries != keys and {"causal", "window", "alibi"} & {*options}:
        options.setdefault("q_offset", options["kv_lengths"] - queries)
    return {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in options.items()}


def every_option(dtype, length=19, heads=4):
    """Return options that use every feature at once, for a batch of 2 with L == S."""
    rng = np.random.default_rng(1)
    bias, sinks = normal((heads, 1, length), (heads,), dtype=dtype, seed=2)
    return {
        "causal": True,
        "window": (2 * length // 3, None),
        "q_offset": np.array([0, -1]),
        "kv_lengths": np.array([length, length - 2]),
        "segment_ids": np.stack([np.arange(length) >= length // n for n in (4, 2)]).astype(int),
        "mask": rng.random((2, 1, length, length)) < 0.8,
        "scale": 0.4,
        "softcap": 3.0,
        "bias": bias,
        "alibi": rounded(2.0 ** -np.arange(2, 2 + heads) * 19 / length, dtype),
        "sinks": sinks,
    }
