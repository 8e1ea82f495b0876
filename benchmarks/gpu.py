"""Everything that needs a GPU: the tests, `xattn check` and the speed table, in one report.

    python benchmarks/gpu.py [--report FILE] [--device cpu]

It ends within nine minutes, uses no network, and goes on past failures. `--device cpu` rehearses
it: the Triton tests are interpreted, and the table is of small arrays and means nothing.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import harness
import speed
from contenders import Work, flex, jax_nn, sdpa
from speed import Case

ROOT = Path(__file__).resolve().parent.parent
CHECKING, IN_ALL = 270, 515  # seconds. Stopping a step may take 5 more
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONUNBUFFERED": "1",
}


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def run(title: str, arguments: list[str], limit: float) -> Outcome:
    """A process for each step, since a fault on a GPU spoils all that follows in its process."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | VARIABLES,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
            stop(process)
        log.seek(0)
        outcome = Outcome(title, verdict, time.monotonic() - start, log.read().strip())
    print(f"{title}: {verdict}", flush=True)
    return outcome


def stop(process: subprocess.Popen) -> None:
    """An interrupt first, after which pytest still tells of its failures."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def checks(device: str) -> dict[str, list[str]]:
    workers = str(min(6, harness.cores() // 3))
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", workers]
    triton, check = "tests/kernels/test_triton.py", ["-m", "xattn", "check", "--device", device]
    if device == "cpu":
        return {
            "Triton's tests": [*pytest, triton, "-k", "decoding"],
            "xattn check": [*check, "--backend", "numpy", "--implementation", "auto"],
        }
    on_gpu = ["-k", "torch-cuda or jax-gpu", "-m", "not slow and not network"]
    return {
        "Triton's tests": [*pytest, triton],
        "The other quick tests on the GPU": [*pytest, *on_gpu, "--ignore", triton],
        "xattn check": check,
    }


def cuda_cases(device: str = "cuda") -> list[Case]:
    """A title's part before the comma names the group in whose process the case runs."""
    kernels = {"flash": "FLASH_ATTENTION", "cuDNN": "CUDNN_ATTENTION"}
    on_gpu = device == "cuda"
    best_sdpa = {
        f"SDPA, {name}": (partial(sdpa, kernel=kernel if on_gpu else None), 0.95)
        for name, kernel in kernels.items()
    }
    compiled_flex = {"compiled FlexAttention": (flex, 1.0)}
    groups = [
        ("PyTorch", "causal", {}, best_sdpa),
        ("PyTorch", "softcap", {"softcap": 50.0}, compiled_flex),
        ("PyTorch", "ALiBi", {"alibi": True}, compiled_flex),
        ("PyTorch", "window of 1024", {"window": 1024}, compiled_flex),
        ("PyTorch", "7 documents", {"documents": 7}, compiled_flex),
        (
            "PyTorch",
            "dropout",
            {"dropout": 0.1},
            {"SDPA, flash": (best_sdpa["SDPA, flash"][0], 0.8)},
        ),
        ("JAX", "causal", {}, {"jax.nn, cuDNN": (jax_nn, 0.95)}),
    ]
    cases = []
    for backend, name, options, peers in groups:
        # FlexAttention has no backward pass on a CPU.
        passes = (False, True) if on_gpu or peers is not compiled_flex else (False,)
        for length, backward in product((4096, 16384) if on_gpu else (128,), passes):
            work = Work((1, 16, length, 128), device=device, dtype="bfloat16", backward=backward)
            title = f"{name}, {length} tokens" + ", with backward" * backward
            cases.append(Case(backend, title, replace(work, **options), peers))
    return cases


def group_of(case: Case) -> str:
    return f"{case.backend} {case.title.partition(',')[0]}"


def time_group(group: str, device: str) -> int:
    """Print the table's rows for one group of cases, and return how many could not be measured."""
    harness.PAUSE, harness.BURST = 0, 0.03  # no thread spins, and a GPU's times vary little
    rate, failures = speed.matmul_rate(device), 0
    for case in (case for case in cuda_cases(device) if group_of(case) == group):
        for name, peer in case.peers.items():
            try:
                speed.measure(case._replace(peers={name: peer}), 0, rate)
            except Exception:
                print(f"{case.title}, against {name}:\n{traceback.format_exc(limit=-3)}")
                failures += 1
    return failures


def write_report(path: Path, machine: str, outcomes: list[Outcome]) -> None:
    lines = ["# xattn on a GPU", "", machine, "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {x.title} | {x.verdict} | {x.seconds:.0f} |" for x in outcomes]
    lines += ["", "| " + " | ".join(speed.COLUMNS) + " |", "|" + "---|" * len(speed.COLUMNS)]
    timings = [x.output for x in outcomes if x.title.startswith("Speed")]
    lines += [line for text in timings for line in text.splitlines() if line.startswith("| ")]
    for outcome in outcomes:
        lines += ["", f"## {outcome.title}", "", *(f"    {x}" for x in outcome.output.splitlines())]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="a new file")
    groups = list(dict.fromkeys(map(group_of, cuda_cases())))
    parser.add_argument("--time", choices=groups, help="just print these rows of the speed table")
    args = parser.parse_args()

    import torch

    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To rehearse without one, pass --device cpu")
    if args.time:
        return int(time_group(args.time, args.device) > 0)
    card = torch.cuda.get_device_name() if on_gpu else "A rehearsal with no GPU"
    machine = f"{card}; {harness.hardware(filter(find_spec, ('torch', 'triton', 'jax')))}"
    try:
        args.report.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"cannot start the report {args.report}: {error.strerror}")

    timings = {
        f"Speed: {group}": [__file__, "--device", args.device, "--time", group] for group in groups
    }
    # A first run of the timings, beside the checks, leaves their kernels in the compilers' caches.
    warming = {f"Compiling for {title}": x for title, x in timings.items() if on_gpu}
    steps, end = checks(args.device), time.monotonic() + IN_ALL
    with ThreadPoolExecutor(len(steps) + len(warming)) as pool:
        started = [pool.submit(run, *step, CHECKING) for step in (steps | warming).items()]
    outcomes = [future.result() for future in started[: len(steps)]]
    for n, step in enumerate(timings.items()):
        write_report(args.report, machine, outcomes)
        # A step may take up to twice its share of the time that is left.
        outcomes.append(run(*step, (end - time.monotonic()) * min(1, 2 / (len(timings) - n))))
    write_report(args.report, machine, outcomes)
    print(f"The report is in {args.report}")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
