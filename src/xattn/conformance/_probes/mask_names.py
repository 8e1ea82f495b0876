"""Naming a recovered mask, and drawing it beside the expected one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import Mask

WINDOW_FOUND = 1e9  # The weight of a window that was seen, above that of none at any length
_SIDE = 12  # The picture shows this many queries and keys.


@dataclass
class Recovered:
    """The weights `(B, H, L, n)` of n of the keys, at equal scores.

    `expected` says which of them are visible, and `live` which rows see any key at all.
    """

    keys: np.ndarray
    weights: np.ndarray
    expected: np.ndarray
    live: np.ndarray

    @cached_property
    def seen(self) -> np.ndarray:
        return np.asarray((self.weights != 0) & ~np.isnan(self.weights))

    @cached_property
    def wrong(self) -> np.ndarray:
        return np.asarray((self.seen != self.expected) & self.live[..., None])

    @cached_property
    def focus(self) -> tuple[int, ...]:
        """The first mistake, by query: `(item, head, query, index into keys)`."""
        query, column, item, head = first(self.wrong.transpose(2, 3, 0, 1))
        return item, head, query, column

    def evidence(self) -> str:
        weight = self.weights[self.focus]
        query, key = self.focus[2], self.keys[self.focus[3]]
        if np.isnan(weight):
            claim = f"query {query} gives NaN"
        elif weight:
            claim = f"query {query} sees key {key} (weight {weight:.3g})"
        else:
            claim = f"query {query} does not see key {key}"
        return claim + only_at(self.wrong, *ROW_AXES[:2])

    def hidden_ratio(self) -> float | None:
        """A hidden key's weight over a visible key's, where all hidden keys have the same."""
        if not self.wrong.any():
            return None
        item, head, query, _ = self.focus
        row, visible = self.weights[item, head, query], self.expected[item, head, query]
        if visible.all() or not visible.any() or not (row > 0).all():
            return None
        hidden = row[~visible]
        return float(hidden[0] / row[visible][0]) if np.ptp(hidden) <= hidden[0] / 16 else None


class Guess(NamedTuple):
    """A known fault, and the rows on which its mask must fit. Empty rows may hold anything."""

    cause: str
    summary: str
    mask: Mask
    rows: np.ndarray
    window: tuple[int | None, int | None] | None = None


def name_mask(case: Case, notes: Notes, found: Recovered) -> tuple[str, str]:
    """The cause, and a summary of it, for the head in which the first mistake lies."""
    stray = found.weights[found.wrong]
    # No mask gives a negative weight. Which of these is first, and its sign, depends on the CPU.
    if (stray < 0).any() and (stray != 0).all() and np.abs(stray).max() < case.tolerance:
        return "leak", (
            "hidden values reach the output by rounding, "
            "as when a mean of v is taken off and added back"
        )
    ratio = found.hidden_ratio()
    if ratio and ratio < 0.9:
        if abs(math.log(ratio) + 1) < 0.05:
            return "mask-added", "a 0/1 mask is added to the scores, where it hides nothing"
        return "mask-finite", (
            f"hidden keys score {math.log(ratio):.3g} instead of minus infinity, "
            "as from a finite fill or from a softcap or clamp after the mask"
        )
    seen = found.seen[found.focus[:2]]
    for cause, summary, guess, rows, window in _guesses(case, found, seen):
        if rows.any() and np.array_equal(seen[rows], guess.at(found.keys)[rows]):
            if window:
                notes.found("window", str(window), WINDOW_FOUND + 1)
            return cause, summary
    return "mask", "the mask is wrong"


def _guesses(case: Case, found: Recovered, seen: np.ndarray) -> Iterator[Guess]:
    shape, expected, offset = case.shape, case.mask, case.offset
    left, right = case.spec.band
    position = np.arange(shape.queries) + offset

    def band(cause: str, summary: str, back: int | None, ahead: int | None) -> Guess:
        guess = Mask.band(shape, back, ahead, offset)
        return Guess(cause, summary, guess, guess.live)

    if shape.queries != shape.keys:
        # A row that sees all keys fits any later position too, so the least that fits is named.
        last_seen = found.keys[seen[0]].max(initial=0) - (right or 0)
        for start in dict.fromkeys([0, shape.keys - shape.queries, last_seen]):
            words = {0: " (top-left)", shape.keys - shape.queries: " (bottom-right)"}
            guess = Mask.band(shape, left, right, start)
            summary = (
                f"the queries stand at the wrong offset, {start}{words.get(start, '')}, "
                f"expected {offset}{words[offset]}"
            )
            # One query, or a part of the keys, fits some offset whatever is wrong.
            telling = shape.queries > 1 and len(found.keys) == shape.keys
            if start != offset and (start in words or (telling and abs(start - offset) > 1)):
                yield Guess("alignment", summary, guess, guess.live)
    hint = " (declare causal=False if that is meant)" if case.spec.causal else ""
    if shape.queries == shape.keys or right != 0 or left is not None:
        yield band("no-mask", f"there is no mask{hint}", None, None)
    if right == 0:
        yield band(
            "mask-one-ahead", "the mask is off by one, and lets each query see ahead", left, 1
        )
        yield band("no-diagonal", "the diagonal is masked, so no query sees itself", left, -1)
        yield band("mask-transposed", "the mask is transposed", 0, left)
        yield band("mask-inverted", "the mask is inverted", -1, None)
        # The first query sees one block, so its weights tell the size, to within rounding.
        size = np.clip(np.nan_to_num(1 / found.weights[(*found.focus[:2], 0, 0)]), 2, shape.keys)
        for block in sorted(range(2, 2 * int(size)), key=lambda n: abs(n - size))[:9]:
            guess = Mask(expected.first, (position // block + 1) * block)
            summary = f"the mask is block-causal: queries see all of their block of {block}"
            yield Guess("block-causal", summary, guess, guess.live)
    elif right is None and left is None:
        yield band("causal", "the mask is causal, but causal=False is declared", None, 0)

    # A band shows its width in the last query that sees the first key, and the reverse.
    sees_first, sees_last = position[seen[:, 0]], position[seen[:, -1]]
    if len(sees_first) and len(sees_last):
        back = None if sees_first[-1] == position[-1] else int(sees_first[-1])
        ahead = None if sees_last[0] == position[0] else shape.keys - 1 - int(sees_last[0])
        wanted = "none" if case.spec.window is None else (left, right)
        if ahead and right == 0 and back == left:
            yield band("mask-ahead", f"each query sees {ahead} keys ahead", back, ahead)
        summary = f"the window is {back, ahead}, expected {wanted}"
        yield band("window", summary, back, ahead)._replace(window=(back, ahead))

    query, key = found.focus[2], int(found.keys[found.focus[3]])
    tiled = "as when the last, partial tile is dropped"
    if key:
        guess = Mask(expected.first, np.minimum(expected.stop, key))
        summary = f"of {shape.keys} keys, those from {key} on are never seen, {tiled}"
        yield Guess("dropped-tile", summary, guess, guess.live)
    if query:
        guess = Mask(expected.first, np.where(position - offset < query, expected.stop, 0))
        summary = f"of {shape.queries} queries, those from {query} on see nothing, {tiled}"
        yield Guess("dropped-tile", summary, guess, expected.live)


def draw(found: Recovered) -> str:
    """The two masks side by side around the first mistake, queries down and keys across."""
    item, head, query, column = found.focus
    rows = _around(query, found.weights.shape[2])
    columns = _around(column, len(found.keys))
    columns = columns[found.keys[columns] - columns == found.keys[column] - column]
    expected = found.expected[item, head][:, columns]
    label, width = len(str(rows[-1])), max(2 * len(columns) - 1, len("recovered"))
    lines = [
        f"batch item {item}, head {head}, queries down, "
        f"keys {found.keys[columns[0]]} to {found.keys[columns[-1]]} across",
        f"{'':{label}}  {'recovered':{width}}    expected",
    ]
    for row in rows:
        cells = (item, head, row, columns)
        marks = np.where(found.seen[cells], "#", ".")
        marks = np.where(found.wrong[cells], np.where(found.seen[cells], "X", "o"), marks)
        marks = np.where(np.isnan(found.weights[cells]), "?", marks)
        wanted = " ".join(np.where(expected[row], "#", "."))
        lines.append(f"{row:{label}}  {' '.join(marks):{width}}    {wanted}")
    lines.append("# seen   . hidden   X wrongly seen   o wrongly hidden   ? NaN")
    return "\n".join(lines)


def _around(index: int, count: int) -> np.ndarray:
    start = max(min(index - _SIDE // 2, count - _SIDE), 0)
    return np.arange(start, min(start + _SIDE, count))
