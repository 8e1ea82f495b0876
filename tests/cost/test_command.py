"""`xattn cost` as a user runs it: flags, config files, the Hub and the picture."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from backends import need

from xattn.cli import main
from xattn.cost import layer_flops
from xattn.cost._families import FAMILIES

CONFIGS = Path(__file__).parent / "configs"
LLAMA_FILE, GEMMA_FILE = CONFIGS / "llama-3-8b.json", CONFIGS / "gemma-3-4b.json"
LLAMA = json.loads(LLAMA_FILE.read_bytes())


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        assert main(["cost", *map(str, args)]) == status
        out, err = capsys.readouterr()
        if status:
            assert out == "" and err.count("\n") == 1
        return err if status else out

    return run


@pytest.fixture
def report(run):
    return lambda *args: json.loads(run("--json", *args))


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return saved


def test_the_default_is_gpt2_small(run):
    out = run()
    rows = [[cell.strip() for cell in line.split("|")] for line in out.splitlines() if "%" in line]
    assert [row[0] for row in rows] == ["128", "512", "1024", "2048", "4096", "8192"]
    assert rows[2] == ["1024", "8.05", "9.66", "18.2%", "36.0 MiB", "24.0 MiB"]
    assert "GPT-2 small" in out and "at 3072 tokens" in out and "own mask: 6143" in out


def test_json_layers_are_the_keywords_of_layer_flops(report):
    flags = "--heads 8 --head-dim 32 --kv-heads 2 --model-dim 100 --ffn-dim 70 --gated --layers 3"
    more = "--active-experts 2 --window 50 --dtype float32 --lengths 300,20 20"
    result = report(*flags.split(), *more.split())
    (layer,) = result["layers"]
    assert layer == {
        "count": 3, "heads": 8, "head_dim": 32, "kv_heads": 2, "model_dim": 100, "ffn_dim": 70,
        "gated": True, "active_experts": 2, "shared_ffn_dim": 0, "causal": True, "window": [49, 0],
    }  # fmt: skip
    del layer["count"]
    assert [row["seq_len"] for row in result["rows"]] == [20, 300]
    for row in result["rows"]:
        cost = layer_flops(row.pop("seq_len"), **layer, itemsize=4)
        assert row.pop("model_kv_cache_bytes") == 3 * cost.kv_cache_bytes
        assert row == {name: getattr(cost, name) for name in row}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([], 3072),
        (["--causal"], 6143),
        (["--window", 256], None),
        (["--config", LLAMA_FILE], 21504),
        (["--config", LLAMA_FILE, "--causal"], 43007),
        (["--config", LLAMA_FILE, "--no-gated"], 14336),
        (["--config", LLAMA_FILE, "--ffn-dim", 1000, "--active-experts", 2], 3000),
        (["--config", GEMMA_FILE], 249265),
        (["--config", GEMMA_FILE, "--causal"], 249265),
        (["--config", GEMMA_FILE, "--full"], 19200),
    ],
)
def test_crossover_and_a_table_that_reaches_it(report, args, expected):
    result = report(*args)
    assert result["crossover"] == expected
    assert result["rows"][-1]["seq_len"] >= (expected or 0)


def test_it_prints_the_sizes_that_it_understood(run):
    out = run("--config", GEMMA_FILE)
    assert "34 of width 2560" in out and "8 of 256, 4 for keys" in out
    assert "10240 wide, gated" in out
    assert "a causal window of 1024 (29 layers); causal pairs (5 layers)" in out
    assert "not in file  num_attention_heads=8" in out


def test_a_model_of_windows_never_crosses(run, saved):
    out = run("--config", saved({**LLAMA, "model_type": "mistral", "sliding_window": 4096}))
    assert "Crossover: never" in out and "every pair: 21504 tokens" in out


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_read_the_same(report, saved, encoding, newline):
    text = json.dumps({**LLAMA, "name": "café"}, indent=2, ensure_ascii=False)
    expected = report("--config", saved(text.encode()))
    assert report("--config", saved(text.replace("\n", newline).encode(encoding))) == expected


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({**LLAMA, "hidden_size": 4096.0}, []),
        ({"model_type": "llava", "text_config": {"intermediate_size": 14336}}, []),
        ({"thinker_config": {"text_config": LLAMA}}, []),
        ({**LLAMA, "model_type": "new"}, ["--gated"]),
        ({**LLAMA, "intermediate_size": None}, ["--ffn-dim", 14336]),
        ({"n_embd": 5376, "n_head": 42, "n_layer": 1}, []),
    ],
)
def test_other_ways_to_say_it(report, saved, config, flags):
    assert report("--config", saved(config).parent, *flags)["crossover"] == 21504


NEW = {**LLAMA, "model_type": "new", "architectures": None}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 16}


def default_config(model_type):
    return need("transformers").AutoConfig.for_model(model_type).to_json_string().encode()


@pytest.mark.parametrize(
    ("model_type", "causal", "expected"),
    [("vit", None, 3072), ("deberta-v2", None, 6144), ("bert", False, 3072)],
)
def test_an_encoder_has_no_causal_crossover_and_no_cache(
    run, report, saved, model_type, causal, expected
):
    args = "--config", saved(default_config(model_type)), "--no-gated"
    result, out = report(*args), run(*args)
    assert result["causal"] is causal
    assert result["crossover"] == result["crossover_own_mask"] == expected
    assert {row["kv_cache_bytes"] + row["model_kv_cache_bytes"] for row in result["rows"]} == {0}
    assert "own mask" not in out and out.count(" none |") == len(result["rows"])
    assert ("for a decoder, pass --causal" in out) == (causal is None)
    assert report(*args, "--causal")["rows"][0]["kv_cache_bytes"] > 0


@pytest.mark.parametrize(
    ("config", "flags", "causal"),
    [
        (NEW, [], None),
        ({**NEW, "is_decoder": False, "use_cache": True}, [], None),
        ({**NEW, "architectures": ["NewForMaskedLM"]}, [], None),
        ({**NEW, "architectures": ["NewForConditionalGeneration"]}, [], None),
        ({**NEW, "architectures": 3}, [], None),
        ({**NEW, "architectures": ["NewForCausalLM"]}, [], True),
        ({"architectures": ["NewForConditionalGeneration"], "text_config": NEW}, [], True),
        ({**NEW, "is_decoder": True}, [], True),
        ({**NEW, "is_causal": True}, [], True),
        (NEW, ["--causal"], True),
        ({**NEW, "architectures": ["NewForCausalLM"], "is_causal": False}, [], False),
        ({**LLAMA, "is_causal": False}, [], False),
    ],
)
def test_a_model_is_causal_only_if_something_says_so(report, saved, config, flags, causal):
    result = report("--config", saved(config), "--gated", *flags)
    assert result["causal"] is causal
    assert result["crossover_own_mask"] == (43007 if causal else 21504)
    assert (result["rows"][0]["kv_cache_bytes"] > 0) == bool(causal)


@pytest.mark.parametrize(("flags", "window"), [([], [8, 8]), (["--causal"], [7, 0])])
def test_an_unknown_models_window_has_two_sides_unless_it_is_causal(report, saved, flags, window):
    result = report("--config", saved({**NEW, **SLIDING}), "--gated", *flags)
    assert [layer["window"] for layer in result["layers"]] == [window, None]


def test_flags_describe_experts_that_cannot_be_read(run, report, saved):
    args = "--config", saved(default_config("glm4_moe")), "--gated", "--ffn-dim", 1408
    assert "--active-experts" in run(*args, status=2)
    result = report(*args, "--active-experts", 8)
    (layer,) = result["layers"]
    assert (layer["count"], layer["ffn_dim"], layer["active_experts"]) == (46, 1408, 8)
    assert result["defaults"] == {"head_dim": 4096 // 96}


@pytest.mark.parametrize(
    ("config", "flags", "key", "expected"),
    [
        ({**NEW, "num_experts": [4, 8]}, "--ffn-dim 9 --active-experts 6", "active_experts", [6]),
        ({**LLAMA, **SLIDING}, "--layers 3", "count", [2, 1]),
        ({**LLAMA, **SLIDING}, "--layers 65", "count", [33, 32]),
        ({**NEW, "sliding_window": 8}, "--window 5", "window", [[4, 0]]),
        ({**NEW, "sliding_window": 8}, "--full", "window", [None]),
        ({**LLAMA, **SLIDING, "sliding_window": None}, "--window 5", "window", [[4, 0]]),
        ({**LLAMA, "num_hidden_layers": 10**9}, "--layers 2", "count", [2]),
        ({**LLAMA, "num_attention_heads": [1]}, "--heads 16", "heads", [16]),
        ({**LLAMA, "head_dim": "x"}, "--head-dim 7", "head_dim", [7]),
        ({**LLAMA, "num_key_value_heads": 5}, "--kv-heads 4", "kv_heads", [4]),
        ({**LLAMA, "hidden_size": 4097}, "--model-dim 64", "model_dim", [64]),
        ({**LLAMA, "intermediate_size": [1, 2]}, "--ffn-dim 9", "ffn_dim", [9]),
    ],
)
def test_a_flag_replaces_what_the_file_says(report, saved, config, flags, key, expected):
    result = report("--config", saved(config), "--gated", *flags.split())
    assert [layer[key] for layer in result["layers"]] == expected


def without(key):
    return {k: v for k, v in LLAMA.items() if k != key}


BAD_CONFIGS = {
    "intermediate_size .* is missing.*--ffn-dim": without("intermediate_size"),
    "hidden_size .* is missing": without("hidden_size"),
    "num_attention_heads .* is missing": {},
    "num_hidden_layers .* is missing": without("num_hidden_layers"),
    "num_experts_per_tok .* is missing": {**LLAMA, "model_type": "mixtral"},
    "9 experts are active": {**LLAMA, "model_type": "mixtral", "num_experts_per_tok": 9},
    "model_type is missing.*--gated": without("model_type"),
    "'new' is unknown.*--no-gated": {**LLAMA, "model_type": "new"},
    "its experts .'n_routed_experts'": {**LLAMA, "model_type": "new", "n_routed_experts": 8},
    "which layers slide": {**LLAMA, "model_type": "new", "sliding_window": 8},
    "model_type must be a name": {**LLAMA, "model_type": ["llama"]},
    "hidden_size must be a whole number.*'4096'": {**LLAMA, "hidden_size": "4096"},
    "whole number.*nan": {**LLAMA, "hidden_size": float("nan")},
    "whole number.*True": {**LLAMA, "num_attention_heads": True},
    "whole number.*got 0": {**LLAMA, "num_key_value_heads": 0},
    "whole number.*got 1000": {**LLAMA, "hidden_size": 10**400},
    "must be true or false": {**LLAMA, "model_type": "qwen2", "use_sliding_window": "false"},
    "1,000,000,000 layers": {**LLAMA, "num_hidden_layers": 10**9},
    "does not divide": {**LLAMA, "hidden_size": 4097},
    "not a multiple of 5": {**LLAMA, "num_key_value_heads": 5},
    "differs from layer to layer": {**LLAMA, "intermediate_size": [1, 2]},
    "layer_types must list 32": {**LLAMA, "layer_types": ["full_attention"]},
    "sliding_window .* is missing": {**LLAMA, "layer_types": ["sliding_attention"] * 32},
    "mlp_only_layers must be a list": {**LLAMA, "mlp_only_layers": 3},
    "latent attention": {"text_config": {**LLAMA, "kv_lora_rank": 512}},
    "text_config must be an object": {"text_config": "llama"},
    "text_config is nested too deeply": b'{"text_config":' * 50 + b"{}" + b"}" * 50,
    "JSON is nested too deeply": b"[" * 2_000_000,
    "over 10 MB": b"{}" + b" " * 10_000_000,
    "not an object": [LLAMA],
    "not valid JSON.*line 1 column 1": b"",
    "It is empty": b" \r\n",
    "line 2 .*Remove the comment": b'{\n// mine\n"n_head": 2}',
    "Markdown fence": b"```json\n{}\n```",
    "(?i:remove the comma|trailing comma)": b'{"n_head": 2,\n}',
    "web page": b"<!doctype html>",
    "Python dict": b"{'n_head': 2}",
    "did you mean 'llama'": {**LLAMA, "model_type": "Llama "},
    "not valid JSON.*decode": b'{"a": "\xff"}',
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_bad_config_gets_its_cause(run, saved, message):
    error = run("--config", saved(BAD_CONFIGS[message]), status=2)
    assert re.search(f"config.json: .*{message}", error)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--heads 0", "--heads: expected a whole number"),
        ("--lengths 8,x", "got 'x'"),
        ("--kv-heads 5", "multiple of kv_heads"),
        ("--full --causal", "cannot go with"),
        ("--config a --model b", "not allowed with"),
        ("--config nowhere.json", "nowhere.json: cannot read the config: No such file"),
        ("--backend torch", "add --measure"),
        ("--measure --budget nan", "positive number"),
        ("--measure --device tpu", "device must be"),
        ("--measure --device cuda", "CPU only"),
        ("--measure --memory 0.001", "--memory 0.001"),
        ("--plot config.json", "must end in .png"),
        ("--plot nowhere/cost.png", "folder nowhere"),
    ],
)
def test_bad_flags(run, args, message):
    assert message in run(*args.split(), status=2)


def test_text_from_a_config_stays_text(run, saved):
    out = run("--gated", "--config", saved({**LLAMA, "model_type": "[bold]\x1b[2J\n"}))
    assert "[bold]" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("module", "args", "extra"),
    [("huggingface_hub", ["--model", "a/b"], "hub"), ("matplotlib", ["--plot", "a.png"], "plot")],
)
def test_a_missing_extra_is_named(run, monkeypatch, module, args, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'xattn[{extra}]'" in run(*args, status=2)


def test_a_hub_name(run, report, monkeypatch):
    def download(name, filename):
        if (name, filename) != ("org/llama", "config.json"):
            raise OSError("404 Client Error.\n\nRepository Not Found")
        return str(LLAMA_FILE)

    monkeypatch.setattr(need("huggingface_hub"), "hf_hub_download", download)
    assert report("--model", "org/llama")["crossover"] == 21504
    assert "Repository Not Found" in run("--model", "org/typo", status=2)


def test_the_picture_is_valid_whatever_the_source_is_called(run, tmp_path):
    need("matplotlib")
    config = tmp_path / "$\\bad{$ <&>.json"
    config.write_bytes(LLAMA_FILE.read_bytes())
    run("--config", config, "--plot", tmp_path / "cost.SVG")
    assert ElementTree.parse(tmp_path / "cost.SVG").getroot().tag.endswith("svg")


def test_the_curves_meet_at_the_marked_crossover():
    need("matplotlib")
    from xattn.cost._api import make_layer
    from xattn.cost._plot import draw

    (axes,) = draw({make_layer(12, 64): 12}, [128], "title").axes
    quadratic, ffn, marker = axes.lines[:3]
    assert marker.get_xdata()[0] == 3072
    assert ffn.get_ydata()[0] == pytest.approx(1.208, abs=1e-3)
    assert ((quadratic.get_ydata() >= ffn.get_ydata()) == (ffn.get_xdata() >= 3072)).all()
    (axes,) = draw({make_layer(12, 64, window=(7, 0)): 1}, [128], "title").axes
    assert axes.get_legend().get_texts()[-1].get_text() == "no crossover at these lengths"


def test_the_manual_shows_todays_output_and_every_family(run):
    manual = (Path(__file__).parents[2] / "docs" / "cost.md").read_text(encoding="utf-8")
    assert run() in manual
    assert [name for name in FAMILIES if f"`{name}`" not in manual] == []
