"""`ring_shard` and `ring_unshard`."""

import numpy as np
import pytest
from backends import UNJITTED

import xattn

TOKENS = np.arange(12)


def test_which_tokens_each_rank_holds():
    def shards(order):
        return [xattn.ring_shard(TOKENS, 3, r, axis=0, order=order).tolist() for r in range(3)]

    assert shards("contiguous") == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert shards("zigzag") == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
@pytest.mark.parametrize("axis", [1, -2])
def test_unshard_undoes_shard(backend, order, axis):
    values, how = np.arange(72.0).reshape(2, 12, 3), {"axis": axis, "order": order}
    x = backend.array(values)
    shards = [xattn.ring_shard(x, 3, rank, **how) for rank in range(3)]
    joined = xattn.ring_shard(x, 3, **how)
    assert (backend.numpy(joined) == np.concat([backend.numpy(s) for s in shards], axis)).all()
    for whole in (xattn.ring_unshard(shards, **how), xattn.ring_unshard(joined, 3, **how)):
        assert (backend.read(whole, "float32") == values).all()


def test_a_shard_does_not_keep_the_whole_sequence_alive():
    assert not np.shares_memory(xattn.ring_shard(TOKENS, 2, 0, axis=0), TOKENS)


@pytest.mark.parametrize(
    ("function", "args", "options", "kind", "words"),
    [
        (xattn.ring_shard, (TOKENS, 5, 0), {}, ValueError, "multiple of 5"),
        (xattn.ring_shard, (TOKENS, 4, 0), {"order": "zigzag"}, ValueError, "multiple of 8"),
        (xattn.ring_shard, (TOKENS, 2, 2), {}, ValueError, r"rank must lie in \[0, 1\]"),
        (xattn.ring_shard, (TOKENS, 2, 0.0), {}, TypeError, "rank must be an int"),
        (xattn.ring_shard, (TOKENS, 0), {}, ValueError, "at least 1"),
        (xattn.ring_shard, (TOKENS, 2), {"axis": 1}, ValueError, "axis must be an axis"),
        (xattn.ring_shard, (TOKENS, 2), {"order": "striped"}, ValueError, "order must be"),
        (xattn.ring_shard, ([1, 2], 2), {}, TypeError, "only an array"),
        (xattn.ring_unshard, (TOKENS,), {}, TypeError, "ranks must be an int"),
        (xattn.ring_unshard, ([],), {}, ValueError, "one array for each rank"),
        (xattn.ring_unshard, ([TOKENS], 2), {}, ValueError, "one array for each rank"),
        (xattn.ring_unshard, ([TOKENS, TOKENS[:4]],), {}, ValueError, "shape and dtype"),
    ],
)
def test_bad_arguments(function, args, options, kind, words):
    with pytest.raises(kind, match=words):
        function(*args, **{"axis": 0} | options)


def test_numpy_has_no_ring():
    x = np.ones((4, 2))
    with pytest.raises(TypeError, match=r"q is numpy\.ndarray\. On one device, use xattn"):
        xattn.ring_attention(x, x, x)
