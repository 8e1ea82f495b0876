"""What a check found: plain data that prints itself and converts to JSON."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xattn._text import one_line


@dataclass(frozen=True, eq=False)
class Example:
    """An input that reproduces a finding, as NumPy arrays in the function's own layout.

    The checked dtype holds the numbers exactly. Where the finding is that two outputs differ,
    `changed` is the second input.
    """

    seed: int
    description: str
    inputs: dict[str, np.ndarray] = field(repr=False)
    changed: dict[str, np.ndarray] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in self.inputs.items())
        return f"seed {self.seed}; {shapes}; {self.description}"


@dataclass(frozen=True)
class Result:
    """One check in one dtype. `status` is "pass", "warn", "fail" or "unsupported".

    `error` and `tolerance` are those of the measurement that came closest to failing.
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

    def explain(self) -> str:
        """The message, with the picture and the way to reproduce it."""
        parts = [self.message, self.picture, self.example and f"reproduce: {self.example}"]
        return "\n".join(str(part) for part in parts if part)

    def to_dict(self) -> dict[str, Any]:
        example = self.example and {
            "seed": self.example.seed,
            "description": self.example.description,
            "shapes": {name: list(x.shape) for name, x in self.example.inputs.items()},
        }
        # JSON has no infinity.
        error = self.error if self.error is None or math.isfinite(self.error) else None
        return vars(self) | {"error": error, "example": example}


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
        verdict = "PASS" if self.passed else "FAIL"
        dtypes = ", ".join(
            dict.fromkeys(r.dtype for r in self.results if r.status != "unsupported")
        )
        lines = [f"{verdict} {one_line(self.name)} ({self.backend} on {self.device}; {dtypes})"]
        lines += [f"{heading}\n{body}" for _, heading, body in findings(self.results)]
        lines += [f"{topic}: {found}" for topic, found in self.conventions.items()]
        return "\n".join(lines)

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """Everything but the example arrays, ready for `json.dumps`."""
        entropy = [
            {"head_dim": depth, "scaled": _finite(scaled), "unscaled": _finite(unscaled)}
            for depth, (scaled, unscaled) in self.entropy.items()
        ]
        results = [result.to_dict() for result in self.results]
        return {"passed": self.passed} | vars(self) | {"results": results, "entropy": entropy}


@dataclass(frozen=True, repr=False)
class CausalReport(Report):
    """The outcome of `check_causal`. `first_leak` is the first position that reads a later one."""

    first_leak: int | None = None


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def findings(results: Iterable[Result]) -> list[tuple[str, str, str]]:
    """`(status, heading, body)` of all that is not a pass: worst first, and once for all dtypes."""
    groups: dict[tuple[str, str, str | None], list[Result]] = {}
    for result in results:
        groups.setdefault((result.status, result.check, result.cause), []).append(result)
    return [
        (
            status,
            f"{status}: {check} [{', '.join(result.dtype for result in group)}]",
            textwrap.indent(group[0].explain(), "  "),
        )
        for wanted in ("fail", "warn", "unsupported")
        for (status, check, _), group in groups.items()
        if status == wanted
    ]
