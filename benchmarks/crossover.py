"""What `xattn cost --measure` finds for GPT-2 small, causal, on each backend.

python benchmarks/crossover.py [--backends NAME ...] [--budget SECONDS]
"""

import argparse
import json
import subprocess
import sys

import harness


def measure(backend: str, budget: float) -> dict:
    options = "--measure", "--causal", "--json", "--backend", backend, "--budget", str(budget)
    return json.loads(subprocess.check_output([sys.executable, "-m", "xattn", "cost", *options]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backends", nargs="+", default=["numpy", "torch", "jax"])
    parser.add_argument("--budget", type=float, default=30, help="seconds for each backend")
    args = parser.parse_args()

    print(f"{harness.hardware()}; float32\n")
    harness.print_header("Backend", "Crossover by FLOPs", "Crossover by time")
    for backend in args.backends:
        report = measure(backend, args.budget)
        timed = report["measured"]["crossover"]
        by_time = "not reached" if timed is None else f"{timed:.0f}"
        harness.print_row(backend, report["crossover"], by_time)


if __name__ == "__main__":
    main()
