"""Test any attention function, and say what is wrong with it.

from xattn.conformance import assert_conforms

def test_attention():
    assert_conforms(my_attention, backend="torch")
"""

from xattn._backends.loading import UnavailableError
from xattn.conformance._check import assert_conforms, check
from xattn.conformance._models.causal import check_causal
from xattn.conformance._models.compare import compare
from xattn.conformance._models.decoding import check_decoding
from xattn.conformance._report import (
    CausalReport,
    CompareReport,
    DecodingReport,
    Example,
    Report,
    Result,
)

__all__ = [
    "CausalReport",
    "CompareReport",
    "DecodingReport",
    "Example",
    "Report",
    "Result",
    "UnavailableError",
    "assert_conforms",
    "check",
    "check_causal",
    "check_decoding",
    "compare",
]
