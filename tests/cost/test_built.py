"""Layers read from a hollow model, against the same model with weights, run for real."""

import copy
import json

import pytest
from backends import need

import xattn
from xattn._backends.loading import load
from xattn.cost._bench import Bench
from xattn.cost._count import stack_cost, unmasked
from xattn.cost._model import Request
from xattn.cost._read import read

torch = need("torch")
transformers = need("transformers")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
]

LENGTH, SOURCE = 21, 9  # Not the lengths of the watched pass, and past each window and chunk.
BASE = {
    "vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "hidden_size": 32, "intermediate_size": 20, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4, "v_head_dim": 5,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
GROUPS = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1}
TWO_SIDES = {
    "vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "d_model": 32,
    "decoder_start_token_id": 1,
}  # fmt: skip
IMAGE = {"image_size": 16, "patch_size": 4}
SMALL = {
    "deepseek_v3": {**BASE, **LATENT, **EXPERTS, **GROUPS, "first_k_dense_replace": 1},
    "longcat_flash": {
        **BASE, **LATENT, "num_layers": 2, "head_dim": 4, "ffn_hidden_size": 20, "moe_topk": 2,
        "n_routed_experts": 4, "zero_expert_num": 0, "expert_ffn_hidden_size": 12,
    },
    "qwen3_next": {
        **BASE, **EXPERTS, "head_dim": 8, "num_experts": 4, "shared_expert_intermediate_size": 6,
        "linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "nemotron_h": {
        **BASE, **EXPERTS, "head_dim": 8, "n_routed_experts": 4, "moe_latent_size": 16,
        "moe_shared_expert_intermediate_size": 6, "mamba_num_heads": 4, "mamba_head_dim": 16,
        "ssm_state_size": 4, "n_groups": 2, "chunk_size": 8,
    },
    "granitemoehybrid": {
        **BASE, "layer_types": ["linear_attention", "full_attention"] * 2, "mamba_n_heads": 4,
        "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8, "num_local_experts": 4,
        "shared_intermediate_size": 6,
    },
    "lfm2": {**BASE, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
    "llama4_text": {
        **BASE, "head_dim": 8, "attention_chunk_size": 8, "num_local_experts": 3,
        "intermediate_size_mlp": 28, "interleave_moe_layer_step": 2,
    },
    "gemma4_text": {
        **BASE, "head_dim": 8, "global_head_dim": 16, "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 6,
        "vocab_size_per_layer_input": 16,
    },
    "glm4_moe": {**BASE, **EXPERTS, **GROUPS, "head_dim": 8},
    "afmoe": {**BASE, **EXPERTS, "head_dim": 8, "num_experts": 4, "sliding_window": 5},
    "phimoe": {**BASE, "num_local_experts": 4},
    "jetmoe": {**BASE, "kv_channels": 8, "num_local_experts": 4},
    "diffllama": BASE,
    "apertus": BASE,
    "mllama_text_model": {**BASE, "cross_attention_layers": [1]},
    "t5": {
        **TWO_SIDES, "d_kv": 6, "d_ff": 20, "num_heads": 4, "num_layers": 3,
        "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu",
    },
    "whisper": {
        **TWO_SIDES, "max_source_positions": LENGTH, "num_mel_bins": 4, "encoder_ffn_dim": 20,
        "decoder_ffn_dim": 24, "encoder_attention_heads": 2, "decoder_attention_heads": 4,
    },
    "albert": {**BASE, "embedding_size": 8, "inner_group_num": 2},
    "vit": {**BASE, **IMAGE},
    "dinov2": {**BASE, **IMAGE, "use_swiglu_ffn": True},
    "swin": {
        "image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 4],
        "window_size": 2,
    },
}  # fmt: skip

# How the real model's modules are named. The product knows none of these.
FEED_FORWARDS = {
    "mlp", "mlps", "feed_forward", "block_sparse_moe", "shared_mlp", "DenseReluDense", "fc1",
    "fc2", "ffn", "ffn_output",
}  # fmt: skip
ROUTERS = {"gate", "router", "shared_expert_gate"}
LAYERS = ("DecoderLayer", "EncoderLayer", "Block", "AlbertLayer", "ViTLayer", "2Layer", "SwinLayer")


class Real:
    """The model with weights, run once under PyTorch's FLOP counter."""

    def __init__(self, model_type, source=None):
        from torch.utils.flop_counter import FlopCounterMode

        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SMALL[model_type]))
        self.file = json.loads(config.to_json_string())
        torch.manual_seed(0)
        make = transformers.AutoModel.from_config
        if model_type == "mllama_text_model":
            make = transformers.MllamaTextModel._from_config
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = make(config, **options).eval().requires_grad_(False)

        inputs = self._inputs(config, source)
        with torch.no_grad(), FlopCounterMode(display=False) as self.counter:
            self.output = self.model(**inputs, output_attentions=True)

    def _inputs(self, config, source):
        self.length = LENGTH
        tokens = torch.randint(3, 16, (1, LENGTH))
        if config.model_type == "whisper":
            return {"input_features": torch.randn(1, 4, 2 * LENGTH), "decoder_input_ids": tokens}
        if config.is_encoder_decoder:
            return {"input_ids": tokens[:, :source], "decoder_input_ids": tokens}
        if self.model.main_input_name == "pixel_values":
            self.length = (16 // config.patch_size) ** 2 + (config.model_type != "swin")
            return {"pixel_values": torch.randn(1, 3, 16, 16)}
        states = {"cross_attention_states": torch.randn(1, source, 32)} if source else {}
        return {"input_ids": tokens, **states}

    def flops(self, wanted, ops=("mm", "addmm", "bmm", "baddbmm")):
        """The products of the outermost modules for which `wanted(name, module)` holds."""
        counts, root = self.counter.get_flop_counts(), type(self.model).__name__

        def total(path, module):
            if wanted(path.rpartition(".")[2], module) and path in counts:
                return sum(n for op, n in counts[path].items() if op.__name__ in ops)
            if isinstance(module, torch.nn.ModuleList) and wanted(path.rpartition(".")[2], module):
                return sum(sum(counts[f"{path}.{i}"].values()) for i in range(len(module)))
            return sum(total(f"{path}.{name}", child) for name, child in module.named_children())

        return total(root, self.model)

    def cached_numbers(self):
        cache = next((v for v in self.output.values() if isinstance(v, transformers.Cache)), None)
        if isinstance(cache, transformers.EncoderDecoderCache):
            layers = [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
        else:
            layers = cache.layers if cache is not None else []
        held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(tensor.numel() for tensor in held if tensor is not None)


def of_class(*endings):
    return lambda name, module: type(module).__name__.endswith(endings)


def is_router(name, module):
    return name in ROUTERS


@pytest.mark.parametrize("model_type", SMALL)
def test_flops_and_cache_are_those_of_the_real_model(model_type):
    real = Real(model_type)
    model = read(real.file, Request())
    assert model.built.startswith(type(real.model).__name__)
    # Eager attention computes every pair whatever the mask, but only within Swin's windows.
    dense = model.stack if model_type == "swin" else unmasked(model.stack)
    cost = stack_cost(dense, real.length)

    attention = of_class("Attention", "MLA")
    quadratic = real.flops(attention, ops=["bmm"])
    assert cost.quadratic == quadratic > 0

    if model_type == "nemotron_h":
        ffn = real.flops(of_class("MLP", "Experts"))
    else:
        routers = real.flops(is_router)
        if model_type == "jetmoe":
            routers //= 2  # Half of them route its attention.
        ffn = real.flops(lambda name, module: name in FEED_FORWARDS) - routers
    unchosen = 0
    if model_type == "llama4_text":
        unchosen = real.flops(of_class("Experts")) * 2 // 3  # It runs all three, and keeps one.
    assert cost.ffn == ffn - unchosen > 0

    recurrence = real.flops(of_class("DeltaNet", "Mixer", "MambaLayer"), ops=["bmm"])
    left_out = real.flops(is_router) + recurrence
    assert cost.projections == real.flops(of_class(*LAYERS)) - left_out - quadratic - ffn

    # Between steps transformers keeps all of a window but the place of the next token.
    kept = stack_cost(model.stack, real.length, itemsize=1).kv_cache_bytes if model.causal else 0
    windows = {layer: count for layer, count in model.stack.items() if layer.span and model.causal}
    free = stack_cost(windows, 1, itemsize=1).kv_cache_bytes if windows else 0
    assert kept - free == real.cached_numbers()


@pytest.mark.parametrize("model_type", ["llama4_text", "gemma4_text", "afmoe", "qwen3_next"])
def test_the_pairs_are_those_that_the_real_model_weighs(model_type):
    real = Real(model_type)
    stack = read(real.file, Request()).stack
    seen = [int(weights[0, 0].count_nonzero()) for weights in real.output.attentions]
    assert sorted(seen) == sorted(layer.pairs(LENGTH) for layer in stack.elements() if layer.heads)


@pytest.mark.parametrize("model_type", ["t5", "mllama_text_model"])
def test_a_source_of_another_length(model_type):
    real = Real(model_type, source=SOURCE)
    stack = read(real.file, Request(source_len=SOURCE)).stack
    cost = stack_cost(unmasked(stack), LENGTH, itemsize=1)
    encoder = real.flops(lambda name, module: name == "encoder")
    assert cost.attention + cost.ffn == real.flops(of_class(*LAYERS)) - encoder
    assert cost.kv_cache_bytes == real.cached_numbers()
    if encoder:
        alone = stack_cost(read(real.file, Request(part="encoder")).stack, SOURCE)
        assert alone.attention + alone.ffn == encoder


@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama4_text", "nemotron_h", "t5", "swin"])
def test_the_timed_calls_do_the_counted_work(model_type, monkeypatch):
    from torch.utils.flop_counter import FlopCounterMode

    def attention(q, k, v, causal=False, window=None):
        pairs = torch.ones(q.shape[2], k.shape[2])
        pairs = int((pairs.tril() if causal else pairs).sum())
        quadratic.append(2 * pairs * q.shape[0] * q.shape[1] * (q.shape[3] + v.shape[3]))

    stack, quadratic = read(Real(model_type).file, Request()).stack, []
    monkeypatch.setattr(xattn, "attention", attention)
    bench = Bench(stack, load("torch"), "float32", 1e9)
    with FlopCounterMode(display=False) as counter:
        for layer in stack.elements():
            for call in bench.attention_calls(layer, 21) + bench.ffn_calls(layer, 21):
                call()
    cost = stack_cost(stack, 21)
    assert (sum(quadratic), counter.get_total_flops()) == (cost.quadratic, cost.ffn)
    assert bench(21).quadratic > 0
