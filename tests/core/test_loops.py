"""What the loops of every framework promise to a pass."""

import numpy as np
import pytest
from backends import assert_close, normal

from xattn._core.call import Call, Spec
from xattn._core.intervals import Interval
from xattn._core.ops import Block, Ops, Span
from xattn._core.visibility import block_bounds, hidden_pairs
from xattn._frameworks.lookup import framework_of

KEYS = 24


def random_call(rng, by_row):
    """Six rows of two items, with some of the rules that give each query an interval."""

    def maybe(low, high):
        return int(rng.integers(low, high)) if rng.random() < 0.6 else None

    ranges = {"offsets": (-4, 12), "lengths": (0, KEYS + 4), "origin": (-8, 1)}
    shape = (2, 1, 1, 6, 1) if by_row else (1,) * 5
    arrays = {n: rng.integers(*ranges[n], shape, np.int32) for n in ranges if rng.random() < 0.5}
    spec = Spec(left=maybe(0, 12), right=maybe(0, 4), offset=int(rng.integers(-3, 12)))
    q, k = np.zeros((2, 1, 1, 6, 1)), np.zeros((2, 1, 1, KEYS, 1))
    return Call(spec, q, k, k, **arrays)


@pytest.mark.parametrize("by_row", [False, True])
def test_block_bounds_agree_with_the_mask(by_row):
    """They are exact where the block shares its rules, and on the safe side where it does not."""
    rng, j, block = np.random.default_rng(0), np.arange(KEYS), Block((), Span(0, 6))
    for _ in range(300):
        call = random_call(rng, by_row)
        ranges = {name: Interval(x.min(), x.max()) for name, x in call.bounds().items()}
        bounds = block_bounds(call, block.rows, ranges)
        hidden = hidden_pairs(call, block, Span(0, KEYS), Ops(np, np.float64, "cpu"))
        seen = np.ones((1, KEYS), bool) if hidden is None else ~hidden.reshape(-1, KEYS)
        some = (bounds.start <= j) & (j < bounds.stop)
        every = (bounds.full_start <= j) & (j < bounds.full_stop)
        if by_row:
            assert (some >= seen.any(axis=0)).all() and (every <= seen.all(axis=0)).all()
        else:
            assert (some == seen.any(axis=0)).all() and (every == seen.all(axis=0)).all()


@pytest.mark.only(backend=("numpy", "strict", "torch", "jax"))
def test_the_loops_give_whatever_outputs_a_pass_names(backend, small_tiles):
    q, k = normal((2, 1, 3, 12, 5), (2, 1, 1, 16, 5))
    call = Call(Spec(), *backend.arrays((q, k, k), "float32"))
    ops = framework_of(call.q).execution.tiled_ops(call, "cpu")

    def by_row(block):
        rows = ops.load(call.q, block.at_rows())
        return {"twice": rows * 2, "first": rows[..., :1]}

    def by_key(sums, block):
        rows = ops.load(call.q, block.at_rows())

        def step(sums, keys, is_edge):
            scores = ops.load(call.k, block.at_keys(keys)) @ rows.mT
            term = ops.xp.sum(scores, axis=-1, keepdims=True)
            return {"total": ops.add_at(sums["total"], block.at_keys(keys), term)}

        return ops.fold_keys(block, step, sums)

    found = ops.map_rows(call, by_row, {"twice": q.shape, "first": (2, 1, 3, 12, 1)})
    found |= ops.fold_rows(call, by_key, {"total": (2, 1, 3, 16, 1)})
    expected = {"twice": q * 2, "first": q[..., :1], "total": (k @ q.mT).sum(-1, keepdims=True)}
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(backend.numpy(found[name]), expected[name], "float32")
