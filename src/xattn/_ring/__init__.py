"""Attention over a sequence that is sharded by length. Start with `ring`."""

from xattn._ring.api import ring_attention
from xattn._ring.order import ring_shard, ring_unshard

__all__ = ["ring_attention", "ring_shard", "ring_unshard"]
