"""The dropout probe: a pattern of the right rate, which follows the seed and nothing else."""

from collections.abc import Iterator

import numpy as np

from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import Shape

_RECIPE = "q = k = 0, and columns of the identity as v, so that the output is the kept weights"
# A run makes thousands of these tests, and a sound generator must pass them all.
_DEVIATIONS, _LEAST_PAIRS = 7, 100


def dropout(case: Case, notes: Notes) -> None:
    """Weights are dropped at the given rate, independently of each other and of other seeds."""
    shape, options = case.shape, case.options
    assert options
    rate, visible, keep = options.numbers["dropout"], options.visible, case.flat_weights != 0
    if case.spec.storage == "packed":
        # As in `varlen_attention`, the sequences may share one pattern. So only one is judged.
        longest = np.arange(shape.batch) == np.argmax(visible.sum(axis=(1, 2, 3)))
        visible = visible & longest[:, None, None, None]
    inputs = case.flat_inputs()
    count, found = visible.sum(), 1 - keep[visible].mean()
    # With few weights the binomial has a longer tail than the normal, hence the one weight more.
    if abs(found - rate) > (_DEVIATIONS - 1.5) * np.sqrt(rate * (1 - rate) / count) + 1 / count:
        message = f"dropout={rate} drops {found:.3g} of {count} weights"
        raise case.failure("dropout-rate", message, _RECIPE, inputs)

    def standardised(pattern: np.ndarray) -> np.ndarray:
        return np.where(visible, (pattern - (1 - rate)) / np.sqrt(rate * (1 - rate)), 0)

    noise = standardised(keep).astype(np.float32)
    for words, here, there in _neighbours(shape):
        if correlation := _correlation(noise[here], noise[there]):
            message = f"the dropout pattern repeats {words}, with correlation {correlation:.2g}"
            raise case.failure("dropout-pattern", message, _RECIPE, inputs)
    if shape.keys <= 2 * shape.value_dim:
        other = case.with_options(options.with_numbers(seed=options.numbers["seed"] + 1))
        if correlation := _correlation(noise, standardised(other.flat_weights != 0)):
            message = f"two seeds give dropout patterns with correlation {correlation:.2g}"
            raise other.failure("dropout-seed", message, _RECIPE, inputs)


def _neighbours(shape: Shape) -> Iterator[tuple[str, tuple[slice, ...], tuple[slice, ...]]]:
    """Pairs of parts of the pattern that a generator with a missing counter would make alike."""
    lags = {"batch item": (1, 2), "head": (1, 2, 3, 4)}
    for axis, noun in enumerate(("batch item", "head", "query", "key")):
        for lag in lags.get(noun, [2**n for n in range(12)]):
            if lag < shape.scores[axis]:
                before = (slice(None),) * axis
                words = f"from one {noun} to the {'next' if lag == 1 else f'one {lag} further'}"
                yield words, (*before, slice(lag, None)), (*before, slice(-lag))
    every, late, early = slice(None), slice(1, None), slice(-1)
    yield "along diagonals", (every, every, late, late), (every, every, early, early)
    yield "along anti-diagonals", (every, every, late, early), (every, every, early, late)
    yield "where item and head have one sum", (late, early), (early, late)


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The correlation of two standardised patterns, or 0 if chance explains it."""
    products = a * b
    count, total = np.count_nonzero(products), float(products.sum(dtype=np.float64))
    significant = count >= _LEAST_PAIRS and abs(total) > _DEVIATIONS * np.sqrt(count)
    return total / count if significant else 0.0
