"""Packed and paged functions: right ones pass, and each kind of fault gets its own cause."""

import functools

import numpy as np
import pytest
from backends import need
from conformance.serving import gather, packed, paged, sequence

import xattn
from xattn.conformance import assert_conforms, check

SMALL = {"backend": "numpy", "dtypes": "float32", "heads": 2, "head_dim": 8, "max_length": 70}
small = functools.partial(check, **SMALL)
windowed = functools.partial(sequence, window=9)


def one_lookup_for_two_pages(pages, row, tokens):
    page = tokens // pages.shape[1]
    return pages[(row[page - page % 2] + page % 2) % len(pages), tokens % pages.shape[1]]


def whole_last_page(pages, row, tokens):
    """Spare slots get a weight of zero, and are multiplied all the same."""
    last = pages[row[tokens[-1:] // pages.shape[1]]]
    return gather(pages, row, tokens) + 0 * last.sum(axis=(0, 1))


def whole_row(pages, row, tokens):
    return pages[row].reshape(-1, *pages.shape[2:])[tokens]


def zero_is_no_page(pages, row, tokens):
    return gather(pages, row, tokens) * (row[tokens // pages.shape[1]] != 0)[:, None, None]


def clears_spare_slots(pages, row, tokens):
    if len(tokens):
        pages[row[tokens[-1] // pages.shape[1]], tokens[-1] % pages.shape[1] + 1 :] = 0
    return gather(pages, row, tokens)


def short_page_numbers(table, lengths):
    return table.astype(np.uint16)


def one_owner_a_page(table, lengths):
    """A map from pages to sequences holds only the first, so the others read a wrong page."""
    _, first = np.unique(table, return_index=True)
    return np.where(np.isin(np.arange(table.size), first).reshape(table.shape), table, table[0, 0])


def planned_once():
    plans = {}

    def table(table, lengths):
        return plans.setdefault((table.shape, lengths.tobytes()), table.copy())

    return paged(table=table)


def nan_without_keys(q, k, v):
    return sequence(q, k, v) / np.float32(len(k) > 0)


def needs_a_query(q, k, v):
    return sequence(q, k, v) + 0 * q.max()


def one_query_each_if_the_counts_agree(q, k, v, cu_seqlens_q, cu_seqlens_k):
    bounds = np.arange(len(q) + 1) if len(q) == len(cu_seqlens_q) - 1 else cu_seqlens_q
    return packed()(q, k, v, bounds, cu_seqlens_k)


def offset_of_the_longest(q, k, v, cu_seqlens_q, cu_seqlens_k):
    offset = np.diff(cu_seqlens_k).max() - np.diff(cu_seqlens_q).max()
    return packed(functools.partial(sequence, offset=offset))(q, k, v, cu_seqlens_q, cu_seqlens_k)


# name: (function, cause, a part of the message)
PACKED = {
    "an empty sequence ends the loop": (
        packed(stops=lambda queries, keys: queries == 0),
        "sequences",
        "with empty sequences",
    ),
    "an empty sequence raises": (packed(needs_a_query), "raises", "with empty sequences"),
    "no keys give NaN": (packed(nan_without_keys), "empty-rows", "gives NaN, not zeros"),
    "top-left": (packed(functools.partial(sequence, offset=0)), "alignment", "top-left"),
    "the offset of the longest": (offset_of_the_longest, "sequences", "unequal sequences"),
    "equal totals are self-attention": (
        packed(key_bounds=lambda q, k: q if q[-1] == k[-1] else k),
        "batch-mixed",
        "L > S",
    ),
    "equal counts are decoding": (
        one_query_each_if_the_counts_agree,
        "batch-mixed",
        "as many queries as sequences",
    ),
}
PAGED = {
    "one lookup for two pages": (
        paged(gather=one_lookup_for_two_pages),
        "page-table",
        "Pages that lie in order are right",
    ),
    "the last page is read whole": (
        paged(gather=whole_last_page),
        "padding-nan",
        "NaN in the slots",
    ),
    "spare entries are followed": (paged(gather=whole_row), "spare-entries", "1073741824"),
    "spare slots are cleared": (paged(gather=clears_spare_slots), "writes-input", "k_pages"),
    "page 0 means none": (paged(gather=zero_is_no_page), "mask", "does not see key"),
    "page numbers have 16 bits": (paged(table=short_page_numbers), "index-overflow", "2**16"),
    "a page has one owner": (paged(table=one_owner_a_page), "shared-pages", "with shared pages"),
    "the table is kept": (planned_once(), "stale-state", "kept from an earlier call"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "fn"), [("packed", packed()), ("paged", paged())])
def test_right_code_passes_with_every_hostile_form(storage, fn):
    report = assert_conforms(fn, storage=storage, **SMALL)
    passed = {result.check for result in report.results if result.status == "pass"}
    assert passed >= {
        "unequal sequences",
        "empty sequences",
        "queries with no keys",
        "many sequences",
    }
    if storage == "paged":
        assert passed >= {"shared pages", "spare slots", "page size 1", "page size 256"}
    assert not report.unsupported and [w.cause for w in report.warnings] == ["hidden-nan"]


@pytest.mark.parametrize("name", PACKED | PAGED)
@pytest.mark.slow
def test_a_fault_is_named(name):
    fn, cause, evidence = (PACKED | PAGED)[name]
    (failure,) = small(fn, storage="packed" if name in PACKED else "paged").failures
    assert failure.cause == cause and evidence in failure.message, failure.message


def test_the_example_holds_the_arguments_of_the_call():
    fn = PAGED["one lookup for two pages"][0]
    (failure,) = small(fn, storage="paged", page_size=4, effort="quick").failures
    inputs = failure.example.inputs
    assert list(inputs) == ["q", "k_pages", "v_pages", "block_table", "kv_lengths", "cu_seqlens_q"]
    assert not np.allclose(fn(**inputs), paged()(**inputs))
    assert "block_table=[[" in str(failure.example)


def test_what_lies_behind_a_window_may_be_freed():
    declared = {"storage": "paged", "window": (9, 0), "effort": "quick"}
    assert small(paged(windowed, window=9), **declared).passed
    (failure,) = small(paged(windowed), **declared).failures
    assert failure.cause == "padding-nan" and "behind the window" in failure.message


def test_a_declared_page_size_is_the_only_one_and_a_decoding_kernel_gets_one_query_each():
    def decode(q, k_pages, v_pages, block_table, kv_lengths, cu_seqlens_q):
        assert k_pages.shape[1] == 8 and len(q) == len(kv_lengths)
        return paged()(q, k_pages, v_pages, block_table, kv_lengths, np.arange(len(q) + 1))

    report = small(decode, storage="paged", page_size=8, effort="quick")
    assert report.passed and not report.unsupported
    assert {"more than one query", "page sizes other than 8", "8-bit pages"} <= {
        *report.not_checked
    }
    assert "page_size" in small(decode, storage="paged").failures[0].message


def test_nan_that_crosses_between_sequences_warns():
    def crossing(q, k, v, *bounds):
        return packed()(q, k, v, *bounds) + 0 * v[-1, 0, 0]

    report = small(crossing, storage="packed", effort="quick")
    assert report.passed and "sequence-nan" in [warning.cause for warning in report.warnings]


@pytest.mark.slow
def test_the_gradients_of_packed_sequences_are_checked():
    need("torch")
    right = functools.partial(xattn.varlen_attention, causal=True, implementation="dense")

    def wrong(q, k, v, cu_seqlens_q, cu_seqlens_k):
        """The backward pass takes all sequences to be as long as the first."""
        if k.requires_grad:
            kept = int(cu_seqlens_k[1]) * (len(cu_seqlens_k) - 1)
            k = k.view_as(k)
            k.register_hook(lambda dk: dk * (dk.new_ones(len(dk)).cumsum(0) <= kept)[:, None, None])
        return right(q, k, v, cu_seqlens_q, cu_seqlens_k)

    declared = {"backend": "torch", "storage": "packed", "effort": "quick"}
    assert small(right, **declared, features=["sinks", "lse"], require="gradients").passed
    (failure,) = small(wrong, **declared).failures
    assert failure.cause == "gradient" and "sequences" in failure.form


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"storage": "ragged"}, "storage must be one of"),
        ({"page_size": 16}, "needs storage 'paged'"),
        ({"storage": "paged", "page_size": 0}, "at least 1"),
        ({"storage": "packed", "layout": "bshd"}, "leave out layout"),
        ({"storage": "paged", "features": ["mask"]}, "not with mask"),
        ({"effort": "most"}, "effort must be one of"),
    ],
)
def test_a_bad_declaration_is_an_error(declared, message):
    with pytest.raises(ValueError, match=message):
        small(packed(), **declared)
