"""One `attention` call on a view of the cache, with the options cut to fit that view."""

from typing import Any

import numpy as np

from xattn._api.attention import attend
from xattn._api.checks.array_options import CHECKS, ArrayOptions
from xattn._api.checks.call import check_call, check_newest
from xattn._api.checks.options import check_window, is_integer, is_real
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import DEFAULTS
from xattn._cache import views
from xattn._cache.edits import count_up
from xattn._cache.state import MOST_TOKENS, Shared, State, read
from xattn._core.array import Array, Arrays
from xattn._core.call import Call
from xattn._frameworks.base import Framework
from xattn._text import describe

Options = dict[str, Any]

_FEW_QUERIES = 16
_BY_KEY = frozenset(["segment_ids", "mask", "bias"])  # the options with a key axis


def attend_to(
    framework: Framework, state: State, shared: Shared | None, q: Array, options: Options
) -> tuple[Array, Array | None]:
    """``out``, and lse if it is asked for."""
    if shared is None or state.dropped is not None or _BY_KEY & set(options):
        return _attend_to_view(framework, state, shared, q, options)
    checked = check_newest({"q": q, "k": state.keys, "v": state.values}, shared.length, options)
    return attend(checked) if checked.request.need_lse else (attend(checked), None)


def _attend_to_view(
    framework: Framework, state: State, shared: Shared | None, q: Array, options: Options
) -> tuple[Array, Array | None]:
    """For a ring, items of different lengths, or an option with a key axis."""
    by_key = {name: x for name, x in options.items() if name in _BY_KEY and x is not None}
    options = {name: x for name, x in options.items() if name not in _BY_KEY}
    queries, covered = q.shape[-2], state.capacity()
    if by_key:
        columns = {name: _columns(framework, state, name, x) for name, x in by_key.items()}
        covered = min([covered, *[n for n in columns.values() if n is not None]])
    if state.dropped is None:
        view, is_masked = views.prefix(framework, state, shared, queries, covered), False
    else:
        reach = _reach(queries, state.capacity(), covered, len(by_key) > 0, DEFAULTS | options)
        view = views.newest(framework, state, shared, reach)
        is_masked = reach.in_place and not reach.is_whole()
        if reach.in_place:
            options = options | {"causal": False, "window": None}

    arrays = {"q": q, "k": view.keys, "v": view.values}
    lengths = None if is_masked else view.lengths
    checked = check_call(arrays, q_offset=view.offsets, kv_lengths=lengths, **options)
    sizes, spec, fields = checked.sizes, checked.call.spec, {}
    if is_masked:
        numbers = [
            _by_item(framework, sizes, x, q) for x in (view.first, view.lengths, view.offsets)
        ]
        fields["mask"] = framework.execution.jit(views.slot_mask, static=2)(
            framework, reach, *numbers
        )
    for name, value in by_key.items():
        fields.update(_fit(framework, state, view, sizes, name, value, columns[name]))
    if state.dropped is not None and (spec.dropout or spec.score_mod or spec.mask_mod):
        fields["origin"] = _by_item(framework, sizes, view.first, q)

    if shared is None and checked.request.implementation not in ("sdpa", "cudnn"):
        fields.update(_without_padding(framework, state, sizes, checked.call))

    result = attend(checked.with_arrays(fields) if fields else checked)
    out, lse = result if checked.request.need_lse else (result, None)
    if view.failed is None:
        return out, lse
    return framework.execution.jit(_nan_where, static=1)(framework, view.failed, out, lse)


def _without_padding(framework: Framework, state: State, sizes: Sizes, call: Call) -> Arrays:
    """Rows of padding see no key, and are a sequence of their own, so they cost next to nothing."""
    known = framework.peek(state.padding)
    if sizes.queries == 0 or (known is not None and not np.any(known)):
        return {}
    lengths = call.lengths
    if lengths is None:
        lengths = _by_item(
            framework, sizes, sizes.keys if call.spec.length is None else call.spec.length, call.q
        )
    padding = _by_item(framework, sizes, state.padding, call.q)
    return framework.execution.jit(_cut_rows, static=2)(framework, sizes.queries, lengths, padding)


def _cut_rows(framework: Framework, queries: int, lengths: Array, padding: Array) -> Arrays:
    xp = framework.xp
    real = xp.where(padding < queries, queries - padding, 0)
    rows = count_up(framework, real[..., 0, 0], queries)[..., None]
    fields = {"lengths": xp.where(rows < real, lengths, 0)}
    if queries != 1:
        zero = xp.zeros_like(real)
        fields["cu_seqlens"] = xp.concat([zero, real, zero + queries], axis=-1)
    return fields


def _reach(
    queries: int, capacity: int, covered: int, has_columns: bool, options: Options
) -> views.RollingReach:
    left, right = check_window(options["window"], options["causal"])
    left = MOST_TOKENS if left is None else min(left, MOST_TOKENS)
    drops = not is_real(options["dropout"]) or options["dropout"] != 0
    by_position = any(options[name] is not None for name in ("alibi", "score_mod", "mask_mod"))
    right = queries if right is None else min(right, queries)
    # For a few queries whose window is most of the ring, a mask costs less than a copy in order.
    is_cheaper = queries <= _FEW_QUERIES and 2 * (left + queries) >= capacity
    takes_masks = options["implementation"] not in ("sdpa", "cudnn")
    in_place = bool(is_cheaper and takes_masks and not (has_columns or drops or by_position))
    return views.RollingReach(queries, left, right, capacity, covered, in_place)


def _columns(framework: Framework, state: State, name: str, value: Any) -> int | None:
    """The length of an option's key axis; None if it is broadcast."""
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2 and not is_integer(value[0])
    if callable(value):
        return None  # the option's own check has the message
    x = framework.accept(name, value[1] if is_pair and name == "segment_ids" else value)
    if x.ndim == 0 or (x.shape[-1] == 1 and name != "segment_ids"):
        return None
    count, capacity = x.shape[-1], state.capacity()
    if count > capacity and state.dropped is None:
        raise ValueError(
            f"the key axis of {name} must be at most the capacity, {capacity}; "
            f"got shape {tuple(x.shape)}"
        )
    held = read(state.lengths, framework) if count < capacity else None
    if held is not None and np.any((held > count) & (held <= state.limit())):
        raise ValueError(
            f"the key axis of {name} must cover the {describe(np.minimum(held, capacity).tolist())}"
            f" tokens that the cache holds; got shape {tuple(x.shape)}"
        )
    return count


def _fit(
    framework: Framework,
    state: State,
    view: views.View,
    sizes: Sizes,
    name: str,
    value: Any,
    columns: int | None,
) -> dict[str, Array]:
    """An option's fields of the `Call`. Column ``j`` is token ``j + max(length - columns, 0)``."""
    xp = framework.xp
    own_sizes = sizes if columns is None else sizes._replace(keys=columns)
    given = ArrayOptions(framework, own_sizes, view.keys)
    CHECKS[name](given, name, value)
    fields, name = given.fields, "k_ids" if name == "segment_ids" else name
    if columns is None:
        return fields
    x = fields[name]
    if state.dropped is None or columns == 0:
        # With no columns a rolling cache is empty, so any value will do.
        x = x if columns else framework.storage.zeros((*x.shape[:-1], sizes.keys), x.dtype, x)
        return fields | {name: x[..., : sizes.keys]}
    skipped = xp.where(state.lengths > columns, state.lengths - columns, 0)
    start = _by_item(framework, sizes, view.first - skipped, x)
    places = start + count_up(framework, start[..., 0], sizes.keys)
    return fields | {name: xp.take_along_axis(x, framework.clamp(places, 0, columns - 1), axis=-1)}


def _by_item(framework: Framework, sizes: Sizes, x: Any, like: Array) -> Array:
    """An int, or an array of the cache's batch shape, with the axes of a `Call`."""
    x = framework.xp.asarray(framework.int32(x, like) if isinstance(x, int) else x)
    return framework.reshape(x, (*[1] * (len(sizes.batch) - x.ndim), *x.shape, 1, 1, 1, 1))


def _nan_where(
    framework: Framework, failed: Array, out: Array, lse: Array | None
) -> tuple[Array, Array | None]:
    """A product, so that the gradients are NaN too."""
    xp, (*batch, rows) = framework.xp, failed.shape
    factor = xp.where(failed, xp.nan, xp.ones_like(failed, dtype=xp.float32))
    shape = (*batch, 1, rows) if batch else (rows,)
    factor = xp.reshape(factor, (*[1] * (out.ndim - 1 - len(shape)), *shape))
    out = out * framework.cast(factor, out.dtype)[..., None]
    return out, None if lse is None else lse * framework.cast(factor, lse.dtype)
