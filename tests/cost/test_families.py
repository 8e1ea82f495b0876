"""Every known `model_type`, against the model that transformers builds from the same config."""

import copy
import json
import sys

import pytest
from backends import need

from xattn.cost._count import stack_cost, unmasked
from xattn.cost._families import FAMILIES, SPELLINGS, TEXT_TYPES
from xattn.cost._files import ConfigError
from xattn.cost._formula import read
from xattn.cost._model import Request

torch = need("torch")
transformers = need("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

LENGTH = 11
# Flat Qwen-VL files are their own text config, which is tested under the `_text` name.
TEXT_MODELS = [name for name in FAMILIES if name not in TEXT_TYPES]
SMALL = {
    "layers": 7, "heads": 4, "kv_heads": 2, "model_dim": 32, "ffn_dim": 20, "head_dim": 8,
    "experts": 5, "active_experts": 2, "expert_dim": 12, "shared_ffn_dim": 6, "window": 4,
    "max_window_layers": 3, "sparse_step": 2, "max_length": 16,
}  # fmt: skip


def defaults_of(model_type):
    return json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())


def small_config(model_type):
    """The family's own keys with small values, and without `layer_types`, as older files are."""
    config = defaults_of(model_type)
    for name, value in SMALL.items():
        config.update({key: value for key in SPELLINGS[name] if key in config})
    for key in ("layer_types", "no_rope_layers", "bos_token_id", "eos_token_id"):
        config.pop(key, None)
    config.update(vocab_size=8, pad_token_id=1)
    if "use_sliding_window" in config:
        config["use_sliding_window"] = model_type != "smollm3"
    if "mlp_only_layers" in config:
        config["mlp_only_layers"] = [3]
    if "rotary_dim" in config:
        config["rotary_dim"] = 4
    if "word_embed_proj_dim" in config:
        config["word_embed_proj_dim"] = config["hidden_size"]
    if "embedding_size" in config:
        config["embedding_size"] = config["hidden_size"]
    if "_vl" in model_type:
        config["rope_parameters"]["mrope_section"] = [2, 1, 1]
    return config


def assert_counts_match(config):
    from torch.utils.flop_counter import FlopCounterMode

    built = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = transformers.AutoModel.from_config(
        built, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        output = model(torch.full((1, LENGTH), 2), output_attentions=True, use_cache=False)
    flops = {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
    left_out = ("pooler", "rotary_emb", "mlp.gate", "router", "shared_expert_gate")
    total = flops["Global"] - sum(n for name, n in flops.items() if name.endswith(left_out))

    stack = read(config, Request()).stack
    cost = stack_cost(unmasked(stack), LENGTH)  # Eager attention computes the full square.
    assert cost.attention + cost.ffn == total
    seen = sorted(int(weights[0, 0].count_nonzero()) for weights in output.attentions)
    assert sorted(layer.pairs(LENGTH) for layer in stack.elements()) == seen


@pytest.mark.parametrize("model_type", TEXT_MODELS)
def test_flops_and_masks(model_type):
    assert_counts_match(small_config(model_type))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(set(TEXT_MODELS) - {"bloom", "mpnet"}))
def test_the_built_model_reads_as_the_formula_does(model_type):
    from xattn.cost._built import read as built

    config = small_config(model_type)
    model = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if hasattr(sys.modules[model.__module__], f"{model_type.upper()}_ATTENTION_CLASSES"):
        with pytest.raises(ConfigError, match="in its own code"):  # Falcon and GPT-J, in 5.17
            built.read(config, Request())
    else:
        assert built.read(config, Request()).stack == read(config, Request()).stack


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("bert", {"is_decoder": True}),
        ("falcon", {"new_decoder_architecture": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"sliding_window_pattern": 3, "head_dim": 16}),
        ("gpt2", {"n_inner": None}),
        ("gpt_bigcode", {"multi_query": False, "num_key_value_heads": 4}),
        ("llama", {"is_causal": False}),
        ("mistral", {"is_causal": False}),
        ("mistral", {"sliding_window": None}),
        ("ministral", {"layer_types": ["full_attention"] * 5 + ["sliding_attention"] * 2}),
        ("qwen2", {"use_sliding_window": False}),
    ],
)
def test_variants_within_a_family(model_type, changes):
    assert_counts_match({**small_config(model_type), **changes})


@pytest.mark.parametrize("model_type", TEXT_MODELS)
def test_an_omitted_size_reads_as_transformers_reads_it_or_is_refused(model_type):
    complete = defaults_of(model_type)
    if "num_attention_heads" in complete:
        # Sizes from which no default can be derived by luck.
        complete.update(num_attention_heads=64, hidden_size=64 * 48)
    for derived in ("layer_types", "no_rope_layers"):
        complete.pop(derived, None)
    if "use_sliding_window" in complete:
        complete.update(use_sliding_window=model_type != "smollm3", sliding_window=64)
    compared = 0
    for key in complete.keys() & {key for keys in SPELLINGS.values() for key in keys}:
        partial = {k: v for k, v in complete.items() if k != key}
        try:
            ours = read({"text_config": partial}, Request()).stack
        except ConfigError as error:
            assert key in str(error) or "multiple of" in str(error) or "divide" in str(error)
            continue
        filled = transformers.AutoConfig.for_model(**copy.deepcopy(partial))
        assert ours == read(json.loads(filled.to_json_string(use_diff=False)), Request()).stack, key
        compared += 1
    assert compared or model_type == "bloom"  # Bloom has no optional size.


@pytest.mark.parametrize("outer", TEXT_TYPES)
def test_the_type_of_a_text_config_that_names_none(outer):
    assert defaults_of(outer)["text_config"]["model_type"] == TEXT_TYPES[outer]


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("t5", "encoder-decoder"),
        ("whisper", "encoder-decoder"),
        ("mllama", "cross-attention"),
        ("deepseek_v3", "latent attention"),
        ("minicpm3", "latent attention"),
        ("mamba", "state-space"),
        ("jamba", "state-space"),
        ("nemotron_h", "state-space"),
        ("recurrent_gemma", "recurrent"),
        ("rwkv", "recurrent"),
        ("xlstm", "recurrent"),
        ("qwen3_next", "linear-attention"),
        ("minimax", "linear_attention"),
        ("llama4", "chunked"),
        ("longformer", "block-sparse"),
        ("big_bird", "block-sparse"),
        ("gemma3n", "of their own"),
    ],
)
def test_the_formula_refuses_what_it_does_not_fit_even_with_gated(model_type, cause):
    with pytest.raises(ConfigError, match=f"does not fit.*{cause}"):
        read(defaults_of(model_type), Request(gated=True))
