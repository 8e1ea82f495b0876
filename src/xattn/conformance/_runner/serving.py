"""The plan's steps for what serving kernels do: unequal sequences, pages and split keys."""

from __future__ import annotations

from xattn.conformance._probes.accuracy import accuracy, low_scores, rescaling
from xattn.conformance._probes.gradients import gradients
from xattn.conformance._probes.masks import mask
from xattn.conformance._runner.arrays import HIGH_PAGES
from xattn.conformance._runner.forms import (
    CHUNK,
    GRADIENTS,
    LONG,
    MANY_SEQUENCES,
    PAGE_SIZE,
    SINGLE,
    TALL,
    Form,
    Size,
    Tag,
)
from xattn.conformance._runner.scheduler import Scheduler, Steps
from xattn.conformance._runner.shape import (
    BALANCED,
    COMMON_PREFIX,
    EMPTY,
    KEYLESS,
    SHARED,
    UNEQUAL,
)

_SWEEP = sorted(factor * 2**n + 1 for factor in (4, 5, 6, 7) for n in range(3, 10))
# Pages that tiles of 16 to 512 keys divide, and pages that such tiles straddle.
_MORE_PAGE_SIZES = (2, 8, 32, 64, 80, 128, 144, 272, 528)


def sequence_steps(steps: Scheduler) -> Steps:
    """What only packed and paged calls can have, for prefill, chunks and decoding."""
    forms, medium = steps.forms, steps.forms.length(299)
    kinds: list[list[Tag]] = [[]]
    kinds += [[tag] for tag in (CHUNK, SINGLE) if steps.takes(tag)]
    for kind in kinds:
        yield from steps.form(UNEQUAL, *kind)
        if not forms.single_query:
            yield from steps.form(UNEQUAL, EMPTY, *kind)
        if kind or forms.single_query:
            yield from steps.form(UNEQUAL, KEYLESS, *kind, *forms.spec.features)
        yield from steps.form(UNEQUAL, medium, *kind)
        for name in forms.spec.features:
            yield from steps.ragged(name, forms.length(70), *kind)
        if forms.spec.storage == "paged":
            yield from steps.form(SHARED, UNEQUAL, medium, *kind)
            yield from steps.form(COMMON_PREFIX, UNEQUAL, medium, *kind)
            yield from steps.only([accuracy], COMMON_PREFIX, medium, *kind)
    yield from steps.form(UNEQUAL, MANY_SEQUENCES, *kinds[-1])
    if steps.decodes:
        crowd = [UNEQUAL, MANY_SEQUENCES, *kinds[-1], forms.length(500), *forms.thin]
        if forms.cost(forms.shape(Form(crowd))) < 1e7:  # Its keys need 17 bits to count.
            yield from steps.only([accuracy], *crowd)
        yield from steps.form(UNEQUAL, KEYLESS, forms.length(LONG), *kinds[-1], *forms.thin)
    if steps.takes(CHUNK) and forms.spec.length_multiple == 1:
        yield from steps.form(UNEQUAL, BALANCED, CHUNK)
    if steps.takes(TALL):
        yield from steps.form(UNEQUAL, TALL)
        yield from steps.form(UNEQUAL, TALL, medium)


def page_steps(steps: Scheduler) -> Steps:
    """Several pages of each of many sizes, and a pool whose page numbers need 17 bits."""
    forms = steps.forms
    kinds: list[list[Tag]] = [[tag] for tag in (CHUNK, SINGLE) if steps.takes(tag)]
    for size in () if forms.spec.page_size else _MORE_PAGE_SIZES:
        tags = [Size(PAGE_SIZE, size), forms.length(max(3 * size + 1, 70)), *forms.thin]
        for kind in kinds or [[]]:
            yield from steps.only([accuracy], UNEQUAL, *kind, *tags)
    if forms.framework.has_views:
        tags = forms.taken(HIGH_PAGES, *steps.offered(Size(PAGE_SIZE, 1)), *forms.thin)
        shape = forms.shape(Form(tags))
        if shape.paging and shape.paging.size * shape.kv_heads * shape.head_dim <= 1024:
            yield from steps.form(*tags)


def split_steps(steps: Scheduler) -> Steps:
    """Long keys that a kernel would split, with a last split that early queries cannot see."""
    forms, thin = steps.forms, steps.forms.thin
    past_edge = forms.length(2 ** max((forms.longest.value - 2).bit_length() - 1, 0) + 2)
    if steps.takes(CHUNK):
        yield from steps.only([mask, rescaling, accuracy], CHUNK, past_edge, *thin)
    if steps.takes(TALL) and forms.framework.name != "jax":
        yield from steps.only([mask, accuracy], TALL, forms.length(299), *thin)
        yield from steps.only(
            [gradients] * steps.has_backward, GRADIENTS, TALL, forms.length(299), *thin
        )
    # A sink must count once, and lse and ALiBi must be joined across the splits.
    joined = [name for name in ("alibi", "sinks", "lse") if name in forms.spec.features]
    if steps.decodes:
        ragged = [UNEQUAL] * (forms.spec.storage != "dense")
        # The rounding of a split's share leaves idle or short splits only at some lengths.
        counts = _SWEEP if forms.framework.name != "jax" else (2049,)
        for keys in dict.fromkeys(min(forms.length(n), forms.longest) for n in counts):
            yield from steps.only([low_scores], SINGLE, keys, *thin)
        for name in joined:
            yield from steps.only([accuracy], SINGLE, past_edge, name, *ragged, *thin)
