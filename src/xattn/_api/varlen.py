"""`varlen_attention`: sequences of different lengths, packed end to end, in one kernel call."""

from typing import Any, Literal, Unpack, overload

import numpy as np

from xattn._api.attention import attend
from xattn._api.checks.array_options import reads_positions
from xattn._api.checks.call import check_call
from xattn._api.checks.sequences import Sequences, check_sequences
from xattn._api.keywords import PlacedOptions, check_keywords, with_keywords
from xattn._api.packing import as_int32, packed_fields, place, safe_bounds, with_packing
from xattn._api.types import ArrayLike, ArrayT
from xattn._core.array import Array, Arrays
from xattn._core.call import MAX_OFFSET
from xattn._frameworks.base import Framework


@overload
def varlen_attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    causal: bool = False,
    return_lse: Literal[False] = False,
    **options: Unpack[PlacedOptions],
) -> ArrayT: ...
@overload
def varlen_attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    causal: bool = False,
    return_lse: Literal[True],
    **options: Unpack[PlacedOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def varlen_attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    causal: bool = False,
    return_lse: bool,
    **options: Unpack[PlacedOptions],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@with_keywords
def varlen_attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    /,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    *,
    causal: bool = False,
    return_lse: bool = False,
    **options: Unpack[PlacedOptions],
) -> Any:
    """One `attention` call for each of several sequences that are packed end to end.

    >>> import numpy as np, xattn
    >>> q, k = np.zeros((2, 1, 4)), np.zeros((5, 1, 4))
    >>> v = np.arange(5.0).reshape(5, 1, 1)
    >>> xattn.varlen_attention(q, k, v, [0, 1, 2], [0, 3, 5], causal=True).ravel()
    array([1. , 3.5])

    Positions count from each sequence's first key, and by default its queries are its newest
    tokens. The options are those of `attention`. ``q_offset`` and ``kv_lengths`` have one integer
    for each sequence, and a function's ``b`` is the sequence's number. ``mask``, ``bias`` and
    ``segment_ids`` span the packed axes.

    Args:
        q: ``(tokens, Hq, D)``.
        k: ``(keys, Hkv, D)``.
        v: ``(keys, Hkv, Dv)``.
        cu_seqlens_q: Integers that rise from 0 to ``tokens``: sequence ``b`` has the queries
            ``cu_seqlens_q[b]:cu_seqlens_q[b + 1]``. Bad ones raise ValueError. If they are traced
            or on a GPU, they make the whole result NaN instead.
        cu_seqlens_k: The same for k and v.

    Returns:
        ``out`` ``(tokens, Hq, Dv)``, or ``(out, lse)`` with lse ``(Hq, tokens)``.
    """
    check_keywords("varlen_attention", options)
    arrays = {"q": q, "k": k, "v": v}
    if any(getattr(x, "ndim", 3) != 3 for x in arrays.values()):
        shapes = ", ".join(f"{name} {tuple(np.shape(x))}" for name, x in arrays.items())
        raise ValueError(
            f"q, k and v must have the axes (tokens, heads, D), with no batch axis; got {shapes}"
        )
    placed = options.pop("q_offset", None), options.pop("kv_lengths", None)
    integers: tuple[Any, ...] = cu_seqlens_q, cu_seqlens_k, *placed
    given = Sequences(*integers)
    options["q_offset"] = 0  # the columns below place each sequence
    checked = check_call(arrays, causal=causal, layout="bshd", return_lse=return_lse, **options)
    framework, _, sizes, call = checked
    sequences, is_checked = check_sequences(
        framework, sizes, given, reads_positions(call.spec, options)
    )
    fields, is_valid = place(_place_rows, framework, call.q, (sizes.queries, sizes.keys), sequences)
    result = attend(with_packing(checked, fields))
    if is_checked:
        return result
    is_valid = framework.to_device(is_valid, call.q)

    def or_nan(x: Array) -> Array:
        # A product, so that the gradients are NaN too.
        one = framework.xp.ones_like(is_valid, dtype=x.dtype)
        return x * framework.xp.where(is_valid, one, one * framework.xp.nan)

    return (or_nan(result[0]), or_nan(result[1])) if return_lse else or_nan(result)


def _place_rows(
    framework: Framework, totals: tuple[int, int], sequences: Sequences
) -> tuple[Arrays, Array]:
    """The fields of a packed `Call`, and whether the bounds are valid. If not, no key is seen."""
    xp, (queries, keys) = framework.xp, totals
    q_bounds, q_is_valid = safe_bounds(framework, sequences.q_bounds, queries)
    k_bounds, k_is_valid = safe_bounds(framework, sequences.k_bounds, keys)
    is_valid = q_is_valid & k_is_valid
    k_bounds = xp.where(is_valid, k_bounds, 0)

    starts, stops = k_bounds[:-1], k_bounds[1:]
    offsets = stops - q_bounds[1:]  # the last query stands at the last key
    if sequences.offsets is not None:
        shifts = as_int32(framework, sequences.offsets, -MAX_OFFSET, MAX_OFFSET)
        offsets = starts - q_bounds[:-1] + shifts
    if sequences.lengths is not None:
        stops = xp.minimum(stops, starts + as_int32(framework, sequences.lengths, 0, keys))
    by_sequence = {"offsets": offsets, "lengths": stops, "origin": -starts}
    return packed_fields(framework, q_bounds, queries, by_sequence), is_valid
