"""Which steps run, in which order, for each effort."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from xattn.conformance._probes.accuracy import accuracy
from xattn.conformance._probes.distribution import entropy
from xattn.conformance._probes.gradients import backward_state, gradients
from xattn.conformance._probes.invariance import batch_invariance
from xattn.conformance._probes.leaks import leak
from xattn.conformance._probes.masks import alignment, mask
from xattn.conformance._probes.purity import repeatability
from xattn.conformance._probes.repeats import rare_backward_faults, rare_faults
from xattn.conformance._runner.arrays import FAR_OFFSETS, VIEWS, ZERO_STRIDES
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
    base_shape,
)
from xattn.conformance._runner.scheduler import Scheduler, Steps
from xattn.conformance._runner.serving import page_steps, sequence_steps, split_steps
from xattn.conformance._runner.shape import (
    SHARED,
    UNEQUAL,
)
from xattn.conformance._runner.spec import FEATURES
from xattn.conformance._runner.steps import Step

ENTROPY_DEPTHS = (16, 64, 256)
_SOAK_LENGTH = 70_001  # A position or a count of keys that needs 17 bits


@dataclass
class Plan:
    """The steps for one dtype. It is lazy: later steps depend on what earlier ones find."""

    steps: Scheduler
    effort: str = "normal"
    is_first: bool = True  # Only the first dtype gets the longest square call of its effort.
    entropies: bool = False  # Whether a quick run measures them too

    @property
    def forms(self) -> Forms:
        return self.steps.forms

    def __iter__(self) -> Steps:
        is_quick = self.effort == "quick"
        yield from self.steps.form(backward=not is_quick)
        yield from self._window()
        yield from self._sample() if is_quick else self._every_pair()
        yield from self.steps.catch_up()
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
            yield from self.steps.only([mask], forms.length(max(reach + 14, 256)))

    def _sample(self) -> Steps:
        """A few forms that hold many tags each."""
        forms, features, gpu = self.forms, self.forms.spec.features, self.forms.framework.gpu
        if self.entropies:
            yield from self._entropy()
        yield from self.steps.form(*long_form(forms, LONG if self.is_first else 150))
        medium = forms.length(299 if self.is_first else 70)
        for tags in ((CHUNK, NARROW_VALUES, VIEWS[0]), (SINGLE, GROUPED)):
            yield from self.steps.form(
                *forms.taken(medium, *self.steps.offered(*tags)), backward=gpu
            )
        # When a kernel refuses one of the features, the others get another turn.
        for _ in features:
            taken = forms.taken(*features, *self.steps.offered(GROUPED), forms.length(70))
            if not Form(taken).isdisjoint(features):
                yield from self.steps.form(*taken)
        if forms.spec.storage != "dense":
            small_pages = self.steps.offered(Size(PAGE_SIZE, 5))
            yield from self.steps.ragged(*forms.taken(*self.steps.offered(CHUNK), *small_pages))
            yield from self.steps.ragged(*forms.taken(*self.steps.offered(SINGLE), medium))
            yield from self.steps.ragged(forms.length(70))
            if forms.spec.storage == "paged":
                yield from self.steps.form(SHARED, UNEQUAL, forms.length(70))
        yield from self._training()
        if gpu:
            for name in features:
                yield from self.steps.form(name, forms.length(299))
            yield from self.steps.form(SINGLE, GROUPED, forms.length(LONG), *features)

    def _every_pair(self) -> Steps:
        """Simple forms alone, and then every pair of tags in both passes."""
        forms, spec = self.forms, self.forms.spec
        is_jax = forms.framework.name == "jax"  # Each shape and pass costs a compilation.
        # Plain chunks and single queries come first, since they settle where the queries stand.
        for tag in forms.factors[0]:
            yield from self.steps.form(tag, backward=False)
        if self.steps.takes(CHUNK) and spec.storage != "paged":
            yield from self.steps.form(TALL, backward=not is_jax)
        for name in spec.features:
            yield from self.steps.form(name)
        if "kv_lengths" in spec.features and CHUNK in forms.tags:
            yield from self.steps.form("kv_lengths", CHUNK)
        yield from self.steps.form(*spec.features)
        yield from self.steps.form(forms.length(1), backward=False)
        yield from self.steps.form(ONE_HEAD, forms.length(65), backward=False)
        if not spec.heads and "h" in spec.layout:
            yield from self.steps.form(MANY_HEADS)
        yield from self._entropy()
        yield from self.steps.form(forms.length(256))
        for name in spec.features:
            yield from self.steps.form(name, forms.length(299), backward=not is_jax)
        if spec.storage != "dense":
            yield from sequence_steps(self.steps)
        if spec.storage == "paged":
            yield from page_steps(self.steps)
        yield from self._training()

        for backward in (False, True)[: 1 + self.steps.has_backward]:
            for form in covering(forms, backward=backward):
                yield from self.steps.form(*form.difference(FEATURES, BROADCASTS))
                yield from self.steps.form(*form)
                if spec.storage != "dense":
                    yield from self.steps.ragged(*form)
                if backward:  # `covering` picks its next form by what has run
                    yield from self.steps.catch_up()
            yield from self.steps.catch_up()

        # In the design, a broadcast may meet only axes that have size 1 in any case.
        dense = [name for name in ("mask", "bias") if name in spec.features]
        calls = [dense] if is_jax and dense else [[name] for name in dense]
        for names, tag in product(calls, BROADCASTS):
            yield from self.steps.form(*names, tag)
        thin = forms.thin
        yield from self.steps.form(forms.length(LONG), *thin)
        if spec.features:
            yield from self.steps.form(forms.length(LONG), *thin, *forms.taken(*spec.features))
        if spec.storage != "dense":
            yield from self.steps.ragged(forms.length(LONG), *thin)
        # These run few probes, which could name only a symptom of what the forms above explain.
        yield from split_steps(self.steps)
        if self.is_first:
            yield from self.steps.form(forms.longest, *thin)

    def _training(self) -> Steps:
        """Broadcast arrays, and what a training loop does between and after the two passes."""
        forms = self.forms
        if not forms.framework.has_views:
            return
        yield from self.steps.form(ZERO_STRIDES)
        if self.steps.has_backward:
            extras = [*forms.taken(*forms.spec.features)] + [UNEQUAL] * (
                forms.spec.storage != "dense"
            )
            for tags in dict.fromkeys([(), tuple(extras)]):
                yield from self.steps.only([backward_state], GRADIENTS, *tags)

    def _invariance(self) -> Steps:
        forms = self.forms
        if "batch-invariance" not in forms.spec.require:
            # As a convention it is worth few calls, and on JAX only shapes that are compiled.
            medium = [forms.length(150)] * (forms.framework.name != "jax")
            yield from self.steps.only([batch_invariance] * self.is_first, *medium)
            return
        yield from self.steps.only([batch_invariance], forms.length(299))
        # Kernels split long keys among their workers, by how much other work there is.
        for tag in (CHUNK, SINGLE):
            if self.steps.decodes if tag == SINGLE else self.steps.takes(tag):
                for length in dict.fromkeys([forms.length(LONG), forms.longest]):
                    tags = forms.taken(tag, length, *self.steps.offered(GROUPED))
                    yield from self.steps.only([batch_invariance], *tags)

    def _entropy(self) -> Steps:
        forms = self.forms
        for head_dim in (64,) if forms.spec.head_dim else ENTROPY_DEPTHS:
            tags = [Size(HEAD_DIM, head_dim)] * (head_dim != 64)
            if not forms.single_query:
                yield from self.steps.form(*tags, backward=False)
                yield Step(entropy, base_shape(forms.spec, head_dim), Form(tags))

    def _models(self) -> Steps:
        whole, prefill, decoding = MODELS
        if not self.forms.single_query:
            yield from self.steps.only([repeatability, mask, leak, accuracy], whole)
            yield from self.steps.only([gradients] * self.steps.has_backward, whole, GRADIENTS)
            yield from self.steps.only([accuracy], prefill)
        if not self.forms.is_refused(Form({SINGLE})):
            yield from self.steps.only([alignment, accuracy], decoding)

    def _soak(self) -> Steps:
        forms, (whole, _, decoding) = self.forms, MODELS
        for tag in (CHUNK, SINGLE):
            if self.steps.decodes if tag == SINGLE else self.steps.takes(tag):
                yield from self.steps.form(tag, forms.length(_SOAK_LENGTH), *forms.thin)
        if self.is_first:
            yield from self.steps.form(forms.length(FARTHEST), *forms.thin)
        if forms.framework.has_views:
            yield from self.steps.form(FAR_OFFSETS, backward=False)
        yield from self.steps.catch_up()
        ragged = [UNEQUAL] * (forms.spec.storage != "dense")
        if not forms.single_query:
            yield from self.steps.only([rare_faults], whole, *ragged)
            yield from self.steps.only(
                [rare_backward_faults] * self.steps.has_backward, whole, GRADIENTS
            )
        if not forms.is_refused(Form({SINGLE})):
            yield from self.steps.only([rare_faults], decoding, *ragged)


def long_form(forms: Forms, length: int = LONG) -> Form:
    """The long square call of a quick run."""
    heads = [ONE_KEY_HEAD] * (not forms.spec.kv_heads)
    return Form(forms.taken(forms.length(length), *heads, *forms.thin))
