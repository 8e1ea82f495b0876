"""The lines that say which model `xattn cost` understood."""

from collections import Counter
from collections.abc import Callable, Iterator

from xattn.cost._count import Layer, Stack
from xattn.cost._model import Model


def describe(model: Model, stack: Stack) -> Iterator[tuple[str, str]]:
    """A label and its text for each line. `stack` is the model under the counted mask."""
    if model.built:
        yield "read from", f"{model.built}, run without weights"
    yield "layers", _layers(stack, model.max_length)
    yield "heads", _by_kind(stack, _heads)
    if any(layer.cross for layer in stack):
        yield "cross", _by_kind(stack, _cross_attention)
    yield "feed-forward", _by_kind(stack, _feed_forward)
    if any(layer.cache_dim is not None for layer in stack):
        yield "cache", _by_kind(stack, _cache)
    yield "counting", mask_words(stack)
    if model.built or model.not_counted:
        yield "not counted", "; ".join([*model.not_counted, "embeddings and output layers"])
    if model.causal is None:
        yield "causal", "not known, so no KV cache; for a decoder, pass --causal"
    if model.defaults:
        values = ", ".join(f"{key}={value}" for key, value in model.defaults.items())
        yield "not in file", f"{values} (transformers' defaults for this type)"


def mask_words(stack: Stack) -> str:
    """Which pairs are counted, as in "a causal window of 4096"."""
    attending = {layer: count for layer, count in stack.items() if layer.heads}
    return _by_kind(attending, _mask) if attending else "no pairs"


def _by_kind(stack: Stack, words_for: Callable[[Layer], str]) -> str:
    kinds: Counter[str] = Counter()
    for layer, count in stack.items():
        kinds[words_for(layer)] += count
    if len(kinds) == 1:
        return next(iter(kinds))
    return "; ".join(f"{words} ({n} layer{'s' if n > 1 else ''})" for words, n in kinds.items())


def _layers(stack: Stack, max_length: int | None) -> str:
    kinds: Counter[str] = Counter()
    has_encoder = any(layer.encoder for layer in stack)
    for layer, count in stack.items():
        words = f"of width {layer.model_dim}"
        if has_encoder:
            words += " in the encoder" if layer.encoder else " in the decoder"
        if layer.downsample > 1:
            words += f" on T/{layer.downsample} tokens"
        kinds[words] += count
    listed = ", ".join(f"{count} {words}" for words, count in kinds.items())
    lengths = ", each on T tokens" if has_encoder else ""
    return listed + lengths + (f", made for {max_length} tokens" if max_length else "")


def _heads(layer: Layer) -> str:
    if not layer.heads:
        return "no softmax self-attention"
    values = f" with values of {layer.value_dim}" if layer.value_dim else ""
    calls = f", in each of {layer.calls} calls" if layer.calls > 1 else ""
    return f"{layer.heads} of {layer.head_dim}{values}, {layer.kv_heads} for keys{calls}"


def _cross_attention(layer: Layer) -> str:
    if (cross := layer.cross) is None:
        return "none"
    return f"{cross.heads} heads of {cross.head_dim} on {cross.source_len or 'T'} keys"


def _cache(layer: Layer) -> str:
    numbers = layer.cached_per_token
    return f"{numbers} numbers for each token" if numbers else "no keys of its own"


def _mask(layer: Layer) -> str:
    left, right, causal = layer.left, layer.right, layer.right == 0
    if layer.chunk:
        return f"{'causal' if causal else 'all'} pairs within chunks of {layer.chunk}"
    if left is None:
        return "causal pairs" if causal else "every query-key pair"
    if causal:
        return f"a causal window of {left + 1}"
    return f"{right} tokens to each side" if left == right else f"{left} before and {right} after"


def _feed_forward(layer: Layer) -> str:
    if not layer.ffn_dim:
        return "none"
    words = f"{layer.ffn_dim} wide"
    if layer.active_experts > 1:
        words = f"{layer.active_experts} active experts, each {words}"
    if layer.expert_input_dim:
        words += f" on an input of {layer.expert_input_dim}"
    if layer.shared_ffn_dim:
        words += f", and a shared one {layer.shared_ffn_dim} wide"
    return words + (", gated" if layer.gated else ", not gated")
