"""xattn under the names and the conventions of PyTorch's attention functions.

>>> from xattn.integrations.torch import scaled_dot_product_attention
"""

from xattn.integrations._extras import require

require("torch", "torch")

from xattn.integrations.torch._flex import flex_attention  # noqa: E402
from xattn.integrations.torch._sdpa import scaled_dot_product_attention  # noqa: E402
from xattn.integrations.torch._varlen import varlen_attn  # noqa: E402

__all__ = ["flex_attention", "scaled_dot_product_attention", "varlen_attn"]
