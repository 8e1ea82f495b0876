"""A kernel that does not run the core refuses every field of a call that it has not listed."""

import numpy as np
import pytest

from xattn._api.checks.call import check_call
from xattn._core.call import ARRAYS, FIELDS, Spec
from xattn._kernels import library

X = np.ones((1, 1, 1, 4, 8))


@pytest.fixture
def plain():
    checked = check_call(dict.fromkeys("qkv", X))
    return checked.call, checked.request


def test_a_plain_call_is_taken(plain):
    assert library.option_reason(*plain, library.PLAIN) is None


@pytest.mark.parametrize("name", [name for name in ARRAYS if name not in library.PLAIN])
def test_any_other_array_is_refused_by_its_option(plain, name):
    call, request = plain
    reason = library.option_reason(call.with_arrays({name: X}), request, library.PLAIN)
    assert reason == f"it does not take {FIELDS[name].option or name}"


@pytest.mark.parametrize("name", [name for name in Spec._fields if name not in library.PLAIN])
def test_any_other_setting_is_refused(plain, name):
    call, request = plain
    call = call._replace(spec=call.spec._replace(**{name: 0.5}))
    assert library.option_reason(call, request, library.PLAIN) == f"it does not take {name}"
