"""A seed drops the weights that it dropped in the release."""

import numpy as np
import pytest
from release.cases import DROPOUT, SCORES
from release.surface import RECORDED

import xattn

pytestmark = pytest.mark.only(
    backend=("numpy", "torch", "torch-cuda", "jax", "jax-gpu"), dtype="float32"
)

BATCH, _, _, KEYS = SCORES
# With equal scores and the identity for v, the output is the dropped weights.
Q, K = np.zeros(SCORES), np.zeros((BATCH, 2, KEYS, KEYS))


def assert_pattern(weights, case):
    with np.load(RECORDED / "dropout.npz") as patterns:
        expected = patterns[case] / (KEYS * (1 - DROPOUT[case]["dropout"]))
    np.testing.assert_allclose(weights, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("case", DROPOUT)
def test_attention_weights(backend, case):
    (q, k), options = backend.arrays(((Q, K), DROPOUT[case]))
    assert_pattern(backend.numpy(xattn.attention_weights(q, k, **options)), case)


@pytest.mark.uses("dropout")
@pytest.mark.parametrize("case", DROPOUT)
def test_attention(cell, case):
    assert_pattern(cell.attention(Q, K, K + np.eye(KEYS), **DROPOUT[case]), case)
