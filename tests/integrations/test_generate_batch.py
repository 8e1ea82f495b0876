"""transformers' continuous batching gives on xattn the tokens that each prompt gets alone."""

import pytest
from tiny_models import IDS, MODELS, torch, transformers

import xattn
from xattn.integrations.transformers import _batching

pytestmark = pytest.mark.slow

PROMPTS = [[3, 4, 5], list(range(5, 28)), [7], list(range(40, 29, -1))]


@pytest.fixture
def calls(monkeypatch):
    """The number of sequences in each call of xattn."""
    pytest.importorskip("transformers", minversion="5.27")
    table, found = transformers.AttentionInterface._global_mapping, []
    for name in "sdpa", "paged|eager":
        monkeypatch.setitem(table, name, table[name])  # so that it is put back

    def counted(*arguments, **options):
        found.append(len(arguments[3]) - 2)
        return xattn.varlen_attention(*arguments, **options)

    monkeypatch.setattr(_batching, "varlen_attention", counted)
    for _ in range(2):
        xattn.integrations.transformers.register(generate_batch=True)
    return found


def load(name, implementation):
    kind, sizes = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    return kind._from_config(kind.config_class(**sizes), attn_implementation=implementation).eval()


@pytest.mark.parametrize(
    ("name", "loaded_with"),
    [("llama", "sdpa"), ("mistral", "sdpa"), ("gemma2", "eager"), ("gpt-oss", "eager")],
)
def test_each_prompt_gets_the_tokens_of_eager_attention(calls, name, loaded_with):
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=32, block_size=8, max_batch_tokens=16
    )
    results = load(name, loaded_with).generate_batch(
        PROMPTS, config, continuous_batching_config=batching, progress_bar=False
    )
    found = {tuple(x.prompt_ids): x.generated_tokens for x in results.values()}
    assert max(calls) > 1

    eager = load(name, "eager")
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(6):
            tokens.append(int(eager(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert found[tuple(prompt)] == tokens[len(prompt) :]


def test_other_calls_stay_pytorchs(calls):
    logits = [load("llama", name)(IDS).logits for name in ("sdpa", "eager")]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert not calls
    assert not isinstance(
        transformers.AttentionInterface()["sdpa"].original, _batching.ContinuousBatching
    )


def test_an_older_transformers_is_refused(monkeypatch):
    integration = xattn.integrations.transformers
    monkeypatch.setattr(integration.transformers, "__version__", "5.17.0")
    with pytest.raises(ImportError, match=r"generate_batch=True\) needs transformers 5\.27"):
        integration.register(generate_batch=True)
