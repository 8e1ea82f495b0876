"""The leak test for any sequence function, such as a whole model."""

import bisect
from collections.abc import Callable

import array_api_compat as compat
import numpy as np

from xattn._backends.loading import Native
from xattn.conformance._check import name_of
from xattn.conformance._models import outputs
from xattn.conformance._report import CausalReport, Example, Result
from xattn.conformance._runner.spec import require_integer


def check_causal(
    model: Callable[[Native], object],
    x: Native,
    *,
    axis: int | None = None,
    out_axis: int | None = None,
    vocab_size: int | None = None,
    max_cuts: int = 128,
    atol: float = 0.0,
    seed: int = 0,
) -> CausalReport:
    """Test that no output of `model` depends on a later input.

        report = check_causal(gpt2.eval(), token_ids, axis=1)
        print(report.passed, report.first_leak)

    It scrambles `x` from a cut onward, and compares the bits of the outputs before the cut.

    Args:
        model: A function of `x`. It returns an array, a tuple that starts with one, or an object
            with `logits` or `last_hidden_state`.
        x: Floats or integer tokens, as a NumPy, PyTorch or JAX array. It is not written to.
        axis: The sequence axis of `x`. Default: the last for tokens, the one before for floats.
        out_axis: The sequence axis of the output. Default: the same, counted from the front.
        vocab_size: Tokens are drawn from below this. Default: from the range of those in `x`.
        max_cuts: Longer inputs get this many cuts: the first ones, tile edges and a random rest.
        atol: The change that still counts as none, for a model that does not repeat to the bit.
        seed: The same seed gives the same inputs.
    """
    if not callable(model):
        raise TypeError(f"model must be a function of x, got {type(model).__name__}")
    require_integer("max_cuts", max_cuts, 1)
    require_integer("seed", seed, 0)
    outputs.require_tolerance("atol", atol)
    framework, xp = outputs.framework_of(x), compat.array_namespace(x)
    axis, dtype = outputs.sequence_axis(x, axis), framework.dtype_of(x)
    tokens = "int" in dtype
    values = framework.to_numpy(x).astype(np.int64 if tokens else np.float64)
    length, out_axis = values.shape[axis], axis if out_axis is None else out_axis
    if not np.isfinite(values).all():
        raise ValueError("x must be finite, but holds NaN or infinity")
    rng = np.random.default_rng(seed)
    noise = _other_tokens(values, vocab_size, rng) if tokens else _other_floats(values, rng)
    position = np.arange(length).reshape(-1, *[1] * (values.ndim - axis - 1))

    def scrambled(start: int, stop: int = length) -> np.ndarray:
        return np.where((start <= position) & (position < stop), noise, values)

    def output(inputs: np.ndarray) -> np.ndarray:
        """The model's output as `(length, features)`."""
        array = xp.asarray(inputs.copy(), dtype=x.dtype, device=compat.device(x))
        with framework.no_grad():
            out = outputs.output_array(model(array), "the model")
        return outputs.by_position(out, out_axis, length, "the model").reshape(length, -1)

    baseline = output(values)

    def changes(inputs: np.ndarray) -> np.ndarray:
        """The largest change at each position, or 0 where it is within `atol`."""
        out = output(inputs)
        with np.errstate(invalid="ignore"):
            gaps = np.where(out == baseline, 0, np.abs(out - baseline)).max(axis=1)
        return np.where(gaps <= atol, 0, gaps)

    def first_source(at: int, cut: int) -> int:
        """The first input from `cut` on whose change reaches the output `at`."""
        later = range(cut, length)
        unseen = bisect.bisect(later, False, key=lambda j: changes(scrambled(cut, j + 1))[at] != 0)
        return later[unseen]

    def report(
        message: str,
        cause: str | None = None,
        at: int | None = None,
        example: Example | None = None,
    ) -> CausalReport:
        status = "fail" if cause else "pass"
        result = Result("leak", dtype, status, message, cause, example=example)
        skipped = [f"{length - 1 - max_cuts} cuts"] if length - 1 > max_cuts else []
        gaps = [*skipped, f"more than {length} positions"]
        found = outputs.make_report(name_of(model), [framework], result, gaps, seed)
        return CausalReport(**vars(found), first_leak=at)

    if np.isnan(baseline).any():
        return report("the output holds NaN, so a leak could not be seen", "not-finite")
    if (gaps := changes(values)).any():
        return report(
            f"two calls on the same input differ by {gaps.max():.2g}: turn dropout off, as with "
            "model.eval(), or pass atol",
            "not-repeatable",
        )
    cuts, responds = _cuts(length, max_cuts, rng), False
    for cut in cuts:
        gaps = changes(scrambled(cut))
        responds |= bool(gaps[cut:].any())
        if gaps[:cut].any():
            at = int(np.flatnonzero(gaps)[0])
            source = first_source(at, cut)
            recipe = f"x, then other values from position {cut} on"
            example = Example(seed, recipe, inputs={"x": values}, changed={"x": scrambled(cut)})
            message = (
                f"position {at} sees position {source}: its output changes by {gaps[at]:.2g} "
                f"when the input changes from position {cut} on"
            )
            return report(message, "leak", at=at, example=example)
    if not responds:
        return report("the output never changes with x, so the test shows nothing", "ignores-input")
    return report(f"no output changes with a later input, at {len(cuts)} of {length - 1} cuts")


def _other_tokens(x: np.ndarray, vocab_size: int | None, rng: np.random.Generator) -> np.ndarray:
    """A different, valid token at every place."""
    if vocab_size is not None:
        require_integer("vocab_size", vocab_size, max(2, int(x.max()) + 1))
    low, count = (0, vocab_size) if vocab_size else (int(x.min()), int(np.ptp(x)) + 1)
    if count < 2:
        raise ValueError(
            "x holds only one token, so no other is known to be valid: pass vocab_size"
        )
    return np.asarray(low + (x - low + rng.integers(1, count, x.shape)) % count)


def _other_floats(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Numbers from the range of x, which the model is known to take."""
    return rng.uniform(x.min(), x.max() if np.ptp(x) else x.max() + 1 + abs(x.max()), x.shape)


def _cuts(length: int, most: int, rng: np.random.Generator) -> list[int]:
    edges = [2**n + step for n in range(3, length.bit_length()) for step in (0, 1, -1)]
    likely = [*range(1, most // 4 + 2), length - 1, *edges, *rng.permutation(length).tolist()]
    return sorted([cut for cut in dict.fromkeys(likely) if 0 < cut < length][:most])
