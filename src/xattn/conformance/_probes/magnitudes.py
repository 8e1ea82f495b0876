"""Probes with large scores: softcaps, clamps, 16-bit scores, overflow and finite mask fills."""

from __future__ import annotations

import math

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.scale import comparing_rows, product_for, typical_gap
from xattn.conformance._probes.weights import as_values, power_of_two, with_products
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import EPS, Failure, Subject

_LADDER = tuple(2.0**n for n in (4, 7, 10, 14, 17, 20, 27, 34, 42, 50))
_SHORT_LADDER = (2.0**7, 2.0**17)  # For long calls: past where exp overflows, and past most fills.
# No model has scores near a fill of -1e6 or below. At -1e4, some do.
_HARMLESS_FILL = 9e5
_FLOAT16_PRODUCT = 49152  # Code that keeps q . k in float16 must still be able to hold it.


def precision(subject: Subject, shape: Shape) -> None:
    """A small gap in scores survives a large common offset, unless a declared softcap ends it."""
    if not comparing_rows(subject, shape).any():
        return
    gap = product_for(subject, shape, min(1, subject.spec.softcap or 1))
    top = _FLOAT16_PRODUCT if subject.dtype == "float16" else math.inf
    offsets = np.array([0, *(gap * 2.0**n for n in range(15) if gap * 2.0**n <= top)])
    gaps = np.array([typical_gap(subject, shape, gap, offset) for offset in offsets])
    # Overflow, and scores that do not count at all, are for other probes to name.
    usable = np.logical_and.accumulate(np.isfinite(gaps))
    if not usable[0] or not gaps[0] > 0.05:
        return
    offsets, gaps = offsets[usable], gaps[usable]
    lost = np.abs(gaps / gaps[0] - 1) > 0.25
    declared = subject.spec.softcap
    cap = _fit_softcap(offsets, gap, gaps) if lost.any() else None
    if declared and subject.is_16_bit and _levels_off_at(subject, shape, declared):
        cap = declared
    subject.conventions["softcap"] = _roughly(cap) if cap else "none"

    (at,) = first(lost) if lost.any() else (-1,)
    typical_gap(subject, shape, gap, offsets[at])
    recipe = f"q . k = {offsets[at]:g} +- {gap / 2:g} for even and odd keys, which v marks"
    evidence = (
        f"a gap of {gaps[0]:.2g} between scores is {gaps[at]:.2g} "
        f"when both are near {offsets[at] / gap * gaps[0]:.0f}"
    )
    if (cap or declared) and not math.isclose(cap or 0, declared or 0, rel_tol=0.15):
        beyond = declared and declared > offsets[-1] / gap * gaps[0]
        if not cap and (beyond or (lost.any() and subject.is_16_bit)):
            # The cap is out of reach, or rounding hides its shape: accuracy is left to judge it.
            subject.scores_in_16_bits = subject.is_16_bit
            return
        found = f"a softcap of about {subject.conventions['softcap']}" if cap else "no softcap"
        message = (
            f"there is {found}, expected {f'{declared:g}' if declared else 'none'}: {evidence}"
        )
        raise subject.failure("softcap", message, recipe)
    if cap:
        subject.scores_in_16_bits = subject.is_16_bit  # Behind a softcap there is no telling.
    elif lost.any():
        failure = subject.failure(
            "16-bit-scores", f"scores are kept in 16 bits: {evidence}", recipe
        )
        # Rounding loses only small gaps. A clamp loses wide ones too.
        if abs(typical_gap(subject, shape, offsets[at] / 4, offsets[at] * 1.25)) < 0.1:
            failure.cause, failure.message = "clamp", f"scores are clamped: {evidence}"
            raise failure
        if not subject.is_16_bit:
            failure.message += (
                ". On a GPU, TF32 matrix products do this too" * subject.framework.gpu
            )
            raise failure
        subject.scores_in_16_bits = True
        subject.warn("precision", failure)


def _levels_off_at(subject: Subject, shape: Shape, cap: float) -> bool:
    """Whether scores just under this cap and scores at it lie as far apart as they should.

    Rounding to 16 bits bends the small gaps that `_fit_softcap` reads, but not this wide one.
    """
    scale = subject.spec.scale_for(shape.head_dim)
    low = float(subject.round(cap * math.atanh(1 - min(3 / cap, 0.25)) / scale))
    wanted = cap * (math.tanh(3 * low * scale / cap) - math.tanh(low * scale / cap))
    found = typical_gap(subject, shape, 2 * low, 2 * low)
    return abs(found - wanted) <= min(2 * EPS[subject.dtype] * cap, wanted / 3)


def _roughly(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def _fit_softcap(offsets: np.ndarray, gap: float, gaps: np.ndarray) -> float | None:
    """The cap for which `cap * tanh(q . k / knee)` gives these gaps, if there is one."""
    knees = gap * np.geomspace(0.1, 2.0**15, 2048)[:, None]
    curves = np.tanh((offsets + gap / 2) / knees) - np.tanh((offsets - gap / 2) / knees)
    caps = (curves @ gaps) / np.sum(curves**2, axis=1)
    misfits = np.max(np.abs(caps[:, None] * curves - gaps), axis=1)
    best = np.argmin(misfits)
    return float(caps[best]) if misfits[best] < 0.1 * gaps[0] else None


def magnitude(subject: Subject, shape: Shape) -> None:
    """On a ladder of scores of both signs, weights stay right and hidden keys stay hidden."""
    scale = subject.spec.scale_for(shape.head_dim)
    top = _FLOAT16_PRODUCT * min(1, 0.25 / scale) if subject.dtype == "float16" else math.inf
    ladder = _LADDER if shape.keys <= 64 else _SHORT_LADDER
    for product in sorted({min(power_of_two(score / scale), top) for score in ladder}):
        if _hidden_share(subject, shape, product).any():
            failure, fill = _name_fill(subject, shape, product)
            if fill > -_HARMLESS_FILL:
                raise failure
            subject.warn("magnitude", failure)
            return
        for sign in (1, -1):
            (_finite if shape.features else _equal_scores)(subject, shape, sign * product)
        if 100 < product * scale < 2e6 and not subject.spec.softcap and not shape.features:
            for sign in (1, -1):
                _wide_gap(subject, shape, sign * product)


def _finite(subject: Subject, shape: Shape, product: float) -> None:
    """Large scores overflow nothing beside features, nor do large biases, slopes and sinks."""
    options, score = subject.options, product * subject.spec.scale_for(shape.head_dim)
    assert options
    if abs(score) > 2048:
        return
    subject.options = options.scaled(64 if abs(score) < 32 else 1)
    finite = np.isfinite(_shares(subject, shape, product)).all(axis=-1)
    if (broken := ~(finite & np.isfinite(0 if subject.lse is None else subject.lse))).any():
        at = first(broken)
        message = (
            f"the row maximum is not subtracted from everything: with all scores equal to "
            f"{score:.4g}, {'lse' if finite[at] else 'the output'} of query {at[2]} is not finite"
        )
        raise subject.failure("no-max-subtraction", message, f"every q . k = {product:g}")
    subject.options = options


def _later_keys(shape: Shape) -> np.ndarray:
    return np.arange(shape.keys) >= shape.keys // 2


def _shares(subject: Subject, shape: Shape, products: np.ndarray | float) -> np.ndarray:
    """Each row's total weight and its weight on the later half of the keys: `(B, H, L, 2)`."""
    marks = np.stack([np.ones(shape.keys), _later_keys(shape)], axis=-1)
    return subject(*with_products(subject, shape, products), as_values(marks, shape))[..., :2]


def _equal_scores(subject: Subject, shape: Shape, product: float) -> None:
    mask, score = subject.mask(shape), product * subject.spec.scale_for(shape.head_dim)
    # Correct code may round a score twice in two ways, as in exp(s - logsumexp(s)).
    rounding = abs(score) * EPS[subject.dtype if subject.scores_in_16_bits else "float32"]
    if rounding > 4:
        return
    later = mask.total(_later_keys(shape) * 1.0) / mask.count
    found = _shares(subject, shape, product)
    broken = ~(np.isfinite(found).all(axis=-1) & (found[..., 0] > 0)) & mask.live
    errors = np.abs(found - np.stack([np.ones_like(later), later], axis=-1)).max(axis=-1)
    uneven = (errors > subject.limit(shape) + 4 * rounding) & mask.live & (rounding < 0.1)
    recipe = f"every q . k = {product:g}; v marks all keys and the later half"
    if broken.any():
        at = first(broken)
        fault = "overflows" if score > 0 else "underflows"
        message = (
            f"the row maximum is not subtracted, so exp {fault}: with all scores equal to "
            f"{score:.4g}, the weights of query {at[2]} sum to {found[at][0]:g}"
        )
        raise subject.failure(
            "no-max-subtraction", message + only_at(broken, *ROW_AXES[:2]), recipe
        )
    if uneven.any():
        at = first(uneven)
        message = (
            f"weights change with a common offset: with all scores equal to {score:.4g}, query "
            f"{at[2]} gives {found[at][0]:.4g} to all keys and {found[at][1]:.4g} to the later "
            f"half, expected 1 and {later[at[2]]:.4g}{only_at(uneven, *ROW_AXES)}"
        )
        raise subject.failure("offset", message, recipe)


def _hidden_share(subject: Subject, shape: Shape, product: float) -> np.ndarray:
    """The weight that rows which see only scores of `-product` give to hidden scores of 0."""
    hidden = subject.keys_to_hide(shape)
    rows = subject.sees(shape) & ~subject.sees(shape, hidden)
    if not rows.any():
        return np.zeros(shape.q[:3])
    v = np.zeros(shape.v)
    v[..., 0] = hidden
    share = subject(*with_products(subject, shape, np.where(hidden, 0, -product)), v)[..., 0]
    return np.where(rows & np.isfinite(share), share, 0)


def _name_fill(subject: Subject, shape: Shape, product: float) -> tuple[Failure, float]:
    """Hidden keys get weight beside this product: find the fill, as the score where that starts."""
    low, high = product / 2**12, product
    for _ in range(11):
        middle = math.sqrt(low * high)
        leaks = _hidden_share(subject, shape, middle).max() > 0.25
        low, high = (low, middle) if leaks else (middle, high)
    share, scale = _hidden_share(subject, shape, product), subject.spec.scale_for(shape.head_dim)
    at = first(share != 0)
    size = f" of about {_roughly(-high * scale)}" if share.max() > 0.25 else ""
    failure = subject.failure(
        "finite-fill",
        f"the mask uses a finite fill{size} instead of minus infinity: when its own keys score "
        f"{-product * scale:.4g}, query {at[2]} gives hidden keys weight {share[at]:.3g}"
        + only_at(share != 0, *ROW_AXES[:2]),
        f"q . k = 0 for the hidden keys, which v marks, and {-product:g} for the rest",
    )
    return failure, -high * scale


def _wide_gap(subject: Subject, shape: Shape, product: float) -> None:
    """The later keys score far less than the others, so rows that see both give them nothing."""
    mask, later = subject.mask(shape), _later_keys(shape)
    low, high = sorted((product, product / 2))
    share = _shares(subject, shape, np.where(later, low, high))[..., 1]
    if (wrong := (share > 1e-3) & (mask.total(~later * 1.0) > 0)).any():
        at, scale = first(wrong), subject.spec.scale_for(shape.head_dim)
        raise subject.failure(
            "clamp",
            f"scores are clamped: query {at[2]} gives weight {share[at]:.3g} to keys that score "
            f"{low * scale:.4g}, beside keys that score {high * scale:.4g}",
            f"q . k = {high:g} for the first half of the keys and {low:g} for the rest",
        )
