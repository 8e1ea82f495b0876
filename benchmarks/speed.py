"""xattn beside its peers: checks that they agree, then times them in turn.

    python benchmarks/speed.py [--only TEXT] [--seconds N] [--targets] [--profile]
    python benchmarks/speed.py --model NAME [--only TEXT] [--tokens N] [--rounds N]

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
from contenders import (
    XATTN,
    Work,
    dense_numpy,
    flex,
    jax_nn,
    onnxruntime_gqa,
    results,
    sdpa,
    xattn_torch,
)
from harness import Run, duration, mebibytes, print_header, print_row

import xattn

Contender = Callable[[Work], Run]
COLUMNS = (
    *("Backend", "Work", "Peer", "xattn", "Peer's time", "Ratio"),
    *("Peak MiB, xattn / peer", "Share of matmul rate", "Target"),
)


class Case(NamedTuple):
    backend: str
    title: str
    work: Work
    peers: dict[str, tuple[Contender, float | None]]  # with the ratio aimed for
    ours: Contender | None = None


def cpu_cases() -> list[Case]:
    plain, both, window = Work(), Work(backward=True), Work(window=256)

    def against_sdpa(title: str, work: Work, target: float | None, name: str = "SDPA") -> Case:
        return Case("PyTorch", title, work, {name: (sdpa, target)})

    def padded(keys: int) -> Work:
        return Work((4, 9, keys, 64), kv_heads=3, decode=True, padded=True)

    masked, compiled_flex = "SDPA with a mask", "compiled FlexAttention"
    forward_peers = {"SDPA": (sdpa, 1.25), "onnxruntime": (onnxruntime_gqa, None)}
    return [
        Case("PyTorch", "forward", plain, forward_peers),
        against_sdpa("forward and backward", both, 1.2),
        Case(
            "NumPy", "forward", plain, {"SDPA": (sdpa, 1.25), "dense formula": (dense_numpy, None)}
        ),
        Case("NumPy", "forward and backward", both, {"SDPA": (sdpa, 1.2)}),
        Case("JAX", "forward", plain, {"jax.nn": (jax_nn, 9)}),
        Case("JAX", "forward and backward", both, {"jax.nn": (jax_nn, 6)}),
        against_sdpa("no mask", Work(causal=False), 1.1),
        against_sdpa("D = 128", Work((1, 12, 4096, 128)), 1.2),
        against_sdpa(
            "12 x 512 x 64, after a matmul", Work((1, 12, 512, 64), after_matmul=True), 1.5
        ),
        Case("PyTorch", "window of 256", window, {masked: (sdpa, 15), compiled_flex: (flex, None)}),
        against_sdpa("7 documents, with backward", replace(both, documents=7), 9, masked),
        Case("PyTorch", "softcap", Work(softcap=50.0), {compiled_flex: (flex, 2.4)}),
        against_sdpa(
            "dropout, 2,048 tokens, with backward",
            Work((1, 12, 2048, 64), dropout=0.1, backward=True),
            6,
        ),
        against_sdpa("decoding", Work((1, 32, 8192, 128), kv_heads=8, decode=True), 4),
        against_sdpa("decoding, equal heads", Work((4, 12, 1024, 64), decode=True), None),
        against_sdpa("padded decoding, 512 keys", padded(512), 1.2, masked),
        against_sdpa("padded decoding, 64 keys", padded(64), 0.7, masked),
        against_sdpa("12 x 128 x 64", Work((1, 12, 128, 64)), 1.0),
        against_sdpa("64 x 12 x 128 x 64", Work((64, 12, 128, 64)), None),
        against_sdpa(
            "one head, 8192 x 128, with backward", Work((1, 1, 8192, 128), backward=True), None
        ),
        against_sdpa("12 x 32", Work((1, 1, 12, 32)), None),
        Case(
            "PyTorch",
            '"tiled"',
            plain,
            {"SDPA": (sdpa, None)},
            partial(xattn_torch, implementation="tiled"),
        ),
    ]


def cpu_unit() -> str | None:
    """What multiplies bfloat16 here."""
    import torch

    x = torch.ones(1, 1, dtype=torch.bfloat16)
    return xattn.explain(x, x, x).unit


def matrix_unit_cases(unit: str | None) -> list[Case]:
    """A row has a target only on the unit that it is set for."""
    half = Work(dtype="bfloat16")

    def on_amx(title: str, work: Work, target: float, peer: Contender = sdpa) -> Case:
        name = "SDPA" if peer is sdpa else "compiled FlexAttention"
        return Case("PyTorch", title, work, {name: (peer, target if unit == "amx" else None)})

    def in_float32(work: Work) -> Run:
        return xattn_torch(replace(work, dtype="float32"))

    forward = on_amx("bfloat16", half, 1.5)
    both = on_amx("bfloat16, with backward", replace(half, backward=True), 2.2)
    for case in forward, both:
        case.peers["xattn in float32"] = in_float32, 1.4 if unit == "avx512-bf16" else None
    decoding = replace(half, shape=(8, 32, 8192, 128), kv_heads=8, decode=True)
    return [
        forward,
        on_amx("bfloat16, D = 128", replace(half, shape=(1, 6, 4096, 128)), 1.2),
        both,
        on_amx("bfloat16, window of 1,024", replace(half, window=1024), 1.8, flex),
        on_amx("bfloat16, softcap", replace(half, softcap=50.0), 3.5, flex),
        on_amx('precision="high"', Work(), 1.5)._replace(
            ours=partial(xattn_torch, precision="high")
        ),
        Case("PyTorch", "bfloat16 decoding", decoding, {"SDPA": (sdpa, 2)}),
    ]


def matmul_rate(device: str) -> float:
    """FLOP/s of a large matrix product: the best of NumPy and PyTorch, or PyTorch's on a GPU."""
    import torch

    size, cpu = (2048, True) if device == "cpu" else (8192, False)
    x = torch.randn(size, size, device=device, dtype=torch.float32 if cpu else torch.bfloat16)
    runs: dict[str, Run] = {"gpu": lambda: (x @ x, torch.cuda.synchronize())}
    if cpu:
        runs = {"torch": lambda: x @ x, "numpy": lambda: x.numpy() @ x.numpy()}
    return 2 * size**3 / min(t.median for t in harness.interleave(runs, 0).values())


def measure(case: Case, seconds: float, rate: float, *, targets: bool = True) -> None:
    work = case.work
    runs = {"xattn": (case.ours or XATTN[case.backend])(work)}
    runs |= {name: make(work) for name, (make, _) in case.peers.items()}
    ours, tolerance = results(runs["xattn"]), 1e-4 if work.dtype == "float32" else 4e-2
    # No peer draws xattn's dropout pattern, so there the portable code is the witness.
    witnesses = (
        {"tiled": xattn_torch(work, "tiled")} if work.dropout else {n: runs[n] for n in case.peers}
    )
    for name, run in witnesses.items():
        for mine, theirs in zip(ours, results(run), strict=True):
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
        peaks = f"{memory['xattn']} / {memory[name]}"
        cells = [shown["xattn"], shown[name], f"**{ratio:.2f}x**", peaks, share]
        cells += [verdict] if targets else []
        if on_torch_gpu:
            mine, theirs = (harness.device_seconds(runs[x].queue) for x in ("xattn", name))
            cells.append(f"{duration(mine)}, {theirs / mine:.2f}x")
        print_row(case.backend, case.title, name, *cells)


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
    parser.add_argument("--only", action="append", help='cases whose "backend title" has this text')
    parser.add_argument("--seconds", type=float, default=6, help="least time to spend on a case")
    parser.add_argument("--targets", action="store_true", help="also print the ratios aimed for")
    parser.add_argument("--profile", action="store_true", help="profile xattn instead of timing")
    parser.add_argument("--model", help="time this model of the Hugging Face Hub instead")
    parser.add_argument("--tokens", type=int, default=4096, help="for the model")
    parser.add_argument("--rounds", type=int, default=5, help="for the model, from 2")
    args = parser.parse_args()

    def wanted(title: str) -> bool:
        return any(text.lower() in title.lower() for text in args.only or [""])

    unit = cpu_unit()
    machine = f"{harness.hardware()}. Unit for bfloat16: {unit}."
    if args.model:
        import pretrained

        print(f"{machine}\n")
        pretrained.measure(args.model, args.tokens, wanted, max(args.rounds, 2))
        return
    cases = [c for c in cpu_cases() + matrix_unit_cases(unit) if wanted(f"{c.backend} {c.title}")]
    if not cases:
        parser.error(f"no case matches {args.only!r}")

    if args.profile:
        for case in cases:
            profile(case)
        return
    rate = matmul_rate("cpu")
    print(f"{machine} Matmul rate: {rate / 1e9:.0f} GFLOP/s.\n")
    print_header(*(COLUMNS if args.targets else COLUMNS[:-1]))
    for case in cases:
        measure(case, args.seconds, rate, targets=args.targets)


if __name__ == "__main__":
    main()
