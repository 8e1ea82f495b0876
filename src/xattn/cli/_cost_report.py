"""The report of `xattn cost`: built once as JSON data, and printed from that."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import asdict, fields, replace

from rich.console import Console

from xattn._backends.loading import LoadedFramework
from xattn._text import one_line
from xattn.cli._console import make_table
from xattn.cli._cost_words import Json, describe
from xattn.cost import layer_flops
from xattn.cost._count import Layer, Stack, stack_cost, stack_crossover, unmasked
from xattn.cost._measure import Sweep
from xattn.cost._model import Model

_ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_LENGTHS = (128, 512, 1024, 2048, 4096, 8192)
_KEYWORDS = tuple(inspect.signature(layer_flops).parameters)
_LONGEST = 2**20
_STOP_REASONS = {
    "budget": "the time ran out (raise --budget)",
    "memory": "the next length needs more memory (see --memory)",
    "lengths": "that is the last of --lengths",
}


def counted(
    source: str, model: Model, stack: Stack, lengths: Sequence[int] | None, dtype: str
) -> Json:
    """The counts for `stack`, which is `model` under the chosen mask."""
    crossover = stack_crossover(stack)
    if not lengths:
        lengths = list(_LENGTHS)
        while lengths[-1] < min(crossover or 0, _LONGEST):
            lengths.append(2 * lengths[-1])
    # Only a decoder keeps keys and values. --causal and --window make any model one.
    has_cache = bool(model.causal) or any(layer.right == 0 for layer in stack)
    return {
        "source": source,
        "model_type": model.model_type,
        "max_length": model.max_length,
        "causal": model.causal,
        "defaults": dict(model.defaults),
        "built": model.built,
        "not_counted": list(model.not_counted),
        "layers": [_layer(layer, count) for layer, count in stack.items()],
        "dtype": dtype,
        "rows": [_row(stack, length, _ITEMSIZE[dtype], has_cache) for length in lengths],
        "crossover": crossover,
        "crossover_full": stack_crossover(unmasked(stack)),
        "crossover_own_mask": stack_crossover(model.stack),
        "measured": None,
    }


def measured(sweep: Sweep, framework: LoadedFramework, dtype: str) -> Json:
    return {
        "backend": framework.name,
        "version": framework.version,
        "device": framework.device,
        "hardware": framework.hardware,
        "dtype": dtype,
        "rows": [
            {"seq_len": s.length, "quadratic_seconds": s.quadratic, "ffn_seconds": s.ffn}
            for s in sweep.samples
        ],
        "crossover": sweep.crossover,
        "between": sweep.bracket and [sample.length for sample in sweep.bracket],
        "stopped": sweep.stopped,
    }


def _layer(layer: Layer, count: int) -> Json:
    """`count`, the keywords of `layer_flops`, and whatever else sets this layer apart."""
    sizes = asdict(layer)
    left, right = sizes.pop("left"), sizes.pop("right")
    window = None if left is None else [left, right]
    for field in fields(layer):
        if field.name not in (*_KEYWORDS, "left", "right") and sizes[field.name] == field.default:
            del sizes[field.name]
    return {"count": count, **sizes, "causal": right == 0, "window": window}


def _row(stack: Stack, length: int, itemsize: int, has_cache: bool) -> Json:
    cost, layers = stack_cost(stack, length, itemsize), sum(stack.values())
    if not has_cache:
        cost = replace(cost, kv_cache_bytes=0)
    per_layer = ("attention", "projections", "quadratic", "ffn", "kv_cache_bytes")
    return {
        "seq_len": length,
        **{name: getattr(cost, name) // layers for name in per_layer},
        "quadratic_share": cost.quadratic_share,
        "score_bytes": cost.score_bytes,
        "model_kv_cache_bytes": cost.kv_cache_bytes,
    }


def show(console: Console, report: Json) -> None:
    """Print the sizes, the table, the crossover and any measurement."""
    of_type = f" ({report['model_type']})" if report["model_type"] else ""
    console.print(one_line(report["source"] + of_type), style="bold")
    for label, text in describe(report):
        console.print(f"  {label:<13}{one_line(text)}")
    headers = (
        "T",
        "attention GFLOP",
        "feed-forward GFLOP",
        "quadratic share",
        "KV cache",
        "scores",
    )
    rows = [
        (
            str(row["seq_len"]),
            _giga(row["attention"]),
            _giga(row["ffn"]),
            f"{row['quadratic_share']:.1%}",
            _bytes(row["model_kv_cache_bytes"]) if row["model_kv_cache_bytes"] else "none",
            _bytes(row["score_bytes"]),
        )
        for row in report["rows"]
    ]
    console.print("", make_table(console, headers, rows, numeric=range(6)), "")
    layer = "the mean layer" if len(report["layers"]) > 1 else "one layer"
    console.print(
        f"FLOPs and scores are for {layer}, the KV cache for all; bytes in {report['dtype']}.\n",
        style="dim",
    )
    _show_crossover(console, report)
    if report["measured"]:
        _show_measured(console, report["measured"], report["crossover"])


def _show_crossover(console: Console, report: Json) -> None:
    crossover = report["crossover"]
    if not any(layer["heads"] for layer in report["layers"]):
        line = "Crossover: never. No layer has a quadratic term."
    elif crossover is None:
        line = "Crossover: never. The window keeps the quadratic term below the feed-forward."
    else:
        line = f"Crossover: the quadratic term reaches the feed-forward at {crossover} tokens."
    console.print(line, style="bold")
    for key, words in (
        ("crossover_own_mask", "Under the model's own mask"),
        ("crossover_full", "Counting every pair"),
    ):
        if report[key] != crossover:
            console.print(f"{words}: {_tokens(report[key])}.")


def _show_measured(console: Console, measured: Json, counted: int | None) -> None:
    where = "{backend} {version}, {device} ({hardware}), {dtype}".format_map(measured)
    console.print(f"\nMeasured per layer on {one_line(where)}", style="bold")
    rows = [
        (
            str(row["seq_len"]),
            f"{1e3 * row['quadratic_seconds']:.3f}",
            f"{1e3 * row['ffn_seconds']:.3f}",
            f"{row['quadratic_seconds'] / row['ffn_seconds']:.2f}",
        )
        for row in measured["rows"]
    ]
    headers = ("T", "xattn.attention ms", "feed-forward ms", "ratio")
    console.print("", make_table(console, headers, rows, numeric=range(4)), "")
    first, last = measured["rows"][0], measured["rows"][-1]
    if measured["crossover"]:
        found = "about {} tokens (between {} and {})".format(
            measured["crossover"], *measured["between"]
        )
    elif last["quadratic_seconds"] >= last["ffn_seconds"]:
        found = f"attention is already the slower at {first['seq_len']} tokens"
    else:
        found = f"not reached by {last['seq_len']} tokens, and {_STOP_REASONS[measured['stopped']]}"
    console.print(f"Measured crossover: {found}.", style="bold")
    console.print(f"Counted crossover, same mask: {_tokens(counted)}.")


def _tokens(crossover: int | None) -> str:
    return "never" if crossover is None else f"{crossover} tokens"


def _giga(flops: int) -> str:
    return f"{flops / 1e9:.2f}" if flops >= 1e8 else f"{flops / 1e9:.2g}"


def _bytes(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}"
