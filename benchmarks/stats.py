"""Statistics, weights and pictures, on PyTorch: causal, heads of 64, float32.

    python benchmarks/stats.py {speed,memory} [--length N] [--seconds N] [--targets]

`speed` checks the results against the naive weights, times 12 heads, and prints a Markdown table.
A ratio is the peer's time over xattn's, so above 1 xattn is faster. `memory` runs one long head.
"""

import argparse
import time
from functools import partial

import harness
import torch
from harness import duration, mebibytes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import xattn

HEADS, DEPTH = 12, 64
FORWARD, NAIVE = "xattn's forward pass", "naive PyTorch"


def naive_weights(q: torch.Tensor, k: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    return ((q * DEPTH**-0.5) @ k.mT).masked_fill_(hidden, -torch.inf).softmax(-1)


def check(q: torch.Tensor, k: torch.Tensor, hidden: torch.Tensor) -> None:
    """On the last head, in float64."""
    stats = xattn.attention_stats(q, k, causal=True, key_mass=True)
    found = *stats, xattn.attention_weights(q, k, causal=True)
    scores = (q[0, -1].double() @ k[0, -1].double().T * DEPTH**-0.5).masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    entropy = torch.special.entr(weights).sum(-1)
    expected = scores.logsumexp(-1), scores.amax(-1), entropy, weights.sum(-2), weights
    torch.testing.assert_close([x[0, -1].double() for x in found], expected, rtol=1e-5, atol=1e-5)


def speed(length: int, seconds: float, targets: bool) -> None:
    q, k, v = torch.randn(3, 1, HEADS, length, DEPTH)
    hidden = torch.ones(length, length, dtype=torch.bool).triu(1)
    check(q, k, hidden)
    stats = partial(xattn.attention_stats, q, k, causal=True)
    peers = {
        FORWARD: partial(xattn.attention, q, k, v, causal=True),
        NAIVE: partial(naive_weights, q, k, hidden),
    }
    # Each case's run, its peer and the ratio aimed for.
    cases = {
        "`attention_stats`": (stats, FORWARD, 1.2),
        "The same with `key_mass`": (partial(stats, key_mass=True), FORWARD, 0.6),
        "`attention_weights`": (partial(xattn.attention_weights, q, k, causal=True), NAIVE, 1.5),
    }
    names = "Call", "Time", "Added MiB", "Peer", "Its time", "Its added MiB", "Ratio"
    harness.print_header(*names, *["Target"] if targets else [])
    for title, (ours, peer, target) in cases.items():
        own, other = harness.interleave({title: ours, peer: peers[peer]}, seconds).values()
        own_size, other_size = (mebibytes(harness.added_memory(x)) for x in (ours, peers[peer]))
        cells = title, duration(own.median), own_size, peer, duration(other.median), other_size
        ratio = f"{other.median / own.median:.2f}x"
        harness.print_row(*cells, ratio, *[f"{target}x"] if targets else [])
    print(f"\nThe weights themselves take {4 * HEADS * length**2 / 2**20:.0f} MiB.")


def picture(q: torch.Tensor, k: torch.Tensor) -> None:
    figure = Figure()
    xattn.plot_weights(q, k, causal=True, ax=figure.add_subplot())
    FigureCanvasAgg(figure).draw()


def memory(length: int, targets: bool) -> None:
    stats = partial(xattn.attention_stats, causal=True, key_mass=True)
    q, k = torch.randn(2, length, DEPTH)
    harness.print_header("Call", "Time", "Added MiB", *["Target"] if targets else [])
    for title, run in ("`attention_stats` with `key_mass`", stats), ("`plot_weights`", picture):
        run(q[:1100], k[:1100])  # compiles the kernels and starts the threads
        start = time.perf_counter()
        size = mebibytes(harness.added_memory(partial(run, q, k)))
        seconds = f"{time.perf_counter() - start:.0f} s"
        harness.print_row(title, seconds, size, *["under 100"] if targets else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=("speed", "memory"))
    parser.add_argument("--length", type=int, help="tokens: 4,096 for speed and 100,000 for memory")
    parser.add_argument("--seconds", type=float, default=3, help="the least time for each case")
    parser.add_argument("--targets", action="store_true", help="add a column of targets")
    args = parser.parse_args()

    print(f"{harness.hardware(('torch', 'llvmlite'))}\n")
    torch.manual_seed(0)
    if args.table == "speed":
        speed(args.length or 4096, args.seconds, args.targets)
    else:
        memory(args.length or 100_000, args.targets)


if __name__ == "__main__":
    main()
