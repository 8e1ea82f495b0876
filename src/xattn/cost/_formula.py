"""Turn a Hugging Face config into layers by formula, or say why that cannot be done."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from reprlib import repr as brief
from typing import NamedTuple

from xattn.cost._api import Window
from xattn.cost._count import Layer
from xattn.cost._families import FAMILIES, MISFITS, SPELLINGS, TEXT_TYPES, UNKNOWN, Family
from xattn.cost._files import Config, ConfigError
from xattn.cost._model import MAX_LAYERS, MAX_SIZE, Model, Request, towers

_MAX_DEPTH = 4
_NESTED_KEYS = ("text_config", "llm_config", "thinker_config")
_MAY_BE_ZERO = ("experts", "shared_ffn_dim", "max_window_layers")
_FLAGS = ("layers", "heads", "head_dim", "kv_heads", "model_dim", "ffn_dim", "active_experts")


class MisfitError(ConfigError):
    """The layers are not each one attention and one feed-forward, whatever the flags say."""


def read(config: Config, request: Request) -> Model:
    """The model that `config` describes."""
    text, model_type = _language_model(config)
    family = FAMILIES.get(model_type or "", UNKNOWN)
    sizes = _Sizes(text, family, request.sizes, nested=text is not config)

    heads, model_dim, count = sizes.need("heads"), sizes.need("model_dim"), sizes.need("layers")
    if count > MAX_LAYERS:
        raise ConfigError(f"{count:,} layers are more than the {MAX_LAYERS:,} that are counted")
    is_causal = _is_causal(sizes, config)
    if is_causal is None and request.causal:
        is_causal = True
    masks = _masks(sizes, count, bool(is_causal), request.mask)
    if family is UNKNOWN:
        _check_unknown(sizes, model_type, request.gated)
    head_dim = sizes.get("head_dim") or _derived_head_dim(sizes, model_dim, heads)
    kv_heads = _kv_heads(sizes, heads)
    if heads % kv_heads:
        raise ConfigError(
            f"{heads} heads are not a multiple of {kv_heads} key heads: pass --kv-heads"
        )
    stack: Counter[Layer] = Counter()
    for index, (left, right) in enumerate(masks):
        ffn = _feed_forward(sizes, index)
        layer = Layer(
            heads=heads,
            head_dim=head_dim,
            kv_heads=kv_heads,
            model_dim=model_dim,
            ffn_dim=ffn.width,
            gated=family.gated if request.gated is None else request.gated,
            active_experts=ffn.active_experts,
            shared_ffn_dim=ffn.shared_width,
            left=left,
            right=right,
        )
        stack[layer] += 1
    return Model(
        stack=stack,
        model_type=model_type,
        max_length=sizes.get("max_length"),
        defaults=sizes.defaulted,
        causal=is_causal,
        not_counted=towers(config),
    )


def known_family(config: Config) -> bool:
    """Whether the formula knows the language model's type."""
    *_, (_, model_type) = _levels(config)
    return model_type in FAMILIES


def has_cross_attention(config: Config) -> bool:
    return any(level.get("add_cross_attention") for level, _ in _levels(config))


def _levels(config: Config) -> Iterator[tuple[Config, str | None]]:
    """The config and each text config inside it, with their types."""
    model_type = None
    for _ in range(_MAX_DEPTH):
        named = config.get("model_type") or TEXT_TYPES.get(model_type or "")
        if not isinstance(named, str | None):
            raise ConfigError(f"model_type must be a name, got {brief(named)}")
        model_type = named
        nest = next(filter(config.get, _NESTED_KEYS), None)
        if nest is None:
            # Only GPT-2 and its copies spell the width this way.
            yield config, model_type or ("gpt2" if "n_embd" in config else None)
            return
        if not isinstance(inner := config[nest], dict):
            raise ConfigError(f"{nest} must be an object of sizes, got {brief(inner)}")
        yield config, model_type
        config = inner
    raise ConfigError("text_config is nested too deeply to be a model's")


def _language_model(config: Config) -> tuple[Config, str | None]:
    """The innermost text config and its type, once every level is known to fit the formula."""
    levels = list(_levels(config))
    for level, _ in levels:
        for reason, keys in MISFITS.items():
            for key in filter(level.get, keys):
                raise _misfit(f"{reason} ({key})")
    return levels[-1]


def _misfit(reason: str) -> MisfitError:
    return MisfitError(f"the formula does not fit this architecture: {reason}")


def _check_unknown(sizes: _Sizes, model_type: str | None, gated: bool | None) -> None:
    """Refuse a model of no known family, unless the flags describe its feed-forward."""
    name = f"model_type {brief(model_type)} is unknown" if model_type else "model_type is missing"
    if (meant := (model_type or "").strip(" .").lower()) in FAMILIES:
        name += f" (did you mean {meant!r}?)"
    experts = [key for key, value in sizes.config.items() if value and re.search("expert|moe", key)]
    if experts and not {"ffn_dim", "active_experts"} <= sizes.given.keys():
        raise ConfigError(
            f"{name}, so its experts ({brief(experts[0])}) cannot be read: pass --ffn-dim (one "
            "expert's width) and --active-experts (those that a token uses, shared ones included)"
        )
    if gated is None:
        raise ConfigError(
            f"{name}, and a config does not say whether its feed-forward is gated. If each layer "
            "is one attention and one feed-forward, pass --gated (three matrices, as in Llama) "
            "or --no-gated (two, as in GPT-2)"
        )


class _Sizes:
    """Looks a size up in the user's flags, then in the file, then in the family's defaults."""

    def __init__(
        self, config: Config, family: Family, given: Mapping[str, int], *, nested: bool
    ) -> None:
        self.config, self.family, self.given = config, family, given
        self._defaults = {**family.defaults, **(family.nested_defaults if nested else {})}
        self.defaulted: dict[str, int] = {}

    def get(self, name: str) -> int | None:
        if name in self.given:
            return self.given[name]
        keys = [key for key in SPELLINGS[name] if key in self.config]
        if not keys and name in self._defaults:
            return self.defaulted.setdefault(SPELLINGS[name][0], self._defaults[name])
        # An explicit null means "none" or "derive it", never the default.
        key = next((key for key in keys if self.config[key] is not None), None)
        if key is None:
            return None
        value, least = self.config[key], 0 if name in _MAY_BE_ZERO else 1
        if isinstance(value, list):
            raise _misfit(f"{key} differs from layer to layer")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is int and least <= value <= MAX_SIZE:
            return value
        got = brief(self.config[key])
        raise ConfigError(f"{key} must be a whole number from {least} to 2**40, got {got}")

    def need(self, name: str) -> int:
        value = self.get(name)
        if value is None:
            first, *others = SPELLINGS[name]
            also = f" (or {', '.join(others)})" if others else ""
            flag = f", or pass --{name.replace('_', '-')}" if name in _FLAGS else ""
            raise ConfigError(f"{first}{also} is missing: add it to the config{flag}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.config.get(key)
        if not isinstance(value, bool | None):
            raise ConfigError(f"{key} must be true or false, got {brief(value)}")
        return default if value is None else value


def _derived_head_dim(sizes: _Sizes, model_dim: int, heads: int) -> int:
    if model_dim % heads == 0:
        return model_dim // heads
    if sizes.family is UNKNOWN and model_dim > heads:
        # transformers rounds down, and some models rely on it (GLM-4-MoE). The report says so.
        return sizes.defaulted.setdefault("head_dim", model_dim // heads)
    raise ConfigError(
        f"a width of {model_dim} does not divide into {heads} heads, and there is no "
        "head_dim: pass --head-dim"
    )


def _kv_heads(sizes: _Sizes, heads: int) -> int:
    single = sizes.flag("multi_query", sizes.family.multi_query)
    if single and not sizes.flag("new_decoder_architecture") and "kv_heads" not in sizes.given:
        return 1
    return sizes.get("kv_heads") or heads


class _FeedForward(NamedTuple):
    width: int
    active_experts: int
    shared_width: int = 0


def _feed_forward(sizes: _Sizes, index: int) -> _FeedForward:
    """The feed-forward sizes of layer `index`, which may be dense in a model with experts."""
    if sizes.family is UNKNOWN:
        return _FeedForward(sizes.need("ffn_dim"), sizes.given.get("active_experts", 1))
    dense_layers = sizes.config.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or len(dense_layers) > MAX_LAYERS:
        raise ConfigError(f"mlp_only_layers must be a list of layers, got {brief(dense_layers)}")
    step = sizes.get("sparse_step") or 1
    if sizes.get("experts") and (index + 1) % step == 0 and index not in dense_layers:
        active, experts = sizes.need("active_experts"), sizes.need("experts")
        if active > experts:
            raise ConfigError(f"{active} experts are active, but there are only {experts}")
        width = sizes.given.get("ffn_dim") or sizes.get("expert_dim") or sizes.need("ffn_dim")
        return _FeedForward(width, active, shared_width=sizes.get("shared_ffn_dim") or 0)
    if sizes.family.ffn_defaults_to_4x and sizes.get("ffn_dim") is None:
        width = 4 * sizes.need("model_dim")
    else:
        width = sizes.need("ffn_dim")
    # --active-experts gives a dense model experts. In a model that has some, dense layers stay so.
    active = 1 if sizes.get("experts") else sizes.given.get("active_experts", 1)
    return _FeedForward(width, active)


def _is_causal(sizes: _Sizes, outer: Config) -> bool | None:
    """Whether the model is a decoder, or None if neither its family nor its file says."""
    if sizes.flag("use_bidirectional_attention") or not sizes.flag("is_causal", default=True):
        return False
    # A false `is_decoder` says nothing: older files have it in decoders too.
    if sizes.flag("is_decoder"):
        return True
    if sizes.family is not UNKNOWN:
        return sizes.family.causal
    # Encoder-decoders are refused, so what generates around a text_config is a decoder.
    nested = outer is not sizes.config
    endings = ("ForCausalLM", "ForConditionalGeneration") if nested else ("ForCausalLM",)
    classes = outer.get("architectures")
    generates = isinstance(classes, list) and any(str(name).endswith(endings) for name in classes)
    return True if generates or sizes.flag("is_causal") else None


def _masks(sizes: _Sizes, count: int, causal: bool, fallback: Window | None) -> list[Window]:
    """Each layer's `(left, right)`. `fallback` stands in for windows that cannot be read."""
    full = (None, 0 if causal else None)
    sliding = _sliding_layers(sizes, count)
    if sliding is not None and not any(sliding):
        return [full] * count
    if fallback and (sliding is None or sizes.get("window") is None):
        return [fallback] * count
    if sliding is None:
        raise ConfigError(
            "there is a sliding_window, but no layer_types to say which layers slide: "
            "pass --window N or --full"
        )
    window = sizes.need("window")
    # ModernBERT and a bidirectional Gemma give the whole width, and other encoders one side.
    whole = "local_attention" in sizes.config or sizes.family.causal is False
    radius = window // 2 if whole or sizes.flag("use_bidirectional_attention") else window
    local = (window - 1, 0) if causal else (radius, radius)
    return [local if slides else full for slides in sliding]


def _sliding_layers(sizes: _Sizes, count: int) -> list[bool] | None:
    """Whether each layer has a window, or None if some may and the file does not say which."""
    family, kinds = sizes.family, sizes.config.get("layer_types")
    if kinds is not None:
        resized = "layers" in sizes.given
        if not isinstance(kinds, list) or not kinds or (len(kinds) != count and not resized):
            raise ConfigError(f"layer_types must list {count} layers, got {brief(kinds)}")
        for kind in kinds:
            if kind not in ("full_attention", "sliding_attention"):
                raise _misfit(f"layer_types has {brief(kind)}")
        # --layers cuts the list short, or repeats it.
        return [kinds[index % len(kinds)] == "sliding_attention" for index in range(count)]
    if family.has_window_switch:
        enabled = sizes.flag("use_sliding_window", default=family is UNKNOWN)
    else:
        enabled = family.slides is not None
    if not enabled or sizes.get("window") is None:
        return [False] * count
    if family.slides is None:
        return None
    return [family.slides(index, sizes.need) for index in range(count)]
