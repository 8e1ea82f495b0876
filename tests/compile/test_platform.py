"""The kernel that this machine gets. `.ci/platforms` and the workflow run this on others too."""

import os
import platform

import numpy as np
import pytest
from backends import assert_close, normal
from compile.jobs import assert_same_bits, both_passes, watch_jobs

import xattn
from xattn._compile.llvm import target

SHAPES = (2, 4, 70, 24), (2, 2, 300, 24), (2, 2, 300, 7), (2, 4, 70, 7)
OPTIONS = {
    "causal": {"causal": True},
    "many": {"window": (150, 4), "softcap": 3.0, "alibi": np.full(4, 0.125), "dropout": 0.2},
}


def test_the_default_call_is_compiled_for_this_cpu():
    """Without this, a platform could pass on the portable code, or on the emulator's host."""
    x = np.ones((3, 2), np.float32)
    assert xattn.explain(x, x, x).kernel == "llvm"
    assert target.host().is_arm == (platform.machine().lower() in ("aarch64", "arm64"))
    if lanes := os.environ.get("XATTN_TEST_LANES"):
        assert target.host().lanes("float32") == int(lanes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "name"), [("float32", "causal"), ("float32", "many"), ("float64", "causal")]
)
def test_both_passes_on_several_threads(precision, name):
    wide, options = normal(*SHAPES), OPTIONS[name] | {"seed": 1}
    with watch_jobs(threads=3):
        found = both_passes(*(x.astype(precision) for x in wide), **options)
    for result, expected in both_passes(*wide, "dense", **options).items():
        assert_close(found[result], expected, precision)


def test_decoding_gives_the_bits_of_prefill():
    q, k, v = (x.astype(np.float32) for x in normal(*SHAPES[:3]))
    prefill = xattn.attention(q, k, v, causal=True)
    assert_same_bits(xattn.attention(q[:, :, -1:], k, v, causal=True), prefill[:, :, -1:])
