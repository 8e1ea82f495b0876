"""Test any attention function, and say what is wrong with it.

from xattn.conformance import assert_conforms

def test_attention():
    assert_conforms(my_attention, backend="torch")
"""

from xattn._frameworks.loading import UnavailableError
from xattn.conformance._causal import check_causal
from xattn.conformance._check import assert_conforms, check
from xattn.conformance._report import CausalReport, Example, Report, Result

__all__ = [
    "CausalReport",
    "Example",
    "Report",
    "Result",
    "UnavailableError",
    "assert_conforms",
    "check",
    "check_causal",
]
