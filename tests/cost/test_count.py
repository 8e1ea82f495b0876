"""The counts, against known values, brute force and PyTorch's FLOP counter."""

import doctest
from dataclasses import replace

import numpy as np
import pytest
from backends import need
from hypothesis import example, given, settings
from hypothesis import strategies as st

import xattn.cost
from xattn.cost import crossover, layer_flops
from xattn.cost._api import make_layer
from xattn.cost._count import stack_cost, stack_crossover

GPT2 = {"heads": 12, "head_dim": 64}
sides = st.none() | st.integers(0, 12)
masks = st.fixed_dictionaries({"causal": st.booleans(), "window": st.tuples(sides, sides)})


@pytest.mark.parametrize(
    ("length", "attention", "ffn", "share"),
    [
        (128, 0.65, 1.21, 2.7),
        (512, 3.22, 4.83, 10.0),
        (1024, 8.05, 9.66, 18.2),
        (2048, 22.55, 19.33, 30.8),
        (4096, 70.87, 38.65, 47.1),
        (8192, 244.81, 77.31, 64.0),
    ],
)
def test_gpt2_small(length, attention, ffn, share):
    cost = layer_flops(length, **GPT2)
    assert round(cost.attention / 1e9, 2) == attention
    assert round(cost.ffn / 1e9, 2) == ffn
    assert round(100 * cost.quadratic_share, 1) == share
    assert cost.quadratic == 4 * length**2 * 768


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3072),
        ({"causal": True}, 6143),
        ({"kv_heads": 1}, 3072),
        ({"gated": True}, 4608),
        ({"active_experts": 2, "shared_ffn_dim": 1024}, 7168),
        ({"model_dim": 384, "ffn_dim": 3072}, 1536),
        ({"window": (255, 0)}, None),
        # A window of exactly 3072 keys comes ever closer; one more key gets there.
        ({"window": (3071, 0)}, None),
        ({"window": (3072, 0)}, 3072 * 3073 // 2),
        ({"model_dim": 768, "ffn_dim": 10**5, "window": (10**5, 0)}, 10**5 * (10**5 + 1) // 2),
    ],
)
def test_crossover(options, expected):
    assert crossover(**GPT2, **options) == expected


@settings(max_examples=200)
@given(length=st.integers(0, 20), mask=masks)
@pytest.mark.slow
def test_pairs_are_those_of_the_mask(length, mask):
    i, j = np.indices((length, length))
    left, right = (length if side is None else side for side in mask["window"])
    visible = (i - left <= j) & (j <= i + right) & ((j <= i) | (not mask["causal"]))
    assert layer_flops(length, heads=3, head_dim=5, **mask).quadratic == 4 * 15 * visible.sum()


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(1, 14), masks), min_size=1, max_size=2))
@example([(1, {"window": (0, 0)})])
def test_crossover_is_the_first_length_that_reaches(kinds):
    stack = {make_layer(1, 1, ffn_dim=width, **mask): 1 for width, mask in kinds}
    costs = (stack_cost(stack, length) for length in range(1, 400))
    first = next((n for n, cost in enumerate(costs, 1) if cost.quadratic >= cost.ffn), None)
    assert stack_crossover(stack) == first


@settings(max_examples=100)
@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 20), st.booleans(), st.booleans())
def test_chunks_cross_at_the_first_length_that_reaches(width, chunk, count, causal, alone):
    full = make_layer(1, 1, ffn_dim=width, causal=causal)
    stack = {replace(full, chunk=chunk): count, **({} if alone else {full: 1})}
    costs = (stack_cost(stack, length) for length in range(1, 600))
    first = next((n for n, cost in enumerate(costs, 1) if cost.quadratic >= cost.ffn), None)
    assert stack_crossover(stack) == first


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_heads": 2, "model_dim": 20},
        {"ffn_dim": 11, "gated": True},
        {"ffn_dim": 7, "gated": True, "active_experts": 3, "shared_ffn_dim": 9},
    ],
)
def test_against_the_flop_counter(options):
    torch = need("torch")
    from torch.utils.flop_counter import FlopCounterMode

    length, heads, head_dim = 13, 6, 4
    layer = make_layer(heads, head_dim, **options)
    x = torch.ones(length, layer.model_dim)

    def linear(x, width):
        return torch.nn.Linear(x.shape[-1], width)(x)

    with FlopCounterMode(display=False) as attention:
        q, k, v = (
            linear(x, n * head_dim).view(1, length, n, head_dim).transpose(1, 2)
            for n in (heads, layer.kv_heads, layer.kv_heads)
        )
        with (
            FlopCounterMode(display=False) as quadratic,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        linear(out.transpose(1, 2).reshape(length, -1), layer.model_dim)
    with FlopCounterMode(display=False) as ffn:
        for width in filter(None, [layer.ffn_dim] * layer.active_experts + [layer.shared_ffn_dim]):
            hidden = linear(x, width).relu()
            linear(hidden * linear(x, width) if layer.gated else hidden, layer.model_dim)

    cost = layer_flops(length, heads=heads, head_dim=head_dim, itemsize=4, **options)
    assert cost.attention == attention.get_total_flops()
    assert cost.quadratic == quadratic.get_total_flops()
    assert cost.ffn == ffn.get_total_flops()
    assert cost.kv_cache_bytes == k.nbytes + v.nbytes
    assert cost.score_bytes == heads * (q[0, 0] @ k[0, 0].T).nbytes


def test_a_window_bounds_the_cache_but_not_the_score_matrix():
    cost = layer_flops(1000, **GPT2, causal=True, window=(127, None))
    assert cost.kv_cache_bytes == layer_flops(128, **GPT2).kv_cache_bytes == 2 * 128 * 768 * 2
    assert cost.score_bytes == 12 * 1000 * 1000 * 2


def test_no_tokens_cost_nothing():
    cost = layer_flops(0, **GPT2)
    assert (cost.attention, cost.ffn, cost.quadratic_share, cost.kv_cache_bytes) == (0, 0, 0, 0)


def test_numpy_integers_do_not_overflow():
    cost = layer_flops(np.int32(2**30), heads=np.int32(12), head_dim=np.int64(64))
    assert cost.quadratic == 4 * 2**60 * 768


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seq_len": -1}, ValueError, "seq_len must be at least 0, got -1"),
        ({"seq_len": 1.5}, TypeError, "seq_len must be an integer"),
        ({"heads": 0}, ValueError, "heads must be at least 1"),
        ({"head_dim": True}, TypeError, "head_dim must be an integer"),
        ({"kv_heads": 5}, ValueError, "multiple of kv_heads, got 12 and 5"),
        ({"gated": "no"}, TypeError, "gated must be True or False"),
        ({"window": 256}, TypeError, r"the last 256 tokens are \(255, 0\)"),
        ({"window": (-1, 0)}, ValueError, "window must be at least 0"),
        ({"itemsize": 0}, ValueError, "itemsize must be at least 1"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        layer_flops(**{"seq_len": 8, **GPT2, **options})


@pytest.mark.parametrize("module", [xattn.cost, xattn.cost._api])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
