"""The integrations on a GPU, beside what they replace."""

import copy
import importlib

import pytest
from tiny_models import IDS, LEFT, pair, torch

import xattn
from xattn.integrations.torch import flex_attention, varlen_attn

pytestmark = [pytest.mark.only(backend="torch-cuda"), pytest.mark.slow]


def normal(backend, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, *shape, generator=generator).to(backend.device, dtype)
    return [x.clone().requires_grad_() for x in x]


def with_gradients(out, inputs):
    return out, torch.autograd.grad(out.float().sin().sum(), inputs)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss", "bert"])
def test_a_models_logits_and_gradients(backend, name):
    ids, padding = IDS.to(backend.device), LEFT.to(backend.device)

    def run(model):
        model = copy.deepcopy(model).to(backend.device)
        logits = model(ids, attention_mask=padding).logits[padding.bool()]
        return with_gradients(logits, [model.get_input_embeddings().weight])

    torch.testing.assert_close(*map(run, pair(name)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_model_generates_the_same_tokens(backend, name):
    ids, padding = IDS.to(backend.device), LEFT.to(backend.device)

    def run(model):
        model = copy.deepcopy(model).to(backend.device)
        return model.generate(ids, attention_mask=padding, max_new_tokens=5, do_sample=False)

    assert torch.equal(*map(run, pair(name)))


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 3)])
def test_varlen_attn_is_pytorchs(backend, window):
    theirs = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    q_bounds, k_bounds = (
        torch.tensor([[0, 30, 31, 200], [0, 80, 160, 340]]).to(backend.device).int()
    )
    qkv = normal(backend, 200, 4, 64, dtype=torch.bfloat16)[:1]
    qkv += normal(backend, 340, 4, 64, dtype=torch.bfloat16)[1:]
    results = [
        with_gradients(attend(*qkv, q_bounds, k_bounds, 169, 180, window_size=window), qkv)
        for attend in (varlen_attn, theirs)
    ]
    torch.testing.assert_close(*results, atol=4e-2, rtol=4e-2)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_is_pytorchs(backend):
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    qkv, slopes = normal(backend, 2, 2, 300, 32), torch.tensor([0.1, 0.02], device=backend.device)
    mask = flex.create_block_mask(
        lambda b, h, i, j: (j <= i) & (i - j < 150), None, None, 300, 300, backend.device
    )
    results = [
        with_gradients(attend(*qkv, lambda s, b, h, i, j: s - slopes[h] * (i - j), mask), qkv)
        for attend in (flex_attention, flex.flex_attention)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Inductor's own, as it is imported
def test_inductor_compiles_around_a_call(backend):
    qkv = normal(backend, 2, 2, 200, 32)

    def attend(q, k, v):
        return xattn.attention(q.tanh(), k, v, causal=True, softcap=5.0, dropout=0.1, seed=1) * 2

    results = [
        with_gradients(f(*qkv), qkv) for f in (torch.compile(attend, fullgraph=True), attend)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
