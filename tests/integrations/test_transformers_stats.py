"""`record_stats` gives the statistics of the weights that a model's attention uses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_models import IDS, pair, torch

import xattn
from xattn.integrations.transformers import record_stats
from xattn.integrations.transformers._attention import attention_forward

# Shorter than any window: eager attention gives weights even to a token that sees no key.
PADDING = (torch.arange(14) < torch.tensor([[14], [11]])).long()

pytestmark = pytest.mark.slow


def assert_are_of(stats, weights):
    torch.testing.assert_close(stats.entropy, xattn.row_entropy(weights), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(stats.key_mass, weights.sum(-2), atol=1e-4, rtol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss", "bert"])
def test_each_layer_against_eager_weights(name):
    eager, ours = pair(name)
    with record_stats(key_mass=True) as records:
        logits = ours(IDS, attention_mask=PADDING).logits
        expected = eager(IDS, attention_mask=PADDING, output_attentions=True).attentions
    assert torch.equal(logits, ours(IDS, attention_mask=PADDING).logits)
    assert [module.layer_idx for module, _ in records] == [0, 1]
    assert {module for module, _ in records} <= set(ours.modules())
    for (_, stats), weights in zip(records, expected, strict=True):
        assert not stats.entropy.requires_grad
        assert_are_of(stats, weights.detach())


def test_each_step_of_generation():
    _, model = pair("llama")
    with record_stats(key_mass=True) as records:
        model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=2, min_new_tokens=2)
    lengths = [(stats.lse.shape[-1], stats.key_mass.shape[-1]) for _, stats in records]
    assert lengths == [(14, 14), (14, 14), (1, 15), (1, 15)]


@pytest.mark.parametrize("by_head", [None, torch.arange(4.0)], ids=["alone", "with s_aux"])
def test_a_sink_for_each_query(by_head):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, 9, 8), (2, 2, 9, 8), (2, 4, 9, 1)
    q, k, sinks = (torch.randn(shape, generator=generator) for shape in shapes)
    options = {"is_causal": True, "sinks": sinks, "s_aux": by_head, "output_attentions": True}
    with record_stats(key_mass=True) as records:
        _, weights = attention_forward(torch.nn.Module(), q, k, k, None, **options)
    assert_are_of(records[0][1], weights)


def test_blocks_nest_end_on_errors_and_keep_to_their_thread():
    _, model = pair("llama")
    with record_stats() as outer:
        with pytest.raises(KeyError), record_stats(key_mass=True) as inner:
            model(IDS)
            raise KeyError
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model, IDS).result()
        model(IDS)
    model(IDS)
    assert [stats.key_mass is None for _, stats in outer] == [True] * 4
    assert [stats.key_mass is None for _, stats in inner] == [False] * 2


def test_a_compiled_model_records_only_inside_the_block():
    _, model = pair("llama")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    inputs = {"input_ids": IDS, "attention_mask": PADDING, "use_cache": False}
    with torch.no_grad():
        compiled(**inputs)
        with record_stats() as expected:
            model(**inputs)
        for _ in range(2):
            with record_stats() as records:
                compiled(**inputs)
        compiled(**inputs)
    assert [module for module, _ in records] == [module for module, _ in expected]
    torch.testing.assert_close([x.entropy for _, x in records], [x.entropy for _, x in expected])


def test_key_mass_is_a_flag():
    with pytest.raises(TypeError, match="key_mass must be True or False"), record_stats("yes"):
        pass
