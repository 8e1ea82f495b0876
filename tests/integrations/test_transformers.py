"""Models give with `attn_implementation="xattn"` what they give with eager attention."""

import inspect

import pytest
from tiny_models import (
    CACHE,
    DECODERS,
    IDS,
    LEFT,
    MODELS,
    PACKED,
    RIGHT,
    assert_same,
    build,
    enable_checkpointing,
    pair,
    torch,
    transformers,
)

import xattn

TEXT = [name for name in MODELS if name not in ("vit", "deepseek-v3.2")]
REQUIRED = ["llama", "mistral", "gemma2", "gpt-oss", "bert", "t5"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def forward(model, padding=None, **inputs):
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS.flip(0)
    return model(IDS, attention_mask=padding, **inputs)


def generate(model, ids=IDS, padding=LEFT, **settings):
    result = model.generate(
        ids, attention_mask=padding, max_new_tokens=5, min_new_tokens=5, do_sample=False,
        output_logits=True, return_dict_in_generate=True, **settings,
    )  # fmt: skip
    return result.sequences, result.logits


@pytest.mark.slow
@pytest.mark.network
def test_real_gpt2():
    xattn.integrations.transformers.register()
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The keeper climbed the stairs of the lighthouse and", "By morning"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="xattn")

    def results():
        logits = model(**inputs).logits[inputs.attention_mask.bool()]
        return logits, generate(model, *inputs.values(), pad_token_id=tokenizer.pad_token_id)

    actual = results()
    model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, results(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("padding", [None, LEFT, RIGHT], ids=["none", "left", "right"])
@pytest.mark.parametrize("name", TEXT)
def test_logits_of_real_tokens(name, padding):
    real = ... if padding is None else padding.bool()
    assert_same(pair(name), lambda model: forward(model, padding).logits[real])


def test_a_vision_model():
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    assert_same(pair("vit"), lambda model: model(pixels).logits)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 4, "cache_implementation": "static"},
        {"num_beams": 3},
    ],
    ids=["dynamic", "static", "chunked", "chunked-static", "beams"],
)
@pytest.mark.parametrize("padding", [LEFT, torch.ones_like(LEFT)], ids=["left", "none"])
@pytest.mark.parametrize("name", DECODERS[:5])
@pytest.mark.slow
def test_generation(name, padding, settings):
    chunked_mask = inspect.signature(transformers.masking_utils.create_chunked_causal_mask)
    static_chunks = name == "llama4" and "cache_implementation" in settings
    if static_chunks and "block_sequence_ids" not in chunked_mask.parameters:
        pytest.skip("this transformers raises TypeError here, with eager attention too")
    assert_same(pair(name), lambda model: generate(model, padding=padding, **settings))


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}, {"num_beams": 3}])
def test_generation_with_an_encoder(settings):
    assert_same(pair("t5"), lambda model: generate(model, padding=RIGHT, **settings))


@pytest.mark.parametrize("name", DECODERS)
def test_chunks_into_a_static_cache_with_no_mask(name):
    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        return [model(ids, **{CACHE: cache}).logits for ids in IDS.split([3, 1, 6, 1, 3], dim=1)]

    assert_same(pair(name), run)


@pytest.mark.parametrize("name", DECODERS)
def test_packed_position_ids(name):
    assert_same(pair(name), lambda m: m(IDS, position_ids=PACKED, use_cache=False).logits)


@pytest.mark.parametrize(("name", "caches"), [("mistral", (True, False)), ("llama4", (False,))])
def test_cumulative_lengths_keep_documents_apart(name, caches):
    (eager, ours), bounds = pair(name), torch.tensor([0, 8, 14, 17, 28], dtype=torch.int32)
    expected = eager(IDS, position_ids=PACKED, use_cache=False).logits
    for use_cache in caches:  # with a cache, transformers does not look at the positions
        packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "use_cache": use_cache}
        actual = ours(IDS, position_ids=PACKED, **packing).logits
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bool", "least", "-inf", "soft"])
@pytest.mark.parametrize("name", REQUIRED[:5])
def test_a_users_four_dimensional_mask(name, kind):
    noise = torch.randn(2, 1, 14, 14, generator=torch.Generator().manual_seed(0))
    seen = (noise > 0) | torch.eye(14, dtype=torch.bool)
    fill = -torch.inf if kind == "-inf" else torch.finfo(torch.float32).min
    additive = torch.where(seen, noise * (kind == "soft"), fill)
    eager, ours = pair(name)
    masks = {eager: additive, ours: seen if kind == "bool" else additive}
    assert_same(masks, lambda model: forward(model, masks[model]).logits)


@pytest.mark.parametrize("name", REQUIRED)
def test_output_attentions(name):
    def run(model):
        result = forward(model, RIGHT, output_attentions=True)
        weights = [x for key in result if "attentions" in key for x in result[key]]
        assert len(weights) >= 2
        return result.logits[:, :9], [x[:, :, :9] for x in weights]

    assert_same(pair(name), run)


def test_a_decoder_made_bidirectional():
    for name in ("llama", "mistral"):
        assert_same(build(name, is_causal=False), lambda model: forward(model).logits)


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [*((name, None) for name in [*REQUIRED, "doge"]), ("mistral", False), ("bert", True)],
)
@pytest.mark.slow
def test_a_training_steps_gradients(name, reentrant):
    rates = ["dropout_rate", "hidden_dropout_prob", "attention_probs_dropout_prob"]

    @torch.enable_grad()
    def run(model):
        if reentrant is not None:
            enable_checkpointing(model, reentrant)
        labels = IDS.masked_fill(RIGHT == 0, -100)
        forward(model.train(), RIGHT, labels=labels).loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    assert_same(build(name, **dict.fromkeys(rates, 0.0)), run)


def test_dropout_acts_only_in_training_and_follows_the_global_seed():
    models = _, ours = build("llama", attention_dropout=0.5)
    assert_same(models, lambda model: model(IDS).logits)

    def logits(seed):
        torch.manual_seed(seed)
        return ours.train()(IDS).logits

    assert torch.equal(logits(0), logits(0)) and not torch.allclose(logits(0), logits(1))


@pytest.mark.slow
def test_autocast_and_bfloat16():
    eager, ours = build("mistral", initializer_range=0.05)
    expected = forward(eager, RIGHT).logits[:, :9]
    with torch.autocast("cpu"):
        mixed = forward(ours, RIGHT).logits
    for actual in (mixed, forward(ours.bfloat16(), RIGHT).logits):
        torch.testing.assert_close(actual[:, :9].float(), expected, atol=2e-2, rtol=2e-2)
