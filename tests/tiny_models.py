"""Tiny random transformers models, in pairs: one with eager attention and one with xattn."""

import copy
import functools
import inspect

import pytest
from backends import need

import xattn

torch, transformers = need("torch"), need("transformers")
pytest.importorskip("transformers", minversion="5.17")

# The keyword of a model's cache, which transformers renamed after 5.17.
_KEYWORDS = inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if "cache" in _KEYWORDS else "past_key_values"

_SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,  # large, so that attention is far from uniform
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
_WINDOWED = _DECODER | {"sliding_window": 5}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4}

MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _WINDOWED),
    "gemma2": (
        "Gemma2ForCausalLM",
        _WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    ),
    "gpt-oss": ("GptOssForCausalLM", _WINDOWED | _EXPERTS),
    "bert": ("BertForMaskedLM", _SIZES),
    "t5": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0}),
    # Chunked attention
    "llama4": (
        "Llama4ForCausalLM",
        _DECODER | _EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 32},
    ),
    # A window to both sides
    "modernbert": (
        "ModernBertForMaskedLM",
        _SIZES
        | {"local_attention": 6}
        | {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
    ),
    # Computes with the mask before it attends
    "doge": ("DogeForCausalLM", _DECODER),
    # Takes its mask from the interface, but adds it to scores of its own
    "bloom": ("BloomForCausalLM", {"vocab_size": 50, "hidden_size": 32, "n_head": 4}),
    # Picks four keys for each query, and passes them as `indices`
    "deepseek-v3.2": (
        "DeepseekV32ForCausalLM",
        _SIZES
        | {"num_key_value_heads": 4, "pad_token_id": 0, "first_k_dense_replace": 2}
        | dict.fromkeys(("kv_lora_rank", "q_lora_rank", "index_head_dim"), 16)
        | dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
        | {"index_topk": 4, "index_n_heads": 16},
    ),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 16, "patch_size": 4}),
}
DECODERS = ("llama", "mistral", "gemma2", "gpt-oss", "llama4", "doge")

IDS = torch.randint(3, 50, (2, 14), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(14) < torch.tensor([[14], [9]])).long()
LEFT = RIGHT.flip(1)
PACKED = torch.tensor([[*range(8), *range(6)], [*range(3), *range(11)]])


def build(name, **changes):
    xattn.integrations.transformers.register()
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1] | changes
    torch.manual_seed(0)
    eager = kind._from_config(kind.config_class(**settings), attn_implementation="eager").eval()
    ours = kind._from_config(copy.deepcopy(eager.config), attn_implementation="xattn").eval()
    ours.load_state_dict(eager.state_dict())
    assert (eager.config._attn_implementation, ours.config._attn_implementation) == (
        "eager",
        "xattn",
    )
    return eager, ours


pair = functools.cache(build)


def enable_checkpointing(model, reentrant):
    renamed = getattr(model, "activation_checkpointing_enable", None)  # Absent from 5.17.
    (renamed or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})


def assert_same(models, run):
    """`run(model)` gives the same tensors for both models, ten times closer than is promised."""
    expected, actual = map(run, models)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
