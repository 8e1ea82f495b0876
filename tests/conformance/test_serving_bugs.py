"""The bugs of paged, packed, split and backward kernels. The benchmark checks all fifteen."""

import numpy as np
import pytest
from backends import need

from xattn.conformance import check

# name: (cause, a part of the message, the longest input that it needs)
CHEAP = {
    "unmasked_page_tail": ("padding-nan", "NaN in the slots past the lengths", 20),
    "one_page_per_tile": ("dropped-tile", "page size 80", 100),
    "cascade_covers_queries": ("shared-pages", "a common prefix", 150),
    "finite_mask": ("empty-rows", "gives hidden values", 20),
    "key_tiles_rounded_apart": ("mask", "does not see key 64", 150),
    "idle_split_keeps_zero_lse": ("accuracy", "length 2050", 2400),
    "merge_max_from_zero": ("no-max-subtraction", "underflows", 300),
    "blind_row_lse_unguarded": ("gradient", "L > S", 20),
}


@pytest.fixture
def planted():
    need("torch")
    from conformance.planted import serving_bugs

    return serving_bugs


def results(function, twin, arguments):
    if twin != "backward":
        return [function(*arguments)]
    *inputs, d_out = arguments
    return [x.numpy() for x in need("torch").autograd.grad(function(*inputs), inputs, d_out)]


def test_each_bug_changes_a_result(planted):
    for name, (function, twin, _, witness) in planted.BUGS.items():
        found, right = (
            results(each, twin, witness()) for each in (function, planted.CORRECT[twin].function)
        )
        assert all(np.isfinite(x).all() for x in right), name
        assert not all(map(lambda a, b: np.allclose(a, b, 1e-3, 1e-3), found, right)), name


@pytest.mark.slow
@pytest.mark.parametrize("name", CHEAP)
def test_a_bug_is_caught_and_named(planted, name):
    cause, evidence, length = CHEAP[name]
    bug = planted.BUGS[name]
    _, storage, backend = planted.CORRECT[bug.twin]
    sizes = {"heads": 1, "head_dim": 16, "max_length": length}
    (failure,) = check(
        bug.function, backend=backend, storage=storage, dtypes="float32", **sizes
    ).failures
    assert failure.cause == cause and evidence in failure.message, failure.message
