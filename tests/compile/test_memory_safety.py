"""The compiled kernel touches no byte outside its arrays. See `guarded.py`."""

import sys

import pytest
from compile import guarded
from compile.jobs import in_new_process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's mmap and mprotect"),
]
EVERY = ("mask", "bias", "segment_ids", "alibi", "sinks", "softcap", "dropout")


@pytest.mark.parametrize(
    ("precision", "arrays"),
    [
        ("float32", ()),
        ("float32", EVERY),
        ("float64", ("bias", "segment_ids")),
        ("float16", ("mask",)),
        ("bfloat16", ()),
    ],
    ids=["plain", "every-option", "float64", "float16", "bfloat16"],
)
def test_random_calls_between_guard_pages(precision, arrays):
    in_new_process(guarded.random_calls, precision, arrays, 150, False)


@pytest.mark.parametrize("arrays", [(), EVERY], ids=["plain", "every-option"])
def test_hostile_lengths_offsets_and_segment_bounds(arrays):
    in_new_process(guarded.random_calls, "float32", arrays, 200, True)


@pytest.mark.parametrize(
    ("precision", "stored", "hostile"),
    [("float32", None, False), ("bfloat16", "int8", False), ("bfloat16", "int8", True)],
)
def test_paged_steps_between_guard_pages(precision, stored, hostile):
    in_new_process(guarded.paged_steps, precision, stored, 60, hostile)


def test_the_guard_pages_catch_an_overrun():
    with pytest.raises(AssertionError, match="Segmentation fault"):
        in_new_process(guarded.read_past_the_end)


def test_scratch_memory_does_not_grow_with_length():
    short, long = map(int, in_new_process(guarded.scratch_sizes).split())
    assert short == long < 2**20


def test_keys_outside_each_items_window_are_never_read():
    in_new_process(guarded.hidden_keys_are_unreadable)


def test_strides_beyond_32_bits():
    in_new_process(guarded.far_apart)
