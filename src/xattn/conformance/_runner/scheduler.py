"""Turning the forms that a plan asks for into steps, each once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from xattn.conformance._probes.gradients import gradients
from xattn.conformance._runner.forms import (
    GRADIENTS,
    SINGLE,
    Form,
    Forms,
    Tag,
)
from xattn.conformance._runner.shape import (
    EMPTY,
    UNEQUAL,
)
from xattn.conformance._runner.steps import Probe, Step, probes_for

Steps = Iterator[Step]

_AHEAD = 2  # How many backward passes may be waiting for their compilation.


@dataclass
class Scheduler:
    forms: Forms
    dtype: str
    # Starts to compile a backward step, if the framework compiles, and says whether it has.
    prepare: Callable[[Step], bool] = lambda step: False
    _waiting: dict[Form, Step] = field(default_factory=dict)

    def form(self, *tags: Tag, backward: bool = True) -> Steps:
        """The forward probes of a form and then its backward one, unless they have run."""
        forms, form = self.forms, Form(tags)
        shape = forms.shape(form)
        if form not in forms.checked:
            for probe in probes_for(shape, self.dtype, forms.cost(shape)):
                yield Step(probe, shape, form)
        step = Step(gradients, shape, form | {GRADIENTS})
        is_new = step.form not in forms.checked and step.form not in self._waiting
        if backward and self.has_backward and is_new and not forms.is_refused(step.form):
            # It compiles beside the forward probes of the next forms.
            if self.prepare(step):
                self._waiting[step.form] = step
            else:
                yield step
        yield from self.catch_up(_AHEAD)

    def ragged(self, *tags: Tag) -> Steps:
        """A form with unequal sequences. An empty one could take decoding off its own path."""
        decodes = SINGLE in tags or self.forms.single_query
        yield from self.form(*tags, UNEQUAL, *([] if decodes else self.forms.taken(EMPTY)))

    def only(self, probes: list[Probe], *tags: Tag) -> Steps:
        """These probes on a form, which does not count as checked for that."""
        form = Form(tags)
        return (Step(probe, self.forms.shape(form), form, covers=False) for probe in probes)

    def catch_up(self, most: int = 0) -> Steps:
        while len(self._waiting) > most:
            yield self._waiting.pop(next(iter(self._waiting)))

    @property
    def has_backward(self) -> bool:
        return self.forms.framework.differentiable and self.forms.spec.gradients

    def takes(self, tag: Tag) -> bool:
        return tag in self.forms.tags_checked() and not self.forms.single_query

    @property
    def decodes(self) -> bool:
        """Whether the function takes a single query."""
        return self.takes(SINGLE) or self.forms.single_query

    def offered(self, *tags: Tag) -> list[Tag]:
        """Those of the tags that the declarations and the backend leave."""
        return [tag for tag in tags if tag in self.forms.tags]
