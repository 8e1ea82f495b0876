"""Numbers beyond a limit, and things that only look like arrays, get an error that says so."""

import warnings

import numpy as np
import pytest
from backends import TORCH, UNJITTED

import xattn

pytestmark = pytest.mark.only(backend=UNJITTED)


@pytest.mark.parametrize("function", [xattn.attention, xattn.attention_vjp, xattn.explain])
@pytest.mark.parametrize(
    ("name", "value", "limit"),
    [
        ("softcap", 1e39, "3.4e+38"),
        ("softcap", 10**400, "3.4e+38"),
        ("softcap", 1e-50, "1.2e-38"),
        ("scale", 10**400, "3.4e+38"),
        ("scale", -1e39, "3.4e+38"),
        ("scale", np.array(1e39), "3.4e+38"),
        ("q_offset", 10**400, str(2**30)),
        ("q_offset", 10**5000, str(2**30)),
        ("kv_lengths", 2**32 + 1, "[0, 3]"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_the_error_gives_the_limit(backend, function, name, value, limit):
    x = backend.array(np.ones((3, 2)))
    with pytest.raises(ValueError, match=name) as error:
        function(x, x, x, **{name: value})
    assert limit in str(error.value)
    assert len(str(error.value)) < 300


@pytest.mark.only(dtype="float32")
@pytest.mark.uses("softcap")
@pytest.mark.parametrize("softcap", [3e38, 1e30])
def test_a_huge_softcap_within_the_limit_changes_nothing(cell, softcap):
    inputs = cell.normal((5, 4), (7, 4), (7, 4))
    cell.assert_close(cell.attention(*inputs, softcap=softcap), xattn.attention(*inputs))


@pytest.mark.parametrize("length", [0, 8])
def test_too_many_ranks(backend, length):
    with pytest.raises(ValueError, match=str(2**20)):
        xattn.ring_shard(backend.array(np.ones(length)), 10**12, axis=0)


@pytest.mark.parametrize("name", ["bias", "mask"])
def test_a_function_as_an_array(backend, name):
    x = backend.array(np.ones((3, 2)))
    with pytest.raises(TypeError, match=rf"{name} must be an array, and is a function\. \w+"):
        xattn.attention(x, x, x, **{name: lambda b, h, i, j: i >= j})


@pytest.mark.only(backend=TORCH)
@pytest.mark.parametrize("layout", ["jagged", "strided"])
@pytest.mark.parametrize("name", ["q", "v", "bias"])
def test_a_nested_tensor(backend, layout, name):
    torch = backend.module
    parts = [backend.array(np.ones((n, 2, 4))) for n in (2, 3)]
    with warnings.catch_warnings(action="ignore"):  # that they are a prototype
        nested = torch.nested.nested_tensor(parts, layout=getattr(torch, layout))
    given = dict.fromkeys("qkv", backend.array(np.ones((2, 3, 2, 4)))) | {name: nested}
    with pytest.raises(TypeError, match=f"{name} is a nested tensor.*segment_ids.*kv_lengths"):
        xattn.attention(*map(given.get, "qkv"), layout="bshd", bias=given.get("bias"))


def ones(backend, length):
    """``(length, 1)``, in four bytes."""
    return backend.module.broadcast_to(backend.array(np.ones((1, 1)), "float32"), (length, 1))


@pytest.mark.only(backend=("numpy", "torch"))
@pytest.mark.parametrize("function", [xattn.attention, xattn.attention_vjp, xattn.explain])
@pytest.mark.parametrize("implementation_", ["auto", "tiled"])
def test_more_tokens_than_int32_can_count(backend, function, implementation_):
    one, many = ones(backend, 1), ones(backend, 2**31)
    with pytest.raises(ValueError, match="at most 2,147,418,112 keys"):
        function(one, many, many, window=(3, 0), implementation=implementation_)
    with pytest.raises(ValueError, match="at most 1,073,676,288 queries"):
        function(many, one, one, implementation=implementation_)


@pytest.mark.only(backend=("numpy", "torch"))
@pytest.mark.parametrize("implementation_", ["llvm", "tiled"])
def test_the_most_keys_give_the_right_result(backend, implementation_):
    one, many = ones(backend, 1), ones(backend, 2**31 - 2**16)
    out, lse = xattn.attention(
        one, many, many, window=(3, 0), return_lse=True, implementation=implementation_
    )
    assert (float(out[0, 0]), float(lse[0])) == pytest.approx((1, 1 + np.log(4)))


def test_two_biases(backend):
    x, bias = backend.array(np.ones((2, 3, 4))), backend.array(np.ones((3, 3)))
    for pair in (bias, bias), (bias, bias[0, :]):
        with pytest.raises(TypeError, match=r"Add them.*score_mod"):
            xattn.attention(x, x, x, bias=pair)
