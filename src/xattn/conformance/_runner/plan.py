"""Which probe runs on which form. The order makes the first failure a cause, not a symptom."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from xattn.conformance._probes.accuracy import accuracy, rescaling
from xattn.conformance._probes.distribution import distribution, entropy
from xattn.conformance._probes.dropout import dropout
from xattn.conformance._probes.features import empty_rows, options_for, visibility
from xattn.conformance._probes.gradients import gradients, prepare_gradients
from xattn.conformance._probes.leaks import hidden_nan, leak
from xattn.conformance._probes.magnitudes import magnitude, precision
from xattn.conformance._probes.masks import alignment, mask
from xattn.conformance._probes.purity import independence, repeatability
from xattn.conformance._probes.scale import scale
from xattn.conformance._runner.arrays import VIEWS
from xattn.conformance._runner.covering import covering
from xattn.conformance._runner.forms import (
    BROADCASTS,
    CHUNK,
    GRADIENTS,
    GROUPED,
    LONG,
    MANY_HEADS,
    MODELS,
    NARROW_VALUES,
    ONE_HEAD,
    ONE_KEY_HEAD,
    SINGLE,
    TALL,
    Form,
    Forms,
    base_shape,
)
from xattn.conformance._runner.spec import FEATURES, Shape
from xattn.conformance._runner.subject import Subject

Probe = Callable[[Subject, Shape], None]

ENTROPY_DEPTHS = (16, 64, 256)
_AHEAD = 2  # How many backward passes may be waiting for their compilation.

# Each probe, with the highest cost of a call (`Forms.cost`) at which it runs unless another fails.
_ANY = float("inf")
_PLAIN: dict[Probe, float] = {
    repeatability: 2e6,
    independence: 5e5,
    alignment: _ANY,
    mask: _ANY,
    distribution: 1e6,
    precision: 1e5,
    scale: 6e6,
    leak: 2e6,
    rescaling: _ANY,
    magnitude: 2e6,
    accuracy: _ANY,
    hidden_nan: 1e5,
    empty_rows: 1e5,
}
_WITH_FEATURES: dict[Probe, float] = {
    repeatability: 1e5,
    visibility: _ANY,
    dropout: _ANY,
    accuracy: _ANY,
    leak: 1e6,
    magnitude: 1e5,
    hidden_nan: 1e5,
    empty_rows: 1e5,
}


@dataclass(frozen=True)
class Step:
    """One probe on one shape, which has this form."""

    probe: Probe
    shape: Shape
    form: Form = frozenset()


def probes_for(shape: Shape, cost: float = 0) -> list[Probe]:
    """The forward probes that apply to this shape and are worth their cost, in order."""
    applies: dict[Probe, bool] = {
        alignment: shape.queries != shape.keys,
        dropout: "dropout" in shape.features,
        empty_rows: shape.queries > shape.keys or bool(shape.features),
    }
    limits = _WITH_FEATURES if shape.features else _PLAIN
    return [probe for probe, most in limits.items() if cost <= most and applies.get(probe, True)]


def full_plan(subject: Subject, forms: Forms, *, far: bool = True) -> Iterator[Step]:
    """Every pair of tags in both passes. It is lazy: later steps depend on what earlier ones find.

    Without `far` it leaves out the longest square call, which costs the most.
    """
    spec, waiting = subject.spec, dict[Form, Step]()
    is_jax = subject.framework.name == "jax"  # Each shape and pass costs a compilation.

    def steps(*tags: str, backward: bool = True) -> Iterator[Step]:
        """On JAX a backward pass compiles beside the forward probes of the next forms."""
        for step in _steps(subject, forms, Form(tags), backward=backward):
            if not (step.probe is gradients and is_jax and subject.has_gradients):
                yield step
            elif step.form not in waiting and not forms.is_refused(step.form):
                subject.options = options_for(subject, step.shape)
                prepare_gradients(subject, step.shape)
                waiting[step.form] = step
        yield from catch_up(_AHEAD)

    def catch_up(most: int = 0) -> Iterator[Step]:
        while len(waiting) > most:
            yield waiting.pop(next(iter(waiting)))

    yield from steps()
    # Plain chunks and single queries come first, since they settle where the queries stand.
    for tag in forms.factors[0]:
        yield from steps(tag, backward=False)
    if Form({CHUNK}) in forms.checked and not forms.is_refused(Form({CHUNK})):
        yield from steps(TALL, backward=False)
    for name in spec.features:
        yield from steps(name)
    if "kv_lengths" in spec.features and CHUNK in forms.tags:
        yield from steps("kv_lengths", CHUNK)
    yield from steps(*spec.features)
    yield from steps(forms.length(1), backward=False)
    yield from steps(ONE_HEAD, forms.length(65), backward=False)
    if not spec.heads and "h" in spec.layout:
        yield from steps(MANY_HEADS)
    yield from _entropy_steps(subject, forms)
    yield from steps(forms.length(256))
    for name in spec.features:
        yield from steps(name, forms.length(299), backward=not is_jax)

    for backward in (False, True)[: 1 + _has_backward(subject)]:
        for form in covering(forms, backward=backward):
            yield from steps(*form.difference(FEATURES, BROADCASTS))
            yield from steps(*form)
            if backward:  # `covering` picks its next form by what has run
                yield from catch_up()
        yield from catch_up()

    # In the design, a broadcast may meet only axes that have size 1 in any case.
    dense = [name for name in ("mask", "bias") if name in spec.features]
    calls = [dense] if is_jax and dense else [[name] for name in dense]
    for names, tag in product(calls, BROADCASTS):
        yield from steps(*names, tag)
    thin = _thin(forms)
    yield from steps(forms.length(LONG), *thin)
    if spec.features:
        yield from steps(forms.length(LONG), *thin, *_taken(forms, *spec.features))
    if far:
        yield from steps(forms.longest, *thin)
    yield from catch_up()
    if subject.framework.gpu:
        yield from _model_steps(subject, forms)


def brief_plan(subject: Subject, forms: Forms, *, entropies: bool = False) -> Iterator[Step]:
    """A few forms that hold many tags each, for when every shape costs a compilation."""
    features = subject.spec.features
    yield from _steps(subject, forms, Form(), backward=False)
    if entropies:
        yield from _entropy_steps(subject, forms)
    yield from _steps(subject, forms, brief_long_form(forms))
    for tags in ({CHUNK, NARROW_VALUES, VIEWS[0]}, {SINGLE, GROUPED}):
        form = Form(_taken(forms, forms.length(299), *sorted(tags & forms.tags)))
        yield from _steps(subject, forms, form, backward=subject.framework.gpu)
    # When a kernel refuses one of the features, the others get another turn.
    for _ in features:
        form = Form(_taken(forms, *features, GROUPED, forms.length(70)))
        if not form.isdisjoint(features):
            yield from _steps(subject, forms, form)
    if subject.framework.gpu:
        for name in features:
            yield from _steps(subject, forms, Form({name, forms.length(299)}))
        yield from _steps(subject, forms, Form({SINGLE, GROUPED, forms.length(LONG), *features}))
        yield from _model_steps(subject, forms)


def brief_long_form(forms: Forms) -> Form:
    return Form(_taken(forms, forms.length(LONG), ONE_KEY_HEAD, *_thin(forms)))


def _steps(subject: Subject, forms: Forms, form: Form, *, backward: bool = True) -> Iterator[Step]:
    """The forward probes of a form and then its backward one, unless they have run."""
    shape = forms.shape(form)
    if form not in forms.checked:
        yield from (Step(probe, shape, form) for probe in probes_for(shape, forms.cost(shape)))
    if backward and _has_backward(subject) and form | {GRADIENTS} not in forms.checked:
        yield Step(gradients, shape, form | {GRADIENTS})


def _has_backward(subject: Subject) -> bool:
    return subject.framework.differentiable and subject.spec.gradients


def _taken(forms: Forms, *tags: str) -> list[str]:
    """As many of these tags as the function has not refused together."""
    kept: list[str] = []
    for tag in tags:
        kept += [] if forms.is_refused(Form({*kept, tag})) else [tag]
    return kept


def _thin(forms: Forms) -> list[str]:
    """A small D if the function takes one, since that makes long calls cheaper."""
    return [] if forms.spec.head_dim else _taken(forms, "D = 16")


def _entropy_steps(subject: Subject, forms: Forms) -> Iterator[Step]:
    for head_dim in (64,) if forms.spec.head_dim else ENTROPY_DEPTHS:
        form = Form({f"D = {head_dim}"} - {"D = 64"})
        if not forms.single_query:
            yield from _steps(subject, forms, form, backward=False)
            yield Step(entropy, base_shape(forms.spec, head_dim), form)


def _model_steps(subject: Subject, forms: Forms) -> Iterator[Step]:
    for name in MODELS:
        form = Form({name})
        shape = forms.shape(form)
        if shape.queries == shape.keys or not forms.is_refused(Form({SINGLE})):
            whole = name.startswith("GPT-2")
            probes = (repeatability, mask, leak) if whole else (alignment,)
            yield from (Step(probe, shape, form) for probe in (*probes, accuracy))
            if whole and _has_backward(subject):
                yield Step(gradients, shape, form | {GRADIENTS})
