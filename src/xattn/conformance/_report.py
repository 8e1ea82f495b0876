"""What a check found: plain data that prints itself and converts to JSON."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from xattn._text import one_line

Keyword: TypeAlias = np.ndarray | tuple[np.ndarray, ...] | float  # The value of a feature

# Every value of `Result.cause` that `check` gives, and so every name that `allow` takes.
CAUSES = (
    *("raises", "unsupported", "output-shape", "output-dtype", "output-device", "layout"),
    *("not-repeatable", "not-deterministic", "writes-input", "reuses-output", "strides"),
    *("batch-mixed", "heads-mixed", "heads-cycled", "heads-grouped"),
    *("alignment", "top-left-query", "top-left-chunks"),
    *("no-mask", "mask-one-ahead", "mask-ahead", "no-diagonal", "mask-transposed"),
    *("mask-inverted", "block-causal", "causal", "window", "dropped-tile", "mask-added"),
    *("mask-multiplied", "mask-finite", "zero-scores-masked", "mask"),
    *("mask-after-softmax", "softmax-over-queries", "softmax-plus-one", "no-normalisation"),
    *("row-sums", "unequal-weights", "negative-weight", "entropy"),
    *("softcap", "clamp", "16-bit-scores", "float64-precision"),
    *("no-scale", "scaled-twice", "scale-model-width", "scale-length", "scale-hard-coded", "scale"),
    *("renormalised", "max-includes-hidden", "leak", "ignores-input", "hidden-nan"),
    *("no-rescaling", "no-max-subtraction", "finite-fill", "offset", "accuracy"),
    *("gradient", "gradient-leak", "backward-raises", "lse-gradient"),
    *("kv-lengths", "segment-ids", "bias", "alibi", "sinks", "lse", "features", "empty-rows"),
    *("dropout", "dropout-seed", "dropout-rate", "dropout-pattern"),
    *("overflow", "extreme-scores", "padding-nan", "stale-state", "backward-state"),
    *("sequences", "sequence-nan", "page-table", "shared-pages", "spare-slots", "spare-entries"),
    *("index-overflow", "batch-invariance"),
)


@dataclass(frozen=True, eq=False)
class Example:
    """An input that reproduces a finding, as NumPy arrays in the function's own layout.

    The checked dtype holds the numbers exactly. Where the finding is that two outputs differ,
    `changed` is the second input. `options` are the keywords of the features in the call.
    """

    seed: int
    description: str
    inputs: dict[str, np.ndarray] = field(repr=False)
    changed: dict[str, np.ndarray] | None = field(default=None, repr=False)
    options: dict[str, Keyword] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        arguments = []
        for name, x in self.inputs.items():
            is_short = x.dtype == np.int32 and x.size <= 16
            arguments.append(f"{name}={x.tolist()}" if is_short else f"{name} {x.shape}")
        for name, option in self.flat_options().items():
            x = np.asarray(option)
            arguments.append(f"{name}={x.tolist()}" if x.ndim < 2 else f"{name} {x.shape}")
        return f"seed {self.seed}; {', '.join(arguments)}; {self.description}"

    def flat_options(self) -> dict[str, Keyword]:
        """`options`, with a pair of segment ids as `query_ids` and `key_ids`."""
        options = dict(self.options)
        if isinstance(ids := options.get("segment_ids"), tuple):
            del options["segment_ids"]
            options["query_ids"], options["key_ids"] = ids
        return options


@dataclass(frozen=True)
class Result:
    """One check in one dtype. `status` is "pass", "warn", "fail" or "unsupported".

    `error` and `tolerance` are those of the measurement that came closest to failing. `form` is
    what a finding needs in order to show, such as "L = 1 and grouped heads".
    """

    check: str
    dtype: str
    status: str
    message: str = ""
    cause: str | None = None
    error: float | None = None
    tolerance: float | None = None
    picture: str | None = None
    example: Example | None = None
    form: str | None = None

    def explain(self) -> str:
        """The message, with the picture, the cause and the way to reproduce it."""
        lines = [self.message, self.picture]
        if self.cause:
            lines.append(f"cause: {self.cause}")
        if self.example:
            lines.append(f"reproduce: {self.example}")
        return "\n".join(filter(None, lines))

    def to_dict(self) -> dict[str, object]:
        example = self.example and {
            "seed": self.example.seed,
            "description": self.example.description,
            "shapes": {
                name: list(np.shape(x))
                for name, x in (self.example.inputs | self.example.flat_options()).items()
            },
        }
        return vars(self) | {"error": _finite(self.error), "example": example}


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of `check`. It is true if the function passed, and prints what was found."""

    name: str
    backend: str
    device: str
    hardware: str
    seed: int
    results: tuple[Result, ...]
    conventions: dict[str, str] = field(default_factory=dict)
    entropy: dict[int, tuple[float, float]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    not_checked: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def passed(self) -> bool:
        return not self.failures and any(result.status == "pass" for result in self.results)

    @property
    def failures(self) -> tuple[Result, ...]:
        return self._with_status("fail")

    @property
    def warnings(self) -> tuple[Result, ...]:
        return self._with_status("warn")

    @property
    def unsupported(self) -> tuple[Result, ...]:
        return self._with_status("unsupported")

    def _with_status(self, status: str) -> tuple[Result, ...]:
        return tuple(result for result in self.results if result.status == status)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = "PASS" if self.passed else "FAIL" if self.failures else "INCONCLUSIVE"
        dtypes = dict.fromkeys(r.dtype for r in self.results if r.status != "unsupported")
        where = f"{self.backend} on {self.device}; {', '.join(dtypes)}"
        lines = [f"{verdict} {one_line(self.name)} ({where})"]
        # Beside a failure, all else would only hide it.
        for _, heading, body in findings(self.failures or self.results):
            lines += [heading, body]
        if not self.failures:
            lines += [f"{topic}: {found}" for topic, found in self.conventions.items()]
        if self.not_checked:
            lines.append(f"{verdict}; not checked: {'; '.join(self.not_checked)}")
        return "\n".join(lines)

    __repr__ = __str__

    def to_dict(self) -> dict[str, object]:
        """Everything but the example arrays, ready for `json.dumps`."""
        entropy = [
            {"head_dim": head_dim, "scaled": _finite(scaled), "unscaled": _finite(unscaled)}
            for head_dim, (scaled, unscaled) in self.entropy.items()
        ]
        results = [result.to_dict() for result in self.results]
        lists = {"results": results, "entropy": entropy, "not_checked": list(self.not_checked)}
        return {"passed": self.passed} | vars(self) | lists


@dataclass(frozen=True, repr=False)
class CausalReport(Report):
    """The outcome of `check_causal`. `first_leak` is the first position that reads a later one."""

    first_leak: int | None = None


@dataclass(frozen=True, repr=False)
class DecodingReport(Report):
    """The outcome of `check_decoding`. `first_mismatch` is the first position that is wrong."""

    first_mismatch: int | None = None


@dataclass(frozen=True, repr=False)
class CompareReport(Report):
    """The outcome of `compare`. The results first differ in the array `leaf`, at `index`."""

    leaf: str | None = None
    index: tuple[int, ...] | None = None


def merge_gaps(gaps: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    """What several runs left unchecked, by label. An item that not all share names its runs."""
    labels: dict[str, list[str]] = {}
    for label, items in gaps.items():
        for item in dict.fromkeys(items):
            labels.setdefault(item, []).append(label)
    shared = [item for item, where in labels.items() if len(where) == len(gaps)]
    rest: dict[str, list[str]] = {}
    for item, where in labels.items():
        if item not in shared:
            rest.setdefault(", ".join(where), []).append(item)
    return (*shared, *(f"{', '.join(items)} [{where}]" for where, items in rest.items()))


def _finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None


def findings(results: Iterable[Result]) -> list[tuple[str, str, str]]:
    """`(status, heading, body)` of all that is not a pass: worst first, and once for all dtypes."""
    groups: dict[tuple[str, str, str | None], list[Result]] = {}
    for result in results:
        groups.setdefault((result.status, result.check, result.cause), []).append(result)
    found: list[tuple[str, str, str]] = []
    for status in ("fail", "warn", "unsupported"):
        for group in groups.values():
            if (first := group[0]).status == status:
                what = f"{first.check} with {first.form}" if first.form else first.check
                heading = f"{status}: {what} [{', '.join(result.dtype for result in group)}]"
                found.append((status, heading, textwrap.indent(first.explain(), "  ")))
    return found
