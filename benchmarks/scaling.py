"""Time and memory against length: 12 heads of 64, float32, causal, forward.

    python benchmarks/scaling.py [--only lengths | windows | compiling] [--plot FILE]

It prints a sweep over even and odd lengths, the cost of a window at ten times the length, and the
time that JAX takes to compile.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import harness
from contenders import XATTN, Work, dense_numpy, jax_nn, sdpa
from harness import duration, mebibytes, print_header, print_row

import xattn

LENGTHS = [128, 129, 512, 1000, 2047, 4097, 8192, 16384]
PEERS = {"NumPy": dense_numpy, "PyTorch": sdpa, "JAX": jax_nn}
PEER_NAMES = {"NumPy": "dense formula", "PyTorch": "SDPA", "JAX": "jax.nn"}
QUADRATIC_LIMIT = 4097  # the dense peers need 2 GiB here

Curves = dict[tuple[str, bool], list[tuple[int, float, float | None]]]  # by (backend, is_peer)


def sweep(lengths: list[int]) -> Curves:
    curves: Curves = {}
    print_header(
        "Tokens", *(f"{name}: time, GFLOP/s, ratio to {PEER_NAMES[name]}" for name in XATTN)
    )
    for length in lengths:
        work, cells = Work((1, 12, length, 64)), []
        for backend, make in XATTN.items():
            runs = {"xattn": make(work)}
            if backend == "PyTorch" or length <= QUADRATIC_LIMIT:
                runs["peer"] = PEERS[backend](work)
            times = harness.interleave(runs, 0, rounds=5 if length < 4096 else 2)
            for name, run in runs.items():
                point = length, times[name].median, harness.added_memory(run)
                curves.setdefault((backend, name == "peer"), []).append(point)
            ours = times["xattn"].median
            ratio = f", {times['peer'].median / ours:.2f}x" if "peer" in times else ""
            cells.append(f"{duration(ours)}, {work.flops() / ours / 1e9:.0f}{ratio}")
        print_row(length, *cells)
    return curves


def windows(short: int = 4096) -> None:
    print_header("Window of 256", f"{short} tokens", f"{10 * short} tokens", "Time", "Memory")
    for backend, make in XATTN.items():
        runs = {str(n): make(Work((1, 12, n, 64), window=256)) for n in (short, 10 * short)}
        fast, slow = (timing.median for timing in harness.interleave(runs, 0).values())
        small, large = map(harness.added_memory, runs.values())
        sizes = [f"{duration(t)}, {mebibytes(m)} MiB" for t, m in ((fast, small), (slow, large))]
        growth = f"{large / small:.1f}x" if small and large else "n/a"
        print_row(backend, *sizes, f"{slow / fast:.1f}x", growth)


def compile_times() -> None:
    import jax

    forward = partial(xattn.attention, causal=True)
    both = jax.grad(lambda q, k, v: forward(q, k, v).sum(), argnums=(0, 1, 2))
    jax.jit(both).lower(*[jax.ShapeDtypeStruct((1, 12, 8, 64), "float32")] * 3).compile()  # imports
    print_header("Tokens", "JAX traces and compiles: forward", "Forward and backward")
    for length in (128, 4096, 16385, 2**20):
        q, cells = jax.ShapeDtypeStruct((1, 12, length, 64), "float32"), []
        for function in (forward, both):
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(function).lower(q, q, q).compile()
            cells.append(f"{time.perf_counter() - start:.2f} s")
        print_row(length, *cells)


def plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for (backend, is_peer), points in curves.items():
        lengths, seconds, sizes = zip(*points, strict=True)
        style = {
            "color": f"C{list(XATTN).index(backend)}",
            "linestyle": "--" if is_peer else "-",
            "label": f"{backend}: {PEER_NAMES[backend] if is_peer else 'xattn'}",
        }
        time_axes.plot(lengths, [1e3 * s for s in seconds], **style)
        memory_axes.plot(lengths, [max(size or 0, 1) for size in sizes], **style)
    for axes, label in ((time_axes, "time (ms)"), (memory_axes, "added memory (MiB, at least 1)")):
        axes.set(yscale="log", xlabel="tokens", ylabel=label)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.grid(alpha=0.3)
    time_axes.legend()
    figure.suptitle("Causal attention, forward, 12 heads of 64, float32")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the sweep")
    parser.add_argument("--only", choices=("lengths", "windows", "compiling"))
    args = parser.parse_args()

    def lengths() -> None:
        curves = sweep(args.lengths)
        if args.plot:
            plot(curves, args.plot)

    print(harness.hardware())
    for name, table in {"lengths": lengths, "windows": windows, "compiling": compile_times}.items():
        if args.only in (None, name):
            print()
            table()


if __name__ == "__main__":
    main()
