"""The mask probe: with q = k = 0, a weight is zero exactly where a key is hidden."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import first
from xattn.conformance._probes.mask_names import Recovered, draw, name_mask
from xattn.conformance._probes.weights import (
    as_values,
    is_short,
    power_of_two,
    recover_from,
    with_products,
)
from xattn.conformance._runner.spec import ALIGNMENTS, Mask, Shape
from xattn.conformance._runner.subject import (
    CHUNK_ALIGNMENT,
    SINGLE_ALIGNMENT,
    CallError,
    Failure,
    OutputError,
    Subject,
)

_RECIPE = "q = k = 0, and columns of the identity as v, so that the output is the weights"
_MOST_CALLS = 24
_TOP_LEFT = {
    "top-left-query": "a single query is aligned top-left, at key 0: "
    "decoding with a cache is wrong",
    "top-left-chunks": "a single query stands at the last key, but a chunk of queries at the "
    "first: a chunk after a prefill is wrong",
}


def mask(subject: Subject, shape: Shape) -> None:
    """Each query of each head gives weight to the keys that it should see, and to no other."""
    found = _find_fault(subject, shape)
    if found is None:
        _note_window(subject, shape)
        return
    seen = found.seen
    if shape.queries == shape.keys and (seen.all() or not seen.any()):
        # A short input fits inside one block, where faults of tiling look like faults of masking.
        for length in (299, 1091):
            longer = subject.spec.shape(1, 1, length, shape.head_dim)
            try:
                other = _find_fault(subject, longer) if longer.keys > shape.keys else None
            except (CallError, OutputError):
                break
            if other and name_mask(subject, longer, other)[0] in ("block-causal", "dropped-tile"):
                raise _failure(subject, longer, other)
    raise _failure(subject, shape, found)


def alignment(subject: Subject, shape: Shape) -> None:
    """With `L != S`, find the end at which the queries stand. The mask probe holds them to it."""
    single = shape.queries == 1
    topic = SINGLE_ALIGNMENT if single else CHUNK_ALIGNMENT
    if (
        subject.spec.band == (None, None)
        or topic in subject.conventions
        or shape.queries == shape.keys
    ):
        return
    fitting = [
        name
        for name in ALIGNMENTS
        if _find_fault(replace(subject, spec=replace(subject.spec, alignment=name)), shape) is None
    ]
    if len(fitting) != 1:
        return
    found, chunks = fitting[0], subject.conventions.get(CHUNK_ALIGNMENT)
    expected = subject.spec.alignment or (chunks if chunks == "bottom-right" else None)
    if expected not in (None, found):
        fault = _find_fault(subject, shape)
        assert fault
        why = "" if subject.spec.alignment else ", as chunks are"
        message = f"queries are aligned {found}, expected {expected}{why}: {fault.evidence()}"
        failure = replace(_failure(subject, shape, fault), cause="alignment", message=message)
        if "alignment" in subject.spec.allow:
            subject.conventions[topic] = found
        raise failure
    subject.conventions[topic] = found
    if single and "top-left" in (found, chunks):
        recover_from(subject, shape, np.zeros(shape.q), np.zeros(shape.k), 0)
        cause = "top-left-query" if found == "top-left" else "top-left-chunks"
        subject.warn("alignment", subject.failure(cause, _TOP_LEFT[cause], _RECIPE))


def _note_window(subject: Subject, shape: Shape) -> None:
    if subject.offset(shape) + shape.queries < shape.keys:
        return  # Top-left queries do not look far back.
    left, right = subject.spec.band
    in_reach = any(side is not None and side < shape.keys - 1 for side in (left, right or None))
    subject.longest = max(subject.longest, shape.keys)
    if in_reach:
        subject.conventions["window"] = str((left, right))
    elif shape.keys == subject.longest:
        subject.conventions["window"] = f"none up to length {shape.keys}"


def _find_fault(subject: Subject, shape: Shape) -> Recovered | None:
    """Recover enough of the mask to hold a mistake, if there is one."""
    expected = subject.mask(shape)
    q, k = np.zeros(shape.q), np.zeros(shape.k)
    parts: dict[int, np.ndarray] = {}
    starts = range(0, shape.keys, shape.value_dim)
    culprit = None
    for start in starts if is_short(shape) else _suspects(subject, shape, expected):
        parts[start] = recover_from(subject, shape, q, k, start)
        part = _recovered(subject, shape, {start: parts[start]})
        if part.wrong.any():
            culprit = start
            break
    if culprit is None:
        return None
    # Both ends of the mask tell how wide a band is, and a short mask is worth having whole.
    for start in starts if is_short(shape) else (0, starts[-1]):
        if start not in parts:
            parts[start] = recover_from(subject, shape, q, k, start)
    return _recovered(subject, shape, parts)


def _recovered(subject: Subject, shape: Shape, parts: dict[int, np.ndarray]) -> Recovered:
    """Join runs of columns of the weights, each given by its first key."""
    keys = np.concatenate([start + np.arange(parts[start].shape[-1]) for start in sorted(parts)])
    weights = np.concatenate([parts[start] for start in sorted(parts)], axis=-1)
    expected = np.broadcast_to(subject.mask(shape).at(keys), weights.shape)
    return Recovered(keys, weights, expected, subject.sees(shape))


def _suspects(subject: Subject, shape: Shape, expected: Mask) -> Iterator[int]:
    """For a long mask, the starts of the columns worth recovering: none if two checksums agree.

    Under the first code a column of any run of keys sums to -1, 0 or 1, so one wrong key stands
    out even in 16 bits. The second is random: it catches whole blocks, and points to the key.
    """
    key = np.arange(shape.keys)
    alternating = (
        np.eye(shape.value_dim)[key % shape.value_dim] * (-1.0) ** (key // shape.value_dim)[:, None]
    )
    signs = subject.rng("checksum").choice([-1.0, 1.0], size=alternating.shape)
    q, k, count = np.zeros(shape.q), np.zeros(shape.k), expected.count[:, None]
    odd = np.zeros(shape.q[:3], dtype=bool)
    for code, size in ((alternating, 1), (signs, np.sqrt(count))):
        residue = subject(q, k, as_values(code, shape)) * count - expected.total(code)
        odd |= ~(np.abs(residue) <= 0.25 + 2 * subject.limit(shape) * size).all(axis=-1)
    if not (odd := odd & expected.live).any():
        return
    row = first(odd.any(axis=(0, 1)))[0]
    clue = np.nan_to_num(residue[(*first(odd[:, :, row]), row)])
    edges = np.clip([expected.first[row], expected.stop[row] - 1, expected.stop[row]], 0, key[-1])
    likely = np.concatenate([edges, key[-1:], np.argsort(-np.abs(signs @ clue))])
    yield from list(dict.fromkeys((likely - likely % shape.value_dim).tolist()))[:_MOST_CALLS]


def _failure(subject: Subject, shape: Shape, found: Recovered) -> Failure:
    cause, summary = name_mask(subject, shape, found)
    key = int(found.keys[found.focus[-1]])
    start = key - key % shape.value_dim
    if cause in ("no-mask", "mask") and (better := _with_equal_scores(subject, shape, start)):
        cause, summary = better
    recover_from(subject, shape, np.zeros(shape.q), np.zeros(shape.k), start)
    return subject.failure(cause, f"{summary}: {found.evidence()}", _RECIPE, picture=draw(found))


def _with_equal_scores(subject: Subject, shape: Shape, start: int) -> tuple[str, str] | None:
    """Name the faults that scores of zero disguise."""
    product = power_of_two(1 / subject.spec.scale_for(shape.head_dim))
    weights = recover_from(subject, shape, *with_products(subject, shape, product), start)
    found = _recovered(subject, shape, {start: weights})
    if not found.wrong.any():
        return "zero-scores-masked", "the mask goes wrong where a score is exactly 0"
    if (ratio := found.hidden_ratio()) and 0.1 < ratio < 0.8:
        return "mask-multiplied", "the scores are multiplied by a 0/1 mask, so hidden keys score 0"
    return None
