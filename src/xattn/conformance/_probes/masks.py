"""The mask probe: with q = k = 0, a weight is zero exactly where a key is hidden."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import first
from xattn.conformance._probes.mask_names import WINDOW_FOUND, Recovered, draw, name_mask
from xattn.conformance._probes.weights import (
    IDENTITY,
    as_values,
    is_short,
    power_of_two,
    with_products,
)
from xattn.conformance._runner.call import Failure, Refusal
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import LONG, Mask
from xattn.conformance._runner.spec import ALIGNMENTS

_MOST_CALLS = 24
_TOP_LEFT = {
    "top-left-query": "a single query is aligned top-left, at key 0: "
    "decoding with a cache is wrong",
    "top-left-chunks": "a single query stands at the last key, but a chunk of queries at the "
    "first: a chunk after a prefill is wrong",
}


def mask(case: Case, notes: Notes) -> None:
    """Each query of each head gives weight to the keys that it should see, and to no other."""
    shape, found = case.shape, _find_fault(case)
    if found is None:
        _note_window(case, notes)
        return
    seen = found.seen
    if shape.queries == shape.keys and (seen.all() or not seen.any()):
        # A short input fits inside one block, where faults of tiling look like faults of masking.
        for length in (299, LONG):
            longer = case.with_shape(case.spec.shape(1, 1, length, shape.head_dim))
            try:
                other = _find_fault(longer) if longer.shape.keys > shape.keys else None
            except Refusal:
                break
            if other and name_mask(longer, notes, other)[0] in ("block-causal", "dropped-tile"):
                raise _failure(longer, notes, other)
    raise _failure(case, notes, found)


def alignment(case: Case, notes: Notes) -> None:
    """With `L != S`, find the end at which the queries stand. The mask probe holds them to it."""
    shape, spec, traits = case.shape, case.spec, case.traits
    single, chunks = shape.queries == 1, traits.chunk_alignment
    is_known = traits.single_alignment if single else chunks
    if spec.band == (None, None) or is_known or shape.queries == shape.keys:
        return
    cases = {name: case.declaring(replace(spec, alignment=name)) for name in ALIGNMENTS}
    fitting = [name for name, aligned in cases.items() if _find_fault(aligned) is None]
    if len(fitting) != 1:
        return
    (found,) = fitting
    if single:
        notes.found("causal alignment of a lone query", found)
        notes.traits = replace(traits, single_alignment=found)
    else:
        notes.found("causal alignment", found)
        notes.traits = replace(traits, chunk_alignment=found)
    expected = spec.alignment or (chunks if chunks == "bottom-right" else None)
    if expected not in (None, found) and (fault := _find_fault(case)):
        if "alignment" not in spec.allow:
            notes.traits = traits  # The search for the least form must meet the fault again.
        why = "" if spec.alignment else ", as chunks are"
        message = f"queries are aligned {found}, expected {expected}{why}: {fault.evidence()}"
        raise replace(_failure(case, notes, fault), cause="alignment", message=message)
    if single and "top-left" in (found, chunks):
        cause = "top-left-query" if found == "top-left" else "top-left-chunks"
        inputs = case.flat_inputs()
        notes.warn("alignment", case.failure(cause, _TOP_LEFT[cause], IDENTITY, inputs))


def _note_window(case: Case, notes: Notes) -> None:
    shape, (left, right) = case.shape, case.spec.band
    if case.offset + shape.queries < shape.keys:
        return  # Top-left queries do not look far back.
    if any(side is not None and side < shape.keys - 1 for side in (left, right or None)):
        notes.found("window", str((left, right)), WINDOW_FOUND)
    else:
        notes.found("window", f"none up to length {shape.keys}", shape.keys)


def _find_fault(case: Case) -> Recovered | None:
    """Recover enough of the mask to hold a mistake, if there is one."""
    shape, expected = case.shape, case.mask
    q, k = case.zeros()
    parts: dict[int, np.ndarray] = {}
    starts = range(0, shape.keys, shape.value_dim)
    for start in starts if is_short(shape) else _suspects(case, expected):
        parts[start] = case.weights_from(q, k, start)
        if _recovered(case, {start: parts[start]}).wrong.any():
            break
    else:
        return None
    # Both ends of the mask tell how wide a band is, and a short mask is worth having whole.
    for start in starts if is_short(shape) else (0, starts[-1]):
        if start not in parts:
            parts[start] = case.weights_from(q, k, start)
    return _recovered(case, parts)


def _recovered(case: Case, parts: dict[int, np.ndarray]) -> Recovered:
    """Join runs of columns of the weights, each given by its first key."""
    keys = np.concatenate([start + np.arange(parts[start].shape[-1]) for start in sorted(parts)])
    weights = np.concatenate([parts[start] for start in sorted(parts)], axis=-1)
    expected = np.broadcast_to(case.mask.at(keys), weights.shape)
    return Recovered(keys, weights, expected, case.sees())


def _suspects(case: Case, expected: Mask) -> Iterator[int]:
    """For a long mask, the starts of the columns worth recovering: none if two checksums agree.

    Under the first code a column of any run of keys sums to -1, 0 or 1, so one wrong key stands
    out even in 16 bits. The second is random: it catches whole blocks, and points to the key.
    """
    shape = case.shape
    key = np.arange(shape.keys)
    alternating = (
        np.eye(shape.value_dim)[key % shape.value_dim] * (-1.0) ** (key // shape.value_dim)[:, None]
    )
    signs = case.rng("checksum").choice([-1.0, 1.0], size=alternating.shape)
    (q, k), count = case.zeros(), expected.count[:, None]
    odd = np.zeros(shape.q[:3], dtype=bool)
    for code, size in ((alternating, 1), (signs, np.sqrt(count))):
        residue = case(q, k, as_values(code, shape)) * count - expected.total(code)
        odd |= ~(np.abs(residue) <= 0.25 + 2 * case.limit * size).all(axis=-1)
    if not (odd := odd & expected.live).any():
        return
    row = first(odd.any(axis=(0, 1)))[0]
    clue = np.nan_to_num(residue[(*first(odd[:, :, row]), row)])
    edges = np.clip([expected.first[row], expected.stop[row] - 1, expected.stop[row]], 0, key[-1])
    likely = np.concatenate([edges, key[-1:], np.argsort(-np.abs(signs @ clue))])
    yield from list(dict.fromkeys((likely - likely % shape.value_dim).tolist()))[:_MOST_CALLS]


def _failure(case: Case, notes: Notes, found: Recovered) -> Failure:
    cause, summary = name_mask(case, notes, found)
    key = int(found.keys[found.focus[-1]])
    start = key - key % case.shape.value_dim
    if cause in ("no-mask", "mask") and (better := _with_equal_scores(case, start)):
        cause, summary = better
    message = f"{summary}: {found.evidence()}"
    return case.failure(cause, message, IDENTITY, case.flat_inputs(key), picture=draw(found))


def _with_equal_scores(case: Case, start: int) -> tuple[str, str] | None:
    """Name the faults that scores of zero disguise."""
    product = power_of_two(1 / case.scale)
    weights = case.weights_from(*with_products(case, product), start)
    found = _recovered(case, {start: weights})
    if not found.wrong.any():
        return "zero-scores-masked", "the mask goes wrong where a score is exactly 0"
    if (ratio := found.hidden_ratio()) and 0.1 < ratio < 0.8:
        return "mask-multiplied", "the scores are multiplied by a 0/1 mask, so hidden keys score 0"
    return None
