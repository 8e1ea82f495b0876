"""How many planted bugs the checker catches, and how often it fails code that is right.

    python benchmarks/planted_bugs.py bugs
    python benchmarks/planted_bugs.py serving
    python benchmarks/planted_bugs.py libraries --seeds 5 --dtypes float32 bfloat16

The bugs and the wrapped libraries are those of tests/conformance. It needs the `dev` extra.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from xattn.conformance import check

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


def bugs(args):
    from conformance import planted
    from conformance.planted import kernel_bugs

    cases = {n: (b.fn, b.backend, "float32", b.features) for n, b in planted.BUGS.items()}
    cases |= {n: (b.fn, "torch", b.dtype, b.features) for n, b in kernel_bugs.BUGS.items()}
    missed = 0
    for name, (fn, backend, dtype, features) in cases.items():
        report = check(fn, backend=backend, dtypes=dtype, features=features)
        print(f"{name}: {'MISSED' if report.passed else report.failures[0].cause}", flush=True)
        missed += report.passed
    print(f"caught {len(cases) - missed} of {len(cases)}")
    return bool(missed)


def serving(args):
    from conformance.planted.serving_bugs import BUGS, CORRECT

    def run(name, fn, twin):
        report = check(fn, backend=twin.backend, storage=twin.storage, dtypes="float32")
        print(f"{name}: {'passes' if report.passed else report.failures[0].cause}", flush=True)
        return report.passed

    missed = sum(run(name, bug.function, CORRECT[bug.twin]) for name, bug in BUGS.items())
    alarms = sum(not run(f"right {name}", twin.function, twin) for name, twin in CORRECT.items())
    print(f"caught {len(BUGS) - missed} of {len(BUGS)}; {alarms} alarms in {len(CORRECT)} runs")
    return bool(missed or alarms)


def libraries(args):
    from conformance.libraries import LIBRARIES

    alarms = runs = 0
    for name in args.only or LIBRARIES:
        fn, declared = LIBRARIES[name][1]()
        for dtype in args.dtypes:
            warnings, seconds = Counter(), []
            for seed in range(args.seeds):
                start = time.perf_counter()
                report = check(fn, dtypes=dtype, seed=seed, **declared)
                seconds.append(time.perf_counter() - start)
                warnings.update(result.cause for result in report.warnings)
                runs, alarms = runs + 1, alarms + (not report.passed)
                for failure in report.failures:
                    print(f"ALARM {name}, {dtype}, seed {seed}: {failure.message}")
            print(
                f"{name}, {dtype}: at most {max(seconds):.0f} s a run; "
                f"warnings: {', '.join(warnings) or 'none'}",
                flush=True,
            )
    print(f"{alarms} alarms in {runs} runs")
    return bool(alarms)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    commands.add_parser("bugs").set_defaults(run=bugs)
    commands.add_parser("serving").set_defaults(run=serving)
    right = commands.add_parser("libraries")
    right.set_defaults(run=libraries)
    right.add_argument("--seeds", type=int, default=5)
    right.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    right.add_argument("--only", nargs="+", metavar="LIBRARY")
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
