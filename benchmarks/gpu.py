"""Everything that needs a GPU: the tests, `xattn check` and the speed table, a step at a time.

    python benchmarks/gpu.py [STEP ...] [--list] [--report FILE] [--device cpu]

The steps run one after another, Triton's tests first, and each is stopped after nine minutes. It
uses no network, and goes on past failures. `--device cpu` rehearses it: the Triton tests are
interpreted, and the table is of small arrays and means nothing.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import harness
import speed
from gpu_cases import cuda_cases, group_of

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 540  # seconds for a step, so that starting and stopping it fit in ten minutes too
COLUMNS = *speed.COLUMNS, "Without the host's time"
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONUNBUFFERED": "1",
}


class Step(NamedTuple):
    title: str
    arguments: list[str]  # Python's


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def run(step: Step) -> Outcome:
    """A process for each step, since a fault on a GPU spoils all that follows in its process."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=os.environ | VARIABLES,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(LIMIT) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
            stop(process)
        except KeyboardInterrupt:  # the terminal's does not reach another session
            stop(process)
            raise
        log.seek(0)
        outcome = Outcome(step.title, verdict, time.monotonic() - start, log.read().strip())
    print(f"{step.title}: {verdict}", flush=True)
    return outcome


def stop(process: subprocess.Popen) -> None:
    """An interrupt first, after which pytest still tells of its failures."""
    os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def steps(device: str) -> dict[str, Step]:
    """By name, in order. Triton's tests come first, since all else rests on its kernels."""
    workers = str(min(6, harness.cores() // 3))
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", workers]
    files = sorted(str(x.relative_to(ROOT)) for x in ROOT.glob("tests/kernels/test_triton*.py"))
    others = [*(f"--ignore={x}" for x in files), "-m", "not slow and not network"]
    check = ["-m", "xattn", "check", "--device", device]
    if device == "cuda":
        triton = [*pytest, *files]
        others += ["-k", "torch-cuda or jax-gpu"]
    else:
        triton = [*pytest, *files, "-k", "decoding"]
        others += ["tests/kernels/test_accelerator_rules.py"]
        check += ["--backend", "numpy", "--implementation", "auto"]
    found = {
        "triton": Step("Triton's quick tests", [*triton, "--part", "quick"]),
        "triton-rest": Step("The rest of Triton's tests", [*triton, "--part", "rest"]),
        "tests": Step("The GPU's other tests, but slow ones", [*pytest, *others, "--part", "all"]),
        "check": Step("xattn check", check),
    }
    for group in groups():
        name = "-".join(re.findall(r"\w+", group.lower()))
        found[name] = Step(f"Speed: {group}", [__file__, "--device", device, "--time", group])
    return found


def groups() -> list[str]:
    return list(dict.fromkeys(map(group_of, cuda_cases("cuda"))))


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
    if timings := [x.output for x in outcomes if x.title.startswith("Speed")]:
        lines += ["", "| " + " | ".join(COLUMNS) + " |", "|" + "---|" * len(COLUMNS)]
        lines += [line for text in timings for line in text.splitlines() if line.startswith("| ")]
    for outcome in outcomes:
        lines += ["", f"## {outcome.title}", "", *(f"    {x}" for x in outcome.output.splitlines())]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="STEP", help="by default, all")
    parser.add_argument("--list", action="store_true", help="just name the steps")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--report", type=Path, help="a new file; by default gpu-report[-STEP].md")
    parser.add_argument("--time", choices=groups(), help="just print these rows of the speed table")
    args = parser.parse_args()

    every = steps(args.device)
    if unknown := [name for name in args.names if name not in every]:
        parser.error(f"there is no step {unknown[0]!r}. The steps are {', '.join(every)}")
    chosen = {name: step for name, step in every.items() if name in (args.names or every)}
    if args.list:
        for name, step in chosen.items():
            print(f"{name:24}{step.title}")
        return 0

    import torch

    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. To rehearse without one, pass --device cpu")
    if args.time:
        return int(time_group(args.time, args.device) > 0)
    card = torch.cuda.get_device_name() if on_gpu else "A rehearsal with no GPU"
    machine = f"{card}; {harness.hardware(filter(find_spec, ('torch', 'triton', 'jax')))}"
    report = args.report or Path("-".join(["gpu-report", *args.names[:1]]) + ".md")
    try:
        report.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"cannot start the report {report}: {error.strerror}. Name another --report")

    outcomes = []
    for step in chosen.values():
        outcomes.append(run(step))
        write_report(report, machine, outcomes)
    print(f"The report is in {report}")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
