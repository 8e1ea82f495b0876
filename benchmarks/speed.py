"""xattn beside its peers: checks that they agree, then times them in turn.

    python benchmarks/speed.py [--device cuda] [--only TEXT] [--seconds N] [--profile]

It prints a Markdown table. A ratio is the peer's time over xattn's, so above 1 xattn is faster.
"""

import argparse
import cProfile
import pstats
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import harness
import numpy as np
from contenders import XATTN, Work, dense_numpy, flex, jax_nn, results, sdpa, xattn_torch
from harness import Run, duration, mebibytes, print_header, print_row

Contender = Callable[[Work], Run]


class Case(NamedTuple):
    backend: str
    title: str
    work: Work
    peers: dict[str, tuple[Contender, float | None]]  # with the ratio aimed for
    ours: Contender | None = None


def cpu_cases() -> list[Case]:
    plain, both, window = Work(), Work(backward=True), Work(window=256)
    decode = Work((1, 32, 8192, 128), kv_heads=8, decode=True)
    tiled = partial(xattn_torch, implementation="tiled")
    masked = {"SDPA with a mask": (sdpa, 7), "compiled FlexAttention": (flex, 1.5)}
    cases = [
        Case("NumPy", "forward", plain, {"SDPA": (sdpa, 0.8), "dense formula": (dense_numpy, 5)}),
        Case("NumPy", "forward and backward", both, {"SDPA": (sdpa, None)}),
        Case("JAX", "forward", plain, {"jax.nn": (jax_nn, 5)}),
        Case("JAX", "forward and backward", both, {"jax.nn": (jax_nn, 3.5)}),
        Case("JAX", "window of 256", window, {"jax.nn": (jax_nn, 15)}),
        Case("PyTorch", "forward", plain, {"SDPA": (sdpa, 0.95)}),
        Case("PyTorch", "forward and backward", both, {"SDPA": (sdpa, 0.95)}),
        Case("PyTorch", "tiled", plain, {"SDPA": (sdpa, 0.65)}, tiled),
        Case("PyTorch", "window of 256", window, masked),
        Case(
            "PyTorch",
            "7 packed documents, forward and backward",
            replace(both, documents=7),
            {"SDPA with a mask": (sdpa, 4)},
        ),
        Case("PyTorch", "softcap", Work(softcap=50.0), {"compiled FlexAttention": (flex, 1.0)}),
        Case("PyTorch", "decode", decode, {"SDPA with enable_gqa": (sdpa, 1.7)}),
    ]
    built_in = [("NumPy", "dense formula", dense_numpy), ("PyTorch", "SDPA", sdpa)]
    built_in.append(("JAX", "jax.nn", jax_nn))
    for shape in (64, 12, 128, 64), (1, 1, 8192, 128):
        title = " x ".join(map(str, shape))
        cases += [Case(b, title, Work(shape), {name: (peer, 0.9)}) for b, name, peer in built_in]
    tiny = Work((1, 1, 12, 32), two_axes=True)
    return cases + [
        Case(b, "12 x 32", tiny, {name: (peer, None)}) for b, name, peer in built_in[:2]
    ]


def cuda_cases() -> list[Case]:
    kernels = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
    kernels["cuDNN"] = "CUDNN_ATTENTION"
    cases = []
    for length in (1024, 2048, 4096, 8192, 16384):
        work = Work((1, 16, length, 128), device="cuda", dtype="bfloat16")
        target = 0.95 if length >= 4096 else None
        peers = {f"SDPA, {n}": (partial(sdpa, kernel=k), target) for n, k in kernels.items()}
        cases.append(Case("PyTorch", f"{length} tokens", work, peers))
        cases.append(Case("JAX", f"{length} tokens", work, {"jax.nn, cuDNN": (jax_nn, 0.95)}))
    peers = {"SDPA with a mask": (sdpa, 4), "compiled FlexAttention": (flex, None)}
    return [*cases, Case("PyTorch", "window of 1024", replace(work, window=1024), peers)]


def matmul_rate(device: str) -> float:
    """FLOP/s of a large matrix product: the best of NumPy and PyTorch, or PyTorch's on a GPU."""
    import torch

    size, cpu = (2048, True) if device == "cpu" else (8192, False)
    x = torch.randn(size, size, device=device, dtype=torch.float32 if cpu else torch.bfloat16)
    runs: dict[str, Run] = {"gpu": lambda: (x @ x, torch.cuda.synchronize())}
    if cpu:
        runs = {"torch": lambda: x @ x, "numpy": lambda: x.numpy() @ x.numpy()}
    return 2 * size**3 / min(t.median for t in harness.interleave(runs, 0).values())


def measure(case: Case, seconds: float, rate: float) -> None:
    work = case.work
    runs = {"xattn": (case.ours or XATTN[case.backend])(work)}
    runs |= {name: make(work) for name, (make, _) in case.peers.items()}
    ours, tolerance = results(runs["xattn"]), 1e-4 if work.dtype == "float32" else 4e-2
    for name in case.peers:
        for mine, theirs in zip(ours, results(runs[name]), strict=True):
            np.testing.assert_allclose(mine, theirs, tolerance, tolerance, err_msg=name)

    times = harness.interleave(runs, seconds)
    on_torch_gpu = work.device != "cpu" and case.backend == "PyTorch"
    probe = harness.added_cuda_memory if on_torch_gpu else harness.added_memory
    memory = {name: mebibytes(probe(run)) for name, run in runs.items()}
    shown = {name: f"{duration(t.median)} ± {t.spread / 2:.0%}" for name, t in times.items()}
    for name, (_, target) in case.peers.items():
        ratio = times[name].median / times["xattn"].median
        verdict = "" if target is None else f"{target}x" + (", missed" if ratio < target else "")
        share = f"{work.flops() / times['xattn'].median / rate:.0%}"
        cells = shown["xattn"], shown[name], f"**{ratio:.2f}x**", verdict
        print_row(
            case.backend, case.title, name, *cells, f"{memory['xattn']} / {memory[name]}", share
        )


def profile(case: Case) -> None:
    """Where the calling thread spends xattn's time."""
    run, profiler = (case.ours or XATTN[case.backend])(case.work), cProfile.Profile()
    run()
    for _ in range(10):
        profiler.runcall(run)
    own = {name: entry[2] for name, entry in pstats.Stats(profiler).stats.items()}
    print(f"{case.backend} {case.title}")
    for name in sorted(own, key=own.get, reverse=True)[:8]:
        print(f"  {own[name] / sum(own.values()):4.0%}  {name[2]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", action="append", help='cases whose "backend title" has this text')
    parser.add_argument("--seconds", type=float, default=6, help="least time to spend on a case")
    parser.add_argument("--profile", action="store_true", help="profile xattn instead of timing")
    args = parser.parse_args()

    card = ""
    if args.device == "cuda":
        import os

        import torch

        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, and PyTorch finds none")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        card = f"{torch.cuda.get_device_name()}; "
    cases = cpu_cases() if args.device == "cpu" else cuda_cases()
    if args.only:
        wanted = [text.lower() for text in args.only]
        cases = [c for c in cases if any(t in f"{c.backend} {c.title}".lower() for t in wanted)]
        if not cases:
            parser.error(f"no case matches {args.only!r}")

    if args.profile:
        for case in cases:
            profile(case)
        return
    rate = matmul_rate(args.device)
    print(f"{card}{harness.hardware()}. Matmul rate: {rate / 1e9:.0f} GFLOP/s.\n")
    names = "Backend", "Work", "Peer", "xattn", "Peer's time", "Ratio", "Target"
    print_header(*names, "Peak MiB, xattn / peer", "Share of matmul rate")
    for case in cases:
        measure(case, args.seconds, rate)


if __name__ == "__main__":
    main()
