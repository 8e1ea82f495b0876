"""The quick run: a fixed sample of the tests, which plain `pytest` runs.

| A test marked | Has this many cases in the sample |
|---|---|
| Nothing | Two |
| `slow` or `network` | None |
| `slow` and `sampled` | One, so that a feature with only slow tests is not left out |
"""

import zlib
from collections import defaultdict

import backends


def sample(items):
    """Return the same cases of a test on every run, whichever other tests were collected."""
    cases_by_test = defaultdict(list)
    for item in items:
        if _may_be_quick(item):
            cases_by_test[item.nodeid.partition("[")[0]].append(item)
    chosen = set()
    for cases in cases_by_test.values():
        cases.sort(key=lambda case: zlib.crc32(case.nodeid.encode()))
        count = 1 if cases[0].get_closest_marker("slow") else 2
        chosen.update(cases[:count])
    return chosen


def _may_be_quick(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "network" in marks or ("slow" in marks and "sampled" not in marks):
        return False
    return not _is_costly_jax_cell(item)


def _is_costly_jax_cell(item):
    """Each JAX cell compiles its own programs, so the sample keeps one dtype, under jit."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    backend, dtype = params.get("backend"), params.get("dtype")
    is_jax_cell = backend in backends.JAX and dtype is not None
    return is_jax_cell and (backend, dtype) != ("jax-jit", "float32")
