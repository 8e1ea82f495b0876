"""The lines that say which model `xattn cost` understood, made from its JSON report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Json = dict[str, Any]


def describe(report: Json) -> Iterator[tuple[str, str]]:
    """A label and its text for each line."""
    layers = report["layers"]
    if report["built"]:
        yield "read from", f"{report['built']}, run without weights"
    yield "layers", _layers(layers, report["max_length"])
    yield "heads", _by_kind(layers, _heads)
    if any("cross" in layer for layer in layers):
        yield "cross", _by_kind(layers, _cross_attention)
    yield "feed-forward", _by_kind(layers, _feed_forward)
    if any("cache_dim" in layer for layer in layers):
        yield "cache", _by_kind(layers, _cache)
    yield "counting", mask_words(layers)
    if report["built"] or report["not_counted"]:
        yield "not counted", "; ".join([*report["not_counted"], "embeddings and output layers"])
    if report["causal"] is None:
        yield "causal", "not known, so no KV cache; for a decoder, pass --causal"
    if report["defaults"]:
        values = ", ".join(f"{key}={value}" for key, value in report["defaults"].items())
        yield "not in file", f"{values} (transformers' defaults for this type)"


def mask_words(layers: Sequence[Json]) -> str:
    """Which pairs are counted, as in "a causal window of 4096"."""
    attending = [layer for layer in layers if layer["heads"]]
    return _by_kind(attending, _mask) if attending else "no pairs"


def _by_kind(layers: Sequence[Json], words_for: Callable[[Json], str]) -> str:
    kinds: Counter[str] = Counter()
    for layer in layers:
        kinds[words_for(layer)] += layer["count"]
    if len(kinds) == 1:
        return next(iter(kinds))
    return "; ".join(f"{words} ({n} layer{'s' * (n > 1)})" for words, n in kinds.items())


def _layers(layers: Sequence[Json], max_length: int | None) -> str:
    kinds: Counter[str] = Counter()
    has_encoder = any("encoder" in layer for layer in layers)
    for layer in layers:
        words = f"of width {layer['model_dim']}"
        if has_encoder:
            words += " in the encoder" if "encoder" in layer else " in the decoder"
        if "downsample" in layer:
            words += f" on T/{layer['downsample']} tokens"
        kinds[words] += layer["count"]
    listed = ", ".join(f"{count} {words}" for words, count in kinds.items())
    lengths = ", each on T tokens" if has_encoder else ""
    return listed + lengths + (f", made for {max_length} tokens" if max_length else "")


def _heads(layer: Json) -> str:
    if not layer["heads"]:
        return "no softmax self-attention"
    values = f" with values of {layer['value_dim']}" if "value_dim" in layer else ""
    calls = f", in each of {layer['calls']} calls" if "calls" in layer else ""
    return f"{layer['heads']} of {layer['head_dim']}{values}, {layer['kv_heads']} for keys{calls}"


def _cross_attention(layer: Json) -> str:
    if "cross" not in layer:
        return "none"
    cross = layer["cross"]
    return f"{cross['heads']} heads of {cross['head_dim']} on {cross['source_len'] or 'T'} keys"


def _cache(layer: Json) -> str:
    plain = layer["kv_heads"] * (layer["head_dim"] + layer.get("value_dim", layer["head_dim"]))
    numbers = layer.get("cache_dim", plain)
    return f"{numbers} numbers for each token" if numbers else "no keys of its own"


def _mask(layer: Json) -> str:
    if "chunk" in layer:
        return f"{'causal' if layer['causal'] else 'all'} pairs within chunks of {layer['chunk']}"
    if layer["window"] is None:
        return "causal pairs" if layer["causal"] else "every query-key pair"
    left, right = layer["window"]
    if layer["causal"]:
        return f"a causal window of {left + 1}"
    return f"{right} tokens to each side" if left == right else f"{left} before and {right} after"


def _feed_forward(layer: Json) -> str:
    if not layer["ffn_dim"]:
        return "none"
    words = f"{layer['ffn_dim']} wide"
    if layer["active_experts"] > 1:
        words = f"{layer['active_experts']} active experts, each {words}"
    if "expert_input_dim" in layer:
        words += f" on an input of {layer['expert_input_dim']}"
    if layer["shared_ffn_dim"]:
        words += f", and a shared one {layer['shared_ffn_dim']} wide"
    return words + (", gated" if layer["gated"] else ", not gated")
