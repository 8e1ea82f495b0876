"""The time of a process's first call, with the cache of kernels empty and then filled.

    python benchmarks/startup.py

It includes importing llvmlite, tracing the core and loading the code, but not importing xattn.
"""

import os
import statistics
import subprocess
import sys
import tempfile

import harness

CALLS = {
    "forward": "xattn.attention(x, x, x, causal=True)",
    "forward and backward": "xattn.attention_vjp(x, x, x, causal=True)[1](x)",
    "forward, six options": (
        "xattn.attention(x, x, x, softcap=9.0, alibi=[1.0], sinks=[0.0], dropout=0.1, "
        "mask=x[0, :, 0] > 0, segment_ids=[0] * 64)"
    ),
}
PROGRAM = """
import time, numpy, xattn
x = numpy.ones((1, 64, 64), "float32")
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def first_calls(call: str) -> list[float]:
    """In two processes that share a new cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", PROGRAM.format(call)]
        environment = os.environ | {"XATTN_CACHE_DIR": folder}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main() -> None:
    print(f"{harness.hardware(('numpy', 'llvmlite'))}\n")
    harness.print_header("First call", "Compiling", "From the cache")
    for title, call in CALLS.items():
        times = zip(*(first_calls(call) for _ in range(3)), strict=True)
        harness.print_row(title, *(f"{statistics.median(each):.2f} s" for each in times))


if __name__ == "__main__":
    main()
