"""Probes with large scores: overflow, clamps, and finite mask fills."""

import math
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.precision import FLOAT16_PRODUCT, roughly
from xattn.conformance._probes.weights import as_values, power_of_two, with_products
from xattn.conformance._runner.call import Failure, Inputs
from xattn.conformance._runner.case import EPS, Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import Shape

_LADDER = tuple(2.0**n for n in (4, 7, 10, 14, 17, 20, 27, 34, 42, 50))
_SHORT_LADDER = (2.0**7, 2.0**17)  # For long calls: past where exp overflows, and past most fills.
# No model has scores near a fill of -1e6 or below. At -1e4, some do.
_HARMLESS_FILL = 9e5


def magnitude(case: Case, notes: Notes) -> None:
    """On a ladder of scores of both signs, weights stay right and hidden keys stay hidden."""
    shape, scale = case.shape, case.scale
    top = FLOAT16_PRODUCT * min(1, 0.25 / scale) if case.dtype == "float16" else math.inf
    ladder = _LADDER if shape.keys <= 64 else _SHORT_LADDER
    for product in sorted({min(power_of_two(score / scale), top) for score in ladder}):
        if _hidden_share(case, product).any():
            failure, fill = _name_fill(case, product)
            if fill > -_HARMLESS_FILL:
                raise failure
            notes.warn("magnitude", failure)
            notes.traits = replace(notes.traits, finite_fill=True)
            return
        for sign in (1, -1):
            if shape.is_plain:
                _equal_scores(case, sign * product)
            else:
                _require_finite(case, sign * product)
        if 100 < product * scale < 2e6 and not case.spec.softcap and shape.is_plain:
            for sign in (1, -1):
                _wide_gap(case, sign * product)
    if case.dtype != "float16" and not shape.features:
        _extreme_scores(case, notes)


def _require_finite(case: Case, product: float) -> None:
    """Large scores overflow nothing beside features, nor do large biases, slopes and sinks."""
    options, score = case.options, product * case.scale
    assert options
    if abs(score) > 2048:
        return
    case = case.with_options(options.scaled(64 if abs(score) < 32 else 1))
    inputs = _marked(case, product)
    found = case.outputs(inputs)
    fine = np.asarray(np.isfinite(found["out"]).all(axis=-1))
    if not case.shape.features:
        fine &= found["out"][..., 0] > 0
    if (broken := ~(fine & np.isfinite(found.get("lse", 0))) & case.sees()).any():
        at = first(broken)
        what, value = ("lse", found["lse"][at]) if fine[at] else ("the output", found["out"][at][0])
        message = (
            f"the row maximum is not subtracted from everything: with all scores equal to "
            f"{score:.4g}, {what} of query {at[2]} is {value:g}"
        )
        raise case.failure("no-max-subtraction", message, f"every q . k = {product:g}", inputs)


def _extreme_scores(case: Case, notes: Notes) -> None:
    """Past where rounding leaves scores their digits, equal ones must still give finite weights."""

    def breaks(score: float) -> bool:
        total = case(*_marked(case, score / case.scale))[..., 0]
        return bool((~(np.isfinite(total) & (total > 0)) & case.sees()).any())

    # A running maximum that starts at a finite number fails only on the negative side.
    for sign in (-1, 1) if case.shape.keys <= 64 else (-1,):
        if breaks(sign * _LADDER[-1]):
            score = sign * next((size for size in _LADDER if breaks(sign * size)), _LADDER[-1])
            why = "the running maximum starts above them" if sign < 0 else "exp overflows"
            message = f"with all scores equal to {score:.2g}, a row is NaN or zero, as when {why}"
            product = score / case.scale
            recipe, inputs = f"every q . k = {product:g}", _marked(case, product)
            notes.warn("magnitude", case.failure("extreme-scores", message, recipe, inputs))
            return


def _later_keys(shape: Shape) -> np.ndarray:
    return np.arange(shape.keys) >= shape.keys // 2


def _marked(case: Case, products: np.ndarray | float) -> Inputs:
    """Inputs that give each row's total weight, and its weight on the later half of the keys."""
    marks = np.stack([np.ones(case.shape.keys), _later_keys(case.shape)], axis=-1)
    return *with_products(case, products), as_values(marks, case.shape)


def _equal_scores(case: Case, product: float) -> None:
    shape, mask, score = case.shape, case.mask, product * case.scale
    # Correct code may round a score twice in two ways, as in exp(s - logsumexp(s)).
    rounding = abs(score) * EPS[case.dtype if case.traits.scores_in_16_bits else "float32"]
    if rounding > 4:
        return
    later = mask.total(_later_keys(shape) * 1.0) / mask.count
    inputs = _marked(case, product)
    found = case(*inputs)[..., :2]
    broken = ~(np.isfinite(found).all(axis=-1) & (found[..., 0] > 0)) & mask.live
    errors = np.abs(found - np.stack([np.ones_like(later), later], axis=-1)).max(axis=-1)
    uneven = (errors > case.limit + 4 * rounding) & mask.live & (rounding < 0.1)
    recipe = f"every q . k = {product:g}; v marks all keys and the later half"
    if broken.any():
        at = first(broken)
        fault = "overflows" if score > 0 else "underflows"
        message = (
            f"the row maximum is not subtracted, so exp {fault}: with all scores equal to "
            f"{score:.4g}, the weights of query {at[2]} sum to {found[at][0]:g}"
        )
        raise case.failure(
            "no-max-subtraction", message + only_at(broken, *ROW_AXES[:2]), recipe, inputs
        )
    if uneven.any():
        at = first(uneven)
        message = (
            f"weights change with a common offset: with all scores equal to {score:.4g}, query "
            f"{at[2]} gives {found[at][0]:.4g} to all keys and {found[at][1]:.4g} to the later "
            f"half, expected 1 and {later[at[2]]:.4g}{only_at(uneven, *ROW_AXES)}"
        )
        raise case.failure("offset", message, recipe, inputs)


def _hidden_share(case: Case, product: float) -> np.ndarray:
    """The weight that rows which see only scores of `-product` give to hidden scores of 0."""
    hidden = case.keys_to_hide()
    rows = case.sees() & ~case.sees(hidden)
    if not rows.any():
        return np.zeros(case.shape.q[:3])
    share = case(*_hidden_marked(case, product))[..., 0]
    return np.where(rows & np.isfinite(share), share, 0)


def _hidden_marked(case: Case, product: float) -> Inputs:
    hidden, v = case.keys_to_hide(), np.zeros(case.shape.v)
    v[..., 0] = hidden
    return *with_products(case, np.where(hidden, 0, -product)), v


def _name_fill(case: Case, product: float) -> tuple[Failure, float]:
    """Hidden keys get weight beside this product: find the fill, as the score where that starts."""
    low, high = product / 2**12, product
    for _ in range(11):
        middle = math.sqrt(low * high)
        leaks = _hidden_share(case, middle).max() > 0.25
        low, high = (low, middle) if leaks else (middle, high)
    share, scale = _hidden_share(case, product), case.scale
    at = first(share != 0)
    size = f" of about {roughly(-high * scale)}" if share.max() > 0.25 else ""
    failure = case.failure(
        "finite-fill",
        f"the mask uses a finite fill{size} instead of minus infinity: when its own keys score "
        f"{-product * scale:.4g}, query {at[2]} gives hidden keys weight {share[at]:.3g}"
        + only_at(share != 0, *ROW_AXES[:2]),
        f"q . k = 0 for the hidden keys, which v marks, and {-product:g} for the rest",
        _hidden_marked(case, product),
    )
    return failure, -high * scale


def _wide_gap(case: Case, product: float) -> None:
    """The later keys score far less than the others, so rows that see both give them nothing."""
    mask, later = case.mask, _later_keys(case.shape)
    low, high = sorted((product, product / 2))
    inputs = _marked(case, np.where(later, low, high))
    share = case(*inputs)[..., 1]
    if (wrong := (share > 1e-3) & (mask.total(~later * 1.0) > 0)).any():
        at, scale = first(wrong), case.scale
        raise case.failure(
            "clamp",
            f"scores are clamped: query {at[2]} gives weight {share[at]:.3g} to keys that score "
            f"{low * scale:.4g}, beside keys that score {high * scale:.4g}",
            f"q . k = {high:g} for the first half of the keys and {low:g} for the rest",
            inputs,
        )


def overflow(case: Case, notes: Notes) -> None:
    """In float16, no step overflows where the inputs, the scores and the output all fit."""
    shape = case.shape
    entry = math.ceil(math.sqrt(66000 / shape.head_dim))
    if entry**2 * shape.head_dim * case.scale < 32768:
        for sign in (1, -1):
            _try_constants(case, "q . k overflows before the scale", q=entry, k=sign * entry, v=1)
    fault = "the values are summed in float16 before they are divided"
    _try_constants(case, fault, q=0, k=0, v=32768)


def _try_constants(case: Case, fault: str, *, q: float, k: float, v: float) -> None:
    shape = case.shape
    inputs = np.full(shape.q, q, float), np.full(shape.k, k, float), np.full(shape.v, v, float)
    out = case(*inputs)
    if (broken := ~(np.isfinite(out) & (out > 0)) & case.sees()[..., None]).any():
        at = first(broken)
        message = f"{fault}: query {at[2]} gives {out[at]:g}, expected {v}"
        raise case.failure("overflow", message, f"q = {q}, k = {k} and v = {v} everywhere", inputs)
