"""A planted bug, and the means to confine one to a form."""

from dataclasses import dataclass, field

from conformance.functions import (
    correct,
)


@dataclass(frozen=True)
class Bug:
    fn: object
    cause: str
    evidence: str  # A part of the message
    # The call that shows it, as the arguments of `witness.differs`.
    witness: dict = field(default_factory=dict)
    backend: str = "numpy"
    features: tuple = ()

    def __post_init__(self):
        assert self.cause and self.evidence, "without both, a test of the bug's name cannot fail"


def only(when, wrong):
    """Right, except on the calls for which `when(q, k, v)` holds."""
    return lambda q, k, v: (wrong if when(q, k, v) else correct)(q, k, v)


def single(q, k, v):
    return q.shape[2] == 1 < k.shape[2]


def chunk(q, k, v):
    return 1 < q.shape[2] < k.shape[2]


def shares_heads(q, k, v):
    return k.shape[1] < q.shape[1]
