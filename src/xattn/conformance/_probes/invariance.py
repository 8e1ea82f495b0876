"""Whether a row's bits depend on the batch, the chunking or the pages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xattn.conformance._probes.locate import first
from xattn.conformance._probes.weights import NORMAL
from xattn.conformance._runner.call import Failure, Inputs, Refusal
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import SHORT
from xattn.conformance._runner.tags import UNEQUAL

_TOPIC = "batch invariance"
_CROWDS = (5, 33)  # Batches for which a kernel may choose other tiles or splits


class Variant(NamedTuple):
    """Another call, whose last item has these rows of the first call's last item."""

    depends_on: str
    words: str
    case: Case
    inputs: Inputs
    rows: slice


def batch_invariance(case: Case, notes: Notes) -> None:
    """Compute the same rows in other company, and compare their bits."""
    shape, inputs = case.shape, case.normal("invariance")
    is_required = "batch-invariance" in case.spec.require
    out, causes = case(*inputs)[-1], list[str]()
    variants = [*_batches(case, inputs, is_required), *_chunks(case, inputs), *_pages(case, inputs)]
    for variant in variants:
        if variant.depends_on in causes:
            continue
        try:
            found, wanted = variant.case(*variant.inputs)[-1], out[:, variant.rows]
        except Refusal:
            continue  # The other probes report what is unsupported.
        gaps = np.abs(found - wanted)
        if not (rows := (gaps > 0).any(axis=-1)).any():
            continue
        causes.append(variant.depends_on)
        # A change beyond rounding is a fault, whatever is required.
        wide = (gaps > 8 * case.limit * (1 + np.abs(wanted))).any(axis=-1)
        if is_required or wide.any():
            at = first(wide if wide.any() else rows)
            message = (
                f"a row's {'values' if wide.any() else 'bits'} depend on {variant.depends_on}: "
                f"query {range(shape.queries)[variant.rows][at[1]]} changes by "
                f"{gaps[at].max():.2g} {variant.words}"
            )
            calls = case.call(inputs), variant.case.call(variant.inputs)
            raise Failure("batch-invariance", message, f"{NORMAL}; then {variant.words}", *calls)
    if is_required and shape.batch > 1 and case.spec.storage != "dense":
        _beside_other_lengths(case)
    if causes:
        notes.found(_TOPIC, f"bits depend on {' and '.join(causes)}", weight=np.inf)
    else:
        notes.found(_TOPIC, f"holds at {shape.keys} keys", weight=shape.keys)


def _batches(case: Case, inputs: Inputs, is_required: bool) -> Iterator[Variant]:
    shape = case.shape
    if "b" not in case.spec.layout:
        return
    sizes = [1] if shape.batch > 1 else [2]
    # A crowd must fit in memory, for the dense formula too.
    room = 3e7 // (shape.heads * shape.keys * max(shape.queries, shape.head_dim))
    sizes += [size for size in _CROWDS if is_required and size <= room]
    for size in sizes:
        items = np.arange(-size, 0) % shape.batch
        words = "when its item is alone" if size == 1 else f"in a batch of {size}"
        other = case.with_shape(replace(shape, batch=size))
        yield Variant("the batch", words, other, tuple(x[items] for x in inputs), slice(None))


def _chunks(case: Case, inputs: Inputs) -> Iterator[Variant]:
    """The last queries as a later step would have them, and the first as an earlier one would."""
    shape, spec, (q, k, v) = case.shape, case.spec, inputs
    few = spec.nearest_length(5 if shape.keys <= SHORT + 1 else shape.queries // 3)
    for count in (spec.nearest_length(1), few):
        other = case.with_shape(replace(shape, queries=count))
        stands_last = other.alignment == "bottom-right" or spec.band == (None, None)
        if 0 < count < shape.queries and stands_last:
            words = "as a single query" if count == 1 else f"in a last chunk of {count} queries"
            rows = slice(-count, None)
            yield Variant("the chunking", words, other, (q[:, :, rows], k, v), rows)
    if spec.band[1] == 0 and SHORT + 1 < shape.keys == shape.queries > few:
        other, rows = case.with_shape(replace(shape, queries=few, keys=few)), slice(few)
        words = f"when only the first {few} tokens are given"
        yield Variant("the chunking", words, other, tuple(x[:, :, rows] for x in inputs), rows)


def _pages(case: Case, inputs: Inputs) -> Iterator[Variant]:
    shape = case.shape
    if shape.paging is None:
        return
    other = case.with_shape(replace(shape, mirrored=True))
    yield Variant("the pages", "when its pages lie elsewhere", other, inputs, slice(None))
    for size in () if case.spec.page_size else (5, 256):
        other = case.with_shape(replace(shape, paging=replace(shape.paging, size=size)))
        yield Variant("the pages", f"with pages of {size}", other, inputs, slice(None))


def _beside_other_lengths(case: Case) -> None:
    """Each of several unequal sequences has the bits that it has alone."""
    shape = replace(case.shape, batch=5, sequences=(UNEQUAL,))
    crowd = case.with_shape(shape)
    inputs = q, k, v = crowd.normal("invariance")
    out = crowd(*inputs)
    for item, (queries, keys) in enumerate(np.transpose(crowd.lengths).tolist()):
        alone = case.with_shape(replace(case.shape, batch=1, queries=queries, keys=keys))
        own = q[[item], :, :queries], k[[item], :, :keys], v[[item], :, :keys]
        gaps = np.abs(alone(*own)[0] - out[item, :, :queries])
        if (rows := (gaps > 0).any(axis=-1)).any():
            message = (
                f"a row's bits depend on the other sequences: query {first(rows)[1]} of sequence "
                f"{item} changes by {gaps[first(rows)].max():.2g} when that sequence is alone"
            )
            recipe = f"{NORMAL}; then sequence {item} alone"
            raise Failure("batch-invariance", message, recipe, crowd.call(inputs), alone.call(own))
