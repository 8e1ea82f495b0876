"""Leak probes: change what a row cannot see, and compare its bits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.weights import with_products
from xattn.conformance._runner.spec import Shape
from xattn.conformance._runner.subject import Failure, Subject

# Larger than what they replace, so that a shared maximum moves and a faint leak shows.
_GAINS = (2, 8, 256)


def leak(subject: Subject, shape: Shape) -> None:
    """Scramble the inputs on one side of a cut: rows that see none of it keep every bit."""
    inputs = subject.normal(shape, "leak")
    others = [x * gain for x, gain in zip(subject.normal(shape, "noise"), _GAINS, strict=True)]
    out, live = subject(*inputs), subject.sees(shape)

    def scramble(names: str, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        chosen = (queries, keys, keys)
        changed = [
            np.where(where[..., None], other, x) if name in names else x
            for name, x, other, where in zip("qkv", inputs, others, chosen, strict=True)
        ]
        return subject.differs(out, subject(*changed), shape)

    for side, queries, keys in _cuts(subject, shape):
        sees = subject.sees(shape, keys)
        blind = live & ~sees & ~queries
        # Without a mask every row sees every key, and only other queries are out of its sight.
        names = "qkv" if blind.any() else "q"
        blind = blind if blind.any() else live & ~queries
        moved = scramble(names, queries, keys)
        if (moved & blind).any():
            for name in (*names, names):
                if (leaks := scramble(name, queries, keys) & blind).any():
                    break
            gap = np.abs(subject(*subject.last) - out)[first(leaks)].max()
            evidence = f"query {first(leaks)[2]} changes by {gap:.2g} with {name} {side}" + only_at(
                leaks, *ROW_AXES[:2]
            )
            recipe = f"standard-normal q, k and v, then larger numbers in {name} {side}"
            failure = subject.failure("leak", f"there is a leak: {evidence}", recipe, before=inputs)
            if name == "k":
                _name_key_leak(subject, shape, keys, blind, failure, evidence)
            raise failure
        if names == "qkv" and not shape.features and (still := sees & ~moved).any():
            message = f"query {first(still)[2]} does not change with the inputs {side}"
            recipe = f"standard-normal q, k and v, then other numbers {side}"
            raise subject.failure("ignores-input", message, recipe, before=inputs)


def _cuts(subject: Subject, shape: Shape) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Which queries and keys to scramble: at every cut of a short input, else around tile edges."""
    if shape.features:
        yield "at hidden keys", np.zeros(shape.queries, dtype=bool), subject.keys_to_hide(shape)
        return
    length = shape.keys
    cuts = set(range(1, length))
    if length > 40:
        edge = 2 ** ((length - 2).bit_length() - 1)
        inside = int(subject.rng("cut", length).integers(1, length))
        cuts &= {edge, inside, length - 1}
    key, position = np.arange(length), np.arange(shape.queries) + subject.offset(shape)
    for cut in sorted(cuts):
        if position[0] < cut:
            yield f"from position {cut} on", position >= cut, key >= cut
        if subject.spec.band[0] is not None:
            yield f"before position {cut}", position < cut, key < cut


def _name_key_leak(
    subject: Subject,
    shape: Shape,
    keys: np.ndarray,
    blind: np.ndarray,
    failure: Failure,
    evidence: str,
) -> None:
    """Tell apart two faults that cancel in exact arithmetic, and leak through rounding."""
    rng, scale = subject.rng("rounding"), subject.spec.scale_for(shape.head_dim)
    shown = rng.uniform(1, 2, shape.keys)
    v = failure.inputs[2]

    def output(hidden: np.ndarray | float) -> np.ndarray:
        scores = np.where(keys, hidden, shown)
        q, k = with_products(subject, shape, 4 / scale)
        k[..., 0] = subject.round(scores / scale / q[0, 0, 0, 0])
        return subject(q, k, v)

    out = output(-2)
    lower = [output(rng.uniform(-1, 1, shape.keys)) for _ in range(4)]
    higher = output(rng.uniform(3, 4, shape.keys))
    if max(np.abs(x - out)[blind].max() for x in (*lower, higher)) > 4 * subject.limit(shape):
        return
    if any(subject.differs(out, x, shape)[blind].any() for x in lower):
        failure.cause = "renormalised"
        failure.message = f"the softmax runs before the mask and is then renormalised: {evidence}"
    elif subject.differs(out, higher, shape)[blind].any():
        failure.cause = "max-includes-hidden"
        failure.message = f"the row maximum includes hidden keys: {evidence}"


def hidden_nan(subject: Subject, shape: Shape) -> None:
    """Note whether NaN or infinity in a hidden key or value reaches the rows that cannot see it."""
    inputs = subject.normal(shape, "poison")
    out, keys = subject(*inputs), subject.keys_to_hide(shape)
    if not shape.features:
        # One key is enough, and makes the plainest example.
        keys = np.arange(shape.keys) == (0 if keys[0] else shape.keys - 1)
    sees = subject.sees(shape, keys)
    blind, shows = subject.sees(shape) & ~sees, True
    through: list[str] = []
    for index, name in ((1, "k"), (2, "v")):
        for poison in (np.nan, np.inf):
            changed = list(inputs)
            changed[index] = np.where(keys[..., None], poison, inputs[index])
            found = subject(*changed)
            close = np.abs(found - out) <= subject.limit(shape) * (1 + np.abs(out))
            if (spoiled := ~close.all(axis=-1) & blind).any():
                through.append(name)
                where = "hidden keys" if shape.features else f"position {first(keys)[0]}"
                message = (
                    f"hidden NaN gets through: {poison} in {name} at {where} spoils query "
                    f"{first(spoiled)[2]}, which cannot see it"
                )
                recipe = f"standard-normal q, k and v, with {poison} in {name} at {where}"
                subject.warn("hidden NaN", subject.failure("hidden-nan", message, recipe))
            shows &= poison == np.inf or bool(np.isnan(found[sees]).any(axis=-1).all())
    if not shape.features:
        subject.conventions.setdefault("visible NaN", "gives NaN" if shows else "is swallowed")
    if through and subject.conventions.get("hidden NaN", "is blocked") == "is blocked":
        subject.conventions["hidden NaN"] = (
            f"gets through from {' and '.join(dict.fromkeys(through))}"
        )
    elif blind.any():
        subject.conventions.setdefault("hidden NaN", "is blocked")
