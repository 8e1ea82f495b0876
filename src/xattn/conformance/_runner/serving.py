"""The plan's steps for what serving kernels do: unequal sequences, pages and split keys."""

from xattn.conformance._probes.accuracy import accuracy, low_scores, rescaling
from xattn.conformance._probes.gradients import gradients
from xattn.conformance._probes.masks import mask
from xattn.conformance._runner import tags
from xattn.conformance._runner.scheduler import Scheduler, Steps
from xattn.conformance._runner.shape import LONG, tile_edge
from xattn.conformance._runner.tags import UNEQUAL, Form, Size, Tag

# The rounding of a split's share leaves idle or short splits only at some lengths.
_SPLIT_LENGTHS = sorted(factor * 2**n + 1 for factor in (4, 5, 6, 7) for n in range(3, 10))
# Pages that tiles of 16 to 512 keys divide, and pages that such tiles straddle.
_MORE_PAGE_SIZES = (2, 8, 32, 64, 80, 128, 144, 272, 528)


def _step_kinds(steps: Scheduler) -> list[list[Tag]]:
    """The tags of a chunk and of a decoding step, where those differ from the base call."""
    return [] if steps.forms.single_query else [[tag] for tag in steps.few_queries()]


def sequence_steps(steps: Scheduler) -> Steps:
    """What only packed and paged calls can have, for prefill, chunks and decoding."""
    forms, medium = steps.forms, steps.forms.length(299)
    kinds = [[], *_step_kinds(steps)]
    for kind in kinds:
        yield from steps.form(UNEQUAL, *kind)
        if not forms.single_query:
            yield from steps.form(UNEQUAL, tags.EMPTY, *kind)
        if kind or forms.single_query:
            yield from steps.form(UNEQUAL, tags.KEYLESS, *kind, *forms.spec.features)
        yield from steps.form(UNEQUAL, medium, *kind)
        for name in forms.spec.features:
            yield from steps.ragged(name, forms.length(70), *kind)
        if forms.spec.storage == "paged":
            yield from steps.form(tags.SHARED, UNEQUAL, medium, *kind)
            yield from steps.form(tags.COMMON_PREFIX, UNEQUAL, medium, *kind)
            yield from steps.only([accuracy], tags.COMMON_PREFIX, medium, *kind)
    fewest = kinds[-1]
    yield from steps.form(UNEQUAL, tags.MANY_SEQUENCES, *fewest)
    if steps.takes(tags.SINGLE):
        crowd = [UNEQUAL, tags.MANY_SEQUENCES, *fewest, forms.length(500), *forms.small_head]
        if forms.cost(forms.shape(Form(crowd))) < 1e7:  # Its keys need 17 bits to count.
            yield from steps.only([accuracy], *crowd)
        yield from steps.form(UNEQUAL, tags.KEYLESS, forms.length(LONG), *fewest, *forms.small_head)
    if steps.takes(tags.CHUNK) and forms.spec.length_multiple == 1:
        yield from steps.form(UNEQUAL, tags.BALANCED, tags.CHUNK)
    if steps.takes(tags.TALL):
        yield from steps.form(UNEQUAL, tags.TALL)
        yield from steps.form(UNEQUAL, tags.TALL, medium)


def page_steps(steps: Scheduler) -> Steps:
    """Several pages of each of many sizes, and a pool whose page numbers need 17 bits."""
    forms, kinds = steps.forms, _step_kinds(steps) or [[]]
    for size in () if forms.spec.page_size else _MORE_PAGE_SIZES:
        sizes = [Size(tags.PAGE_SIZE, size), forms.length(max(3 * size + 1, 70)), *forms.small_head]
        for kind in kinds:
            yield from steps.only([accuracy], UNEQUAL, *kind, *sizes)
    if forms.framework.has_views:
        small_pages = forms.offered(Size(tags.PAGE_SIZE, 1))
        taken = forms.taken(tags.HIGH_PAGES, *small_pages, *forms.small_head)
        shape = forms.shape(Form(taken))
        if shape.paging and shape.paging.size * shape.kv_heads * shape.head_dim <= 1024:
            yield from steps.form(*taken)


def split_steps(steps: Scheduler) -> Steps:
    """Long keys that a kernel would split, with a last split that early queries cannot see."""
    forms, small_head = steps.forms, steps.forms.small_head
    past_edge = [forms.length(tile_edge(forms.longest.value - 1) + 2), *small_head]
    if steps.takes(tags.CHUNK):
        yield from steps.only([mask, rescaling, accuracy], tags.CHUNK, *past_edge)
    if steps.takes(tags.TALL) and not forms.framework.compiles:
        yield from steps.only([mask, accuracy], tags.TALL, forms.length(299), *small_head)
        yield from steps.only_backward(gradients, tags.TALL, forms.length(299), *small_head)
    if steps.takes(tags.SINGLE):
        lengths = (2049,) if forms.framework.compiles else _SPLIT_LENGTHS
        for keys in dict.fromkeys(min(forms.length(n), forms.longest) for n in lengths):
            yield from steps.only([low_scores], tags.SINGLE, keys, *small_head)
        # A sink must count once, and lse and ALiBi must be joined across the splits.
        for name in ("alibi", "sinks", "lse"):
            if name in forms.spec.features:
                yield from steps.only([accuracy], tags.SINGLE, name, *past_edge, *forms.unequal)
