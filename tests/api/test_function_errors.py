"""A function that cannot be traced gets an error that names the cause and the fix."""

import math
import types
from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace as xp

import xattn

pytestmark = pytest.mark.only(backend=("numpy", "strict", "torch", "jax"))

# Score functions of the score, the key's index and a table, and what the error must say.
UNTRACEABLE = {
    "if": (lambda s, j, t: s if j > 2 else -s, "branches.*xp.where"),
    "and": (lambda s, j, t: s * (j > 2 and j < 5), "branches.*&"),
    "chained": (lambda s, j, t: s * (2 < j < 5), "branches"),
    "max": (lambda s, j, t: max(s, 0.0), "branches.*xp.maximum"),
    "reduction": (lambda s, j, t: s - xp(s).max(s), "max, which is a reduction.*beforehand"),
    "method": (lambda s, j, t: s - t.sum(), "sum, which is a reduction"),
    "matmul": (lambda s, j, t: xp(s).matmul(s, s), "matmul.*not an elementwise"),
    "int": (lambda s, j, t: j, "must return floats.*astype"),
    "bool": (lambda s, j, t: s > 0, "must return floats"),
    "none": (lambda s, j, t: None, "must return one float.*NoneType"),
    "tuple": (lambda s, j, t: (s, s), "must return one float.*tuple"),
    "math": (lambda s, j, t: math.exp(s), "Python number.*array_namespace"),
    "numpy": (lambda s, j, t: np.exp(s), "another library.*array_namespace"),
    "numpy-table": (lambda s, j, t: s + np.exp(t)[j, j], "another library"),
    "list": (lambda s, j, t: s + [1.0, 2.0][j], "Python number"),
    "few-indices": (lambda s, j, t: s + t[j], r"whole array of shape \(3, 4\)"),
    "many-indices": (lambda s, j, t: s + t[j, j, j], "one integer for each axis"),
    "slice": (lambda s, j, t: s + t[:, j], "one integer for each axis"),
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
@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_a_captured_array(backend, use):
    table = backend.array(np.ones(5))
    with pytest.raises(TypeError, match=r"captured.*functools\.partial"):
        call(backend, score_mod=lambda s, b, h, i, j: use(s, j, table))


@pytest.mark.only(backend=("torch", "jax"))
def test_a_function_of_the_framework(backend):
    tanh = getattr(backend.module, "numpy", backend.module).tanh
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
