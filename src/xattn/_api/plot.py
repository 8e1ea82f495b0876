"""`plot_weights`. It imports Matplotlib only when it is called."""

from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING, Unpack

import numpy as np

from xattn._api.checks.call import check_call
from xattn._api.checks.limits import check_limits
from xattn._api.checks.options import is_integer
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import Options, check_keywords, with_keywords
from xattn._api.layout import arrange
from xattn._api.pooling import Pooled, one_head, pool_weights
from xattn._api.types import ArrayT, Integer
from xattn._text import describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The colours span at least a factor of ten, and at most a million.
_FAINTEST = 1e-6, 0.1


@with_keywords
def plot_weights(
    q: ArrayT,
    k: ArrayT,
    /,
    *,
    item: Integer | tuple[Integer, ...] = 0,
    head: Integer = 0,
    size: Integer = 512,
    ax: "Axes | None" = None,
    **options: Unpack[Options],
) -> "Axes":
    """Draw one head's weights, at any length. It needs ``pip install "xattn[plot]"``.

    A pixel shows the mean of its visible weights, on a logarithmic scale. It is blank if all of its
    pairs are hidden, and red if one is NaN. The options are those of `attention_weights`.

    Args:
        item: Which item of the batch: its number in row-major order, or an index for each axis.
        head: Which query head.
        size: The most pixels along a side.
        ax: Where to draw. The default is a new figure, with a colour bar.

    Returns:
        The Axes. ``ax.images[0].get_array()`` holds the pixels, as a masked array.
    """
    check_keywords("plot_weights", options)
    _check_axes(ax)
    if not is_integer(size):
        raise TypeError(f"size must be an int, the most pixels along a side; got {describe(size)}")
    if size < 1:
        raise ValueError(f"size must be at least 1; got {size}")
    framework, request, sizes, given = check_call({"q": q, "k": k}, **options)
    check_limits(framework, sizes, given)
    if 0 in sizes.scores():
        raise ValueError(f"there is nothing to draw: (..., Hq, L, S) is {sizes.scores()}")
    head = _check_index("head", head, sizes.kv_heads * sizes.groups)
    place = *_find_item(item, sizes), *divmod(head, sizes.groups)
    call = one_head(arrange(given, sizes, framework), place)
    return _draw(pool_weights(call, int(size), request, framework), sizes, ax)


def _check_axes(ax: object) -> None:
    if find_spec("matplotlib") is None:
        message = 'plot_weights needs matplotlib: pip install "xattn[plot]"'
        raise ImportError(message, name="matplotlib")
    from matplotlib.axes import Axes

    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be one of Matplotlib's Axes, or None; got {describe(ax)}")


def _check_index(name: str, value: Integer, count: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an int; got {describe(value)}")
    if not -count <= value < count:
        raise ValueError(f"{name} must lie in [{-count}, {count - 1}]; got {describe(value)}")
    return int(value) % count


def _find_item(item: Integer | tuple[Integer, ...], sizes: Sizes) -> tuple[int, ...]:
    batch = sizes.batch
    if not isinstance(item, tuple):
        return tuple(map(int, np.unravel_index(_check_index("item", item, prod(batch)), batch)))
    if len(item) != len(batch):
        raise ValueError(f"item must have an index for each batch axis of {batch}; got {item}")
    return tuple(_check_index("item", n, count) for n, count in zip(item, batch, strict=True))


def _draw(pooled: Pooled, sizes: Sizes, ax: "Axes | None") -> "Axes":
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.ticker import MaxNLocator

    is_new = ax is None
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")

    means, (lines, columns) = pooled.means, pooled.means.shape
    extent = -0.5, columns * pooled.keys - 0.5, lines * pooled.queries - 0.5, -0.5
    aspect = 1.0 if sizes.queries == sizes.keys else "auto"
    # Without the clip, a visible weight of 0 would be left blank.
    norm = LogNorm(*_colour_range(means), clip=True)
    image = ax.imshow(means, "viridis", norm, aspect=aspect, extent=extent, origin="upper")
    is_nan = np.isnan(means.filled(0))
    if is_nan.any():
        red = np.ma.masked_array(is_nan, ~is_nan)
        ax.imshow(red, ListedColormap(["red"]), aspect=aspect, extent=extent, origin="upper")

    ax.set(xlabel="key", ylabel="query")
    ax.set(xlim=(-0.5, sizes.keys - 0.5), ylim=(sizes.queries - 0.5, -0.5))
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axis.set_major_formatter("{x:,.0f}")
    if is_new:
        is_pooled = pooled.queries * pooled.keys > 1
        label = f"mean weight over {pooled.queries} x {pooled.keys}" if is_pooled else "weight"
        ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def _colour_range(means: np.ma.MaskedArray) -> tuple[float, float]:
    shown = means.compressed()
    shown = shown[~np.isnan(shown)]
    heaviest = float(shown.max(initial=0)) or 1.0
    return heaviest * float(np.clip(shown.min(initial=1) / heaviest, *_FAINTEST)), heaviest
