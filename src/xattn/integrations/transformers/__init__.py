"""xattn as an attention implementation of transformers.

>>> import xattn.integrations.transformers
>>> xattn.integrations.transformers.register()

Models then take ``attn_implementation="xattn"``.
"""

from xattn.integrations._extras import require

require("transformers", "torch", "transformers")

from transformers import AttentionInterface, AttentionMaskInterface  # noqa: E402

from xattn.integrations.transformers._attention import attention_forward  # noqa: E402
from xattn.integrations.transformers._mask import make_mask  # noqa: E402

__all__ = ["register"]


def register() -> None:
    """Make ``attn_implementation="xattn"`` available to every model. Repeating it is harmless."""
    AttentionInterface.register("xattn", attention_forward)
    # Without a mask function of the same name, transformers passes no mask, and padding is lost.
    AttentionMaskInterface.register("xattn", make_mask)
