"""The order in memory of a kernel's results."""

from xattn._core.array import Shape
from xattn._core.fields import DEPTH, WIDTH, Axes


def memory_order(rank: int, layout: str) -> list[int]:
    """The axes of an array of a call, outermost first, as an array in ``layout`` has them."""
    axes = list(range(rank))
    return axes if layout == "bhsd" else [*axes[:-4], axes[-2], *axes[-4:-2], axes[-1]]


def layout_of(axes: Axes, layout: str) -> str:
    """Only an array with a head size follows the user's ``layout``."""
    return layout if axes[1] in (DEPTH, WIDTH) else "bhsd"


def pool_order(rank: int) -> list[int]:
    """Likewise for a pool, which users hold as ``(pages, page_size, Hkv, n)``."""
    *batch, heads, pages, slots, columns = range(rank)
    return [*batch, pages, slots, heads, columns]


def dense_strides(shape: Shape, order: list[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def result_strides(shape: Shape, layout: str) -> Shape:
    return dense_strides(shape, memory_order(len(shape), layout))
