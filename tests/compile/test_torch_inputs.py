"""Tensors whose numbers are not simply at `data_ptr()` give the right result, or an error."""

import warnings

import pytest
from backends import assert_close, need, need_jit_trace, normal

import xattn

torch = need("torch")


class Wrapper(torch.Tensor):
    """Holds no memory itself, like DTensor and the results of functional collectives."""

    def __new__(cls, inner):
        x = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        x.held = inner
        return x

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        each = torch.utils._pytree.tree_map_only
        args, kwargs = each(cls, lambda x: x.held, (args, kwargs or {}))
        return each(torch.Tensor, cls, function(*args, **kwargs))


class Plain(torch.Tensor):
    pass


def unwrap(x):
    return getattr(x, "held", x).detach().as_subclass(torch.Tensor)


def tensors(length=9, seed=0):
    return [torch.tensor(x).float() for x in normal(*[(2, 2, length, 8)] * 4, seed=seed)]


def results(q, k, v, d_out, bias, implementation):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out = xattn.attention(q, k, v, causal=True, bias=bias, implementation=implementation)
    return out, *torch.autograd.grad(out, (q, k, v), d_out)


KINDS = {
    "wrapper": Wrapper,
    "subclass": lambda x: x.as_subclass(Plain),
    "negated-view": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["q", "v", "bias", "d_out"])
def test_one_unusual_tensor(kind, name):
    given = dict(zip(("q", "k", "v", "d_out"), tensors(), strict=True))
    given["bias"] = torch.tensor(normal((9, 9))[0]).float()
    expected = results(**given, implementation="dense")
    found = results(**given | {name: KINDS[kind](given[name])}, implementation="auto")
    for x, y in zip(found, expected, strict=True):
        assert_close(unwrap(x), unwrap(y), "float32")


def test_the_named_kernel_refuses_a_wrapper():
    q, k, v, _ = tensors()
    with pytest.raises(ValueError, match="Wrapper"):
        xattn.attention(q, Wrapper(k), v, implementation="llvm")


@pytest.mark.parametrize("length", [24, 50])
def test_jit_trace_keeps_nothing_of_the_example(length):
    def attend(q, k, v, lengths):
        return xattn.attention(q, k, v, window=(5, 0), kv_lengths=lengths)

    with warnings.catch_warnings(action="ignore"):  # of deprecation, and of each size that is read
        traced = need_jit_trace()(attend, (*tensors(24)[:3], torch.tensor([24, 24])))
    later = *tensors(length, seed=1)[:3], torch.tensor([3, length])
    assert_close(traced(*later), attend(*later), "float32")


@pytest.mark.parametrize("asked", ["auto", "tiled", "dense", "sdpa"])
@pytest.mark.parametrize(("kept", "cause"), [(0, "no memory"), (316, "only 316 of its 320 bytes")])
@pytest.mark.parametrize("step", [1, 2])
def test_a_view_of_freed_or_shrunk_storage_is_refused(asked, kept, cause, step):
    q, k = torch.ones(3, 8), torch.ones(2, 5, 8)[1, ::step]
    xattn.attention(q, k, k, implementation=asked)
    k.untyped_storage().resize_(kept)
    with pytest.raises((ValueError, RuntimeError), match=f"{cause}|storage of size {kept}"):
        xattn.attention(q, k, k, implementation=asked)


def test_storage_that_is_shrunk_before_the_backward_pass_is_refused():
    q, k = torch.ones(3, 8, requires_grad=True), torch.ones(5, 8)
    out = xattn.attention(q, k, k)
    k.untyped_storage().resize_(32)
    with pytest.raises(ValueError, match="only 32 of its 160 bytes"):
        out.sum().backward()
