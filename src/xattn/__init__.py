"""One attention implementation for NumPy, PyTorch and JAX."""

from xattn import integrations
from xattn._api import attention, attention_vjp, attention_weights
from xattn._cache import KVCache
from xattn._results import merge, row_entropy
from xattn._ring import ring_attention, ring_shard, ring_unshard
from xattn._self_attention import self_attention

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "attention",
    "attention_vjp",
    "attention_weights",
    "integrations",
    "merge",
    "ring_attention",
    "ring_shard",
    "ring_unshard",
    "row_entropy",
    "self_attention",
]
