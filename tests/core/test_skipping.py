"""Tiles that no query sees cost nothing. The tests count scores computed, not seconds."""

import itertools
import math

import numpy as np
import pytest
from backends import tiles

import xattn
from xattn._core.tape import Tape

LENGTH = 256
PLACES = np.arange(LENGTH)
# options, and the largest share of the L x S scores that tiles of 16 x 16 need
SPARSE = {
    "causal": ({"causal": True}, 0.55),
    "window": ({"window": (15, 0)}, 0.15),
    "offset": ({"causal": True, "q_offset": np.array([-128])}, 0.16),
    "kv_lengths": ({"kv_lengths": np.array([60])}, 0.26),
    "documents": ({"segment_ids": np.array([7, 2, 9, 4])[PLACES // 64]}, 0.26),
    "mask": ({"mask": PLACES[:, None] // 64 == PLACES // 64}, 0.26),
    "gap": ({"mask": (PLACES < 32) | (PLACES >= 224)}, 0.26),
    "left-padding": ({"mask": PLACES >= 192}, 0.26),
}


@pytest.fixture
def computed(backend, monkeypatch):
    """A list that gains the size of each tile of scores, at the moment that it is computed."""
    sizes, watch = [], Tape.watch

    def counting(tape, name, x, *index):
        size = math.prod(x.shape) if name == "product" else 0
        if backend.framework == "jax":
            backend.module.debug.callback(lambda: sizes.append(size))
        else:
            sizes.append(size)
        return watch(tape, name, x, *index)

    monkeypatch.setattr(Tape, "watch", counting)
    return sizes


def shares(cell, computed, options):
    """Return the share of all scores that the forward pass computes, and the backward pass."""
    # No other test has this depth, so JAX shares no compiled program with one.
    (x,), options = cell.backend.arrays((cell.normal((1, 1, LENGTH, 11)), options))

    def share_after(result):
        cell.backend.numpy(result)
        if cell.backend.framework == "jax":
            cell.backend.module.effects_barrier()
        share = sum(computed) / LENGTH**2
        computed.clear()
        return share

    with tiles(16, 16):
        out, pullback = xattn.attention_vjp(x, x, x, implementation=cell.implementation, **options)
        return share_after(out), share_after(pullback(x)[0])


@pytest.mark.only(dtype="float32", implementation="tiled")
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *itertools.product(["numpy", "strict", "torch"], [*SPARSE, "nothing-hidden"]),
        *itertools.product(["jax"], ["window", "kv_lengths", "documents", "gap"]),
    ],
    indirect=["backend"],
)
def test_hidden_tiles_are_skipped_forward_and_backward(cell, computed, case):
    options, most = SPARSE.get(case, ({}, 1))
    for share in shares(cell, computed, options):
        assert most / 2 < share <= most
