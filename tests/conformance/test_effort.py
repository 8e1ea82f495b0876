"""Quick runs and soaks, races, and batch invariance."""

import functools
import itertools

import numpy as np
import pytest
from conformance.functions import LISTED, correct, widened
from conformance.serving import packed, paged, sequence

import xattn
from xattn.conformance import check
from xattn.conformance._probes import repeats
from xattn.conformance._runner import offsets

SMALL = {"backend": "numpy", "dtypes": "float32", "heads": 2, "head_dim": 8, "max_length": 70}
small = functools.partial(check, **SMALL)


def racing(every, when=lambda q: q.shape[2] > 40):
    """Right, but for one row that is zero in one of so many calls."""
    count = itertools.count(1)

    def attention(q, k, v):
        out = correct(q, k, v)
        if when(q) and next(count) % every == 0:
            out[-1, -1, -1] = 0
        return out

    return attention


@pytest.mark.slow
def test_a_quick_run_makes_a_fraction_of_the_calls_and_says_so():
    def calls(effort):
        count = itertools.count()
        report = small(lambda *qkv: (next(count), correct(*qkv))[1], effort=effort)
        assert report.passed and ("most pairs of forms" in report.not_checked) == (
            effort == "quick"
        )
        return next(count)

    assert calls("quick") < calls("normal") / 4


@pytest.mark.parametrize("name", ["one ahead", "no rescaling", "cycled", "strides", "fill -1e4"])
def test_a_quick_run_finds_the_common_faults(name):
    fn, cause, _ = LISTED[name]
    (failure,) = check(
        fn, backend="numpy", dtypes="float32", effort="quick", max_length=100
    ).failures
    assert failure.cause == cause


@pytest.mark.parametrize("every", [2, 3, 5, 7, 11, 13])
def test_a_race_is_not_taken_for_the_fault_that_it_looks_like(every):
    (failure,) = small(racing(every), effort="quick").failures
    assert failure.cause == "not-repeatable", failure.message


@pytest.fixture
def short_soak(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_REPEATS", 300)
    return functools.partial(small, effort="soak", max_length=20)


@pytest.mark.slow
def test_a_soak_finds_a_rare_fault_and_says_how_rare_a_one_it_would_find(short_soak, monkeypatch):
    monkeypatch.setattr(offsets.os, "sysconf", lambda name: 1000, raising=False)
    report = short_soak(correct)
    assert report.passed and "faults rarer than 1 call in 100" in report.not_checked
    assert "none in 300 model-sized calls" in report.conventions["rare faults"]
    assert "offsets past 2**31" in report.not_checked and "no room" in str(report)

    count = itertools.count()
    assert short_soak(lambda *qkv: (next(count), correct(*qkv))[1]).passed
    (failure,) = short_soak(racing(next(count) - 50, lambda q: True)).failures
    assert (failure.check, failure.cause) == ("rare faults", "not-repeatable")


def offsets_of_32_bits(pages, row, tokens):
    page = row[tokens // pages.shape[1]]
    wrapped = page.astype(np.int32) * np.int32(pages[0].size) < 0
    return pages[np.where(wrapped, 0, page), tokens % pages.shape[1]]


def strides_of_32_bits(q, k, v):
    start = np.arange(len(k), dtype=np.int64) * (k.strides[0] // k.itemsize)
    return widened(correct)(q, k[np.where(start < 2**31, np.arange(len(k)), 0)], v)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("storage", "wrong"),
    [("paged", paged(gather=offsets_of_32_bits)), ("dense", strides_of_32_bits)],
)
def test_a_soak_finds_an_offset_that_wraps(short_soak, storage, wrong):
    report = short_soak(wrong, storage=storage, dtypes="float16", max_length=12)
    if any("no room" in result.message for result in report.unsupported):
        pytest.skip("this machine has too little memory")
    (failure,) = report.failures
    assert (failure.cause, failure.form) == ("index-overflow", "offsets past 2**31")


def in_float64(*qkv):
    """The order of sums then changes no bit of a float32 result, or very rarely."""
    return sequence(*(x.astype(np.float64) for x in qkv))


def nudged(when):
    """A last bit that depends on something other than the row."""

    def attention(q, k, v, *rest):
        dense = functools.partial(xattn.attention, causal=True, implementation="llvm")
        out = (packed(in_float64) if rest else dense)(q, k, v, *rest)
        return np.nextafter(out, 2 * out) if when(q, *rest) else out

    return attention


@pytest.mark.slow
@pytest.mark.parametrize(
    ("storage", "when", "depends_on"),
    [
        ("dense", lambda q: False, None),
        ("dense", lambda q: len(q) > 16, "the batch"),
        ("dense", lambda q: q.shape[2] == 1, "the chunking"),
        ("packed", lambda *_: False, None),
        ("packed", lambda q, bounds, _: np.ptp(np.diff(bounds)) > 0, "the other sequences"),
    ],
)
def test_batch_invariance_can_be_required(storage, when, depends_on):
    report = small(nudged(when), storage=storage, effort="quick", require="batch-invariance")
    assert [f.cause for f in report.failures] == ["batch-invariance"] * bool(depends_on), report
    assert all(depends_on in failure.message for failure in report.failures)


def test_bits_that_depend_on_the_pages_are_only_reported_unless_it_is_required():
    def by_page(q, k_pages, *rest):
        out = paged(in_float64)(q, k_pages, *rest)
        return np.nextafter(out, 2 * out) if k_pages.shape[1] == 5 else out

    report = small(by_page, storage="paged", effort="quick")
    assert report.passed and report.conventions["batch invariance"] == "bits depend on the pages"
    (failure,) = small(
        by_page, storage="paged", effort="quick", require="batch-invariance"
    ).failures
    assert "with pages of 5" in failure.message
    before, after = (
        by_page(*x.values()) for x in (failure.example.inputs, failure.example.changed)
    )
    assert not np.array_equal(before, after)
