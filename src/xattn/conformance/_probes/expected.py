"""What the declared function gives in float64, and how large each of its rows naturally is.

A long row averages many values, so it is small, and a fixed tolerance would pass anything there.
An error is therefore measured against the size that its row would have if nothing cancelled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np

from xattn.conformance._reference import Array, weights_and_lse
from xattn.conformance._runner.call import Inputs
from xattn.conformance._runner.case import Case

T = TypeVar("T")

_BLOCK = 256  # Queries at a time, so that the longest call needs little memory.


@dataclass(frozen=True)
class Block:
    """The weights `(B, n, m)` and lse `(B, n)` of some rows of one head, before dropout."""

    rows: tuple[slice, int, slice]  # An index into q
    keys: tuple[slice, int, slice]  # An index into k and v
    weights: np.ndarray
    lse: np.ndarray
    dropout: np.ndarray | float  # 0 where a weight is dropped, and 1 / (1 - p) where it is kept


def blocks(case: Case, q: np.ndarray, k: np.ndarray) -> Iterator[Block]:
    shape, spec, options, stop = case.shape, case.spec, case.options, case.mask.stop
    keywords = options.arrays if options else {}
    window = None if options else spec.band  # `options.visible` holds it
    scale, cap = spec.scale, spec.softcap
    for head, key_head in enumerate(spec.key_heads(shape).tolist()):
        for start in range(0, shape.queries, _BLOCK):
            rows = np.s_[:, head, start : start + _BLOCK]
            keys = np.s_[:, key_head, : None if options else max(stop[rows[2]][-1], 1)]
            given: dict[str, Array] = {"q_offset": case.offset + start}
            dropout: np.ndarray | float = 1.0
            if options:
                mask = options.visible[rows][:, None]
                given = {"mask": mask, "q_offset": options.offsets + start}
                given |= {n: keywords[n][[head]] for n in ("alibi", "sinks") if n in keywords}
                if "bias" in keywords:
                    given["bias"] = np.broadcast_to(keywords["bias"], shape.scores)[rows][:, None]
                if options.keep is not None:
                    dropout = options.keep[rows] / (1 - options.numbers["dropout"])
            weights, lse = weights_and_lse(
                q[rows][:, None], k[keys][:, None], window=window, scale=scale, softcap=cap, **given
            )
            yield Block(rows, keys, weights[:, 0], lse[:, 0], dropout)


def expected_weights(case: Case, q: np.ndarray, k: np.ndarray) -> np.ndarray:
    weights = np.zeros(case.shape.scores)
    for block in blocks(case, q, k):
        weights[(*block.rows, block.keys[2])] = block.weights
    return weights


def expected_output(case: Case, inputs: Inputs) -> tuple[np.ndarray, ...]:
    """The output, the natural size `(B, H, L, 1)` of its rows, and lse."""
    shape, (q, k, v) = case.shape, inputs
    out, power, lse = np.empty(shape.out), np.empty(shape.q[:3]), np.empty(shape.q[:3])
    for block in blocks(case, q, k):
        out[block.rows] = (block.weights * block.dropout) @ v[block.keys]
        power[block.rows] = np.einsum("bij,bij->bi", block.weights, block.weights)
        lse[block.rows] = block.lse
    if case.dtype == "float16":
        power += shape.keys * 2.0**-32  # Beside a sink, every weight of a row may be subnormal.
    return out, np.sqrt(power * np.mean(v**2))[..., None], lse


def expected_gradients(
    case: Case, inputs: Inputs, d_out: np.ndarray, d_lse: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The gradient of q, k, v, and of any bias and sinks, each with its natural size."""
    shape, scale, cap = case.shape, case.scale, case.spec.softcap
    keywords = case.options.arrays if case.options else {}
    shapes = {name: x.shape for name, x in zip("qkv", inputs, strict=True)}
    if "bias" in keywords:
        shapes["bias"] = shape.scores
    if "sinks" in keywords:
        shapes["sinks"] = (1, shape.heads, 1, 1)
    grad = {name: np.zeros(size) for name, size in shapes.items()}
    power = {n: np.zeros(size if n == "bias" else (*size[:3], 1)) for n, size in shapes.items()}
    q_power, k_power = np.mean(inputs[0] ** 2), np.mean(inputs[1] ** 2)

    for block in blocks(case, *inputs[:2]):
        rows, keys, weights = block.rows, block.keys, block.weights
        q, k, v = inputs[0][rows], inputs[1][keys], inputs[2][keys]
        d_weights = d_out[rows] @ v.mT
        d_weights *= block.dropout
        delta = (np.einsum("bij,bij->bi", weights, d_weights) - d_lse[rows])[..., None]
        d_scores = weights * (d_weights - delta)
        squares = weights**2
        terms = squares * (d_weights**2 + (delta**2 + shape.value_dim))
        if "bias" in grad:
            grad["bias"][rows], power["bias"][rows] = d_scores, terms
        if "sinks" in grad:
            sink = np.exp(keywords["sinks"][rows[1]] - block.lse)[..., None]
            grad["sinks"][0, rows[1]] -= np.sum(sink * delta)
            spread = delta**2 + squares.sum(axis=2, keepdims=True) * shape.value_dim
            power["sinks"][0, rows[1]] += np.sum(sink**2 * spread)
        if cap:
            d_scores *= 1 - np.tanh(scale * (q @ k.mT) / cap) ** 2
        grad["q"][rows] = scale * (d_scores @ k)
        grad["k"][keys] += scale * (d_scores.mT @ q)
        grad["v"][keys] += (weights * block.dropout).mT @ d_out[rows]
        power["q"][rows] = terms.sum(axis=2)[..., None] * scale**2 * k_power
        power["k"][keys] += terms.sum(axis=1)[..., None] * scale**2 * q_power
        power["v"][keys] += squares.sum(axis=1)[..., None]

    if "bias" in grad:
        axes = tuple(axis for axis, size in enumerate(keywords["bias"].shape) if size == 1)
        for found in (grad, power):
            found["bias"] = found["bias"].sum(axis=axes, keepdims=True)
    return {name: (grad[name], np.sqrt(power[name])) for name in grad}


def cached(case: Case, name: object, compute: Callable[[], T]) -> T:
    """`compute()`, shared among the functions of one run that are declared alike."""
    # With features, the result also depends on the function's own dropout pattern and padding.
    references, spec = case.target.references, case.spec
    if references is None or case.options:
        return compute()
    meaning = (spec.band, spec.scale, spec.softcap, spec.grouping, case.offset)
    key = (name, case.shape, case.dtype, case.seed, meaning)
    if key not in references:
        references[key] = compute()
    return cast(T, references[key])
