"""Draws tiles.png, for the architecture page: python docs/images/tiles.py"""

from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import xattn

LENGTH, TILE = 96, 12
KINDS = {"skipped": "#ffffff", "edge": "#f6c177", "full": "#7fb3d5"}
CALLS = {
    "causal=True": {"causal": True},
    "window=(39, 0)": {"window": (39, 0)},
    "causal=True, segment_ids=...": {"causal": True, "segment_ids": np.arange(LENGTH) // 54},
}

figure = Figure(figsize=(9, 3.6), layout="constrained")
for axes, (title, options) in zip(figure.subplots(1, 3), CALLS.items(), strict=True):
    seen = xattn.attention_weights(*np.zeros((2, LENGTH, 1)), **options) > 0
    tiles = seen.reshape(LENGTH // TILE, TILE, LENGTH // TILE, TILE)
    kinds = tiles.any(axis=(1, 3)).astype(int) + tiles.all(axis=(1, 3))
    borders = np.arange(0, LENGTH + 1, TILE)
    axes.pcolormesh(
        borders, borders, kinds, cmap=ListedColormap([*KINDS.values()]), edgecolor="0.6"
    )
    rows, keys = np.nonzero(seen)
    axes.scatter(keys + 0.5, rows + 0.5, s=0.3, color="0.25", linewidths=0)
    axes.set(title=title, xlabel="keys", ylabel="queries", xticks=[], yticks=[], aspect=1)
    axes.invert_yaxis()
legend = [Patch(facecolor=colour, edgecolor="0.6", label=kind) for kind, colour in KINDS.items()]
figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
