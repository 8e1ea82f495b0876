"""A cache that a release pickled loads, holds its tokens and takes more."""

import pickle

import numpy as np
import pytest
from backends import assert_close
from release import cases_v2
from release.cases import CACHES, PREFILL, cache_tokens, laid_out
from release.surface import RECORDED, RELEASES

from xattn.conformance._reference import reference_attention


@pytest.mark.only(backend=("numpy", "torch", "jax"))
@pytest.mark.parametrize("case", CACHES, ids=str)
def test_a_cache_continues(backend, case):
    dtype, layout, lengths = case
    cache = pickle.loads((RECORDED / f"caches-{backend.name}.pickle").read_bytes())[case]
    assert (cache.capacity, cache.layout, tuple(cache.lengths.tolist())) == (7, layout, lengths)

    def native(x):
        return backend.array(laid_out(x, layout), dtype)

    def attend(q):
        return laid_out(backend.read(cache.attend(native(q)), dtype), layout)

    q, k, v = tokens = cache_tokens(dtype)
    prefill = attend(q[:, :, :PREFILL])
    cache = cache.append(native(k[:, :, PREFILL:]), native(v[:, :, PREFILL:]))
    step = attend(q[:, :, PREFILL:])
    for item, length in enumerate(lengths):
        own = [x[item][:, [*range(length), PREFILL]] for x in tokens]
        actual = np.concatenate([prefill[item, :, :length], step[item]], axis=1)
        assert_close(actual, reference_attention(*own, causal=True)[0], dtype)


@pytest.mark.only(backend=("numpy", "torch", "jax"))
@pytest.mark.parametrize("case", cases_v2.CACHES, ids=str)
def test_a_cache_of_the_second_version_continues(backend, case):
    dtype, layout, rolling, lengths = case
    cache = pickle.loads((RELEASES["v2"] / f"caches-{backend.name}.pickle").read_bytes())[case]
    assert (cache.capacity, cache.layout) == (cases_v2.CAPACITY, layout)
    assert tuple(cache.lengths.tolist()) == lengths

    tokens, window = cases_v2.cache_tokens(dtype), cases_v2.WINDOW if rolling else None
    q, k, v = (backend.array(laid_out(x[:, :, -1:], layout), dtype) for x in tokens)
    cache = cache.append(k, v)
    step = laid_out(backend.read(cache.attend(q, window=window), dtype), layout)
    for item, length in enumerate(lengths):
        own = [x[item][:, [*range(length), -1]] for x in tokens]
        assert_close(step[item], reference_attention(*own, window=window)[0][:, -1:], dtype)
    if max(lengths) > cases_v2.CAPACITY:  # it knows which tokens it has dropped
        with pytest.raises(ValueError, match="dropped"):
            cache.attend(q)
