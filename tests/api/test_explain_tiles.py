"""`explain`'s shares of skipped, full and edge tiles, against a count on the mask itself."""

import numpy as np
import pytest
from backends import need

import xattn
from xattn import mods

LENGTH = 700
X = np.zeros((2, 2, LENGTH, 1), np.float32)
_BLOCKS = np.random.default_rng(0).random((2, 1, 7, 7)) < 0.4
_MASK = _BLOCKS.repeat(100, -1).repeat(100, -2)
RULES = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window": (300, 70)},
    "padded": {"causal": True, "kv_lengths": np.array([650, 200]), "q_offset": np.array([-50, 99])},
    "documents": {"causal": True, "segment_ids": np.repeat([4, 1, 7], [390, 10, 300])},
    "mask": {"mask": _MASK},
    "bias": {"bias": np.where(_MASK, 0.5, -np.inf)},
    "mask_mod": {"mask_mod": mods.prefix_lm([300, 0])},
    "by head": {"mask_mod": lambda b, h, i, j: j < 200 + 300 * h},
}


def counted(seen, queries, keys):
    """A tile is trimmed to the keys from the first that its block sees to the last."""
    kinds = []
    for head in seen.reshape(-1, *seen.shape[-2:]):
        for block in np.split(head, range(queries, len(head), queries)):
            by_key = block.any(0)
            reached = np.maximum.accumulate(by_key) & np.maximum.accumulate(by_key[::-1])[::-1]
            for start in range(0, len(by_key), keys):
                tile = block[:, start : start + keys][:, reached[start : start + keys]]
                kinds.append(0 if not tile.any() else 1 if tile.all() else 2)
    return np.bincount(kinds, minlength=3) / len(kinds)


@pytest.mark.only(backend=("numpy", "strict", "torch", "jax"))
@pytest.mark.parametrize("case", RULES)
def test_shares_are_those_of_the_mask(backend, case):
    options = backend.arrays(RULES[case])
    tiles = xattn.explain(*backend.arrays((X, X, X)), **options).tiles
    seen = xattn.attention_weights(X, X, implementation="dense", **RULES[case]) > 0
    assert tiles[:3] == pytest.approx(counted(seen, *tiles.shape))


def test_a_tile_that_only_two_rules_together_empty_counts_as_an_edge():
    tiles = xattn.explain(X, X, X, causal=True, mask=_MASK).tiles
    skipped, full, _ = counted(_MASK & np.tri(LENGTH, dtype=bool), *tiles.shape)
    assert skipped - 0.03 < tiles.skipped < skipped and tiles.full <= full


def test_it_prints_them_last():
    found = xattn.explain(*np.zeros((3, 256, 8)), causal=True)
    assert str(found).splitlines()[-1] == "tiles of 64 x 128: 25.0% skipped, 25.0% full, 50.0% edge"


def test_the_heads_of_a_group_share_a_tile():
    assert xattn.explain(np.zeros((2, 8, 9, 1), np.float32), X, X).tiles.shape == (16, 128)


def test_a_long_call_is_sampled():
    x = np.broadcast_to(np.float32(0), (2**22, 1))
    assert xattn.explain(x, x, x, causal=True).tiles.skipped == pytest.approx(0.5, abs=1e-3)
    tiles = xattn.explain(x, x, x, mask_mod=mods.prefix_lm(2**21)).tiles
    assert tiles.skipped == pytest.approx(0.375, abs=1e-3)


def test_there_are_none_without_tiles():
    assert xattn.explain(X, X, X, implementation="dense").tiles is None
    assert "tiles" not in str(xattn.explain(X[..., :0, :], X, X))


@pytest.mark.slow
def test_under_jit_only_rules_that_are_not_traced_are_known():
    jax, found = need("jax"), []

    def look(x, lengths):
        found.append(xattn.explain(x, x, x, causal=True).tiles)
        found.append(xattn.explain(x, x, x, kv_lengths=lengths).tiles)

    jax.eval_shape(look, X, np.array([5, 9]))
    assert found == [xattn.explain(X, X, X, causal=True).tiles, None]
