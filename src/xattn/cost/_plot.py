"""Draw the quadratic term and the feed-forward against the length."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from xattn.cost._count import Stack, stack_cost, stack_crossover
from xattn.cost._measure import Sweep


def draw(stack: Stack, lengths: Sequence[int], title: str, sweep: Sweep | None = None) -> Figure:
    """A panel of counted FLOPs, and beside it one of measured times if there are any."""
    panels = 1 if sweep is None else 2
    # A bare Figure needs no display, and leaves pyplot's global state alone.
    figure = Figure(figsize=(6.8 * panels, 4.4), dpi=130, layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=11)
    counted, *measured = figure.subplots(1, panels, squeeze=False)[0]

    crossover = stack_crossover(stack)
    ends = [*lengths, *([max(crossover // 2, 1), 2 * crossover] if crossover else [])]
    points = np.geomspace(float(min(ends)), float(max(*ends, 2 * min(ends))), 200)
    grid = sorted({round(point) for point in points.tolist()})
    costs = [stack_cost(stack, length) for length in grid]
    giga = 1e9 * sum(stack.values())
    quadratic, ffn = [c.quadratic / giga for c in costs], [c.ffn / giga for c in costs]
    _panel(counted, grid, quadratic, ffn, crossover, "counted GFLOP per layer", marker="")

    if sweep is not None:
        grid = [sample.length for sample in sweep.samples]
        quadratic = [1e3 * sample.quadratic for sample in sweep.samples]
        ffn = [1e3 * sample.ffn for sample in sweep.samples]
        _panel(measured[0], grid, quadratic, ffn, sweep.crossover, "measured ms per layer", "o")
    return figure


def _panel(
    axes: Axes,
    lengths: Sequence[int],
    quadratic: Sequence[float],
    ffn: Sequence[float],
    crossover: int | None,
    unit: str,
    marker: str,
) -> None:
    x = np.array(lengths, dtype=float)
    axes.loglog(
        x, quadratic, marker=marker, lw=2, color="#D55E00", label="attention's quadratic term"
    )
    axes.loglog(x, ffn, marker=marker, lw=2, color="#0072B2", ls="--", label="feed-forward")
    if crossover is None:
        axes.plot([], [], " ", label="no crossover at these lengths")
    else:
        label = f"crossover at {crossover:,} tokens"
        axes.axvline(float(crossover), color="0.3", ls=":", label=label)
        height = np.exp(np.interp(np.log(float(crossover)), np.log(x), np.log(ffn)))
        axes.plot(float(crossover), height, "o", color="0.15", markerfacecolor="white", ms=8)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=9))
    axes.xaxis.set_minor_locator(NullLocator())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set(xlabel="sequence length (tokens)", ylabel=unit)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", framealpha=1)
