"""Run one hollow forward pass, and keep what happens in each layer."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from xattn.cost._built.hollow import Hollow, Mark, Mixing, Product, Softmax
from xattn.cost._built.masks import MaskFunction
from xattn.cost._files import ConfigError

IMPLEMENTATION = "xattn_cost"
# Primes, so that no size of a model is mistaken for a length.
LENGTH, SOURCE_LENGTH = 13, 17
_SOURCE_ARGUMENTS = ("cross_attention_states", "encoder_hidden_states")
_AUDIO_SAMPLES = 16_000
_watches: list[_Watch] = []  # The registered functions are global, and reach the watch here.


@dataclass(frozen=True)
class _MadeMask:
    """The origin of a mask that transformers asked for."""

    function: MaskFunction


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One call through transformers' attention interface.

    Attributes:
        functions: those of the masks from which the call's mask was made.
        has_mask: the call has a mask or a window, whether or not a function describes it.
        by_content: the mask also depends on the tokens.
        causal: what the call or its module says, which holds if there is no mask.
        cache_dim: numbers for each token that the cache gained; None if there is no cache.
    """

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    functions: tuple[MaskFunction, ...]
    has_mask: bool
    by_content: bool
    causal: bool
    cache_dim: int | None


Event = Product | Mixing | Softmax | Attention


@dataclass
class LayerRun:
    """One call of a layer's module."""

    module: torch.nn.Module
    model_dim: int
    events: list[Event] = field(default_factory=list)


def layer_lists(model: torch.nn.Module) -> list[torch.nn.ModuleList]:
    """The model's lists of layers: those that transformers marks, if it marks any."""
    lists = list(_outer_lists(model))
    return [members for members in lists if _has_marked_list(members)] or lists


def _outer_lists(module: torch.nn.Module) -> Iterator[torch.nn.ModuleList]:
    """The outermost lists. A list of stages gives way to the lists in its stages."""
    if isinstance(module, torch.nn.ModuleList) and not any(map(_has_marked_list, module)):
        yield module
    else:
        for child in module.children():
            yield from _outer_lists(child)


def _has_marked_list(module: torch.nn.Module) -> bool:
    lists = (inner for inner in module.modules() if isinstance(inner, torch.nn.ModuleList))
    return any(isinstance(item, GradientCheckpointingLayer) for inner in lists for item in inner)


def takes_source(model: transformers.PreTrainedModel) -> str | None:
    """The argument by which a decoder gets the states for its cross-attention, if it has one."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _SOURCE_ARGUMENTS if name in parameters), None)


def takes_cache(model: transformers.PreTrainedModel) -> bool:
    return "use_cache" in inspect.signature(model.forward).parameters


def register() -> None:
    """Make `IMPLEMENTATION` known to transformers, which checks the name as it builds a model."""
    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)


def _attend(module: torch.nn.Module, *args: torch.Tensor, **kwargs: torch.Tensor) -> object:
    return _watches[-1].attend(module, *args, **kwargs)


def _make_mask(
    *, q_length: int, kv_length: int, mask_function: MaskFunction, **unused: object
) -> torch.Tensor:
    return _watches[-1].mode.tensor((1, 1, q_length, kv_length), [_MadeMask(mask_function)])


def watch(model: transformers.PreTrainedModel, *, with_source: bool) -> list[LayerRun]:
    """Each call of a layer, in order. `model` is on the meta device, and is left hollow."""
    watching = _Watch()
    _fill(model, watching.mode)
    for module in set().union(*layer_lists(model)):
        module.register_forward_pre_hook(watching.enter, with_kwargs=True)
        module.register_forward_hook(watching.leave)
    inputs = _inputs(model, watching.mode, with_source)
    _watches.append(watching)
    try:
        with torch.no_grad(), watching.mode:
            model(**inputs)
    finally:
        _watches.pop()
    # A list may also hold modules that are no layers, such as the convolutions ahead of them.
    return [run for run in watching.runs if any(not isinstance(e, Mixing) for e in run.events)]


def _fill(model: torch.nn.Module, mode: Hollow) -> None:
    """Put a hollow tensor in the place of each one on the meta device."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers, vars(module)):
            for name, tensor in tensors.items():
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    tensors[name] = mode.tensor(tensor.shape, [Mark.WEIGHT], tensor.dtype)


def _inputs(
    model: transformers.PreTrainedModel, mode: Hollow, with_source: bool
) -> dict[str, object]:
    config, name = model.config, model.main_input_name
    inputs: dict[str, object] = {}
    if name == "input_ids":
        length = SOURCE_LENGTH if config.is_encoder_decoder else LENGTH
        inputs[name] = torch.zeros(1, length, dtype=torch.long)
    else:
        inputs[name] = mode.tensor(_input_shape(name, config), [Mark.INPUT])
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.zeros(1, LENGTH, dtype=torch.long)
    elif with_source and (argument := takes_source(model)):
        inputs[argument] = mode.tensor((1, SOURCE_LENGTH, config.hidden_size), [Mark.INPUT])
    if takes_cache(model):
        # transformers cannot size a mask by a cache that has no layer of attention.
        kinds = set(getattr(config, "layer_types", None) or ())
        inputs["use_cache"] = kinds != {"linear_attention"}
    return inputs


def _input_shape(name: str, config: transformers.PreTrainedConfig) -> tuple[int, ...]:
    if name == "pixel_values" and (size := getattr(config, "image_size", None)):
        sides = size if isinstance(size, Sequence) else (size, size)
        return 1, getattr(config, "num_channels", 3), *sides
    if name == "input_features" and hasattr(config, "max_source_positions"):
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    if name == "input_values":
        return 1, _AUDIO_SAMPLES
    raise ConfigError(f"it takes {name}, whose shape its config does not give")


class _Watch:
    def __init__(self) -> None:
        self.mode = Hollow(self._note)
        self.runs: list[LayerRun] = []
        self._inside = False
        self._cache: transformers.Cache | None = None
        self._cached = 0

    def enter(
        self, module: torch.nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        values = [*args, *kwargs.values()]
        hidden = next((value for value in values if isinstance(value, torch.Tensor)), None)
        if hidden is None or hidden.ndim == 0:
            return
        self._cache = next((v for v in values if isinstance(v, transformers.Cache)), None)
        self.runs.append(LayerRun(module, hidden.shape[-1]))
        self._inside = True

    def leave(self, *unused: object) -> None:
        self._inside = False

    def _note(self, event: Event) -> None:
        if self._inside:
            self.runs[-1].events.append(event)
        elif isinstance(event, Attention) and event.queries > 1:  # One query is a pooling head.
            raise ConfigError("it attends outside its list of layers")

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *unused: object,
        **options: object,
    ) -> tuple[torch.Tensor, None]:
        batch, heads, queries, head_dim = query.shape
        origins = frozenset() if attention_mask is None else self.mode.origins(attention_mask)
        causal = options.get("is_causal")
        call = Attention(
            batch=batch,
            heads=heads,
            kv_heads=key.shape[1],
            queries=queries,
            keys=key.shape[2],
            head_dim=head_dim,
            value_dim=value.shape[3],
            functions=tuple(made.function for made in origins if isinstance(made, _MadeMask)),
            has_mask=attention_mask is not None or options.get("sliding_window") is not None,
            by_content=any(isinstance(origin, Product) for origin in origins),
            causal=bool(getattr(module, "is_causal", False) if causal is None else causal),
            cache_dim=self._cache_growth(),
        )
        self._note(call)
        shape = (batch, queries, heads, call.value_dim)
        return self.mode.tensor(shape, [Mark.MIXED], query.dtype), None

    def _cache_growth(self) -> int | None:
        """The numbers for each token that the cache has gained since the last attention call."""
        if self._cache is None:
            return None
        before, self._cached = self._cached, _numbers_per_token(self._cache)
        return self._cached - before


def _numbers_per_token(cache: transformers.Cache) -> int:
    if isinstance(cache, transformers.EncoderDecoderCache):
        own, cross = cache.self_attention_cache, cache.cross_attention_cache
        return _numbers_per_token(own) + _numbers_per_token(cross)
    # The layer of a recurrence has a state of fixed size, and no keys.
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return sum(x.shape[1] * x.shape[3] for x in held if x is not None and x.ndim == 4)
