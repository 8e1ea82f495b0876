"""Which steps run, in which order, for each effort.

Every function here is a generator, since later steps depend on what earlier ones find.
"""

from itertools import product

from xattn.conformance._probes.accuracy import accuracy
from xattn.conformance._probes.distribution import entropy
from xattn.conformance._probes.gradients import backward_state, gradients
from xattn.conformance._probes.invariance import batch_invariance
from xattn.conformance._probes.leaks import leak
from xattn.conformance._probes.masks import alignment, mask
from xattn.conformance._probes.purity import repeatability
from xattn.conformance._probes.repeats import rare_backward_faults, rare_faults
from xattn.conformance._runner import tags
from xattn.conformance._runner.covering import covering
from xattn.conformance._runner.forms import FARTHEST, Forms, base_shape
from xattn.conformance._runner.scheduler import Scheduler, Steps
from xattn.conformance._runner.serving import page_steps, sequence_steps, split_steps
from xattn.conformance._runner.shape import LONG
from xattn.conformance._runner.spec import FEATURES
from xattn.conformance._runner.steps import Step
from xattn.conformance._runner.tags import Form, Size

ENTROPY_DEPTHS = (16, 64, 256)
_SOAK_LENGTH = 70_001  # A position or a count of keys that needs 17 bits


def plan(
    steps: Scheduler, effort: str = "normal", *, is_first: bool = True, entropies: bool = False
) -> Steps:
    """The steps for one dtype.

    Only the first dtype gets the longest square call of its effort. With `entropies`, a quick run
    measures them too.
    """
    yield from steps.form(backward=effort != "quick")
    yield from _window(steps)
    if effort == "quick":
        if entropies:
            yield from _entropy(steps)
        yield from _sample(steps, is_first)
    else:
        yield from _one_tag_at_a_time(steps)
        yield from _every_pair(steps)
        yield from _long_calls(steps, is_first)
    yield from steps.catch_up()
    yield from _invariance(steps, is_first)
    if steps.forms.framework.gpu or effort == "soak":
        yield from _model_sizes(steps)
    if effort == "soak":
        yield from _soak(steps, is_first)


def long_form(forms: Forms, length: int = LONG) -> Form:
    """The long square call of a quick run."""
    heads = [] if forms.spec.kv_heads else [tags.ONE_KEY_HEAD]
    return Form(forms.taken(forms.length(length), *heads, *forms.small_head))


def _window(steps: Scheduler) -> Steps:
    """A declared window is judged on a square call, before `L != S` can confuse the matter."""
    forms = steps.forms
    reach = max(side or 0 for side in forms.spec.band)
    if base_shape(forms.spec).keys - 2 <= reach < FARTHEST:
        yield from steps.only([mask], forms.length(max(reach + 14, 256)))


def _sample(steps: Scheduler, is_first: bool) -> Steps:
    """A few forms that hold many tags each."""
    forms, features, gpu = steps.forms, steps.forms.spec.features, steps.forms.framework.gpu
    yield from steps.form(*long_form(forms, LONG if is_first else 150))
    medium = forms.length(299 if is_first else 70)
    for wanted in ((tags.CHUNK, tags.NARROW_VALUES, tags.TRANSPOSED), (tags.SINGLE, tags.GROUPED)):
        yield from steps.form(*forms.taken(medium, *forms.offered(*wanted)), backward=gpu)
    # When a kernel refuses one of the features, the others get another turn.
    for _ in features:
        taken = forms.taken(*features, *forms.offered(tags.GROUPED), forms.length(70))
        if not Form(taken).isdisjoint(features):
            yield from steps.form(*taken)
    if forms.spec.storage != "dense":
        yield from steps.ragged(*forms.taken(*forms.offered(tags.CHUNK, Size(tags.PAGE_SIZE, 5))))
        yield from steps.ragged(*forms.taken(*forms.offered(tags.SINGLE), medium))
        yield from steps.ragged(forms.length(70))
    if forms.spec.storage == "paged":
        yield from steps.form(tags.SHARED, tags.UNEQUAL, forms.length(70))
    yield from _training(steps)
    if gpu:
        for name in features:
            yield from steps.form(name, forms.length(299))
        yield from steps.form(tags.SINGLE, tags.GROUPED, forms.length(LONG), *features)


def _one_tag_at_a_time(steps: Scheduler) -> Steps:
    forms, spec, compiles = steps.forms, steps.forms.spec, steps.forms.framework.compiles
    # Plain chunks and single queries come first, since they settle where the queries stand.
    for tag in forms.factors["queries"]:
        yield from steps.form(tag, backward=False)
    if steps.takes(tags.CHUNK) and spec.storage != "paged":
        yield from steps.form(tags.TALL, backward=not compiles)
    for name in spec.features:
        yield from steps.form(name)
    if "kv_lengths" in spec.features and forms.offered(tags.CHUNK):
        yield from steps.form("kv_lengths", tags.CHUNK)
    yield from steps.form(*spec.features)
    yield from steps.form(forms.length(1), backward=False)
    yield from steps.form(tags.ONE_HEAD, forms.length(65), backward=False)
    if not spec.heads and "h" in spec.layout:
        yield from steps.form(tags.MANY_HEADS)
    yield from _entropy(steps)
    yield from steps.form(forms.length(256))
    for name in spec.features:
        yield from steps.form(name, forms.length(299), backward=not compiles)
    if spec.storage != "dense":
        yield from sequence_steps(steps)
    if spec.storage == "paged":
        yield from page_steps(steps)
    yield from _training(steps)


def _every_pair(steps: Scheduler) -> Steps:
    forms, spec = steps.forms, steps.forms.spec
    for backward in (False, True) if steps.has_backward else (False,):
        for form in covering(forms, backward=backward):
            yield from steps.form(*form.difference(FEATURES, tags.BROADCASTS))
            yield from steps.form(*form)
            if spec.storage != "dense":
                yield from steps.ragged(*form)
            if backward:  # `covering` picks its next form by what has run
                yield from steps.catch_up()
        yield from steps.catch_up()

    # In the design, a broadcast may meet only axes that have size 1 in any case.
    dense = [name for name in ("mask", "bias") if name in spec.features]
    calls = [dense] if forms.framework.compiles and dense else [[name] for name in dense]
    for names, tag in product(calls, tags.BROADCASTS):
        yield from steps.form(*names, tag)


def _long_calls(steps: Scheduler, is_first: bool) -> Steps:
    """These run few probes, which could name only a symptom of what shorter calls explain."""
    forms, spec, small_head = steps.forms, steps.forms.spec, steps.forms.small_head
    yield from steps.form(forms.length(LONG), *small_head)
    if spec.features:
        yield from steps.form(forms.length(LONG), *small_head, *forms.taken(*spec.features))
    if spec.storage != "dense":
        yield from steps.ragged(forms.length(LONG), *small_head)
    yield from split_steps(steps)
    if is_first:
        yield from steps.form(forms.longest, *small_head)


def _training(steps: Scheduler) -> Steps:
    """Broadcast arrays, and what a training loop does between and after the two passes."""
    forms = steps.forms
    if not forms.framework.has_views:
        return
    yield from steps.form(tags.ZERO_STRIDES)
    extras = [*forms.taken(*forms.spec.features), *forms.unequal]
    yield from steps.only_backward(backward_state)
    if extras:
        yield from steps.only_backward(backward_state, *extras)


def _invariance(steps: Scheduler, is_first: bool) -> Steps:
    forms = steps.forms
    if "batch-invariance" in forms.spec.require:
        yield from steps.only([batch_invariance], forms.length(299))
        # Kernels split long keys among their workers, by how much other work there is.
        lengths = dict.fromkeys([forms.length(LONG), forms.longest])
        for queries, length in product(steps.few_queries(), lengths):
            taken = forms.taken(queries, length, *forms.offered(tags.GROUPED))
            yield from steps.only([batch_invariance], *taken)
    elif is_first:
        # As a convention it is worth few calls, and no new compilation.
        medium = [] if forms.framework.compiles else [forms.length(150)]
        yield from steps.only([batch_invariance], *medium)


def _entropy(steps: Scheduler) -> Steps:
    spec = steps.forms.spec
    if steps.forms.single_query:
        return
    for head_dim in (64,) if spec.head_dim else ENTROPY_DEPTHS:
        form = Form() if head_dim == 64 else Form({Size(tags.HEAD_DIM, head_dim)})
        yield from steps.form(*form, backward=False)
        yield Step(entropy, base_shape(spec, head_dim), form)


def _model_sizes(steps: Scheduler) -> Steps:
    if not steps.forms.single_query:
        yield from steps.only([repeatability, mask, leak, accuracy], tags.GPT2)
        yield from steps.only_backward(gradients, tags.GPT2)
        yield from steps.only([accuracy], tags.LLAMA)
    if steps.forms.taken(tags.SINGLE):
        yield from steps.only([alignment, accuracy], tags.LLAMA_DECODING)


def _soak(steps: Scheduler, is_first: bool) -> Steps:
    forms = steps.forms
    for queries in steps.few_queries():
        yield from steps.form(queries, forms.length(_SOAK_LENGTH), *forms.small_head)
    if is_first:
        yield from steps.form(forms.length(FARTHEST), *forms.small_head)
    if forms.framework.has_views:
        yield from steps.form(tags.FAR_OFFSETS, backward=False)
    yield from steps.catch_up()
    if not forms.single_query:
        yield from steps.only([rare_faults], tags.GPT2, *forms.unequal)
        yield from steps.only_backward(rare_backward_faults, tags.GPT2)
    if forms.taken(tags.SINGLE):
        yield from steps.only([rare_faults], tags.LLAMA_DECODING, *forms.unequal)
