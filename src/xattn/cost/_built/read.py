"""From a config to the layers of the model that transformers builds for it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import transformers

from xattn._text import describe_error
from xattn.cost._built import build, watch
from xattn.cost._built.hollow import Mixing, Product, Softmax
from xattn.cost._built.layers import OWN_ATTENTION, LayerReader
from xattn.cost._count import Layer
from xattn.cost._families import SPELLINGS
from xattn.cost._files import Config, ConfigError
from xattn.cost._model import Model, Request, towers

_SIZE_KEY = re.compile(
    r"(?!vocab|image|chunk_size_f).*(size|dim|heads?|layers?|rank|experts|per_tok|window)"
)


def knows(model_type: object) -> bool:
    return isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING


def read(file: Config, request: Request) -> Model:
    """The model that transformers builds from `file`, whose `model_type` it `knows`."""
    with build.offline_and_quiet():
        try:
            config, defaults = _configure(file, request)
            model = build.make_model(config)
            runs = watch.watch(model, with_source=request.source_len is not None)
        except ConfigError:
            raise
        except Exception as error:  # A model's code raises what it likes for sizes that it rejects.
            if isinstance(error, KeyError) and error.args == (watch.IMPLEMENTATION,):
                raise ConfigError(OWN_ATTENTION) from error  # It picks a class by that name.
            version = transformers.__version__
            raise ConfigError(
                f"transformers {version} cannot run it: {describe_error(error)}"
            ) from error
        layers = _as_requested(_layers(model, runs, request), request)
        return Model(
            stack=Counter(layers),
            model_type=config.model_type,
            max_length=_max_length(config),
            defaults=defaults,
            causal=_is_decoder(layers),
            built=f"{type(model).__name__} of transformers {transformers.__version__}",
            not_counted=[*towers(file, request.tower), *_not_counted(file, model, runs, request)],
        )


def _configure(
    file: Config, request: Request
) -> tuple[transformers.PreTrainedConfig, dict[str, int]]:
    """The config of the part to count, and the sizes that the file left to its class."""
    whole = build.make_config(file)
    config = _part(whole, request)
    path = _path(whole, config) or []
    if changes := _changes(config, request.sizes):
        # Made anew, so that the sizes that its class derives follow.
        file = _changed(file, path, changes)
        config = _part(build.make_config(file), request)
    # Older files of some multimodal models have the language model's sizes at the top.
    section = file
    for key in path:
        section = _section(section, key) or section
    said = {config.attribute_map.get(key, key) for key in section}
    defaults = {
        key: value
        for key, value in config.to_dict().items()
        if type(value) is int and value and key not in said and _SIZE_KEY.fullmatch(key)
    }
    return config, defaults


def _part(config: transformers.PreTrainedConfig, request: Request) -> transformers.PreTrainedConfig:
    """By default the language model's config, if it has its own."""
    if request.part == "vision":
        if getattr(config, "vision_config", None) is None:
            raise ConfigError("--part vision needs a vision_config")
        return config.vision_config
    if request.part == "encoder" and not config.is_encoder_decoder:
        raise ConfigError("--part encoder needs an encoder-decoder")
    return config if config.is_encoder_decoder else config.get_text_config()


def _path(
    outer: transformers.PreTrainedConfig, part: transformers.PreTrainedConfig
) -> list[str] | None:
    """The keys that lead from `outer` to `part`."""
    if outer is part:
        return []
    for key, inner in vars(outer).items():
        if isinstance(inner, transformers.PreTrainedConfig):
            rest = _path(inner, part)
            if rest is not None:
                return [key, *rest]
    return None


def _section(file: Config, key: str) -> Config:
    return found if isinstance(found := file.get(key), Mapping) else {}


def _changed(file: Config, path: Sequence[str], changes: Mapping[str, int]) -> Config:
    if not path:
        return {**file, **changes}
    return {**file, path[0]: _changed(_section(file, path[0]), path[1:], changes)}


def _changes(config: transformers.PreTrainedConfig, sizes: Mapping[str, int]) -> dict[str, int]:
    """The keys that the flags for sizes set. `_as_requested` checks that they took."""
    changes, values = {}, config.to_dict()
    for name, size in sizes.items():
        if name == "layers":
            continue
        keys = SPELLINGS["expert_dim"] + SPELLINGS[name] if name == "ffn_dim" else SPELLINGS[name]
        keys = tuple(config.attribute_map.get(key, key) for key in keys)
        # Many classes read a head_dim only if the file has one.
        changes[next((key for key in keys if values.get(key)), SPELLINGS[name][0])] = size
    return changes


def _layers(
    model: transformers.PreTrainedModel, runs: Sequence[watch.LayerRun], request: Request
) -> list[Layer]:
    config, text = model.config, model.main_input_name == "input_ids"
    events = [event for run in runs for event in run.events]
    if not any(isinstance(e, watch.Attention | Softmax) for e in events) and not (text and events):
        raise ConfigError("it has no layers of attention")
    reader = LayerReader(
        text=text,
        has_source=config.is_encoder_decoder or request.source_len is not None,
        has_recurrence="linear_attention" in (getattr(config, "layer_types", None) or ()),
    )
    encoder = set(model.get_encoder().modules()) if config.is_encoder_decoder else set()
    layers = [layer for run in runs for layer in reader.read(run, encoder=run.module in encoder)]
    if any(layer.heads for layer in layers) and not any(layer.ffn_dim for layer in layers):
        raise ConfigError("it has no feed-forward of two or three matrices")
    calls = [event for event in events if isinstance(event, watch.Attention)]
    decodes = any(layer.right == 0 for layer in layers) and watch.takes_cache(model)
    if decodes and all(call.cache_dim is None for call in calls):
        raise ConfigError("it keeps a cache of its own design")
    return layers


def _as_requested(layers: list[Layer], request: Request) -> list[Layer]:
    if request.part == "encoder":
        layers = [replace(x, encoder=False, cache_dim=None) for x in layers if x.encoder]
    if request.source_len is not None:
        layers = _with_source(layers, request.source_len)
    if request.gated is not None:
        layers = [replace(layer, gated=request.gated) for layer in layers]
    for name, size in request.sizes.items():
        if name == "layers" and not any(layer.encoder for layer in layers):
            layers = [layers[index % len(layers)] for index in range(size)]
        elif not any(getattr(layer, name, None) == size for layer in layers):
            flag = name.replace("_", "-")
            raise ConfigError(f"--{flag} is not one size of this model: edit the config instead")
    return layers


def _with_source(layers: Sequence[Layer], source_len: int) -> list[Layer]:
    """The decoder alone: with a source of a fixed length, the encoder's cost does not grow."""
    if not any(layer.cross for layer in layers):
        raise ConfigError("--source-length needs cross-attention, and it has none")
    return [
        replace(layer, cross=layer.cross and replace(layer.cross, source_len=source_len))
        for layer in layers
        if not layer.encoder
    ]


def _is_decoder(layers: Sequence[Layer]) -> bool:
    return any(layer.right == 0 for layer in layers) or not any(layer.heads for layer in layers)


def _max_length(config: transformers.PreTrainedConfig) -> int | None:
    lengths = (getattr(config, key, None) for key in SPELLINGS["max_length"])
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def _is_recurrent(run: watch.LayerRun) -> bool:
    mixings = [event for event in run.events if isinstance(event, Mixing)]
    attends = any(isinstance(event, watch.Attention) for event in run.events)
    return any(mixing.convolution or not attends for mixing in mixings)


def _not_counted(
    file: Config,
    model: transformers.PreTrainedModel,
    runs: Sequence[watch.LayerRun],
    request: Request,
) -> Iterator[str]:
    config = model.config
    events = [event for run in runs for event in run.events]
    mixings = [event for event in events if isinstance(event, Mixing)]
    if config.is_encoder_decoder and (request.part or request.source_len):
        yield "the decoder" if request.part else "the encoder"
    ran = {run.module for run in runs}
    started = [members for members in watch.layer_lists(model) if ran.intersection(members)]
    if idle := set().union(*started) - ran:
        hint = " (see --source-length)" if watch.takes_source(model) else ""
        yield f"{len(idle)} layers that the main input alone does not run{hint}"
    elif getattr(config, "add_cross_attention", False) and not request.source_len:
        yield "cross-attention (see --source-length)"
    if any(isinstance(event, Product) and event.routes for event in events):
        yield "routers"
    if any(mixing.convolution for mixing in mixings):
        yield "convolutions"
    if any(not mixing.convolution for mixing in mixings):
        yield "products without weights that grow only with T, such as a recurrence's"
    if watch.takes_cache(model) and any(map(_is_recurrent, runs)):
        yield "states of a fixed size"
    if any(isinstance(event, watch.Attention) and event.by_content for event in events):
        yield "what its mask saves by dropping keys for their content"
    if getattr(config, "zero_expert_num", 0):
        yield "what it saves on tokens routed to experts that compute nothing"
    if file.get("auto_map"):
        yield "whatever the repository's own code does differently, since that is never run"
