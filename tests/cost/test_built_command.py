"""`xattn cost` on architectures that it reads from transformers' own model."""

import json
import re
import sys
import types
from pathlib import Path

import pytest
from backends import need

from xattn.cli import main

torch = need("torch")
transformers = need("transformers")

pytestmark = pytest.mark.slow


def defaults_of(model_type, **changes):
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


@pytest.fixture
def run(tmp_path, capsys):
    def run(config, *flags, status=0):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config), encoding="utf-8")
        capsys.readouterr()
        assert main(["cost", "--config", str(path), *map(str, flags)]) == status
        out, err = capsys.readouterr()
        assert (out == "" and err.count("\n") == 1) if status else err == ""
        return err if status else out

    return run


@pytest.fixture
def report(run):
    return lambda config, *flags: json.loads(run(config, "--json", *flags))


def crossing(ffn_weights, pair_weights):
    """The crossover over every pair, from multiply-adds for a token and for a pair."""
    return -(-ffn_weights // pair_weights)


# Worked out from the sizes in each default config.
CROSSOVERS = {
    "afmoe": crossing(3 * 2048 * (6144 + 31 * 8 * 1408), 32 * 16 * 256),
    "albert": 16384,
    "apertus": 14336,
    "clip": 2048,
    "dbrx": 3 * 3584 // 2,
    "deepseek_v3": 9677,
    "diffllama": 3 * 8192 // 4,
    "dinov2": 3072,
    "doge": 3 * 2048 // 2,
    "ernie4_5_moe": 3 * 12288 // 2,
    "exaone4": 3 * 16384 // 2,
    "gemma3": crossing(3 * 2304 * 9216, 8 * 512),
    "gemma4": crossing(30 * 3 * 2304 * 9216, 8 * (25 * 512 + 5 * 1024)),
    "glm4": 3 * 13696 // 2,
    "glm4_moe": crossing(3 * 4096 * (10944 + 45 * 9 * 1408), 46 * 96 * 84),
    "gpt_oss": crossing(3 * 2880 * 4 * 2880, 64 * 128),
    "granitemoehybrid": None,  # Its default has state-space layers alone.
    "hunyuan_v1_moe": 3 * 11008,
    "jetmoe": crossing(3 * 2048 * 2 * 5632, 32 * 256),
    "lfm2": 3 * 8192 // 2,
    "llama4": 3 * 8192,
    "longcat_flash": crossing(3 * 6144 * (2 * 12288 + 12 * 2048), 2 * 64 * 320),
    "minimax_m2": crossing(3 * 3072 * 8 * 1536, 48 * 256),
    "mistral3": crossing(3 * 5120 * 32768, 32 * 256),
    "mllama": 3 * 14336 // 2,
    "nemotron_h": 3 * 7688 + 21504,
    "phimoe": 3 * 6400,
    "qwen3_5": crossing(32 * 3 * 4096 * 12288, 8 * 16 * 512),
    "qwen3_moe": 3 * 8 * 768 // 2,
    "qwen3_next": crossing(48 * 3 * 2048 * 11 * 512, 12 * 16 * 512),
    "seed_oss": crossing(3 * 4096 * 27648, 80 * 256),
    "swin": 1967,
    "t5": crossing(2 * 2048, 3),
    "vit": 3072,
    "whisper": 2 * 1536 // 3,
}


@pytest.mark.parametrize("model_type", CROSSOVERS)
def test_a_default_config_needs_no_flag(report, model_type):
    result = report(defaults_of(model_type))
    assert result["crossover_full"] == CROSSOVERS[model_type]
    assert result["defaults"] == {}
    if model_type == "deepseek_v3":
        assert {row["kv_cache_bytes"] // row["seq_len"] for row in result["rows"]} == {2 * 576}


def test_the_manual_shows_todays_report(run):
    manual = (Path(__file__).parents[2] / "docs" / "cost.md").read_text(encoding="utf-8")
    out = run(defaults_of("deepseek_v3"))
    assert out[out.index("  layers") : out.index("\n\n")] in manual


DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
ZAMBA = {
    "model_type": "zamba2",
    "num_hidden_layers": 2,
    "layers_block_type": ["mamba", "hybrid"],
}
GLM = {"model_type": "glm4", "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("config", "flags", "lines"),
    [
        (
            DEEPSEEK,
            [],
            [
                "read from    DeepseekV3Model of transformers",
                "128 of 192 with values of 128",
                "cache        576 numbers for each token",
                "not counted  routers; embeddings",
                "not in file  .*kv_lora_rank=512",
            ],
        ),
        (
            {"model_type": "qwen3_next", "num_hidden_layers": 4},
            [],
            [r"no softmax self-attention \(3 layers\)", "not counted .*a recurrence's"],
        ),
        (
            {"model_type": "llama4", "text_config": {"num_hidden_layers": 4}},
            [],
            [r"causal pairs within chunks of 8192 \(3 layers\); causal pairs \(1 layer\)"],
        ),
        ({"model_type": "mamba2", "num_hidden_layers": 2}, [], ["No layer has a quadratic term"]),
        ({"model_type": "wav2vec2"}, [], ["layers       12 of width 768", "at 3072 tokens"]),
        ({"model_type": "gemma3n"}, [], ["layers       35 of", r"no keys of its own \(15 layers"]),
        ({"model_type": "swin"}, [], ["6 of width 384 on T/16 tokens", "Crossover: never"]),
        (
            {"model_type": "t5"},
            ["--causal"],
            ["6 of width 512 in the encoder", r"every query-key pair \(6 layers\); causal pairs"],
        ),
        (
            {"model_type": "whisper"},
            ["--source-length", 1500],
            ["layers       4 of width", "6 heads of 64 on 1500 keys", "not counted  the encoder"],
        ),
        ({"model_type": "whisper"}, ["--part", "encoder"], ["at 1536 tokens", " none \\|"]),
        (
            {"model_type": "clip", "text_config": {"hidden_size": 512}},
            ["--part", "vision"],
            ["12 of width 768", "not counted  the language model"],
        ),
        ({"model_type": "gpt2", "add_cross_attention": True}, [], ["not counted  cross-attention"]),
    ],
)
def test_the_report_says_what_was_counted(run, config, flags, lines):
    out = run(config, *flags)
    assert [line for line in lines if not re.search(line, out)] == []


@pytest.mark.parametrize(
    ("config", "flags", "key", "expected"),
    [
        (DEEPSEEK, "--layers 9", "count", [7, 2]),
        (DEEPSEEK, "--ffn-dim 100", "ffn_dim", [18432, 100]),
        (DEEPSEEK, "--active-experts 3", "active_experts", [1, 3]),
        ({**DEEPSEEK, "kv_lora_rank": 512}, "--no-gated", "gated", [False, False]),
        (DEEPSEEK, "--window 7", "window", [[6, 0], [6, 0]]),
        (GLM, "--kv-heads 8", "kv_heads", [8]),
        ({"model_type": "t5"}, "--model-dim 96", "model_dim", [96, 96]),
        ({"model_type": "clip"}, "--heads 4", "head_dim", [128]),
    ],
)
def test_a_flag_replaces_what_the_file_says(report, config, flags, key, expected):
    assert [layer[key] for layer in report(config, *flags.split())["layers"]] == expected


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "gpt_neo"}, "", "in its own code"),
        ({"model_type": "longformer"}, "", "in its own code"),
        (defaults_of("deberta-v2"), "", "in its own code.*--no-gated"),
        ({"model_type": "deepseek_v32", "num_hidden_layers": 1}, "", "indexer of sparse"),
        # Its attention is in unmarked layers, and its feed-forward has adapters.
        (ZAMBA, "", "no feed-forward of two or three matrices"),
        ({"model_type": "resnet"}, "", "pixel_values, whose shape"),
        ({"model_type": "convnext"}, "", "no layers of attention"),
        ({**GLM, "hidden_size": "4096"}, "", "hidden_size.*'4096'"),
        ({**GLM, "num_hidden_layers": 10**9}, "", "more than the 10,000 layers"),
        (GLM, "--layers 10001", "more than the 10,000 layers"),
        ({**GLM, "num_key_value_heads": 5}, "", "not a multiple of 5"),
        ({**GLM, "num_hidden_layers": 0}, "", "no layers of attention"),
        (DEEPSEEK, "--head-dim 7", "cannot be read"),
        ({"model_type": "t5"}, "--layers 3", "--layers is not one size"),
        (GLM, "--source-length 5", "needs cross-attention"),
        (GLM, "--part vision", "needs a vision_config"),
        (GLM, "--part encoder", "needs an encoder-decoder"),
        ({"model_type": "mamba2", "num_hidden_layers": 1}, "--measure", "no layer has a quadratic"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(run, config, flags, message):
    assert re.search(message, run(config, *flags.split(), status=2))


def test_a_repositorys_code_is_never_run(run, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w')\nclass Own: ...", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    asks = {
        "auto_map": {"AutoConfig": "own.Own", "AutoModel": "own.Own"},
        "_name_or_path": str(tmp_path),
        "trust_remote_code": True,
        "_attn_implementation_internal": "own/kernel",
        "attn_implementation": "own/kernel",
        "experts_implementation": "own/kernel",
    }
    assert "the repository's own code" in run({**DEEPSEEK, **asks})
    assert "code is never run" in run({**DEEPSEEK, **asks, "model_type": "own"}, status=2)
    assert not ran.exists()


def test_the_hub_is_off_while_a_model_is_built_and_only_then(monkeypatch):
    from huggingface_hub import constants
    from transformers.integrations import hub_kernels

    from xattn.cost._built import build

    fetched = []
    kernels = types.SimpleNamespace(get_kernel=fetched.append)
    monkeypatch.setitem(sys.modules, "kernels", kernels)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetched.append, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with build.offline_and_quiet():
        assert constants.HF_HUB_OFFLINE
        for fetch in (kernels.get_kernel, hub_kernels.get_kernel_hub):
            with pytest.raises(FileNotFoundError, match="never run"):
                fetch("own/kernel")
    kernels.get_kernel("later")
    assert (fetched, constants.HF_HUB_OFFLINE) == (["later"], False)


def test_another_module_may_be_named_kernels(monkeypatch):
    from xattn.cost._built import build

    own = types.ModuleType("kernels")
    monkeypatch.setitem(sys.modules, "kernels", own)
    with build.offline_and_quiet():
        assert not hasattr(own, "get_kernel")


def test_without_transformers_known_families_work_and_others_name_the_extra(run, monkeypatch):
    known, other = defaults_of("gemma3"), defaults_of("deepseek_v3")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "not counted  the vision tower" in run(known)
    assert re.search(r"latent attention.*xattn\[transformers\]", run(other, status=2))


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, k: (k <= q) & ((q - k < 8) | (k < 4)),
        lambda b, h, q, k: (q - k) % 2 == 0,
        lambda b, h, q, k: torch.ones(13, dtype=torch.bool)[k] & (k <= q),
    ],
    ids=["sinks", "dilated", "table"],
)
def test_a_mask_of_another_shape_is_refused(function):
    from xattn.cost._built.masks import shape_of

    with pytest.raises(ValueError, match="not causal, a window or chunks"):
        shape_of(function)
