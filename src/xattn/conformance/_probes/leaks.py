"""Leak probes: change what a row cannot see, and compare its bits."""

from collections.abc import Iterator

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.weights import NORMAL, with_products
from xattn.conformance._runner.call import Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import tile_edge

# Larger than what they replace, so that a shared maximum moves and a faint leak shows.
_GAINS = (2, 8, 256)


def leak(case: Case, notes: Notes) -> None:
    """Scramble the inputs on one side of a cut: rows that see none of it keep every bit."""
    inputs = case.normal("leak")
    others = [x * gain for x, gain in zip(case.normal("noise"), _GAINS, strict=True)]
    out, live = case(*inputs), case.sees()

    def scrambled(names: str, queries: np.ndarray, keys: np.ndarray) -> Inputs:
        places = {"q": queries, "k": keys, "v": keys}
        return tuple(
            np.where(places[name][..., None], other, x) if name in names else x
            for name, x, other in zip("qkv", inputs, others, strict=True)
        )

    for side, queries, keys in _cuts(case):
        sees = case.sees(keys)
        blind = live & ~sees & ~queries
        # Without a mask every row sees every key, and only other queries are out of its sight.
        names = "qkv" if blind.any() else "q"
        blind = blind if blind.any() else live & ~queries
        changed = scrambled(names, queries, keys)
        moved = case.differs(out, case(*changed))
        if (moved & blind).any():
            for name in (*names, names):  # The one input that leaks, or else all together
                found = case(*(changed := scrambled(name, queries, keys)))
                if (leaks := case.differs(out, found) & blind).any():
                    break
            gap = np.abs(found - out)[first(leaks)].max()
            evidence = f"query {first(leaks)[2]} changes by {gap:.2g} with {name} {side}"
            evidence += only_at(leaks, *ROW_AXES[:2])
            named = _name_key_leak(case, keys, blind, inputs[2]) if name == "k" else None
            cause, summary = named or ("leak", "there is a leak")
            recipe = f"{NORMAL}, then larger numbers in {name} {side}"
            raise case.failure(cause, f"{summary}: {evidence}", recipe, inputs, changed=changed)
        if names == "qkv" and case.shape.is_plain and (still := sees & ~moved).any():
            message = f"query {first(still)[2]} does not change with the inputs {side}"
            recipe = f"{NORMAL}, then other numbers {side}"
            raise case.failure("ignores-input", message, recipe, inputs, changed=changed)


def _cuts(case: Case) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Which queries and keys to scramble: at every cut of a short input, else around tile edges."""
    shape = case.shape
    if not shape.is_plain:
        yield "at hidden keys", np.zeros(shape.queries, dtype=bool), case.keys_to_hide()
        return
    length = shape.keys
    cuts = set(range(1, length))
    if length > 40:
        inside = int(case.rng("cut", length).integers(1, length))
        cuts &= {tile_edge(length - 1), inside, length - 1}
    key, position = np.arange(length), np.arange(shape.queries) + case.offset
    for cut in sorted(cuts):
        if position[0] < cut:
            yield f"from position {cut} on", position >= cut, key >= cut
        if case.spec.band[0] is not None:
            yield f"before position {cut}", position < cut, key < cut


def _name_key_leak(
    case: Case, keys: np.ndarray, blind: np.ndarray, v: np.ndarray
) -> tuple[str, str] | None:
    """Tell apart two faults that cancel in exact arithmetic, and leak through rounding."""
    shape, rng, scale = case.shape, case.rng("rounding"), case.scale
    shown = rng.uniform(1, 2, shape.keys)

    def output(hidden: np.ndarray | float) -> np.ndarray:
        scores = np.where(keys, hidden, shown)
        q, k = with_products(case, 4 / scale)
        k[..., 0] = case.round(scores / scale / q[0, 0, 0, 0])
        return case(q, k, v)

    out = output(-2)
    lower = [output(rng.uniform(-1, 1, shape.keys)) for _ in range(4)]
    higher = output(rng.uniform(3, 4, shape.keys))
    if max(np.abs(x - out)[blind].max() for x in (*lower, higher)) > 4 * case.limit:
        return None
    if any(case.differs(out, x)[blind].any() for x in lower):
        return "renormalised", "the softmax runs before the mask and is then renormalised"
    if case.differs(out, higher)[blind].any():
        return "max-includes-hidden", "the row maximum includes hidden keys"
    return None
