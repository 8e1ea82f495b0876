"""What a `config.json` leaves unsaid: the facts that transformers keeps in each model's code.

The tests build every family listed here with transformers, and compare.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

# The keys under which configs give each size.
SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "head_dim": ("head_dim",),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "model_dim": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "ffn_dim": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    "experts": ("num_local_experts", "num_experts"),
    "active_experts": ("num_experts_per_tok", "experts_per_token"),
    "expert_dim": ("moe_intermediate_size",),
    "shared_ffn_dim": ("shared_expert_intermediate_size",),
    "window": ("sliding_window", "local_attention"),
    "pattern": ("sliding_window_pattern", "global_attn_every_n_layers"),
    "max_window_layers": ("max_window_layers",),
    "sparse_step": ("decoder_sparse_step",),
    "max_length": ("max_position_embeddings", "n_positions"),
}

# Keys that, when set, mark layers that are not one softmax self-attention and one feed-forward.
MISFITS = {
    "it is an encoder-decoder, whose cost depends on two lengths": ("is_encoder_decoder",),
    "it has cross-attention": ("add_cross_attention", "cross_attention_layers"),
    "it has multi-head latent attention": ("kv_lora_rank",),
    "it has state-space or recurrent layers": (
        "state_size", "ssm_cfg", "ssm_state_size", "mamba_d_state", "lru_width", "rescale_every",
        "qk_dim_factor",
    ),
    "it has linear-attention or convolution layers": (
        "linear_num_key_heads", "attn_type_list", "full_attn_idxs",
    ),
    "it has chunked or block-sparse attention": (
        "attention_chunk_size", "attention_window", "num_random_blocks", "attention_layers",
    ),
    "its layers have inputs or sizes of their own": (
        "hidden_size_per_layer_input", "per_layer_config", "global_head_dim", "block_configs",
    ),
    "its layers share keys and values": ("num_kv_shared_layers",),
    "its values are not as wide as its keys": ("v_head_dim",),
}  # fmt: skip

# Whether layer `i` slides, given a function that looks up a size. `layer_types` overrides it.
Rule = Callable[[int, Callable[[str], int]], bool]


def _every_layer(i: int, size: Callable[[str], int]) -> bool:
    return True


def _even_layers(i: int, size: Callable[[str], int]) -> bool:
    return i % 2 == 0


def _full_layer_ends_pattern(i: int, size: Callable[[str], int]) -> bool:
    return (i + 1) % size("pattern") != 0


def _full_layer_starts_pattern(i: int, size: Callable[[str], int]) -> bool:
    return i % size("pattern") != 0


def _upper_layers(i: int, size: Callable[[str], int]) -> bool:
    return i >= size("max_window_layers")


def _even_lower_layers(i: int, size: Callable[[str], int]) -> bool:
    return i % 2 == 0 and i < size("max_window_layers")


@dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
        gated: the feed-forward has three matrices.
        causal: a decoder. None is unknown.
        ffn_defaults_to_4x: with no width in the file, the feed-forward is 4 x the model's width.
        multi_query: one key head, unless the file says otherwise.
        has_window_switch: the window applies only with `use_sliding_window`.
        slides: which layers slide, where the file has no `layer_types`.
        defaults: what the configuration class supplies for a size that the file omits.
        nested_defaults: defaults for the layer count, heads and widths. They apply only in a
            `text_config`, which is often saved with just the values that differ from its class.
    """

    gated: bool = True
    causal: bool | None = True
    ffn_defaults_to_4x: bool = False
    multi_query: bool = False
    has_window_switch: bool = False
    slides: Rule | None = None
    defaults: Mapping[str, int] = field(default_factory=dict)
    nested_defaults: Mapping[str, int] = field(default_factory=dict)


def _main_sizes(layers: int, heads: int, model_dim: int, ffn_dim: int) -> dict[str, int]:
    return {"layers": layers, "heads": heads, "model_dim": model_dim, "ffn_dim": ffn_dim}


def _qwen(slides: Rule, **defaults: int) -> Family:
    return Family(has_window_switch=True, slides=slides, defaults={"window": 4096, **defaults})


UNKNOWN = Family(causal=None, has_window_switch=True)
_UNGATED = Family(gated=False)
_GPT2 = Family(gated=False, ffn_defaults_to_4x=True)
_BERT = Family(gated=False, causal=False)
_MISTRAL = Family(
    slides=_every_layer,
    defaults={"kv_heads": 8, "window": 4096},
    nested_defaults=_main_sizes(32, 32, 4096, 14336),
)
_QWEN_VL = _qwen(_upper_layers, kv_heads=8, max_window_layers=80)

FAMILIES = {
    **dict.fromkeys(("gpt2", "gptj", "bloom"), _GPT2),
    **dict.fromkeys(("gpt_bigcode", "falcon"), replace(_GPT2, multi_query=True)),
    **dict.fromkeys(("gpt_neox", "opt", "phi"), _UNGATED),
    "starcoder2": Family(gated=False, slides=_every_layer, defaults={"kv_heads": 2}),
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "mpnet"), _BERT
    ),
    "modernbert": Family(
        causal=False, slides=_full_layer_starts_pattern, defaults={"window": 128, "pattern": 3}
    ),
    "llama": Family(nested_defaults=_main_sizes(32, 32, 4096, 11008)),
    **dict.fromkeys(("olmo", "olmo2", "granite", "cohere"), Family()),
    "olmo3": Family(slides=_full_layer_ends_pattern, defaults={"window": 4096, "pattern": 4}),
    "cohere2": Family(slides=_full_layer_ends_pattern, defaults={"window": 4096, "pattern": 4}),
    "olmoe": Family(defaults={"experts": 64}),
    "granitemoe": Family(defaults={"experts": 8}),
    "phi3": Family(slides=_every_layer),
    "smollm3": Family(has_window_switch=True, defaults={"kv_heads": 4}),
    "stablelm": Family(defaults={"kv_heads": 32}),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": Family(slides=_every_layer, defaults={"kv_heads": 8, "head_dim": 128}),
    "mixtral": Family(slides=_every_layer, defaults={"kv_heads": 8, "experts": 8}),
    "qwen2": _qwen(_upper_layers, kv_heads=32, max_window_layers=28),
    "qwen3": _qwen(_upper_layers, kv_heads=32, head_dim=128, max_window_layers=28),
    "qwen2_moe": _qwen(
        _even_lower_layers,
        kv_heads=16,
        max_window_layers=28,
        experts=60,
        expert_dim=1408,
        shared_ffn_dim=5632,
    ),
    "qwen3_moe": _qwen(_every_layer, kv_heads=4, experts=128, expert_dim=768),
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _QWEN_VL),
    "qwen3_vl_text": Family(defaults={"kv_heads": 32, "head_dim": 128}),
    "qwen3_vl_moe_text": Family(defaults={"kv_heads": 16, "experts": 60, "expert_dim": 1408}),
    "gemma": Family(
        defaults={"kv_heads": 16, "head_dim": 256}, nested_defaults=_main_sizes(28, 16, 3072, 24576)
    ),
    "gemma2": Family(
        slides=_even_layers,
        defaults={"kv_heads": 4, "head_dim": 256, "window": 4096},
        nested_defaults=_main_sizes(26, 8, 2304, 9216),
    ),
    "gemma3_text": Family(
        slides=_full_layer_ends_pattern,
        defaults={"kv_heads": 4, "head_dim": 256, "window": 4096, "pattern": 6},
        nested_defaults=_main_sizes(26, 8, 2304, 9216),
    ),
    "gpt_oss": Family(
        slides=_even_layers,
        defaults={"kv_heads": 8, "head_dim": 64, "window": 128, "experts": 128},
    ),
}

# The type of a `text_config` that names none, by the type of the file around it.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "llava": "llama",
    "llava_next": "llama",
    "mistral3": "mistral",
    "paligemma": "gemma",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
