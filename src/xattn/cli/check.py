"""`xattn check`: test xattn, its peers or a user's attention function."""

import argparse
import contextlib
import dataclasses
import difflib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from xattn._api.checks.options import IMPLEMENTATIONS
from xattn._backends.loading import BACKENDS
from xattn._text import one_line
from xattn.cli import _check_files as files
from xattn.cli import _check_report as show
from xattn.cli._check_parent import PATIENCE, SLOWDOWN, supervise
from xattn.cli._check_work import Job
from xattn.cli._console import UsageError, make_console
from xattn.conformance._check import DTYPE_ORDER
from xattn.conformance._report import CAUSES
from xattn.conformance._runner.spec import (
    ALIGNMENTS,
    EFFORTS,
    FEATURES,
    GROUPINGS,
    LAYOUTS,
    REQUIREMENTS,
    STORAGES,
    Spec,
)

_EXAMPLES = """\
examples:
  xattn check                            xattn on every installed backend
  xattn check model.py:attend            your own fn(q, k, v)
  xattn check pkg.mod:fn --layout bshd --window 127,0 --dtype bfloat16
  xattn check model.py:attend --features kv_lengths,sinks --require gradients,decode
  xattn check serve.py:decode --storage paged --page-size 16 --effort quick
  xattn check --peers                    PyTorch's and JAX's attention beside xattn
  xattn check --device cuda              the same checks on a GPU, at model sizes too

exit status: 0 for a pass, 1 for a failure, 2 for misuse
"""


def add_parser(subparsers: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "check",
        help="test xattn, or your own attention function",
        description="Test an attention function, and say what is wrong with it.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("target", nargs="?", help="FILE.py:NAME or MODULE:NAME of fn(q, k, v); default: xattn")
    for flag, choices, default in (
        ("--backend", BACKENDS, "all installed, or the one that the target imports"),
        ("--dtype", DTYPE_ORDER, "all"),
        ("--implementation", IMPLEMENTATIONS, "each kernel that runs here; for xattn only"),
    ):
        text = f"one or more of {','.join(choices)} (default: {default})"
        add(flag, type=_names(choices), action="extend", metavar="NAMES", help=text)
    add("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    add("--peers", action="store_true", help="set PyTorch's and JAX's own attention beside xattn")
    add("--full", action="store_true", help="give xattn and its peers every shape in every dtype")
    add("--strict", action="store_true", help="fail on warnings, as when hidden NaN gets through")
    text = "quick takes seconds; soak adds many repeats and huge offsets (default: normal)"
    add("--effort", choices=EFFORTS, default="normal", help=text)
    text = f"a longer call fails (default: {PATIENCE}, or {SLOWDOWN} times the slowest so far)"
    add("--timeout", type=float, metavar="SECONDS", help=text)
    add("--seed", type=int, default=0, help="seed of the inputs (default: 0)")

    add = parser.add_argument_group("what the target is meant to compute").add_argument
    switch = argparse.BooleanOptionalAction
    text = "packed is as varlen_attention, paged as paged_attention (default: dense; xattn: all)"
    add("--storage", choices=tuple(STORAGES), help=text)
    add("--layout", choices=LAYOUTS, help="axes of q, k and v (default: bhsd)")
    add("--causal", action=switch, help="whether later keys are hidden (default: yes)")
    add("--window", type=_window, metavar="LEFT,RIGHT", help="127,0 is the last 128 tokens")
    add("--scale", type=float, help="factor of q . k (default: 1/sqrt(D))")
    add("--softcap", type=float, metavar="CAP", help="scores are CAP * tanh(s / CAP)")
    add("--alignment", choices=ALIGNMENTS, help="for L != S (default: report it, accept either)")
    add("--grouping", choices=GROUPINGS, help="how heads share key heads (default: grouped)")
    add("--gradients", action=switch, help="whether it has a backward pass (default: yes)")

    for flag, known, meaning in (
        ("--features", FEATURES, "keywords that it takes, as xattn.attention does"),
        ("--require", REQUIREMENTS, "what it must support"),
    ):
        text = f"{meaning}: one or more of {','.join(known)}"
        add(flag, type=_names(known), action="extend", metavar="NAMES", help=text)
    text = "causes that only warn, so that the run goes on, such as finite-fill"
    add("--allow", type=_names(CAUSES), action="extend", metavar="CAUSES", help=text)

    add = parser.add_argument_group("fixed sizes of the target").add_argument
    add("--heads", type=int, metavar="N", help="query heads")
    add("--kv-heads", type=int, metavar="N", help="key and value heads")
    add("--head-dim", type=int, metavar="D", help="size of a head")
    add("--page-size", type=int, metavar="N", help="tokens in a page")
    add("--max-length", type=int, metavar="N", help="longest sequence")
    add("--length-multiple", type=int, metavar="N", help="lengths are multiples of this")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--junit-xml", type=Path, metavar="FILE", help="also write a JUnit report")
    add("--save-input", type=Path, metavar="FILE", help="save the first failing input as .npz")
    return parser


def _names(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip() for name in text.split(",")]
        if unknown := [name for name in names if name not in choices]:
            close = difflib.get_close_matches(unknown[0], choices, n=1)
            fix = f"; did you mean {close[0]}?" if close else ""
            among = "the causes" if choices is CAUSES else ", ".join(choices)
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {among}{fix}")
        return names

    return parse


def _window(text: str) -> tuple[int | None, int | None]:
    try:
        left, right = (
            None if side.strip().lower() in ("", "none") else int(side)
            for side in text.strip("()").split(",")
        )
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected LEFT,RIGHT, each a number or none, got {text!r}; "
            "the last 128 tokens are 127,0"
        ) from None
    return left, right


def run(args: argparse.Namespace) -> int:
    job = _job(args)
    files.require_writable(args.junit_xml, args.save_input)
    with _progress() as progress:
        reports = supervise(job, progress, timeout=args.timeout, keeps_inputs=bool(args.save_input))

    passed = not any(report.failures for report in reports)
    mode = "target" if job.target is not None else "peers" if job.peers else "xattn"
    if args.junit_xml:
        files.write_junit(args.junit_xml, reports)
    if args.save_input:
        files.write_input(args.save_input, reports)
    if args.json:
        summary = {
            "passed": passed,
            "mode": mode,
            "seed": job.seed,
            "versions": show.versions(reports),
            "not_checked": show.not_checked(reports),
            "reports": [report.to_dict() for report in reports],
        }
        print(json.dumps(summary, indent=2))
    else:
        show.print_reports(make_console(), mode, reports, passed)
    return 0 if passed else 1


def _job(args: argparse.Namespace) -> Job:
    """What the flags ask for, once it is clear that they go together."""
    if args.target is not None and args.peers:
        raise UsageError("--peers compares xattn with the frameworks: leave out the target")
    if args.implementation and (args.target is not None or args.peers):
        raise UsageError(
            "--implementation chooses among xattn's own: use it without target or --peers"
        )
    if args.peers and "numpy" in (args.backend or ()):
        raise UsageError("NumPy has no attention of its own: choose --backend torch or jax")
    if args.peers and args.storage not in (None, "dense"):
        raise UsageError("the peers take only dense arrays: leave out --storage")
    if args.full and args.effort == "quick":
        raise UsageError("--full and --effort quick ask for opposites: leave out one")
    if args.seed < 0:
        raise UsageError(f"--seed must be at least 0, got {args.seed}")
    if args.timeout is not None and not args.timeout > 0:
        raise UsageError(f"--timeout must be above 0, or inf for none, got {args.timeout:g}")
    return Job(
        target=args.target,
        spec=_declared(args),
        storage=args.storage,
        backends=list(dict.fromkeys(args.backend or ())),
        dtypes=list(dict.fromkeys(args.dtype or ())),
        implementations=list(dict.fromkeys(args.implementation or ())),
        device=args.device,
        peers=args.peers,
        full=args.full,
        effort=args.effort,
        strict=args.strict,
        seed=args.seed,
    )


def _declared(args: argparse.Namespace) -> Spec:
    names = (field.name for field in dataclasses.fields(Spec))
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.target is None and (declared := [name for name in given if name != "storage"]):
        flag = "--" + declared[0].replace("_", "-")
        raise UsageError(f"{flag} describes your own function: name it, as in my_file.py:fn")
    given |= {n: tuple(dict.fromkeys(x)) for n, x in given.items() if isinstance(x, list)}
    try:
        return Spec(**given)
    except ValueError as error:
        raise UsageError(str(error)) from error


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A line on a terminal that says what is running, and nothing in a pipe."""
    console = make_console(stderr=True)
    if not console.is_terminal:
        yield lambda text: None
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as display:
        task = display.add_task("starting", total=None)
        width = max(console.width - 12, 20)
        yield lambda text: display.update(task, description=one_line(text, width))
