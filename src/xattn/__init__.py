"""One attention implementation for NumPy, PyTorch and JAX."""

from xattn import integrations, mods
from xattn._api.attention import attention
from xattn._api.explain import explain
from xattn._api.paged import paged_attention
from xattn._api.plot import plot_weights
from xattn._api.results import merge, row_entropy
from xattn._api.self_attention import self_attention
from xattn._api.statistics import attention_stats
from xattn._api.varlen import varlen_attention
from xattn._api.vjp import attention_vjp
from xattn._api.weights import attention_weights
from xattn._cache import KVCache
from xattn._frameworks.registration import register_torch_operators as _register_torch_operators
from xattn._ring import ring_attention, ring_shard, ring_unshard

__version__ = "0.2.0"

_register_torch_operators()

__all__ = [
    "KVCache",
    "attention",
    "attention_stats",
    "attention_vjp",
    "attention_weights",
    "explain",
    "integrations",
    "merge",
    "mods",
    "paged_attention",
    "plot_weights",
    "ring_attention",
    "ring_shard",
    "ring_unshard",
    "row_entropy",
    "self_attention",
    "varlen_attention",
]
