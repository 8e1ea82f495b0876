"""A call that repeats an earlier one skips its checks, and nobody can tell."""

import inspect
import weakref

import backends
import numpy as np
import pytest

import xattn
from xattn._api import repeats

torch = backends.need("torch")


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(repeats, "plans", {})


def tensors(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes]


def checked(q, k, v, **options):
    """By the route that checks everything, which gives the same bits."""
    return xattn.attention(q, k, v, return_lse=True, **options)[0]


@pytest.mark.parametrize(
    ("shapes", "layout"),
    [
        ([(5, 4), (7, 4), (7, 3)], "bhsd"),
        ([(5, 4), (7, 4), (7, 1)], "bshd"),
        ([(2, 6, 5, 4), (2, 2, 7, 4), (2, 2, 7, 3)], "bhsd"),
        ([(2, 5, 6, 4), (2, 7, 2, 4), (2, 7, 2, 1)], "bshd"),
        ([(5, 6, 4), (3, 1, 7, 1, 4), (2, 7, 1, 3)], "bshd"),
    ],
)
def test_new_arrays_of_the_same_shapes(shapes, layout):
    for seed in range(3):
        *qkv, bias, mask = tensors(*shapes, (5, 7), (7,), seed=seed)
        options = {"layout": layout, "bias": bias, "mask": mask > -1, "window": (3, 0)}
        assert torch.equal(xattn.attention(*qkv, **options), checked(*qkv, **options))
        assert len(repeats.plans) == 1


def test_every_option_tells_calls_apart():
    q, k, v, bias = tensors((2, 7, 4), (2, 7, 4), (2, 7, 4), (7, 7))
    changes = {
        "causal": False, "window": (1, 0), "q_offset": 2, "kv_lengths": 3, "mask": bias > 0,
        "segment_ids": [0] * 3 + [1] * 4, "scale": 2.0, "softcap": 0.5, "bias": bias,
        "alibi": [1.0, 2.0], "sinks": [1.0, 2.0], "layout": "bshd", "dropout": 0.5,
        "score_mod": lambda s, b, h, i, j: -s, "mask_mod": lambda b, h, i, j: j > 1,
    }  # fmt: skip
    others = {"q", "k", "v", "seed", "return_lse", "implementation"}
    assert changes.keys() | others == inspect.signature(xattn.attention).parameters.keys()
    first = xattn.attention(q, k, v, causal=True, seed=0)
    for name, value in changes.items():
        options = {"causal": True, "seed": 0, name: value}
        out = xattn.attention(q, k, v, **options)
        assert not torch.equal(out, first), name
        assert torch.equal(out, checked(q, k, v, **options)), name


def test_strides_dtypes_and_gradients_tell_calls_apart():
    (x,) = tensors((6, 6))
    xattn.attention(x, x, x)
    for y in (x.T, x.double(), x[:1].expand(6, 6), torch._neg_view(x)):
        assert torch.equal(xattn.attention(x.to(y.dtype), y, y), checked(x.to(y.dtype), y, y))
    assert xattn.attention(x, x, x.clone().requires_grad_()).requires_grad


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"window": (2, 0)}, {"window": (2.0, 0)}),
        ({"window": None}, {"window": (None,)}),
        ({"implementation": "auto"}, {"implementation": "cudnn"}),
    ],
)
def test_bad_input_is_still_refused(good, bad):
    (x,) = tensors((6, 4))
    xattn.attention(x, x, x, **good)
    assert repeats.plans
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        xattn.attention(x, x, x, **bad)


def test_what_autocast_allowed_is_not_remembered():
    (x,) = tensors((6, 4))
    with torch.autocast("cpu"):
        xattn.attention(x, x, x.bfloat16())
    with pytest.raises(TypeError, match="one dtype"):
        xattn.attention(x, x, x.bfloat16())


def test_plans_are_few_and_hold_no_array():
    (x,) = tensors((300, 4))
    for keys in range(1, 300):
        xattn.attention(x[:1], x, x, kv_lengths=keys)
    assert 0 < len(repeats.plans) <= 256
    held = weakref.ref(x)
    del x
    assert held() is None
