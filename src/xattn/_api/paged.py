"""`paged_attention`: packed queries, against keys that lie in the pages of a pool."""

from typing import Any, Literal, Unpack, overload

from xattn._api.attention import results
from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.call import check_options
from xattn._api.checks.limits import check_limits
from xattn._api.checks.pages import (
    Pool,
    Table,
    bad_entries,
    check_pools,
    check_table,
    paged_sizes,
)
from xattn._api.checks.recipe import Recipe
from xattn._api.checks.settings import check_settings
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import ScoreOptions, check_keywords, with_keywords
from xattn._api.layout import to_call
from xattn._api.packing import as_int32, packed_fields, place, safe_bounds, with_packing
from xattn._api.types import ArrayLike, ArrayT
from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Spec
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request


@overload
def paged_attention(
    q: ArrayT,
    k_pages: ArrayT,
    v_pages: ArrayT,
    block_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    k_scale: ArrayLike | float | None = None,
    v_scale: ArrayLike | float | None = None,
    causal: bool = True,
    return_lse: Literal[False] = False,
    **options: Unpack[ScoreOptions],
) -> ArrayT: ...
@overload
def paged_attention(
    q: ArrayT,
    k_pages: ArrayT,
    v_pages: ArrayT,
    block_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    k_scale: ArrayLike | float | None = None,
    v_scale: ArrayLike | float | None = None,
    causal: bool = True,
    return_lse: Literal[True],
    **options: Unpack[ScoreOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def paged_attention(
    q: ArrayT,
    k_pages: ArrayT,
    v_pages: ArrayT,
    block_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    k_scale: ArrayLike | float | None = None,
    v_scale: ArrayLike | float | None = None,
    causal: bool = True,
    return_lse: bool,
    **options: Unpack[ScoreOptions],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@with_keywords
def paged_attention(
    q: ArrayT,
    k_pages: ArrayT,
    v_pages: ArrayT,
    block_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    k_scale: ArrayLike | float | None = None,
    v_scale: ArrayLike | float | None = None,
    causal: bool = True,
    return_lse: bool = False,
    **options: Unpack[ScoreOptions],
) -> Any:
    """One `attention` call for each sequence of a paged cache, which is read where it lies.

    >>> import numpy as np, xattn
    >>> q, k_pages = np.zeros((2, 1, 4)), np.zeros((3, 2, 1, 4))
    >>> v_pages = np.arange(6.0).reshape(3, 2, 1, 1)
    >>> xattn.paged_attention(q, k_pages, v_pages, [[2, 0], [1, -1]], [3, 2]).ravel()
    array([3. , 2.5])

    A sequence's queries are its newest tokens, so write their keys and values first. Slots, scales
    and entries of the table that are beyond a length, or behind a window, may hold anything. The
    options are those of `attention`, and a function's ``b`` is the sequence's number. There is no
    gradient.

    Args:
        q: ``(tokens, Hq, D)``, the sequences end to end.
        k_pages: ``(pages, page_size, Hkv, D)``, of q's dtype, int8 or float8_e4m3fn.
        v_pages: ``(pages, page_size, Hkv, Dv)``, likewise.
        block_table: Integers ``(sequences, width)``. Token ``t`` of sequence ``b`` is at
            ``[block_table[b, t // page_size], t % page_size]``. Sequences may share pages.
        kv_lengths: Integers ``(sequences,)``. A length beyond the table, or an entry that is needed
            and out of range, raises ValueError. If they are traced or on a GPU, that sequence gives
            NaN instead.
        cu_seqlens_q: As in `varlen_attention`. The default is one query for each sequence.
        k_scale: Floats that broadcast to ``(pages, page_size, Hkv)``. A key is
            ``k_pages * k_scale[..., None]``. 8-bit pages require it.
        v_scale: The same for the values.

    Returns:
        ``out`` ``(tokens, Hq, Dv)``, or ``(out, lse)`` with lse ``(Hq, tokens)``.
    """
    check_keywords("paged_attention", options)
    settings = {"causal": causal, "layout": "bshd", "return_lse": return_lse, "q_offset": 0}
    framework, arrays = check_arrays({"q": q})
    queries = arrays["q"]
    request, spec, rest = check_settings(framework, queries, {**options, **settings})
    given = {"k_pages": k_pages, "v_pages": v_pages}
    pools = check_pools(framework, queries, given, {"k_scale": k_scale, "v_scale": v_scale})
    pool = Pool(*pools["k"].shape[:2])
    left = _left_side(framework, spec, options.get("window"))
    table, is_checked = check_table(
        framework, queries, pool, Table(block_table, kv_lengths, cu_seqlens_q, left)
    )
    sizes = paged_sizes(framework, queries, pools["k"], table)
    checked = check_options(Recipe(framework, request, spec, sizes), arrays | pools, rest)

    fields = place(_place_rows, framework, queries, (sizes.queries, *pool, is_checked), table)
    is_valid = fields.pop("is_valid", None)
    fields["block_table"] = _as_index(framework, table.entries, queries)[None, None]
    call = with_packing(checked, fields).call.with_arrays(pools)
    if is_checked and not framework.compiles_per_spec:
        # A table may be far wider than any sequence, and the work is divided by this length.
        call = call._replace(
            spec=call.spec.at(0, int(fields["lengths"].max()) if sizes.queries else 0)
        )
    check_limits(framework, checked.sizes, call)
    if is_valid is not None:
        is_valid = framework.to_device(is_valid, queries)
    return framework.execution.jit(_attend, 3)(framework, request, sizes, call, is_valid)


def _left_side(framework: Framework, spec: Spec, window: Any) -> Array | None:
    """How far back a query sees, as an array. A side that cannot be read is not in the `Spec`."""
    if spec.left is not None:
        return framework.accept("window", spec.left)
    return None if window is None or not framework.owns(window[0]) else window[0]


def _as_index(framework: Framework, entries: Array, q: Array) -> Array:
    """The table beside q, in a dtype that kernels read."""
    xp, entries = framework.xp, framework.to_device(entries, q)
    return entries if entries.dtype in (xp.int32, xp.int64) else xp.astype(entries, xp.int32)


def _place_rows(framework: Framework, facts: tuple[int, int, int, bool], table: Table) -> Arrays:
    """The fields of a packed `Call`. Unless the table is checked, also the column "is_valid"."""
    queries, pages, page_size, is_checked = facts
    xp, pool = framework.xp, Pool(pages, page_size)
    capacity = table.entries.shape[1] * pool.page_size
    if is_checked:
        bounds, lengths = (framework.cast(x, xp.int32) for x in (table.q_bounds, table.lengths))
        by_sequence = {}
    else:
        bounds, is_valid = safe_bounds(framework, table.q_bounds, queries)
        lengths = as_int32(framework, table.lengths, -1, capacity + 1)
        is_valid = is_valid & (lengths >= 0) & (lengths <= capacity)
        within = table._replace(lengths=xp.where(is_valid, lengths, 0))
        is_bad = bad_entries(framework, within, bounds[1:] - bounds[:-1], pool)
        is_valid = is_valid & ~xp.any(is_bad, axis=1)
        lengths, by_sequence = xp.where(is_valid, lengths, 0), {"is_valid": is_valid}
    by_sequence |= {"offsets": lengths - bounds[1:], "lengths": lengths}
    return packed_fields(framework, bounds, queries, by_sequence)


def _attend(
    framework: Framework, request: Request, sizes: Sizes, given: Call, is_valid: Array | None
) -> Any:
    xp, arrays = framework.xp, given.arrays()
    pools = {name: arrays[name] for name in given.pools() if name in arrays}
    views = {name: xp.permute_dims(x, (2, 0, 1, 3)) for name, x in pools.items()}
    call = given.with_arrays(views | {"q": to_call(given.q, sizes, sizes.groups, framework)})
    result = framework.execution.attend(call, request)
    if is_valid is not None:
        is_valid = framework.execution.dense_ops(call.q).take(is_valid, ())
        result = result._make([x if x is None else xp.where(is_valid, x, xp.nan) for x in result])
    return results(framework, request, sizes, call, result)
