"""Which steps run, in which order, for each effort."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product

from xattn.conformance._probes.accuracy import accuracy, rescaling
from xattn.conformance._probes.distribution import entropy
from xattn.conformance._probes.gradients import backward_state, gradients
from xattn.conformance._probes.invariance import batch_invariance
from xattn.conformance._probes.leaks import leak
from xattn.conformance._probes.masks import alignment, mask
from xattn.conformance._probes.purity import repeatability
from xattn.conformance._probes.repeats import rare_backward_faults, rare_faults
from xattn.conformance._runner.arrays import FAR_OFFSETS, HIGH_PAGES, VIEWS, ZERO_STRIDES
from xattn.conformance._runner.covering import covering
from xattn.conformance._runner.forms import (
    BROADCASTS,
    CHUNK,
    FARTHEST,
    GRADIENTS,
    GROUPED,
    HEAD_DIM,
    LONG,
    MANY_HEADS,
    MANY_SEQUENCES,
    MODELS,
    NARROW_VALUES,
    ONE_HEAD,
    ONE_KEY_HEAD,
    PAGE_SIZE,
    SINGLE,
    TALL,
    Form,
    Forms,
    Size,
    Tag,
    base_shape,
)
from xattn.conformance._runner.shape import (
    BALANCED,
    COMMON_PREFIX,
    EMPTY,
    KEYLESS,
    SHARED,
    UNEQUAL,
)
from xattn.conformance._runner.spec import FEATURES
from xattn.conformance._runner.steps import Probe, Step, probes_for

ENTROPY_DEPTHS = (16, 64, 256)
_AHEAD = 2  # How many backward passes may be waiting for their compilation.
_SOAK_LENGTH = 70_001  # A position or a count of keys that needs 17 bits

Steps = Iterator[Step]


@dataclass
class Plan:
    """The steps for one dtype. It is lazy: later steps depend on what earlier ones find."""

    forms: Forms
    dtype: str
    effort: str = "normal"
    is_first: bool = True  # Only the first dtype gets the longest square call of its effort.
    entropies: bool = False  # Whether a quick run measures them too
    # Starts to compile a backward step, if the framework compiles, and says whether it has.
    prepare: Callable[[Step], bool] = lambda step: False
    _waiting: dict[Form, Step] = field(default_factory=dict)

    def __iter__(self) -> Steps:
        is_quick = self.effort == "quick"
        yield from self._form(backward=not is_quick)
        yield from self._window()
        yield from self._sample() if is_quick else self._every_pair()
        yield from self._catch_up()
        yield from self._invariance()
        if self.forms.framework.gpu or self.effort == "soak":
            yield from self._models()
        if self.effort == "soak":
            yield from self._soak()

    def _window(self) -> Steps:
        """A declared window is judged on a square call, before `L != S` can confuse the matter."""
        forms = self.forms
        reach = max(side or 0 for side in forms.spec.band)
        if base_shape(forms.spec).keys - 2 <= reach < FARTHEST:
            yield from self._only([mask], forms.length(max(reach + 14, 256)))

    def _sample(self) -> Steps:
        """A few forms that hold many tags each."""
        forms, features, gpu = self.forms, self.forms.spec.features, self.forms.framework.gpu
        if self.entropies:
            yield from self._entropy()
        yield from self._form(*long_form(forms, LONG if self.is_first else 150))
        medium = forms.length(299 if self.is_first else 70)
        for tags in ((CHUNK, NARROW_VALUES, VIEWS[0]), (SINGLE, GROUPED)):
            yield from self._form(*forms.taken(medium, *self._offered(*tags)), backward=gpu)
        # When a kernel refuses one of the features, the others get another turn.
        for _ in features:
            taken = forms.taken(*features, *self._offered(GROUPED), forms.length(70))
            if not Form(taken).isdisjoint(features):
                yield from self._form(*taken)
        if forms.spec.storage != "dense":
            small_pages = self._offered(Size(PAGE_SIZE, 5))
            yield from self._ragged(*forms.taken(*self._offered(CHUNK), *small_pages))
            yield from self._ragged(*forms.taken(*self._offered(SINGLE), medium))
            yield from self._ragged(forms.length(70))
            if forms.spec.storage == "paged":
                yield from self._form(SHARED, UNEQUAL, forms.length(70))
        yield from self._training()
        if gpu:
            for name in features:
                yield from self._form(name, forms.length(299))
            yield from self._form(SINGLE, GROUPED, forms.length(LONG), *features)

    def _every_pair(self) -> Steps:
        """Simple forms alone, and then every pair of tags in both passes."""
        forms, spec = self.forms, self.forms.spec
        is_jax = forms.framework.name == "jax"  # Each shape and pass costs a compilation.
        # Plain chunks and single queries come first, since they settle where the queries stand.
        for tag in forms.factors[0]:
            yield from self._form(tag, backward=False)
        if self._takes(CHUNK) and spec.storage != "paged":
            yield from self._form(TALL, backward=not is_jax)
        for name in spec.features:
            yield from self._form(name)
        if "kv_lengths" in spec.features and CHUNK in forms.tags:
            yield from self._form("kv_lengths", CHUNK)
        yield from self._form(*spec.features)
        yield from self._form(forms.length(1), backward=False)
        yield from self._form(ONE_HEAD, forms.length(65), backward=False)
        if not spec.heads and "h" in spec.layout:
            yield from self._form(MANY_HEADS)
        yield from self._entropy()
        yield from self._form(forms.length(256))
        for name in spec.features:
            yield from self._form(name, forms.length(299), backward=not is_jax)
        if spec.storage != "dense":
            yield from self._serving()
        yield from self._splits()
        yield from self._training()

        for backward in (False, True)[: 1 + self._has_backward]:
            for form in covering(forms, backward=backward):
                yield from self._form(*form.difference(FEATURES, BROADCASTS))
                yield from self._form(*form)
                if spec.storage != "dense":
                    yield from self._ragged(*form)
                if backward:  # `covering` picks its next form by what has run
                    yield from self._catch_up()
            yield from self._catch_up()

        # In the design, a broadcast may meet only axes that have size 1 in any case.
        dense = [name for name in ("mask", "bias") if name in spec.features]
        calls = [dense] if is_jax and dense else [[name] for name in dense]
        for names, tag in product(calls, BROADCASTS):
            yield from self._form(*names, tag)
        thin = _thin(forms)
        yield from self._form(forms.length(LONG), *thin)
        if spec.features:
            yield from self._form(forms.length(LONG), *thin, *forms.taken(*spec.features))
        if spec.storage != "dense":
            yield from self._ragged(forms.length(LONG), *thin)
        if self.is_first:
            yield from self._form(forms.longest, *thin)

    def _serving(self) -> Steps:
        """What only packed and paged calls can have, for prefill, chunks and decoding."""
        forms, medium = self.forms, self.forms.length(299)
        kinds: list[list[Tag]] = [[]]
        kinds += [[tag] for tag in (CHUNK, SINGLE) if self._takes(tag)]
        for kind in kinds:
            yield from self._form(UNEQUAL, *kind)
            if not forms.single_query:
                yield from self._form(UNEQUAL, EMPTY, *kind)
            if kind or forms.single_query:
                yield from self._form(UNEQUAL, KEYLESS, *kind, *forms.spec.features)
            yield from self._form(UNEQUAL, medium, *kind)
            for name in forms.spec.features:
                yield from self._ragged(name, forms.length(70), *kind)
            if forms.spec.storage == "paged":
                yield from self._form(SHARED, UNEQUAL, medium, *kind)
                yield from self._form(COMMON_PREFIX, UNEQUAL, medium, *kind)
        yield from self._form(UNEQUAL, MANY_SEQUENCES, *kinds[-1])
        if self._takes(SINGLE) or forms.single_query:
            crowd = [UNEQUAL, MANY_SEQUENCES, *kinds[-1], forms.length(500), *_thin(forms)]
            if forms.cost(forms.shape(Form(crowd))) < 1e7:  # Its keys need 17 bits to count.
                yield from self._only([accuracy], *crowd)
            yield from self._form(UNEQUAL, KEYLESS, forms.length(LONG), *kinds[-1], *_thin(forms))
        if self._takes(CHUNK) and forms.spec.length_multiple == 1:
            yield from self._form(UNEQUAL, BALANCED, CHUNK)
        if self._takes(TALL):
            yield from self._form(UNEQUAL, TALL)
            yield from self._form(UNEQUAL, TALL, medium)
        if forms.spec.storage == "paged" and forms.framework.has_views:
            tags = forms.taken(HIGH_PAGES, *self._offered(Size(PAGE_SIZE, 1)), *_thin(forms))
            shape = forms.shape(Form(tags))
            if shape.paging and shape.paging.size * shape.kv_heads * shape.head_dim <= 1024:
                yield from self._form(*tags)

    def _splits(self) -> Steps:
        """Long keys that a kernel would split, with a last split that early queries cannot see."""
        forms, thin = self.forms, _thin(self.forms)
        past_edge = forms.length(2 ** max((forms.longest.value - 2).bit_length() - 1, 0) + 2)
        if self._takes(CHUNK):
            yield from self._only([mask, rescaling, accuracy], CHUNK, past_edge, *thin)
        if self._takes(TALL) and forms.framework.name != "jax":
            yield from self._only([mask, accuracy], TALL, forms.length(299), *thin)
            yield from self._only(
                [gradients] * self._has_backward, GRADIENTS, TALL, forms.length(299), *thin
            )
        # A sink must count once, and lse and ALiBi must be joined across the splits.
        joined = [name for name in ("alibi", "sinks", "lse") if name in forms.spec.features]
        if self._takes(SINGLE) or forms.single_query:
            ragged = [UNEQUAL] * (forms.spec.storage != "dense")
            for name in joined:
                yield from self._only([accuracy], SINGLE, past_edge, name, *ragged, *thin)

    def _training(self) -> Steps:
        """Broadcast arrays, and what a training loop does between and after the two passes."""
        forms = self.forms
        if not forms.framework.has_views:
            return
        yield from self._form(ZERO_STRIDES)
        if self._has_backward:
            extras = [*forms.taken(*forms.spec.features)] + [UNEQUAL] * (
                forms.spec.storage != "dense"
            )
            for tags in dict.fromkeys([(), tuple(extras)]):
                yield from self._only([backward_state], GRADIENTS, *tags)

    def _invariance(self) -> Steps:
        forms = self.forms
        if "batch-invariance" not in forms.spec.require:
            # As a convention it is worth few calls, and on JAX only shapes that are compiled.
            medium = [forms.length(150)] * (forms.framework.name != "jax")
            yield from self._only([batch_invariance] * self.is_first, *medium)
            return
        yield from self._only([batch_invariance], forms.length(299))
        # Kernels split long keys among their workers, by how much other work there is.
        for tag in (CHUNK, SINGLE):
            if self._takes(tag) or (forms.single_query and tag == SINGLE):
                for length in dict.fromkeys([forms.length(LONG), forms.longest]):
                    tags = forms.taken(tag, length, *self._offered(GROUPED))
                    yield from self._only([batch_invariance], *tags)

    def _entropy(self) -> Steps:
        forms = self.forms
        for head_dim in (64,) if forms.spec.head_dim else ENTROPY_DEPTHS:
            tags = [Size(HEAD_DIM, head_dim)] * (head_dim != 64)
            if not forms.single_query:
                yield from self._form(*tags, backward=False)
                yield Step(entropy, base_shape(forms.spec, head_dim), Form(tags))

    def _models(self) -> Steps:
        whole, prefill, decoding = MODELS
        if not self.forms.single_query:
            yield from self._only([repeatability, mask, leak, accuracy], whole)
            yield from self._only([gradients] * self._has_backward, whole, GRADIENTS)
            yield from self._only([accuracy], prefill)
        if not self.forms.is_refused(Form({SINGLE})):
            yield from self._only([alignment, accuracy], decoding)

    def _soak(self) -> Steps:
        forms, (whole, _, decoding) = self.forms, MODELS
        for tag in (CHUNK, SINGLE):
            if self._takes(tag) or (forms.single_query and tag == SINGLE):
                yield from self._form(tag, forms.length(_SOAK_LENGTH), *_thin(forms))
        if self.is_first:
            yield from self._form(forms.length(FARTHEST), *_thin(forms))
        if forms.framework.has_views:
            yield from self._form(FAR_OFFSETS, backward=False)
        yield from self._catch_up()
        ragged = [UNEQUAL] * (forms.spec.storage != "dense")
        if not forms.single_query:
            yield from self._only([rare_faults], whole, *ragged)
            yield from self._only([rare_backward_faults] * self._has_backward, whole, GRADIENTS)
        if not forms.is_refused(Form({SINGLE})):
            yield from self._only([rare_faults], decoding, *ragged)

    def _form(self, *tags: Tag, backward: bool = True) -> Steps:
        """The forward probes of a form and then its backward one, unless they have run."""
        forms, form = self.forms, Form(tags)
        shape = forms.shape(form)
        if form not in forms.checked:
            for probe in probes_for(shape, self.dtype, forms.cost(shape)):
                yield Step(probe, shape, form)
        step = Step(gradients, shape, form | {GRADIENTS})
        is_new = step.form not in forms.checked and step.form not in self._waiting
        if backward and self._has_backward and is_new and not forms.is_refused(step.form):
            # It compiles beside the forward probes of the next forms.
            if self.prepare(step):
                self._waiting[step.form] = step
            else:
                yield step
        yield from self._catch_up(_AHEAD)

    def _ragged(self, *tags: Tag) -> Steps:
        """A form with unequal sequences. An empty one could take decoding off its own path."""
        decodes = SINGLE in tags or self.forms.single_query
        yield from self._form(*tags, UNEQUAL, *([] if decodes else self.forms.taken(EMPTY)))

    def _only(self, probes: list[Probe], *tags: Tag) -> Steps:
        """These probes on a form, which does not count as checked for that."""
        form = Form(tags)
        return (Step(probe, self.forms.shape(form), form, covers=False) for probe in probes)

    def _catch_up(self, most: int = 0) -> Steps:
        while len(self._waiting) > most:
            yield self._waiting.pop(next(iter(self._waiting)))

    @property
    def _has_backward(self) -> bool:
        return self.forms.framework.differentiable and self.forms.spec.gradients

    def _takes(self, tag: Tag) -> bool:
        return tag in self.forms.tags_checked() and not self.forms.single_query

    def _offered(self, *tags: Tag) -> list[Tag]:
        """Those of the tags that the declarations and the backend leave."""
        return [tag for tag in tags if tag in self.forms.tags]


def long_form(forms: Forms, length: int = LONG) -> Form:
    """The long square call of a quick run."""
    heads = [ONE_KEY_HEAD] * (not forms.spec.kv_heads)
    return Form(forms.taken(forms.length(length), *heads, *_thin(forms)))


def _thin(forms: Forms) -> list[Tag]:
    """A small D if the function takes one, since that makes long calls cheaper."""
    return [] if forms.spec.head_dim else forms.taken(Size(HEAD_DIM, 16))
