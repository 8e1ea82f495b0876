"""Draws the README's chart from the tables of performance.md. It measures nothing.

python docs/images/speed.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
# The chart's label for each (backend, work, peer) of the tables
ROWS = {
    ("PyTorch", "forward", "SDPA"): "Forward",
    ("PyTorch", "forward and backward", "SDPA"): "Forward and backward",
    ("PyTorch", "window of 256", "SDPA with a mask"): "Window of 256 (SDPA with a mask)",
    ("PyTorch", "softcap", "compiled FlexAttention"): "Softcap (compiled FlexAttention)",
    ("PyTorch", "decoding", "SDPA"): "Decoding, grouped heads",
    ("PyTorch", "decoding, equal heads", "SDPA"): "Decoding, equal heads",
    ("PyTorch", "12 x 32", "SDPA"): "A tiny call: 12 tokens, one head",
}


def ratios_by_cpu(page: str) -> dict[str, dict[str, float]]:
    """For each table of `benchmarks/speed.py`, the charted rows that it has."""
    found: dict[str, dict[str, float]] = {}
    ratios: dict[str, float] = {}
    for line in page.splitlines():
        row = tuple(cell.strip() for cell in line.split("|")[1:4])
        if row in ROWS:
            ratios[ROWS[row]] = float(re.search(r"\*\*([\d.]+)x\*\*", line)[1])
        elif caption := re.match(r"Measured by `python benchmarks/speed\.py.*` on ([^;]+)", line):
            found[caption[1].replace("(R)", "")], ratios = ratios, {}
    return found


def draw(by_cpu: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(8.5, 3.9), layout="constrained")
    axes, labels, height = figure.subplots(), list(ROWS.values()), 0.8 / len(by_cpu)
    for n, (cpu, ratios) in enumerate(by_cpu.items()):
        places = [labels.index(label) - 0.4 + (n + 0.5) * height for label in ratios]
        bars = axes.barh(places, [x - 1 for x in ratios.values()], height, left=1, label=cpu)
        axes.bar_label(bars, [f"{x:.2g}x" for x in ratios.values()], padding=3, fontsize=9)
    every = [x for ratios in by_cpu.values() for x in ratios.values()]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*every, 1) / 1.5, max(every) * 1.5)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The peer's time over xattn's. Right of the line, xattn is faster")
    figure.suptitle("xattn against PyTorch's SDPA, in float32")
    figure.legend(loc="outside lower center", ncols=len(by_cpu), frameon=False)
    return figure


if __name__ == "__main__":
    page = (HERE.parent / "performance.md").read_text(encoding="utf-8")
    draw(ratios_by_cpu(page)).savefig(HERE / "speed.png", dpi=100)
