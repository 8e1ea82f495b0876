"""What reaches xattn from transformers: rules where they are exact, and else the dense mask."""

import types

import pytest
from tiny_models import (
    CACHE,
    IDS,
    LEFT,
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
from xattn.integrations.transformers import _attention
from xattn.integrations.transformers._mask import make_mask

masking, attend = transformers.masking_utils, _attention.attention_forward
Q, K, V = torch.randn(3, 2, 4, 14, 8, generator=torch.Generator().manual_seed(0))
LAYER = types.SimpleNamespace(is_causal=True, training=False)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call to `xattn.attention`."""
    seen = []

    def spy(*arrays, **options):
        seen.append(options)
        return xattn.attention(*arrays, **options)

    monkeypatch.setattr(_attention, "attention", spy)
    return seen


@pytest.fixture
def no_dense_mask(monkeypatch):
    def refuse(**request):
        raise AssertionError("an L x S mask was built")

    monkeypatch.setattr(masking, "sdpa_mask", refuse)


@pytest.fixture
def compile_():
    yield lambda function, **kwargs: torch.compile(function, backend="eager", **kwargs)
    torch.compiler.reset()


def masks(make=masking.create_sliding_window_causal_mask, padding=RIGHT, **extra):
    """Return eager attention's mask and xattn's."""
    return [make(m.config, torch.empty(2, 14, 0), padding, None, **extra) for m in pair("mistral")]


def assert_acts_as(mask, additive, q=Q):
    seen = additive > torch.finfo(torch.float32).min
    expected = xattn.attention(q, K, V, bias=additive.masked_fill(~seen, -torch.inf))
    real = seen.any(-1).expand(2, 4, -1)
    torch.testing.assert_close(
        attend(LAYER, q, K, V, mask)[0].transpose(1, 2)[real], expected[real]
    )


@pytest.mark.parametrize(
    ("name", "inputs", "window", "arrays"),
    [
        ("llama", {"attention_mask": torch.ones_like(IDS)}, (None, 0), []),
        ("mistral", {"attention_mask": LEFT}, (4, 0), ["mask"]),
        ("mistral", {"position_ids": PACKED, "use_cache": False}, (4, 0), ["segment_ids"]),
        ("llama4", {"attention_mask": LEFT}, (None, 0), ["mask", "segment_ids"]),
        ("llama4", {"position_ids": PACKED, "use_cache": False}, (None, 0), ["segment_ids"]),
        ("modernbert", {"attention_mask": RIGHT}, (3, 3), ["mask"]),
        ("bert", {"attention_mask": RIGHT}, (None, None), ["mask"]),
    ],
)
def test_masks_arrive_as_rules(calls, no_dense_mask, name, inputs, window, arrays):
    pair(name)[1](IDS, **inputs)
    last = calls[-1]
    assert last["window"] == window
    assert [key for key in ("bias", "mask", "segment_ids") if last.get(key) is not None] == arrays


def test_a_static_caches_prefill_arrives_as_rules(calls, no_dense_mask):
    _, model = pair("gemma2")
    model.generate(IDS, max_new_tokens=1, max_cache_len=40, cache_implementation="static")
    assert [(call["window"], "mask" in call) for call in calls] == [
        ((4, 0), False),
        ((None, 0), False),
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_rules(calls, no_dense_mask, reentrant):
    _, model = build("bert")
    enable_checkpointing(model, reentrant)
    model.train()(IDS, attention_mask=RIGHT, labels=IDS).loss.backward()
    assert [call["mask"].shape for call in calls] == [(2, 1, 1, 14)] * 4


def test_reading_a_mask_keeps_its_rules(calls):
    """Or a checkpointed layer would be recomputed in another way, once a later one had read it."""
    additive, mask = masks()
    assert torch.equal(mask, additive)
    assert_acts_as(mask, additive)
    assert calls[-1]["window"] == (4, 0)


def test_a_mask_function_from_elsewhere_gives_a_dense_mask(calls):
    def inner_mask(batch_idx, head_idx, q_idx, kv_idx):
        return kv_idx % 3 != 1

    for overlay in ("and_mask_function", "or_mask_function"):
        additive, mask = masks(**{overlay: inner_mask})
        assert_acts_as(mask, additive)
        assert calls[-1]["mask"].shape == (2, 1, 14, 14)


@pytest.mark.parametrize("image", [True, False])
def test_blocks_of_image_tokens_are_dense_only_if_there_are_any(calls, image):
    blocks = torch.full((2, 14), -1)
    blocks[:, 3:7] += image
    additive, mask = masks(block_sequence_ids=blocks)
    assert_acts_as(mask, additive)
    assert ("window" in calls[-1]) != image


def test_the_mask_acts_as_eager_attentions_does():
    uses = [
        lambda m: m[:, :, -3:],
        lambda m: torch.cat([m, m], dim=-1),
        lambda m: torch.ones(14) + m,
        lambda m: torch.where(m == 0, input=m, other=m / 2),
        lambda m: m.to(torch.float64),
        lambda m: m.data,
        lambda m: torch.tensor([*m.shape, m.ndim, m.size(-1), m.is_floating_point()]),
    ]
    for use in uses:
        expected, actual = map(use, masks())
        assert type(actual) is torch.Tensor and torch.equal(actual, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_changed_in_place_is_obeyed(mode):
    with mode():
        additive, mask = masks()
        attend(LAYER, Q, K, V, mask)
        for m in (additive, mask):
            m[:, :, 5:].add_(torch.arange(14))
        assert_acts_as(mask, additive)


def test_moving_a_mask_nowhere_keeps_its_rules(no_dense_mask):
    config = pair("mistral")[1].config
    mask = masking.create_causal_mask(config, torch.empty(2, 14, 0), None, None)
    out, _ = attend(LAYER, Q, K, V, mask.to("cpu", non_blocking=True).contiguous().detach())
    torch.testing.assert_close(out.transpose(1, 2), xattn.attention(Q, K, V, causal=True))


def test_an_additive_row_that_hides_everything_is_a_mean_as_in_eager_attention():
    mask = torch.full((1, 1, 14, 14), torch.finfo(torch.float32).min).triu()
    out, _ = attend(LAYER, Q, K, V, mask)
    torch.testing.assert_close(out[:, 0], V.mean(2))
    torch.testing.assert_close(out[:, 1], V[:, :, 0])


@pytest.mark.parametrize(
    ("queries", "given", "meant"),
    [
        (14, {}, {"causal": True}),
        (14, {"is_causal": False}, {}),
        (5, {}, {"causal": True, "q_offset": 0}),
        (1, {}, {}),
        (1, {"sliding_window": 3}, {"window": (2, 0)}),
        (14, {"sliding_window": 3, "is_causal": False}, {"window": (2, 2)}),
        (5, {"sliding_window": 3, "is_causal": False}, {}),
    ],
)
def test_keywords_decide_when_there_is_no_mask(queries, given, meant):
    q = Q[:, :, :queries]
    out, _ = attend(LAYER, q, K, V, None, **given)
    torch.testing.assert_close(out.transpose(1, 2), xattn.attention(q, K, V, **meant))


@pytest.mark.parametrize("weights", [False, True])
def test_one_sink_for_each_query(weights):
    sinks = Q[..., :1]
    expected = torch.cat([Q @ K.mT, sinks], -1).softmax(-1)[..., :-1] @ V
    out, _ = attend(None, Q, K, V, None, scaling=1.0, sinks=sinks, output_attentions=weights)
    torch.testing.assert_close(out.transpose(1, 2), expected)


def test_cumulative_lengths_of_other_tokens_do_not_apply():
    bounds = torch.tensor([0, 3, 9])
    out, _ = attend(None, Q, K, V, None, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    torch.testing.assert_close(out.transpose(1, 2), xattn.attention(Q, K, V))


def test_a_query_is_among_the_newest_tokens_of_its_own_sequence():
    q, k = torch.zeros(1, 1, 2, 1), torch.zeros(1, 1, 4, 1)
    v = torch.tensor([1.0, 3, 10, 30]).reshape(k.shape)
    bounds = {"cu_seq_lens_q": torch.tensor([0, 1, 2]), "cu_seq_lens_k": torch.tensor([0, 2, 4])}
    assert attend(LAYER, q, k, v, None, **bounds)[0].flatten().tolist() == [2, 20]


@pytest.mark.parametrize("rules", ["causal", "window", "mask"])
@pytest.mark.parametrize(
    ("queries", "q_bounds"), [(14, [0, 3, 14, 26, 28]), (5, [0, 2, 5, 5, 10])], ids=["14", "5"]
)
def test_cumulative_lengths_act_as_in_varlen_attention(queries, q_bounds, rules):
    q, bounds = Q[:, :, :queries], torch.tensor([q_bounds, [0, 9, 14, 20, 28]])
    mask, keywords = None, {"cu_seq_lens_q": bounds[0], "cu_seq_lens_k": bounds[1]}
    if rules == "mask":
        rule = masking.sliding_window_causal_mask_function(3)
        mask = make_mask(2, queries, 14, 14 - queries, mask_function=rule)
    out, _ = attend(
        LAYER, q, K, V, mask, sliding_window=3 if rules == "window" else None, **keywords
    )
    packed = (x.transpose(1, 2).flatten(0, 1) for x in (q, K, V))
    window = None if rules == "causal" else (2, 0)
    expected = xattn.varlen_attention(*packed, *bounds, causal=True, window=window)
    torch.testing.assert_close(out.flatten(0, 1), expected)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("mistral", {"attention_mask": RIGHT}),
        ("mistral", {"position_ids": PACKED}),
        ("llama4", {"position_ids": PACKED}),
    ],
    ids=["padded", "packed", "packed-chunks"],
)
@pytest.mark.slow
def test_a_compiled_model_has_one_graph_and_no_dense_mask(compile_, request, name, inputs):
    eager, ours = build(name, num_hidden_layers=1)
    expected = eager(IDS, use_cache=False, **inputs).logits
    request.getfixturevalue("no_dense_mask")
    actual = compile_(ours, fullgraph=True)(IDS, use_cache=False, **inputs).logits
    torch.testing.assert_close(actual[:, :9], expected[:, :9], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_mask_can_enter_a_compiled_layer(compile_):
    for use in (lambda m: m, lambda m: m * 1):
        additive, mask = masks()
        layer = compile_(lambda m, use=use: attend(LAYER, Q, K, V, use(m))[0], fullgraph=True)
        torch.testing.assert_close(layer(mask)[:, :9], attend(LAYER, Q, K, V, additive)[0][:, :9])


@torch.no_grad()
@pytest.mark.slow
def test_compiled_decoding_with_a_static_cache(compile_):
    eager, ours = build("llama", num_hidden_layers=1)

    def run(model):
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        model(IDS[:, :9], **{CACHE: cache})
        step = compile_(model, fullgraph=True) if model is ours else model
        return [step(ids, **{CACHE: cache}).logits for ids in IDS[:, 9:].split([1, 1, 3], dim=1)]

    assert_same((eager, ours), run)
