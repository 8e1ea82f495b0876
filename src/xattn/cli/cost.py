"""`xattn cost`: the length at which attention overtakes the feed-forward."""

import argparse
import contextlib
import io
import json
import math
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from xattn._backends.loading import BACKENDS, DTYPES, load
from xattn._text import one_line
from xattn.cli._console import UsageError, make_console
from xattn.cli._cost_report import CostReport, Measurement, usual_lengths
from xattn.cli._cost_tables import show
from xattn.cli._cost_words import mask_words
from xattn.cost import _files, _read
from xattn.cost._api import Window, make_layer
from xattn.cost._bench import Bench
from xattn.cost._count import Stack, masked, unmasked
from xattn.cost._measure import FIRST_LENGTH, Sample, sweep
from xattn.cost._model import MAX_SIZE, Model, Request

_GPT2_SMALL = {"layers": 12, "heads": 12, "head_dim": 64}
_SIZES = {
    "layers": "layers (12)",
    "heads": "query heads (12)",
    "head_dim": "width of a head (64)",
    "kv_heads": "key and value heads (as many as query heads)",
    "model_dim": "width of the model (heads x head width)",
    "ffn_dim": "hidden width of the feed-forward, or of one expert (4 x model width)",
    "active_experts": "experts that each token is routed to (1)",
}
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_BUDGET_SECONDS = 30.0
_MEMORY_GIB = 4.0


def add_parser(subparsers: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "cost",
        help="find the length at which attention overtakes the feed-forward",
        description="Count, and optionally time, attention's quadratic term against the "
        "feed-forward. With no options, the model is GPT-2 small.",
    )
    model = parser.add_argument_group("model")
    add = model.add_mutually_exclusive_group().add_argument
    add("--config", type=Path, metavar="FILE", help="a Hugging Face config.json, or its folder")
    add("--model", metavar="HUB_NAME", help="a model on the Hugging Face Hub (needs xattn[hub])")
    add = model.add_mutually_exclusive_group().add_argument
    add("--part", choices=("vision", "encoder"), help="count only the vision tower or the encoder")
    add("--source-length", type=_size, metavar="S", help="tokens that cross-attention reads (T)")

    add = parser.add_argument_group("sizes", "These override a config's.").add_argument
    for name, meaning in _SIZES.items():
        add(f"--{name.replace('_', '-')}", type=_size, metavar="N", help=meaning)
    add("--gated", action=argparse.BooleanOptionalAction, help="three feed-forward matrices")

    masks = parser.add_argument_group(
        "mask", "Every query-key pair counts by default, unless the config has windows or chunks."
    )
    add = masks.add_argument
    add("--causal", action="store_true", help="count only the pairs that a causal mask leaves")
    add("--window", type=_size, metavar="N", help="every layer sees the last N tokens")
    add("--full", action="store_true", help="count every pair, even with windows or chunks")

    add = parser.add_argument_group("output").add_argument
    add("--lengths", type=_sizes, nargs="+", metavar="T", help="the lengths to count and to time")
    add("--dtype", choices=DTYPES, help="for bytes and timing (bfloat16; a CPU times float32)")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf (needs xattn[plot])")

    add = parser.add_argument_group("measuring").add_argument
    add("--measure", action="store_true", help="also time attention against a feed-forward")
    add("--backend", choices=BACKENDS, help="the framework to time (numpy)")
    add("--device", help="cpu, cuda or cuda:N (cpu)")
    add("--budget", type=_positive, metavar="SECONDS", help=f"time to spend ({_BUDGET_SECONDS:g})")
    add("--memory", type=_positive, metavar="GIB", help=f"memory to use ({_MEMORY_GIB:g})")
    return parser


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    source, model = _model(args)
    stack = _with_counted_mask(model.stack, args)
    lengths = args.lengths and sorted({length for group in args.lengths for length in group})
    if (args.measure or args.plot) and not any(layer.heads for layer in stack):
        raise UsageError(f"{source}: no layer has a quadratic term to time or to draw")
    report = CostReport(
        source=source,
        model=model,
        stack=stack,
        lengths=lengths or usual_lengths(stack),
        dtype=args.dtype or "bfloat16",
        measured=_measure(stack, lengths, args) if args.measure else None,
    )
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        show(make_console(), report)
    if args.plot:
        _save_plot(args.plot, report)
    return 0


def _size(text: str) -> int:
    try:
        value = int(text)
    except ValueError:
        value = 0
    if not 1 <= value <= MAX_SIZE:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 2**40, got {text!r}")
    return value


def _sizes(text: str) -> list[int]:
    return [_size(part) for part in text.split(",")]


def _positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value


def _check_flags(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise be ignored, or fail only after a long measurement."""
    if args.full and (args.causal or args.window):
        raise UsageError("--full counts every pair, so it cannot go with --causal or --window")
    if (args.part or args.source_length) and args.config is None and args.model is None:
        raise UsageError("--part and --source-length need --config or --model")
    for name in ("backend", "device", "budget", "memory"):
        if getattr(args, name) is not None and not args.measure:
            raise UsageError(f"--{name} applies only to timing: add --measure")
    if args.plot is None:
        return
    if args.plot.suffix.lower() not in _PICTURES:
        raise UsageError(f"--plot {args.plot}: the name must end in {', '.join(_PICTURES)}")
    try:
        args.plot.parent.stat()
        import matplotlib  # noqa: F401
    except OSError as error:
        raise UsageError(f"--plot: folder {args.plot.parent}: {error.strerror}") from error
    except ImportError as error:
        raise UsageError("--plot needs matplotlib: pip install 'xattn[plot]'") from error


def _model(args: argparse.Namespace) -> tuple[str, Model]:
    """What to call the model, and its layers."""
    given = {name: getattr(args, name) for name in _SIZES if getattr(args, name) is not None}
    if args.config is None and args.model is None:
        sizes = {**_GPT2_SMALL, **given}
        layers = sizes.pop("layers")
        try:
            layer = make_layer(**sizes, gated=bool(args.gated), causal=True)
        except ValueError as error:
            raise UsageError(str(error)) from error
        return "The given sizes" if given or args.gated else "GPT-2 small", Model({layer: layers})
    source = str(args.config or args.model)
    mask: Window | None = None
    if args.window:
        mask = args.window - 1, 0
    elif args.full:
        mask = None, None
    request = Request(
        sizes=given,
        gated=args.gated,
        causal=bool(args.causal or args.window),
        mask=mask,
        part=args.part,
        source_len=args.source_length,
    )
    try:
        config = _files.load(args.config or _files.download(args.model))
        return source, _read.read(config, request)
    except _files.ConfigError as error:
        raise UsageError(f"{source}: {error}") from error


def _with_counted_mask(stack: Stack, args: argparse.Namespace) -> Stack:
    """The model's layers under the mask that the flags ask for."""
    if args.window:
        return masked(stack, left=args.window - 1, right=0, chunk=None)
    if args.causal:
        return masked(stack, right=0)
    if args.full or not any(layer.span for layer in stack):
        return unmasked(stack)
    return stack


def _measure(stack: Stack, lengths: list[int] | None, args: argparse.Namespace) -> Measurement:
    try:
        framework = load(args.backend or "numpy", args.device)
    except ValueError as error:
        raise UsageError(str(error)) from error
    dtype = args.dtype or ("bfloat16" if framework.gpu else "float32")
    framework.require(dtype)
    budget, gibibytes = args.budget or _BUDGET_SECONDS, args.memory or _MEMORY_GIB
    bench = Bench(stack, framework, dtype, max_bytes=gibibytes * 2**30)
    console = make_console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    progress = Progress(
        *columns,
        TextColumn(f"of a budget of {budget:g} s"),
        console=console,
        transient=True,
        refresh_per_second=2,  # Drawing takes the GIL from the code being timed.
    )
    # Not `disable=`, with which older releases of rich still print an empty line.
    with progress if console.is_terminal else contextlib.nullcontext():
        task = progress.add_task("Timing", total=budget)

        def measure(length: int) -> Sample:
            elapsed = progress.tasks[0].elapsed
            progress.update(task, description=f"Timing {length:,} tokens", completed=elapsed)
            return bench(length)

        result = sweep(stack, measure, lengths=lengths, budget=budget)
    if not result.samples:
        need = bench.bytes_needed(lengths[0] if lengths else FIRST_LENGTH) / 2**30
        raise UsageError(
            f"timing one layer at the shortest length needs about {need:.2g} GiB, which is more "
            f"than the device has free or than --memory {gibibytes:g} allows"
        )
    return Measurement(result, framework, dtype)


def _save_plot(path: Path, report: CostReport) -> None:
    from xattn.cost._plot import draw

    title = f"{one_line(report.source)}\ncounting {mask_words(report.stack)}"
    measured = report.measured.sweep if report.measured else None
    figure = draw(report.stack, report.lengths, title, measured)
    picture = io.BytesIO()  # Drawn first, so that a failure leaves an older picture whole.
    figure.savefig(picture, format=path.suffix[1:].lower())
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror}") from error
