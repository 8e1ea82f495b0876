"""What one run of one probe has to say, short of a failure."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xattn.conformance._runner.call import Call, Failure
from xattn.conformance._runner.case import Case, Traits


class Margin(NamedTuple):
    error: float
    tolerance: float


class Convention(NamedTuple):
    """Of several on one topic, the report gives the first of the greatest weight."""

    text: str
    weight: float


@dataclass
class Notes:
    """A probe only writes here. The runner decides whether to keep it."""

    traits: Traits
    margins: list[Margin] = field(default_factory=list)
    warnings: list[tuple[str, Failure]] = field(default_factory=list)  # With their check's name
    conventions: dict[str, Convention] = field(default_factory=dict)
    entropy: dict[int, tuple[float, float]] = field(default_factory=dict)
    repeats: int | None = None  # How many times one call gave the same result

    def warn(self, check: str, finding: Failure) -> None:
        self.warnings.append((check, finding))

    def found(self, topic: str, text: str, weight: float = 0) -> None:
        if topic not in self.conventions or weight > self.conventions[topic].weight:
            self.conventions[topic] = Convention(text, weight)

    def accepts(self, case: Case, call: Call, errors: np.ndarray, slack: float = 1) -> bool:
        """Whether the worst of a call's errors is within `slack` tolerances. It goes on record."""
        error = float(np.max(errors, initial=0))
        error = np.inf if np.isnan(error) else error
        tolerance, limit = slack * case.tolerance, slack * case.limit
        if tolerance < error <= limit:
            message = f"float64 is computed at about float32 precision: errors reach {error:.1e}"
            self.warn("precision", Failure("float64-precision", message, "the probe's input", call))
        self.margins.append(Margin(error, tolerance if error <= tolerance else limit))
        return error <= limit
