"""The scale probe: the log ratio of two keys' weights is the gap between their scores."""

import math
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, only_at, worst
from xattn.conformance._probes.weights import as_values, power_of_two, with_products
from xattn.conformance._runner.call import Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes


def gap_inputs(case: Case, gap: float, common: float = 0) -> Inputs:
    """Inputs with `q . k = common +- gap / 2` for even and odd keys, which v marks."""
    parity = np.eye(2)[np.arange(case.shape.keys) % 2]
    return *with_products(case, (parity[:, 0] - 0.5) * gap, common), as_values(parity, case.shape)


def _score_gaps(case: Case, gap: float, common: float = 0) -> np.ndarray:
    """The score of even keys less that of odd keys, as the function weighs them.

    The result is `(B, H, L)`, and is meaningful in the rows that `comparing_rows` marks.
    """
    inputs = gap_inputs(case, gap, common)
    each = case(*inputs)[..., :2] / case.mask.total(inputs[2][0, 0, :, :2])
    return np.asarray(np.log(each[..., 0] / each[..., 1]))


def comparing_rows(case: Case) -> np.ndarray:
    """The queries that see two keys. With fewer, scores make no difference."""
    return case.mask.count > 1


def typical_gap(case: Case, gap: float, common: float = 0) -> float:
    rows = comparing_rows(case)
    return float(np.median(_score_gaps(case, gap, common)[..., rows]))


def product_for(case: Case, score: float) -> float:
    """A gap in `q . k` that gives about this gap in scores, even if the scale is wrong."""
    gap = power_of_two(score / case.scale)
    for _ in range(4):
        found = abs(typical_gap(case, gap))
        if not found < 1.5 * score:
            gap /= power_of_two(found / score) if found < 12 else 8
        elif score / 64 < found < score / 1.5 and gap < 2048:
            gap *= 2 if case.spec.softcap else min(power_of_two(score / found), 8)
        else:
            break
    return gap


def scale(case: Case, notes: Notes) -> None:
    """Every row of every head multiplies `q . k` by the declared scale."""
    rows, spec = comparing_rows(case), case.spec
    if not rows.any():
        return
    expected, cap = case.scale, spec.softcap
    # A wide gap measures best, but a softcap would flatten it.
    score = min(4, cap or 4)

    def measure(gap: float) -> np.ndarray:
        found = _score_gaps(case, gap)
        return np.asarray((2 * cap * np.arctanh(found / (2 * cap)) if cap else found) / gap)

    gap = power_of_two(score / expected)
    found = measure(gap)
    errors = np.where(rows, np.abs(found / expected - 1), 0)
    slack = 0.5 + 1 / score
    if notes.accepts(case, case.call(gap_inputs(case, gap)), errors, slack):
        notes.found("scale", f"{expected:.3g}" if spec.scale else "1/sqrt(D)")
        notes.traits = replace(notes.traits, scale_was_right=not spec.scale)
        return

    at, wrong = worst(errors), ~(errors <= slack * case.limit)
    everywhere = bool(wrong[..., rows].all())
    gap = product_for(case, score) if everywhere else gap
    found = measure(gap)
    value = float(np.median(found[..., rows]) if everywhere else found[at])
    if everywhere and not np.ptp(found[..., rows]) <= abs(value) / 8:
        value, everywhere = float(found[at]), False
    cause, formula = _name_scale(case, value)
    digits = 3 if abs(value / expected - 1) > 0.01 else 7
    message = "" if everywhere else "the scores are wrong in places: "
    message += f"scale is {value:.{digits}g}{formula}, expected {expected:.{digits}g}"
    message += "" if spec.scale else " = 1/sqrt(D)"
    if not everywhere:
        message += f", at query {at[2]}" + only_at(wrong, *ROW_AXES[:2])
    notes.found("scale", f"{value:.3g}{formula}", weight=1)
    recipe = f"q . k = {gap / 2:g} for even keys and {-gap / 2:g} for odd keys, which v marks"
    raise case.failure(cause, message, recipe, gap_inputs(case, gap))


def _name_scale(case: Case, value: float) -> tuple[str, str]:
    shape = case.shape
    head_dim, heads = shape.head_dim, shape.heads
    formulas = [
        (1.0, "no-scale", " (there is no scale)"),
        (head_dim**-0.5, "scale", " = 1/sqrt(D)"),
        (1 / head_dim, "scaled-twice", " = 1/D"),
        ((heads * head_dim) ** -0.5, "scale-model-width", " = 1/sqrt(H*D)"),
        (shape.keys**-0.5, "scale-length", " = 1/sqrt(T)"),
        (head_dim**0.5, "scale", " = sqrt(D)"),
        (head_dim**-0.25, "scale", " = D**-0.25"),
        (heads**-0.5, "scale", " = 1/sqrt(H)"),
        ((head_dim / heads) ** -0.5, "scale", " = 1/sqrt(D/H)"),
        (-(head_dim**-0.5), "scale", " = -1/sqrt(D)"),
    ]
    if shape.value_dim != head_dim:
        formulas.insert(0, (shape.value_dim**-0.5, "scale", " = 1/sqrt(Dv)"))
    fixed = [(d**-0.5, "scale-hard-coded", f" = 1/sqrt({d})") for d in (8, 16, 32, 64, 128, 256)]
    # A scale that was right at another D is a constant, whatever else it equals here.
    usual = [entry for entry in fixed if entry[0] == 1 / 8 and case.traits.scale_was_right]
    for number, cause, formula in usual + formulas + fixed:
        if math.isclose(value, number, rel_tol=max(case.limit / 2, 1e-3)):
            if math.isclose(number, case.spec.scale_for(head_dim)):
                break
            return cause, formula + (", hard-coded" if cause == "scale-hard-coded" else "")
    return "scale", ""
