"""Cutting a failing step down: one search, and the two kinds of move that it can try."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from xattn.conformance._runner.forms import Forms
from xattn.conformance._runner.shape import SHORT
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.steps import Outcome, Step
from xattn.conformance._runner.tags import CHUNK, GRADIENTS, SINGLE, Tag, is_length

Move: TypeAlias = Callable[[Step], Step | None]  # A simpler step, if there is one of its kind

MOST_COST = 4e7  # Dropping a tag can make a call dearer, as when a chunk becomes a square.


def shrink(
    found: Outcome, moves: Iterable[Move], still_fails: Callable[[Step], Outcome | None]
) -> Outcome:
    """Try each move once, keep those after which the step still fails, and give its outcome."""
    step = found.step
    for move in moves:
        if (simpler := move(step)) and (outcome := still_fails(simpler)):
            step, found = simpler, outcome
    return found


def fewer_tags(step: Step, forms: Forms) -> Iterator[Move]:
    """Drop each tag of the form. Lengths go first, which makes the rest quick."""

    def without(tag: Tag, step: Step) -> Step | None:
        shape = forms.shape(form := step.form - {tag})
        return Step(step.probe, shape, form) if forms.cost(shape) <= MOST_COST else None

    tags = step.form - {GRADIENTS}
    for tag in sorted(tags, key=lambda tag: (not is_length(tag), tag in (SINGLE, CHUNK), str(tag))):
        yield partial(without, tag)


def smaller_sizes(step: Step, spec: Spec) -> Iterator[Move]:
    """One item, one head, and then fewer keys: by a half, a quarter and so on."""
    shape = step.shape
    if shape.keys <= SHORT + 1:
        return
    yield lambda step: replace(step, shape=replace(step.shape, batch=1))
    if not spec.heads and shape.kv_heads == shape.heads:
        yield lambda step: replace(step, shape=replace(step.shape, heads=1, kv_heads=1))
    square = shape.queries == shape.keys
    least = SHORT if square else max(SHORT, shape.queries + 1)

    def shorter(cut: int, step: Step) -> Step | None:
        keys = spec.nearest_length(step.shape.keys - cut)
        if keys < least or math.prod(step.shape.scores) > MOST_COST / 10:
            return None
        queries = keys if square else shape.queries
        return replace(step, shape=replace(step.shape, queries=queries, keys=keys))

    # Near the shortest length, a fault touches so few rows that little can be said of it.
    cut = shape.keys - least
    while cut > max(8, 2 * spec.length_multiple):
        cut = math.ceil(cut / 2)
        yield partial(shorter, cut)
