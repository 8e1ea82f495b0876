"""Bad input gets TypeError or ValueError that names the cause and the fix, on every backend."""

import inspect

import numpy as np
import pytest
from backends import TORCH, UNJITTED, Backend, assert_close, normal

import xattn

Q, KV = (2, 4, 5, 8), (2, 2, 7, 8)
BOOLS = np.ones((5, 7), bool)

BAD_SHAPES = {
    "depth": (Q, (2, 2, 7, 6), KV),
    "kv-lengths": (Q, KV, (2, 2, 6, 8)),
    "kv-heads": (Q, KV, (2, 4, 7, 8)),
    "groups": (Q, (2, 3, 7, 8), (2, 3, 7, 8)),
    "fewer-query-heads": ((2, 1, 5, 8), KV, KV),
    "no-key-heads": (Q, (2, 0, 7, 8), (2, 0, 7, 8)),
    "batch": (Q, (3, 2, 7, 8), (3, 2, 7, 8)),
    "one-axis": ((8,), (8,), (8,)),
}

# options, and the words that the message must hold
BAD_OPTIONS = {
    "float-mask": ({"mask": np.ones((5, 7))}, "mask != 0", "bias="),
    "integer-mask": ({"mask": np.ones((5, 7), int)}, "mask != 0"),
    "bool-bias": ({"bias": BOOLS}, "bias", "mask"),
    "padding-mask": ({"mask": np.ones((2, 7), bool)}, "mask[:, None, None, :]", "kv_lengths"),
    "mask-shape": ({"mask": np.ones((5, 6), bool)}, "mask", "(5, 6)"),
    "mask-widens-batch": ({"mask": np.ones((3, 2, 4, 5, 7), bool)}, "mask", "(3, 2, 4, 5, 7)"),
    "bias-shape": ({"bias": np.ones((3, 5, 7))}, "bias", "(3, 5, 7)"),
    "one-number-window": ({"window": 128}, "window", "(127, 0)"),
    "negative-window": ({"window": (-1, 0)}, "window", "-1", "None"),
    "fractional-window": ({"window": (1.5, 0)}, "window", "1.5"),
    "long-window": ({"window": (1, 2, 3)}, "window"),
    "scale-true": ({"scale": True}, "scale=1.0"),
    "scale-false": ({"scale": False}, "scale=1.0"),
    "scale-nan": ({"scale": np.nan}, "scale", "nan", "finite"),
    "scale-inf": ({"scale": np.inf}, "scale", "inf", "finite"),
    "scale-text": ({"scale": "1"}, "scale"),
    "softcap-zero": ({"softcap": 0}, "softcap", "0"),
    "softcap-negative": ({"softcap": -2.0}, "softcap", "-2"),
    "softcap-nan": ({"softcap": np.nan}, "softcap", "nan"),
    "dropout-one": ({"dropout": 1.0, "seed": 0}, "dropout", "[0, 1)"),
    "dropout-negative": ({"dropout": -0.1, "seed": 0}, "dropout", "-0.1", "[0, 1)"),
    "dropout-nan": ({"dropout": np.nan, "seed": 0}, "dropout", "[0, 1)"),
    "fractional-seed": ({"dropout": 0.1, "seed": 0.5}, "seed"),
    "many-seeds": ({"dropout": 0.1, "seed": np.array([1, 2, 3])}, "seed"),
    "layout": ({"layout": "bsdh"}, "layout", "bsdh", "bhsd", "bshd"),
    "causal-mask": ({"causal": BOOLS}, "causal"),
    "causal-text": ({"causal": "false"}, "causal"),
    "long-length": ({"kv_lengths": 8}, "kv_lengths", "8", "7"),
    "negative-length": ({"kv_lengths": -1}, "kv_lengths", "-1", "7"),
    "long-length-in-list": ({"kv_lengths": [3, 9]}, "kv_lengths", "7"),
    "float-lengths": ({"kv_lengths": np.array([3.0, 4.0])}, "kv_lengths", "integer"),
    "lengths-shape": ({"kv_lengths": np.array([3, 4, 5])}, "kv_lengths", "(3,)"),
    "float-offset": ({"causal": True, "q_offset": 1.5}, "q_offset"),
    "offset-shape": ({"causal": True, "q_offset": np.array([0, 1, 2])}, "q_offset", "(3,)"),
    "causal-needs-offset": ({"kv_lengths": 6, "causal": True}, "q_offset=kv_lengths - "),
    "window-needs-offset": ({"kv_lengths": 6, "window": (1, 1)}, "q_offset=kv_lengths - "),
    "alibi-needs-offset": ({"kv_lengths": 6, "alibi": np.ones(4)}, "q_offset=kv_lengths - "),
    "one-set-of-ids": ({"segment_ids": np.zeros((2, 7), int)}, "segment_ids", "pair"),
    "ids-length": ({"segment_ids": (np.zeros(5, int), np.zeros(6, int))}, "segment_ids", "(6,)"),
    "float-ids": ({"segment_ids": (np.zeros(5), np.zeros(7))}, "segment_ids", "integer"),
    "alibi-shape": ({"alibi": np.ones(2)}, "alibi", "(2,)", "(4,)"),
    "sinks-shape": ({"sinks": np.ones(3)}, "sinks", "(3,)", "(4,)"),
}


def message_of(function, *args, **options):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(*args, **options)
    return str(caught.value)


def assert_says(message, *words):
    assert not [word for word in words if word not in message], message


@pytest.fixture
def qkv(backend):
    return backend.arrays(normal(Q, KV, KV))


@pytest.mark.parametrize("case", BAD_SHAPES)
def test_shapes_that_do_not_fit_are_shown(backend, case):
    message = message_of(backend.call, xattn.attention, *backend.arrays(normal(*BAD_SHAPES[case])))
    assert_says(message, *(str(shape) for shape in BAD_SHAPES[case] if shape not in (Q, KV)))


def test_the_other_layout_is_suggested_only_where_it_fits(backend):
    def message(*shapes):
        return message_of(backend.call, xattn.attention, *backend.arrays(normal(*shapes)))

    assert_says(message((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)), 'layout="bshd"')
    assert 'layout="bshd"' not in message(*BAD_SHAPES["depth"])


@pytest.mark.parametrize("case", BAD_OPTIONS)
def test_bad_options(backend, qkv, case):
    options, *words = BAD_OPTIONS[case]
    options = backend.arrays(options)
    assert_says(message_of(backend.call, xattn.attention, *qkv, **options), *words)


@pytest.mark.only(backend="numpy")
@pytest.mark.parametrize("case", BAD_OPTIONS)
def test_the_siblings_check_options_too(qkv, case):
    options, *words = BAD_OPTIONS[case]
    assert_says(message_of(xattn.attention_vjp, *qkv, **options), *words)
    assert_says(message_of(xattn.attention_weights, *qkv[:2], **options), *words)
    if not {"dropout", "seed"} & options.keys():
        assert_says(message_of(xattn.attention_stats, *qkv[:2], **options), *words)


@pytest.mark.only(backend="numpy")
def test_statistics_take_no_dropout_and_a_flag_for_key_mass(qkv):
    assert_says(message_of(xattn.attention_stats, *qkv[:2], dropout=0.1), "unexpected", "dropout")
    assert_says(message_of(xattn.attention_stats, *qkv[:2], key_mass=1), "key_mass", "True")


def test_an_unknown_implementation(backend, qkv):
    message = message_of(backend.call, xattn.attention, *qkv, implementation="flash")
    assert_says(message, "implementation", "flash", "auto", "tiled", "dense", "fused")


@pytest.mark.only(backend=("numpy", "strict", "torch", "jax"))
def test_lengths_out_of_range_where_they_can_be_read(backend, qkv):
    for lengths in ([3, 8], [-1, 3]):
        message = message_of(xattn.attention, *qkv, kv_lengths=backend.array(lengths))
        assert_says(message, "kv_lengths", "0", "7")


@pytest.mark.only(backend=("jax-jit", "torch-cuda"))
@pytest.mark.slow
def test_lengths_are_clamped_where_they_cannot_be_read(backend, qkv):
    def attend(lengths):
        return backend.numpy(backend.call(xattn.attention, *qkv, kv_lengths=backend.array(lengths)))

    assert_close(attend([-4, 99]), attend([0, 7]), "float32")


@pytest.mark.parametrize("kind", ["int32", "bool", "complex64"])
def test_inputs_that_are_not_real_floats(backend, kind):
    inputs = [backend.array(np.ones(shape, kind)) for shape in (Q, KV, KV)]
    assert_says(message_of(backend.call, xattn.attention, *inputs), "q", kind)


@pytest.mark.only(dtype=("float64", "float16"))
def test_mixed_dtypes(backend, qkv, dtype):
    q, k, _ = qkv
    message = message_of(backend.call, xattn.attention, q, k, backend.array(np.ones(KV), dtype))
    assert_says(message, "v", dtype, "float32")


@pytest.mark.only(backend=UNJITTED)
def test_lists(qkv):
    assert_says(message_of(xattn.attention, qkv[0], [[1.0]], qkv[2]), "k", "list")
    assert_says(message_of(xattn.attention, [[1.0]], [[1.0]], [[1.0]]), "q", "list")


@pytest.mark.parametrize("names", [("torch", "numpy"), ("numpy", "jax"), ("jax", "torch")], ids=str)
def test_mixed_frameworks(names):
    first, second = (Backend(name).array(np.ones(Q)) for name in names)
    assert_says(message_of(xattn.attention, first, second, second).lower(), "q", "k", *names)


@pytest.mark.only(backend=("strict", *TORCH, "jax"))
def test_mixed_devices(backend, qkv):
    q, k, v = qkv
    if backend.framework == "jax":
        other = backend.module.devices("cpu")[1]
        k = backend.module.device_put(k, other)
    else:
        other = "meta" if backend.framework == "torch" else backend.module.Device("device2")
        k = backend.module.asarray(k, device=other)
    assert_says(message_of(xattn.attention, q, k, v), "k", str(other))


@pytest.mark.only(backend="strict")
def test_fused_says_when_there_is_no_kernel(backend, qkv):
    with pytest.raises(ValueError, match="fused"):
        backend.call(xattn.attention, *qkv, implementation="fused")


@pytest.mark.only(backend=TORCH)
def test_a_named_kernel_names_the_option_that_rules_it_out(qkv):
    with pytest.raises(ValueError, match="softcap"):
        xattn.attention(*qkv, softcap=5.0, implementation="sdpa")


@pytest.mark.parametrize(
    "name", ["attention", "attention_weights", "attention_vjp", "self_attention"]
)
def test_options_are_real_keywords_with_the_same_defaults(name):
    parameters = inspect.signature(getattr(xattn, name)).parameters
    assert all(p.kind is not p.VAR_KEYWORD for p in parameters.values())
    unset = "window q_offset kv_lengths segment_ids mask scale softcap bias alibi sinks seed"
    for option, default in (dict.fromkeys(unset.split()) | {"dropout": 0.0}).items():
        assert parameters[option].kind is inspect.Parameter.KEYWORD_ONLY
        assert parameters[option].default == default
