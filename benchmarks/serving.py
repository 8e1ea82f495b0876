"""Serving on the CPU: steps from pages, batches of cache slots, rolling caches, packed prompts.

python benchmarks/serving.py [--only paged | slots | rolling | packed] [--rows TEXT] [--quick]
"""

import argparse
from functools import partial
from itertools import pairwise

import harness
import jax
import numpy as np
import serving_steps
import torch
from harness import duration, mebibytes, print_header, print_row

import xattn

ARRAYS = {"NumPy": np.asarray, "PyTorch": torch.from_numpy, "JAX": jax.numpy.asarray}
WINDOW = 512


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def step(cache: xattn.KVCache, q: object, k: object) -> tuple[xattn.KVCache, object]:
    cache = cache.append(k, k)
    return cache, cache.attend(q, window=(WINDOW - 1, 0))


class Decoder:
    """One token a call, for 32 query heads over 8 key heads of 128, after ``length`` tokens."""

    def __init__(self, backend: str, length: int, capacity: int) -> None:
        array, self.is_jax = ARRAYS[backend], backend == "JAX"
        self.q, self.k, chunk = (
            array(normal(1, h, n, 128)) for h, n in ((32, 1), (8, 1), (8, 500))
        )
        self.cache = xattn.KVCache.empty(chunk, chunk, capacity=capacity, rolling=True)
        for _ in range(length // 500):
            self.cache = self.cache.append(chunk, chunk)
        self.step = jax.jit(step, donate_argnums=0) if self.is_jax else step

    def __call__(self) -> None:
        self.cache, out = self.step(self.cache, self.q, self.k)
        if self.is_jax:
            out.block_until_ready()

    def memory(self) -> str:
        held = (self.cache.keys.nbytes + self.cache.values.nbytes) / 2**20
        return f"{held:.1f} + {mebibytes(harness.added_memory(self))} MiB"


def rolling(lengths: list[int], rounds: int) -> None:
    """Memory is the cache's buffers, plus what a step adds."""
    print_header(f"Window of {WINDOW}", "Capacity", *(f"After {n:,} tokens" for n in lengths))
    for backend in ARRAYS:
        for capacity in (WINDOW, WINDOW + 16):
            runs = {str(n): Decoder(backend, n, capacity) for n in lengths}
            times = harness.interleave(runs, 0, rounds)
            cells = [f"{duration(times[n].median)}, {run.memory()}" for n, run in runs.items()]
            print_row(backend, capacity, *cells)


def sdpa_loop(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bounds: list[int]) -> torch.Tensor:
    sdpa, parts = torch.nn.functional.scaled_dot_product_attention, []
    for start, stop in pairwise(bounds):
        own = (x[None, start:stop].transpose(1, 2) for x in (q, k, v))
        parts.append(sdpa(*own, is_causal=True)[0].transpose(0, 1))
    return torch.cat(parts)


def packed(count: int, heads: int, rounds: int) -> None:
    """Lengths from 16 to 2,048: evenly spaced, or with every doubling as common as the next."""
    print_header("Lengths", "Sequences", "Tokens", "xattn", "Loop of SDPA", "Ratio", "Per sequence")
    for name, spaced in ("Even", np.linspace), ("Geometric", np.geomspace):
        lengths = np.random.default_rng(0).permutation(spaced(16, 2048, count).round().astype(int))
        for repeats in (1, 2, 4) if name == "Geometric" else (1,):
            bounds = [0, *np.cumsum(np.tile(lengths, repeats)).tolist()]
            qkv = torch.from_numpy(normal(3, bounds[-1], heads, 64))
            runs = {
                "xattn": partial(xattn.varlen_attention, *qkv, bounds, bounds, causal=True),
                "loop": partial(sdpa_loop, *qkv, bounds),
            }
            torch.testing.assert_close(*(run() for run in runs.values()))
            ours, theirs = (x.median for x in harness.interleave(runs, 0, rounds).values())
            times = duration(ours), duration(theirs), f"{theirs / ours:.2f}x"
            total = count * repeats
            print_row(name, total, bounds[-1], *times, duration(ours / total))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=("paged", "slots", "rolling", "packed"))
    parser.add_argument("--rows", default="", help="of the first two tables, those with this text")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it runs")
    args = parser.parse_args()
    rounds = 2 if args.quick else 7

    print(harness.hardware())
    for name, races in serving_steps.TABLES.items():
        if args.only in (None, name):
            print()
            serving_steps.report(races(8 if args.quick else 1), args.rows, rounds)
    if args.only in (None, "rolling"):
        print()
        rolling([1000, 2000] if args.quick else [1000, 10_000, 100_000], rounds)
    if args.only in (None, "packed"):
        print()
        packed(*((8, 1) if args.quick else (64, 12)), rounds)


if __name__ == "__main__":
    main()
