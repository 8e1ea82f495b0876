"""Make transformers' own model for a config, with no weights and none of a repository's code."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import NoReturn

import huggingface_hub.constants
import torch
import transformers
from transformers import dynamic_module_utils
from transformers.integrations import hub_kernels

from xattn.cost._built import watch
from xattn.cost._files import Config, ConfigError
from xattn.cost._model import MAX_LAYERS

# Keys that choose code or say how weights are stored. An attention's name can be a Hub repository.
_DROPPED = re.compile(
    r"_.*|.*_implementation|auto_map|custom_pipelines|trust_remote_code|quantization_config"
    r"|(torch_)?dtype|output_.*(attentions|hidden_states|router_logits)|return_dict"
)
_LAYER_COUNT = re.compile(r"(num|n)_\w*layers?|(en|de)coder_layers|depth")


@contextlib.contextmanager
def offline_and_quiet() -> Iterator[None]:
    """Keep transformers from fetching kernels or other configs, and from advising on speed."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)

        def change(module: object, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        change(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        change(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0)  # Refuse, and do not ask.
        # Some models fetch a kernel as they are imported. Offline, one in the cache would load.
        if hasattr(hub_kernels, "get_kernel_hub"):
            change(hub_kernels, "get_kernel_hub", _no_kernel)
        # A user's own module may have that name too.
        if hasattr(sys.modules.get("kernels"), "get_kernel"):
            change(sys.modules["kernels"], "get_kernel", _no_kernel)
        yield


def _no_kernel(name: str, *args: object, **kwargs: object) -> NoReturn:
    """Raises what transformers expects of a kernel that has no build for this machine."""
    raise FileNotFoundError(f"{name} is a repository's code, which is never run")


def make_config(file: Config) -> transformers.PreTrainedConfig:
    """The config as the class for its `model_type` reads it."""
    return transformers.CONFIG_MAPPING[file["model_type"]](**_cleaned(file))


def _cleaned(section: Config) -> dict[str, object]:
    for key, count in section.items():
        if _LAYER_COUNT.fullmatch(key) and isinstance(count, int | float) and count > MAX_LAYERS:
            raise ConfigError(f"{key} is more than the {MAX_LAYERS:,} layers that are counted")
    return {key: _parsed(value) for key, value in section.items() if not _DROPPED.fullmatch(key)}


def _parsed(value: object) -> object:
    if isinstance(value, list):
        return [_parsed(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    # That key is how transformers saves infinity and NaN.
    return float(value["__float__"]) if value.keys() == {"__float__"} else _cleaned(value)


def _mend(config: transformers.PreTrainedConfig) -> None:
    """Fill gaps that a config's class leaves, and on which its own model then fails."""
    if config.model_type.startswith("hunyuan_v1") and config.head_dim is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    if config.model_type == "dbrx":  # Neither value has a bearing on the cost.
        config.attn_config.rope_theta, config.attn_config.clip_qkv = 10_000.0, 8.0


def make_model(config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    """The model without a head, on the meta device. Its attention calls go to `watch`."""
    watch.register()
    _mend(config)
    if isinstance(getattr(config, "image_size", None), int):
        # At its own size, the last stage of a Swin is one window, which looks like no mask.
        config.image_size *= 2
    with torch.device("meta"):
        model = _model_class(config)._from_config(
            config,
            attn_implementation=watch.IMPLEMENTATION,
            experts_implementation="eager",
            dtype=torch.float32,
        )
    return model.eval()


def _model_class(config: transformers.PreTrainedConfig) -> type[transformers.PreTrainedModel]:
    """`AutoModel` has no entry for many towers, so their class is found beside their config's."""
    kind = type(config)
    if kind in transformers.MODEL_MAPPING:
        found = transformers.MODEL_MAPPING[kind]
        return found[0] if isinstance(found, tuple) else found
    module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    for name, member in vars(module).items():
        concrete = name.endswith("Model") and not name.endswith("PreTrainedModel")
        if concrete and getattr(member, "config_class", None) is kind:
            return member
    raise ConfigError(f"transformers has no model for {kind.__name__} alone")
