"""`paged_attention`: packed queries, against keys that lie in the pages of a pool."""

from typing import Any, Literal, Unpack, overload

import numpy as np

from xattn._api.attention import attend
from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.call import check_options
from xattn._api.checks.pages import (
    Known,
    Pool,
    Table,
    bad_entries,
    check_pools,
    check_table,
    paged_sizes,
)
from xattn._api.checks.recipe import find_recipe
from xattn._api.keywords import ScoreOptions, check_keywords, with_keywords
from xattn._api.packing import (
    packed_fields,
    place,
    place_on_host,
    safe_bounds,
    with_packing,
)
from xattn._api.types import ArrayLike, ArrayT
from xattn._core.array import Array, Arrays
from xattn._core.call import Spec
from xattn._core.ops import Span
from xattn._frameworks.base import Framework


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
    given: dict[str, Any] = {"k_pages": k_pages, "v_pages": v_pages}
    pools = check_pools(framework, queries, given, {"k_scale": k_scale, "v_scale": v_scale})
    pool = Pool(*pools["k"].shape[:2])
    # The settings' checks read only q, so any keys will do.
    recipe, _, rest = find_recipe({"q": queries, "k": queries}, {**options, **settings})
    left = _left_side(framework, recipe.spec, options.get("window"))
    integers: tuple[Any, ...] = block_table, kv_lengths, cu_seqlens_q, left
    table, known = check_table(framework, queries, pool, Table(*integers))
    sizes = paged_sizes(framework, queries, pools, table, recipe.sizes.kind)
    checked = check_options(recipe._replace(sizes=sizes), arrays | pools, rest)
    checked = checked.with_arrays(
        pools | {"block_table": _as_index(framework, table.entries, queries)}
    )

    if known is None:
        fields = {**place(_place_unchecked, framework, queries, (sizes.queries, *pool), table)}
        is_valid = framework.to_device(fields.pop("is_valid"), queries)
        result = attend(with_packing(checked, fields))
        or_nan = framework.execution.jit(_or_nan, static=1)
        if not return_lse:
            return or_nan(framework, is_valid, result, None)[0]
        return or_nan(framework, is_valid, *result)

    if not framework.compiles_per_spec:
        # A table may be far wider than any sequence, and the work is divided by this length.
        spec = checked.call.spec.at(0, int(known.lengths.max(initial=0)))
        checked = checked._replace(call=checked.call._replace(spec=spec))
    return attend(with_packing(checked, place_on_host(_place_checked, (sizes.queries,), known)))


def _left_side(framework: Framework, spec: Spec, window: Any) -> Array | None:
    """How far back a query sees, as an array. A side that cannot be read is not in the `Spec`."""
    if spec.left is not None:
        return framework.accept("window", spec.left)
    return None if window is None or not framework.owns(window[0]) else window[0]


def _as_index(framework: Framework, entries: Array, q: Array) -> Array:
    """The table beside q, with the axes of a `Call` and in a dtype that kernels read."""
    xp, entries = framework.xp, framework.to_device(entries, q)
    entries = entries if entries.dtype in (xp.int32, xp.int64) else xp.astype(entries, xp.int32)
    return framework.reshape(entries, (1, 1, *entries.shape))


def _place_rows(
    framework: Framework, queries: int, bounds: Array | None, lengths: Array, **others: Array
) -> Arrays:
    """The last query of each sequence stands at its last key."""
    one_each = bounds is None
    if bounds is None:
        bounds = framework.execution.dense_ops(lengths).indices(Span(0, queries + 1))
    by_sequence = {"offsets": lengths - bounds[1:], "lengths": lengths, **others}
    return packed_fields(framework, bounds, queries, by_sequence, one_each)


def _place_checked(framework: Framework, sizes: tuple[int], known: Known) -> Arrays:
    bounds = None if known.q_bounds is None else known.q_bounds.astype(np.int32)
    return _place_rows(framework, *sizes, bounds, known.lengths.astype(np.int32))


def _place_unchecked(framework: Framework, sizes: tuple[int, int, int], table: Table) -> Arrays:
    """Also the column "is_valid". A sequence whose length or pages are bad sees no key.

    On a GPU each operation is a launch, which takes longer than a short sequence's attention.
    """
    xp, queries, pool = framework.xp, sizes[0], Pool(*sizes[1:])
    given = framework.cast(table.lengths, framework.widest_integer())
    lengths = framework.clamp(given, 0, table.entries.shape[1] * pool.page_size)
    is_valid, lengths, bounds = lengths == given, framework.cast(lengths, xp.int32), None
    counts: Array | int = 1
    if table.q_bounds is not None:
        bounds, bounds_are_valid = safe_bounds(framework, table.q_bounds, queries)
        is_valid, counts = is_valid & bounds_are_valid, bounds[1:] - bounds[:-1]
    is_bad = bad_entries(framework, table._replace(lengths=lengths), counts, pool)
    is_valid = is_valid & ~xp.any(is_bad, axis=1)
    lengths = xp.where(is_valid, lengths, 0)
    return _place_rows(framework, queries, bounds, lengths, is_valid=is_valid)


def _or_nan(
    framework: Framework, is_valid: Array, out: Array, lse: Array | None
) -> tuple[Array, Array | None]:
    xp, by_row = framework.xp, framework.execution.dense_ops(out).take(is_valid, ())[0, 0]
    out = xp.where(by_row[..., None], out, xp.nan)
    return out, None if lse is None else xp.where(by_row.mT, lse, xp.nan)
