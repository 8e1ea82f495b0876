"""Flash attention's cumulative lengths, which run over the flattened batch."""

from functools import partial

import torch
from torch import Tensor

from xattn._api.keywords import Options
from xattn._frameworks.torch import TORCH
from xattn.integrations.transformers._rules import join_segment_ids


def keep_sequences_apart(
    options: Options, q_bounds: Tensor, k_bounds: Tensor, q: Tensor, k: Tensor
) -> Options:
    """``options``, with each query kept to its own sequence, of whose tokens it is the newest."""
    (items, _, queries, _), keys = q.shape, k.shape[-2]
    stand_together = queries == keys and _are_equal(q_bounds, k_bounds)
    q_bounds, k_bounds = (x.to(q.device, torch.int64) for x in (q_bounds, k_bounds))
    q_tokens = torch.arange(items * queries, device=q.device).reshape(items, queries)
    k_tokens = torch.arange(k.shape[0] * keys, device=q.device).reshape(k.shape[0], keys)
    # A multimodal model also passes the text's lengths to its image encoder. Lengths that do not
    # add up to this call's tokens therefore give every token the same id.
    applies = (q_bounds[-1] == q_tokens.numel()) & (k_bounds[-1] == k_tokens.numel())
    q_ids = torch.searchsorted(q_bounds, q_tokens, right=True) * applies
    k_ids = torch.searchsorted(k_bounds, k_tokens, right=True) * applies
    ids = q_ids, k_ids
    if isinstance(known := options.get("segment_ids"), tuple):
        ids = join_segment_ids(known, ids)
    options = options | {"segment_ids": ids}

    left, right = options.get("window") or (None, None)
    right = 0 if options.get("causal") else right
    if stand_together or (left is None and right is None):
        return options
    # Each sequence has an offset of its own, which only a mask function can say.
    offset = options.get("q_offset")
    usual = q_tokens[:1] + (keys - queries if offset is None else offset)
    own = q_tokens - q_bounds[q_ids] + k_bounds[q_ids] - k_tokens[:, :1]
    near = partial(_near, positions=torch.where(applies, own, usual), left=left, right=right)
    return options | {"causal": False, "window": None, "q_offset": 0, "mask_mod": near}


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """False too if that cannot be known without waiting for a device."""
    if a is b:
        return True
    x, y = TORCH.peek(a), TORCH.peek(b)
    return x is not None and y is not None and x.tolist() == y.tolist()


def _near(
    b: Tensor,
    h: Tensor,
    q_idx: Tensor,
    kv_idx: Tensor,
    *,
    positions: Tensor,
    left: int | None,
    right: int | None,
) -> Tensor:
    behind = positions[b, q_idx] - kv_idx
    if left is None:
        return -behind <= right
    return behind <= left if right is None else (behind <= left) & (-behind <= right)
