"""Choose how a config is read: by the formula for its family, or from the model itself."""

import importlib.util
from reprlib import repr as brief

from xattn._text import describe_error
from xattn.cost import _formula
from xattn.cost._files import Config, ConfigError
from xattn.cost._formula import MisfitError
from xattn.cost._model import MAX_LAYERS, Model, Request


def read(config: Config, request: Request) -> Model:
    """The model that `config` describes.

    The formula answers for the families that it knows, and for any other once `--gated` or
    `--no-gated` vouches for it. It needs no framework, so its answers are the same everywhere.
    """
    if request.sizes.get("layers", 0) > MAX_LAYERS:
        raise ConfigError(f"--layers is more than the {MAX_LAYERS:,} layers that are counted")
    if request.part or request.source_len:
        return _built(config, request, "--part and --source-length are read from a built model")
    try:
        return _formula.read(config, request)
    except ConfigError as error:
        known = _formula.known_family(config)
        vouched = known or request.gated is not None
        if not config.get("model_type") or (vouched and not isinstance(error, MisfitError)):
            raise
        if known and not _formula.has_cross_attention(config):
            raise  # Its class would ignore the keys that do not fit, and build another model.
        return _built(config, request, str(error))


def _built(config: Config, request: Request, why: str) -> Model:
    """Read the built model. `why` says why the formula does not answer."""
    model_type = config.get("model_type")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ConfigError(
            f"{why}. To read the layers from the model itself: pip install 'xattn[transformers]'"
        )
    try:
        from xattn.cost._built import read as built
    except ImportError as error:
        raise ConfigError(
            f"{why}. Reading the model itself failed ({describe_error(error)}): "
            "pip install --upgrade 'xattn[transformers]'"
        ) from error
    if not built.knows(model_type):
        own_code = ", and its repository's code is never run" if config.get("auto_map") else ""
        raise ConfigError(f"{why}. The installed transformers has no {brief(model_type)}{own_code}")
    try:
        return built.read(config, request)
    except ConfigError as error:
        raise ConfigError(
            f"the layers of {brief(model_type)} cannot be read: {error}{_way_out(config, request)}"
        ) from error


def _way_out(config: Config, request: Request) -> str:
    """Advice to use the formula, if that would answer."""
    if request.part or request.source_len:
        return ""
    try:
        _formula.read(config, Request(sizes=request.sizes, gated=False))
    except ConfigError:
        return ""
    return (
        ". If each layer is one plain attention and one feed-forward, pass --gated (three "
        "matrices, as in Llama) or --no-gated (two, as in GPT-2)"
    )
