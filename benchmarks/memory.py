"""The memory that training adds: one head, D = 64, float32, causal with softcap.

    python benchmarks/memory.py

Each figure is the rise in resident memory over one forward and backward pass, gradients included,
in a process of its own. JAX's includes compiling.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import harness
from contenders import XATTN, Work


def added(backend: str, length: int) -> float | None:
    def work(length: int) -> Work:
        return Work((1, 1, length, 64), softcap=50.0, backward=True)

    XATTN[backend](work(1100))()  # loads the libraries and starts their threads
    run = XATTN[backend](work(length))
    return harness.added_memory(lambda: run())  # the process's figure, not the compiler's plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 10240, 20480, 40960])
    lengths = parser.parse_args().lengths

    print(f"{harness.hardware()}\n")
    harness.print_header("Tokens", *(f"{name}, MiB" for name in XATTN), "The scores alone, MiB")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for length in lengths:
            sizes = [pool.submit(added, backend, length).result() for backend in XATTN]
            harness.print_row(length, *map(harness.mebibytes, [*sizes, 4 * length**2 / 2**20]))


if __name__ == "__main__":
    main()
