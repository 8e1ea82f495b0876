"""xattn as an attention implementation of transformers.

>>> import xattn.integrations.transformers
>>> xattn.integrations.transformers.register()

Models then take ``attn_implementation="xattn"``.
"""

from xattn.integrations._extras import require

require("transformers", "torch", "transformers")

import transformers  # noqa: E402
from packaging.version import Version  # noqa: E402  (transformers depends on it)

_OLDEST = "5.17"  # The bound in pyproject.toml.
_OLDEST_FOR_BATCHING = "5.27"  # In 5.17, the attention function must gather the pages itself.


def _require_version(oldest: str, feature: str) -> None:
    if Version(transformers.__version__).release < Version(oldest).release:
        raise ImportError(
            f"{feature} needs transformers {oldest} or later, got "
            f'{transformers.__version__}: pip install --upgrade "transformers>={oldest}"',
            name="transformers",
        )


_require_version(_OLDEST, "xattn.integrations.transformers")

try:
    from xattn.integrations.transformers._attention import attention_forward
    from xattn.integrations.transformers._batching import ContinuousBatching
    from xattn.integrations.transformers._closures import open_closures_to_compiler
    from xattn.integrations.transformers._mask import make_mask
    from xattn.integrations.transformers._stats import record_stats
except (AttributeError, ImportError) as error:
    # Masks are read through internals of transformers, which a later release may change.
    raise ImportError(
        f"xattn.integrations.transformers does not work with transformers "
        f"{transformers.__version__} ({error}): upgrade xattn, or install an earlier transformers",
        name="transformers",
    ) from error

__all__ = ["record_stats", "register"]


def register(*, generate_batch: bool = False) -> None:
    """Make ``attn_implementation="xattn"`` available to every model. Repeating it is harmless.

    Continuous batching refuses that name. With ``generate_batch=True``, it runs on xattn for models
    that are loaded with ``"sdpa"`` or ``"eager"``. Their other calls stay as they are. That needs
    transformers 5.27.
    """
    if generate_batch:
        _require_version(_OLDEST_FOR_BATCHING, "register(generate_batch=True)")
    for name in ("sdpa", "paged|eager") if generate_batch else ():
        original = transformers.AttentionInterface()[name]
        if not isinstance(original, ContinuousBatching):
            transformers.AttentionInterface.register(name, ContinuousBatching(original))
    transformers.AttentionInterface.register("xattn", attention_forward)
    # Without a mask function of the same name, transformers passes no mask, and padding is lost.
    transformers.AttentionMaskInterface.register("xattn", make_mask)
    open_closures_to_compiler()
