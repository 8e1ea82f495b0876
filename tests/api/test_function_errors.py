"""A function that cannot be traced gets an error that names the cause and the fix."""

import math
import types
from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace as xp
from variants import check

import xattn
from xattn._compile.user.trace import MOST_DEPTH

pytestmark = pytest.mark.only(backend=("numpy", "strict", "torch", "jax"))

# Score functions of the score, the key's index and a table, and what the error must say.
UNTRACEABLE = {
    "if": (lambda s, j, t: s if j > 2 else -s, "branches.*xp.where"),
    "and": (lambda s, j, t: s * (j > 2 and j < 5), "branches.*&"),
    "chained": (lambda s, j, t: s * (2 < j < 5), "branches"),
    "max": (lambda s, j, t: max(s, 0.0), "branches.*xp.maximum"),
    "reduction": (lambda s, j, t: s - xp(s).max(s), "max, which is a reduction.*beforehand"),
    "method": (lambda s, j, t: s - s.sum(), "sum, which is a reduction, on a single number"),
    "matmul": (lambda s, j, t: xp(s).matmul(s, s), "matmul.*not an elementwise"),
    "int": (lambda s, j, t: j, "must return floats.*astype"),
    "bool": (lambda s, j, t: s > 0, "must return floats"),
    "none": (lambda s, j, t: None, "must return one float.*NoneType"),
    "tuple": (lambda s, j, t: (s, s), "must return one float.*tuple"),
    "math": (lambda s, j, t: math.exp(s), "Python number.*array_namespace"),
    "numpy": (lambda s, j, t: np.exp(s), "another library.*array_namespace"),
    "numpy-table": (lambda s, j, t: s + np.exp(t)[j, j], "another library"),
    "list": (lambda s, j, t: s + [1.0, 2.0][j], "Python number"),
    "few-indices": (lambda s, j, t: s + t[j], r"whole array of shape \(4,\)"),
    "many-indices": (lambda s, j, t: s + t[j, j, j], "one integer for each axis"),
    "slice": (lambda s, j, t: s + t[0, j : j + 2].sum(), "slices an array by an argument"),
    "narrow": (lambda s, j, t: s + xp(s).astype(j, "int8"), "casts to int8"),
    "float-index": (lambda s, j, t: s + t[j / 2, j], "by floats or booleans.*astype"),
    "brackets": (lambda s, j, t: s * (s > 0.5 & j), "bitwise operator to floats"),
    "string": (lambda s, j, t: s + "1", "computes with a str"),
}


def call(backend, **functions):
    x = backend.array(np.ones((2, 5, 4)))
    return backend.numpy(xattn.attention(x, x, x, **functions))


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("case", UNTRACEABLE)
def test_what_cannot_be_traced(backend, case):
    function, cause = UNTRACEABLE[case]
    score_mod = partial(lambda s, b, h, i, j, t: function(s, j, t), t=np.ones((3, 4)))
    with pytest.raises(TypeError, match=f"score_mod .*{cause}"):
        call(backend, score_mod=score_mod)


@pytest.mark.parametrize(
    "use",
    [
        lambda s, j, t: s + t[j],
        lambda s, j, t: s + t[0:1],
        lambda s, j, t: t * s,
        lambda s, j, t: xp(s).where(j > 1, s, t),
    ],
    ids=["indexed", "right", "left", "argument"],
)
@pytest.mark.only(backend=("numpy", "jax"))
def test_a_captured_array_that_is_no_tensor(backend, use):
    table = backend.array(np.ones(5))
    with pytest.raises(TypeError, match=r"captured.*functools\.partial"):
        call(backend, score_mod=lambda s, b, h, i, j: use(s, j, table))


@pytest.mark.only(backend="jax")
def test_a_function_of_jax(backend):
    tanh = backend.module.numpy.tanh
    with pytest.raises(TypeError, match="array_namespace"):
        call(backend, score_mod=lambda s, b, h, i, j: tanh(s))


def test_wrong_results_and_arguments(backend):
    with pytest.raises(TypeError, match=r"mask_mod must return bools.*Compare"):
        call(backend, mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(TypeError, match=r"mask_mod must be a function.*mask="):
        call(backend, mask_mod=backend.array(np.ones(5, bool)))
    with pytest.raises(TypeError, match=r"score_mod must be a function.*bias="):
        call(backend, score_mod=1.0)
    with pytest.raises(TypeError, match="must be real or boolean"):
        table = backend.array(np.ones(5, np.complex64))
        call(backend, mask_mod=partial(lambda b, h, i, j, t: t[j] > 0, t=table))
    with pytest.raises(ValueError, match=r"4294967296.*int32"):
        call(backend, mask_mod=lambda b, h, i, j: j < 2**32)


@pytest.mark.only(backend="numpy")
def test_the_users_own_error_passes_through(backend):
    with pytest.raises(IndexError, match="tuple index"):
        call(backend, mask_mod=lambda b, h, i, j: j < (1, 2)[len("abc")])


@pytest.mark.only(backend="numpy")
def test_a_partial_may_hold_things_that_are_not_arrays(backend):
    def score_mod(score, b, h, q_idx, kv_idx, *, config):
        floor = xp(score).asarray(config.floor, dtype=score.dtype, device=score.device)
        return xp(score).where(score > 10**10, floor, score)

    config = types.SimpleNamespace(dtype="float32", floor=np.float32(-1))
    out = call(backend, score_mod=partial(score_mod, config=config), implementation="tiled")
    np.testing.assert_allclose(out, 1, rtol=1e-6)


TIMES = 1_700_000_000_000 + np.arange(5) * 1_728_000_000


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_an_array_beyond_int32_is_refused(backend, dtype):
    def earlier(b, h, q_idx, kv_idx, *, times):
        return times[kv_idx] <= times[q_idx]

    times = TIMES.astype(dtype)
    own = [backend.array(times)] if dtype == "int64" and backend.framework != "jax" else []
    for given in (times, *own):
        with pytest.raises(ValueError, match=f"mask_mod holds .* to {times.max()}.*int32"):
            call(backend, mask_mod=partial(earlier, times=given), implementation="tiled")


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize(
    "wide",
    [
        lambda j: j * 2**20 * 2**10,
        lambda j: (j + 2**31 - 3) // 2,
        lambda j: j << 30,
        lambda j: (j + 6) ** 10,
        lambda j: -(j % 3) * 2**30 - 1,
        lambda j: xp(j).astype(j * 1e9, xp(j).int64),
    ],
)
def test_int64_is_refused_where_int32_is_not_enough(backend, wide):
    def mask_mod(b, h, q_idx, kv_idx):
        return wide(xp(kv_idx).astype(kv_idx, xp(kv_idx).int64)) > 0

    with pytest.raises(ValueError, match=r"mask_mod computes int64 values that may reach.*int32"):
        call(backend, mask_mod=mask_mod)


def test_int64_that_fits_is_computed_and_int32_wraps():
    def mask_mod(b, h, q_idx, kv_idx):
        to = xp(kv_idx)
        wide = to.astype(kv_idx, to.int64) * 2**28 % 7 + 2 ** to.astype(q_idx, to.int64)
        return (to.astype(wide, to.int32) * 2**30 + kv_idx * 2**30) > 0

    x, j = np.zeros((8, 1)), np.arange(8, dtype=np.int32)
    seen = xattn.attention_weights(x, x, mask_mod=mask_mod) > 0
    assert seen.any() and (seen == mask_mod(0, 0, j[:, None], j)).all()


def chain(length):
    def score_mod(score, b, h, q_idx, kv_idx):
        for _ in range(length):
            score = -score
        return score

    return score_mod


@pytest.mark.only(backend="numpy")
def test_a_function_that_is_too_deep_names_the_limit(backend):
    with pytest.raises(ValueError, match=f"chain of 2000 steps.*limit is {MOST_DEPTH}"):
        call(backend, score_mod=chain(2000))
    mask_mod = xattn.mods.prefix_lm(1)
    for _ in range(600):
        mask_mod = xattn.mods.all_of(xattn.mods.any_of(mask_mod))
    with pytest.raises(ValueError, match="nests its functions deeper"):
        call(backend, mask_mod=mask_mod)


@pytest.mark.slow
@pytest.mark.uses("score_mod")
@pytest.mark.only(backend="torch", dtype="float32", implementation=("llvm", "triton"))
def test_the_deepest_function_compiles(cell):
    check(cell, cell.normal(*[(1, 1, 5, 8)] * 3), {}, score_mod=chain(MOST_DEPTH))


@pytest.mark.slow
@pytest.mark.uses("score_mod")
@pytest.mark.only(backend="torch", dtype="float32", implementation=("llvm", "triton"))
def test_a_shallow_function_may_read_the_score_in_many_steps(cell):
    """The score's gradient then has as many terms."""

    def score_mod(score, b, h, q_idx, kv_idx):
        terms = [score * (n / 2**17) for n in range(512)]
        while len(terms) > 1:
            terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
        return terms[0]

    check(cell, cell.normal(*[(1, 1, 5, 8)] * 3), {}, score_mod=score_mod)
