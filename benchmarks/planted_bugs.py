"""How many planted bugs the checker catches, and how often it fails code that is right.

    python benchmarks/planted_bugs.py bugs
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
    from conformance.planted import BUGS

    missed = []
    for name, bug in BUGS.items():
        report = check(bug.fn, backend=bug.backend, dtypes=bug.dtype, **bug.declared)
        print(f"{name}: {report.failures[0].cause if report.failures else 'MISSED'}", flush=True)
        missed += [name] * report.passed
    print(f"caught {len(BUGS) - len(missed)} of {len(BUGS)}")
    return bool(missed)


def libraries(args):
    from conformance.libraries import LIBRARIES

    alarms = runs = 0
    for name in args.only or LIBRARIES:
        fn, declared = LIBRARIES[name][1]()
        for dtype in args.dtypes:
            warnings, seconds = Counter(), []
            for seed in range(args.seeds):
                start = time.process_time()
                report = check(fn, dtypes=dtype, seed=seed, **declared)
                seconds.append(time.process_time() - start)
                warnings.update(result.cause for result in report.warnings)
                runs, alarms = runs + 1, alarms + (not report.passed)
                for failure in report.failures:
                    print(f"ALARM {name}, {dtype}, seed {seed}: {failure.message}")
            print(
                f"{name}, {dtype}: at most {max(seconds):.0f} s of CPU time a run; "
                f"warnings: {', '.join(warnings) or 'none'}",
                flush=True,
            )
    print(f"{alarms} alarms in {runs} runs")
    return bool(alarms)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    commands.add_parser("bugs").set_defaults(run=bugs)
    right = commands.add_parser("libraries")
    right.set_defaults(run=libraries)
    right.add_argument("--seeds", type=int, default=5)
    right.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    right.add_argument("--only", nargs="+", metavar="LIBRARY")
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
