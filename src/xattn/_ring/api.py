"""`ring_attention`: hand the arguments to the framework that will move the shards."""

import sys
from collections.abc import Hashable
from functools import partial
from inspect import Parameter, signature
from types import ModuleType
from typing import Any, Literal, Unpack, overload

from xattn._api.checks.options import check_flag
from xattn._api.keywords import SequenceOptions, with_keywords
from xattn._api.types import ArrayT, Layout
from xattn._ring.order import Order
from xattn._ring.request import check_request
from xattn._text import type_name


class _Options(SequenceOptions, total=False):
    group: Any
    axis_name: Hashable | None
    order: Order
    causal: bool
    layout: Layout
    check_ranks: bool


@overload
def ring_attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> ArrayT: ...
@overload
def ring_attention(
    q: ArrayT, k: ArrayT, v: ArrayT, /, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def ring_attention(
    q: ArrayT, k: ArrayT, v: ArrayT, /, *, return_lse: bool, **options: Unpack[_Options]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@with_keywords
def ring_attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    *,
    group: Any = None,
    axis_name: Hashable | None = None,
    order: Order = "contiguous",
    causal: bool = False,
    layout: Layout = "bhsd",
    check_ranks: bool = True,
    return_lse: bool = False,
    **options: Unpack[SequenceOptions],
) -> Any:
    """This rank's shard of what `attention` gives on a sequence that is sharded by length. ::

        # in each process that torchrun starts, after dist.init_process_group()
        q, k, v = (xattn.ring_shard(x, ranks, rank, axis=-2, order="zigzag") for x in (q, k, v))
        out = xattn.ring_attention(q, k, v, causal=True, order="zigzag")

    Every rank makes the same call, and if one runs the backward pass, all do. The options are
    those of `attention`, by position in the whole sequence. ``mask``, ``bias``, ``kv_lengths`` and
    ``q_offset`` are refused, and dropout needs a seed. Gradients are first-order, in reverse mode.

    Args:
        q, k, v: This rank's shards, as PyTorch tensors or as JAX arrays inside ``jax.shard_map``.
        group: PyTorch's process group. The default is the whole world.
        axis_name: The axis of JAX's mesh along which the length is sharded.
        order: Which tokens a rank holds. ``"contiguous"`` is one chunk, in rank order.
            ``"zigzag"`` is an early and a late one, which balances causal work: see `ring_shard`.
        segment_ids: This rank's shard of the ids.
        check_ranks: Compare shapes and options across the ranks first, so that a disagreement is
            an error on all of them. It costs one small collective.

    Returns:
        This rank's shard of ``out``, or of ``(out, lse)``.
    """
    check_flag("check_ranks", check_ranks)
    given = {"causal": causal, "layout": layout, "return_lse": return_lse, **options}
    # Not checked yet: under PyTorch, the other ranks must hear of it if this one is refused.
    check = partial(check_request, {"q": q, "k": k, "v": v}, order, given)

    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if jax is not None and isinstance(q, jax.Array):
        from xattn._ring.jax import attend
    elif torch is not None and (isinstance(q, torch.Tensor) or _has_peers(torch.distributed)):
        from xattn._ring.torch import attend
    else:
        raise TypeError(
            "ring_attention takes PyTorch tensors or JAX arrays, since their frameworks move the "
            f"shards; q is {type_name(q)}. On one device, use xattn.attention"
        )
    return attend(check, group, axis_name, bool(check_ranks))


# It binds other keywords too, so that those of `attention` are refused with advice.
_signature, _refused = signature(ring_attention), Parameter("refused", Parameter.VAR_KEYWORD)
vars(ring_attention)["__signature__"] = _signature.replace(
    parameters=[*_signature.parameters.values(), _refused]
)


def _has_peers(distributed: ModuleType) -> bool:
    return distributed.is_available() and distributed.is_initialized()
