"""Draws the pictures of docs/tutorial.md beside this file: python docs/images/tutorial.py"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import xattn

TOKENS = 12
RNG = np.random.default_rng(0)


def save(figure: Figure, name: str) -> None:
    path = Path(__file__).with_name(f"tutorial-{name}.png")
    figure.savefig(path, dpi=90)
    Image.open(path).convert("RGB").quantize(64).save(path, optimize=True)


def grids(name: str, across: str, panels: dict[str, np.ndarray]) -> None:
    """A square for each panel, with queries down. Zero is white."""
    figure = Figure(figsize=(2.7 * len(panels), 3.1), layout="constrained")
    for axes, (title, x) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(np.ma.masked_equal(x, 0), cmap="Blues", vmin=-0.2, vmax=1)
        axes.set(xlabel=across, ylabel="query", xticks=[0, 4, 8], yticks=[0, 4, 8])
        axes.set_title(title, fontsize=10)
    save(figure, name)


def weights() -> None:
    q, k = RNG.standard_normal((2, TOKENS, 64))
    rules = {"no rule": {}, "causal=True": {"causal": True}, "window=(3, 0)": {"window": (3, 0)}}
    grids("weights", "key", {name: xattn.attention_weights(q, k, **x) for name, x in rules.items()})


def leaks() -> None:
    q, k, v = RNG.standard_normal((3, TOKENS, 64))

    def moved(**options: object) -> np.ndarray:
        before = xattn.attention(q, k, v, **options)
        changed = [xattn.attention(q, k, v + x[:, None], **options) for x in np.eye(TOKENS)]
        return np.stack([(out != before).any(-1) for out in changed], axis=1)

    # Pairs above the diagonal are drawn darker.
    shade = np.where(np.tri(TOKENS, dtype=bool), 0.2, 1.0)
    panels = {"causal": moved(causal=True), "off by one: a leak": moved(window=(None, 1))}
    grids("leaks", "token that was changed", {name: x * shade for name, x in panels.items()})


def scale() -> None:
    figure, depths = Figure(figsize=(5.4, 2.8), layout="constrained"), [4, 16, 64, 256, 1024]
    axes, inputs = figure.subplots(), [RNG.standard_normal((2, 256, depth)) for depth in depths]
    axes.axhline(np.log(256), color="gray", linestyle=":", label="equal weights")
    for label, factor in ("scale = 1 / sqrt(D)", None), ("scale = 1", 1.0):
        rows = [xattn.row_entropy(xattn.attention_weights(*x, scale=factor)) for x in inputs]
        axes.plot(depths, np.mean(rows, axis=1), marker="o", label=label)
    axes.set(xscale="log", xlabel="head size D", ylabel="entropy of a row (nats)", ylim=(0, 6))
    axes.set_xticks(depths, map(str, depths))
    axes.minorticks_off()
    axes.legend(loc="center right")
    save(figure, "scale")


if __name__ == "__main__":
    weights()
    leaks()
    scale()
