"""The precision probe: softcaps, clamps and scores that are kept in 16 bits."""

import math
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import first
from xattn.conformance._probes.scale import comparing_rows, gap_inputs, product_for, typical_gap
from xattn.conformance._runner.case import EPS, Case
from xattn.conformance._runner.notes import Notes

FLOAT16_PRODUCT = 49152  # Code that keeps q . k in float16 must still be able to hold it.


def precision(case: Case, notes: Notes) -> None:
    """A small gap in scores survives a large common offset, unless a declared softcap ends it."""
    if not comparing_rows(case).any():
        return
    gap = product_for(case, min(1, case.spec.softcap or 1))
    top = FLOAT16_PRODUCT if case.dtype == "float16" else math.inf
    offsets = np.array([0, *(gap * 2.0**n for n in range(15) if gap * 2.0**n <= top)])
    gaps = np.array([typical_gap(case, gap, offset) for offset in offsets])
    # Overflow, and scores that do not count at all, are for other probes to name.
    usable = np.logical_and.accumulate(np.isfinite(gaps))
    if not usable[0] or not gaps[0] > 0.05:
        return
    offsets, gaps = offsets[usable], gaps[usable]
    lost = np.abs(gaps / gaps[0] - 1) > 0.25
    declared = case.spec.softcap
    cap = _fit_softcap(offsets, gap, gaps) if lost.any() else None
    if declared and case.is_16_bit and _levels_off_at(case, declared):
        cap = declared
    notes.found("softcap", roughly(cap) if cap else "none")
    in_16_bits = replace(notes.traits, scores_in_16_bits=case.is_16_bit)

    (at,) = first(lost) if lost.any() else (-1,)
    inputs = gap_inputs(case, gap, offsets[at])
    recipe = f"q . k = {offsets[at]:g} +- {gap / 2:g} for even and odd keys, which v marks"
    evidence = (
        f"a gap of {gaps[0]:.2g} between scores is {gaps[at]:.2g} "
        f"when both are near {offsets[at] / gap * gaps[0]:.0f}"
    )
    if (cap or declared) and not math.isclose(cap or 0, declared or 0, rel_tol=0.15):
        beyond = declared and declared > offsets[-1] / gap * gaps[0]
        if not cap and (beyond or (lost.any() and case.is_16_bit)):
            # The cap is out of reach, or rounding hides its shape: accuracy is left to judge it.
            notes.traits = in_16_bits
            return
        found = f"a softcap of about {roughly(cap)}" if cap else "no softcap"
        message = (
            f"there is {found}, expected {f'{declared:g}' if declared else 'none'}: {evidence}"
        )
        raise case.failure("softcap", message, recipe, inputs)
    if cap:
        notes.traits = in_16_bits  # Behind a softcap there is no telling.
    elif lost.any():
        # Rounding loses only small gaps. A clamp loses wide ones too.
        if abs(typical_gap(case, offsets[at] / 4, offsets[at] * 1.25)) < 0.1:
            raise case.failure("clamp", f"scores are clamped: {evidence}", recipe, inputs)
        message = f"scores are kept in 16 bits: {evidence}"
        if not case.is_16_bit:
            if case.target.framework.gpu:
                message += ". On a GPU, TF32 matrix products do this too"
            raise case.failure("16-bit-scores", message, recipe, inputs)
        notes.traits = in_16_bits
        notes.warn("precision", case.failure("16-bit-scores", message, recipe, inputs))


def _levels_off_at(case: Case, cap: float) -> bool:
    """Whether scores just under this cap and scores at it lie as far apart as they should.

    Rounding to 16 bits bends the small gaps that `_fit_softcap` reads, but not this wide one.
    """
    scale = case.scale
    low = float(case.round(cap * math.atanh(1 - min(3 / cap, 0.25)) / scale))
    wanted = cap * (math.tanh(3 * low * scale / cap) - math.tanh(low * scale / cap))
    found = typical_gap(case, 2 * low, 2 * low)
    return abs(found - wanted) <= min(2 * EPS[case.dtype] * cap, wanted / 3)


def roughly(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def _fit_softcap(offsets: np.ndarray, gap: float, gaps: np.ndarray) -> float | None:
    """The cap for which `cap * tanh(q . k / knee)` gives these gaps, if there is one."""
    knees = gap * np.geomspace(0.1, 2.0**15, 2048)[:, None]
    curves = np.tanh((offsets + gap / 2) / knees) - np.tanh((offsets - gap / 2) / knees)
    caps = (curves @ gaps) / np.sum(curves**2, axis=1)
    misfits = np.max(np.abs(caps[:, None] * curves - gaps), axis=1)
    best = np.argmin(misfits)
    return float(caps[best]) if misfits[best] < 0.1 * gaps[0] else None
