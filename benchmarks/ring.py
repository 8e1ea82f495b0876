"""Ring attention on PyTorch and Gloo, with one thread for each rank, all on this machine.

    python benchmarks/ring.py speed     # two ranks against one, and the shard that hides a transfer
    python benchmarks/ring.py memory    # a rank's memory against the number of ranks

Attention is causal, in float32, on one item with heads of size 64. "speed" needs two idle cores.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import Run, added_memory, duration, hardware, mebibytes, print_header, print_row

import xattn

DEPTH = 64


def step(attend: Callable[..., Any], heads: int, length: int, training: bool) -> Run:
    qkv = [torch.randn(1, heads, length, DEPTH, requires_grad=training) for _ in "qkv"]
    d_out = torch.randn(1, heads, length, DEPTH)

    def run() -> Any:
        out = attend(*qkv, causal=True)
        return torch.autograd.grad(out, qkv, d_out) if training else out

    return run


def of_all_ranks(*values: float) -> list[float]:
    """The greatest of each value."""
    greatest = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(greatest, dist.ReduceOp.MAX)
    return greatest.tolist()


def clock(runs: dict[str, Run], rounds: int) -> dict[str, list[float]]:
    """The slowest rank's median wall and CPU seconds. The runs take turns, after one warm round."""
    samples: dict[str, list[list[float]]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            dist.barrier()
            wall, cpu = time.perf_counter(), time.process_time()
            run()
            samples[name].append(
                of_all_ranks(time.perf_counter() - wall, time.process_time() - cpu)
            )
    return {
        name: [statistics.median(x) for x in zip(*times[1:], strict=True)]
        for name, times in samples.items()
    }


def speed(args: argparse.Namespace) -> None:
    first = dist.get_rank() == 0
    if first:
        print_header("Pass", "Ranks", "Time", "Speed-up", "Speed-up by CPU time")
    for training in (False, True):
        alone = step(xattn.attention, args.heads, args.tokens, training)
        runs = {"1, `attention`": alone if first else lambda: None}
        for order in ("contiguous", "zigzag"):
            ring = partial(xattn.ring_attention, order=order)
            runs[f"2, {order}"] = step(ring, args.heads, args.tokens // 2, training)
        times = clock(runs, args.rounds)
        base = times["1, `attention`"]
        for name, found in times.items() if first else ():
            gains = (f"{one / two:.2f}x" for one, two in zip(base, found, strict=True))
            print_row("with backward" if training else "forward", name, duration(found[0]), *gains)

    shard = torch.randn(2, args.heads, args.tokens // 2, DEPTH)
    arriving, other = torch.empty_like(shard), 1 - dist.get_rank()

    def swap() -> None:
        ops = [dist.P2POp(dist.irecv, arriving, other), dist.P2POp(dist.isend, shard, other)]
        for transfer in dist.batch_isend_irecv(ops):
            transfer.wait()

    rate = shard.nbytes / clock({"swap": swap}, args.rounds)["swap"][0]
    flops = 3.5 * 2 * DEPTH * args.heads * args.tokens**2 / base[0]
    if first:
        print(
            f"\nOne rank trains at {flops / 1e9:.0f} GFLOP/s and sends {rate / 1e9:.1f} GB/s, so a "
            f"forward step hides its transfer from {4 * flops / rate:.0f} tokens a rank."
        )


def memory(args: argparse.Namespace) -> None:
    ranks = dist.get_world_size()
    ring, length = partial(xattn.ring_attention, order="zigzag"), args.tokens // ranks
    step(ring, args.heads, 128, True)()  # the first call loads code
    inputs = 3 * args.heads * length * DEPTH * 4 / 2**20
    added = [added_memory(step(ring, args.heads, length, training)) for training in (False, True)]
    found = added if None in added else of_all_ranks(*added)
    if dist.get_rank() == 0:
        print_row(ranks, length, *map(mebibytes, (inputs, *found)))


def rank_main(rank: int, ranks: int, store: str, args: argparse.Namespace) -> None:
    if args.table == "speed" and hasattr(os, "sched_setaffinity"):
        # Before Gloo starts its threads, so that they share the rank's one core.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=ranks, rank=rank)
    {"speed": speed, "memory": memory}[args.table](args)
    dist.destroy_process_group()


def launch(ranks: int, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = (Path(folder) / "store").as_uri()
        torch.multiprocessing.start_processes(
            rank_main, (ranks, store, args), ranks, start_method="forkserver"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=("speed", "memory"))
    parser.add_argument("--tokens", type=int, default=16384, help="in the whole sequence")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8], help="for memory")
    args = parser.parse_args()
    sizes = [2] if args.table == "speed" else args.ranks
    if min(args.tokens, args.heads, args.rounds, *sizes) < 1:
        parser.error("every number must be at least 1")
    if any(args.tokens % (2 * ranks) for ranks in sizes):
        parser.error("--tokens must be a multiple of twice the number of ranks")

    names = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in names if name.startswith("lo"))
    # glibc then returns each freed tensor at once, so that resident memory is what a rank holds.
    if args.table == "memory":
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)
    multiprocessing.set_forkserver_preload(["torch"])
    print(f"{hardware(['torch'])}; {args.tokens} tokens, {args.heads} heads\n", flush=True)
    if args.table == "memory":
        print_header("Ranks", "Tokens a rank", "q, k, v (MiB)", "Forward adds", "Training adds")
    for ranks in sizes:
        launch(ranks, args)


if __name__ == "__main__":
    main()
