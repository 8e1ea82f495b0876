"""The tables that `xattn cost` prints."""

from rich.console import Console

from xattn._text import one_line
from xattn.cli._console import make_table
from xattn.cli._cost_report import CostReport, Measurement
from xattn.cli._cost_words import describe
from xattn.cost._count import stack_crossover, unmasked

_HEADERS = ("T", "attention GFLOP", "feed-forward GFLOP", "quadratic share", "KV cache", "scores")
_STOP_REASONS = {
    "budget": "the time ran out (raise --budget)",
    "memory": "the next length needs more memory (see --memory)",
    "lengths": "that is the last of --lengths",
}


def show(console: Console, report: CostReport) -> None:
    """Print the sizes, the table, the crossover and any measurement."""
    of_type = f" ({report.model.model_type})" if report.model.model_type else ""
    console.print(one_line(report.source + of_type), style="bold")
    for label, text in describe(report.model, report.stack):
        console.print(f"  {label:<13}{one_line(text)}")
    rows = [_row(report, length) for length in report.lengths]
    console.print("", make_table(console, _HEADERS, rows, numeric=range(6)), "")
    layer = "the mean layer" if len(report.stack) > 1 else "one layer"
    note = f"FLOPs and scores are for {layer}, the KV cache for all; bytes in {report.dtype}."
    console.print(f"{note}\n", style="dim")
    _show_crossover(console, report)
    if report.measured:
        _show_measured(console, report.measured, stack_crossover(report.stack))


def _row(report: CostReport, length: int) -> list[str]:
    cost = report.total(length)
    return [
        str(length),
        _giga(cost.attention // report.layers),
        _giga(cost.ffn // report.layers),
        f"{cost.quadratic_share:.1%}",
        _bytes(cost.kv_cache_bytes) if cost.kv_cache_bytes else "none",
        _bytes(cost.score_bytes),
    ]


def _show_crossover(console: Console, report: CostReport) -> None:
    crossover = stack_crossover(report.stack)
    if not any(layer.heads for layer in report.stack):
        line = "Crossover: never. No layer has a quadratic term."
    elif crossover is None:
        line = "Crossover: never. The window keeps the quadratic term below the feed-forward."
    else:
        line = f"Crossover: the quadratic term reaches the feed-forward at {crossover} tokens."
    console.print(line, style="bold")
    for words, stack in (
        ("Under the model's own mask", report.model.stack),
        ("Counting every pair", unmasked(report.stack)),
    ):
        if (other := stack_crossover(stack)) != crossover:
            console.print(f"{words}: {_tokens(other)}.")


def _show_measured(console: Console, measured: Measurement, counted: int | None) -> None:
    sweep, framework = measured.sweep, measured.framework
    where = f"{framework.name} {framework.version}, {framework.device} ({framework.hardware})"
    console.print(f"\nMeasured per layer on {one_line(where)}, {measured.dtype}", style="bold")
    rows = [
        (str(s.length), _milli(s.quadratic), _milli(s.ffn), f"{s.quadratic / s.ffn:.2f}")
        for s in sweep.samples
    ]
    headers = ("T", "xattn.attention ms", "feed-forward ms", "ratio")
    console.print("", make_table(console, headers, rows, numeric=range(4)), "")
    first, last = sweep.samples[0], sweep.samples[-1]
    if sweep.bracket:
        below, above = sweep.bracket
        found = f"about {sweep.crossover} tokens (between {below.length} and {above.length})"
    elif last.reached:
        found = f"attention is already the slower at {first.length} tokens"
    else:
        found = f"not reached by {last.length} tokens, and {_STOP_REASONS[sweep.stopped]}"
    console.print(f"Measured crossover: {found}.", style="bold")
    console.print(f"Counted crossover, same mask: {_tokens(counted)}.")


def _milli(seconds: float) -> str:
    return f"{1e3 * seconds:.3f}"


def _tokens(crossover: int | None) -> str:
    return "never" if crossover is None else f"{crossover} tokens"


def _giga(flops: int) -> str:
    return f"{flops / 1e9:.2f}" if flops >= 1e8 else f"{flops / 1e9:.2g}"


def _bytes(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}"
