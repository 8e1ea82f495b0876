"""Turning the forms that a plan asks for into steps, each once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from xattn.conformance._probes.gradients import gradients
from xattn.conformance._runner import tags
from xattn.conformance._runner.forms import Forms
from xattn.conformance._runner.steps import Probe, Step, probes_for
from xattn.conformance._runner.tags import Form, Tag

Steps = Iterator[Step]

_AHEAD = 2  # How many backward passes may be waiting for their compilation.


@dataclass
class Scheduler:
    forms: Forms
    # Starts to compile a backward step, if the framework compiles, and says whether it has.
    prepare: Callable[[Step], bool]
    _waiting: dict[Form, Step] = field(default_factory=dict)

    def form(self, *wanted: Tag, backward: bool = True) -> Steps:
        """The forward probes of a form and then its backward one, unless they have run."""
        forms, form = self.forms, Form(wanted)
        shape = forms.shape(form)
        if form not in forms.checked:
            for probe in probes_for(shape, forms.dtype, forms.cost(shape)):
                yield Step(probe, shape, form)
        step = Step(gradients, shape, form | {tags.GRADIENTS})
        is_new = step.form not in forms.checked and step.form not in self._waiting
        if backward and self.has_backward and is_new and not forms.is_refused(step.form):
            # It compiles beside the forward probes of the next forms.
            if self.prepare(step):
                self._waiting[step.form] = step
            else:
                yield step
        yield from self.catch_up(_AHEAD)

    def ragged(self, *wanted: Tag) -> Steps:
        """A form with unequal sequences. An empty one could take decoding off its own path."""
        decodes = tags.SINGLE in wanted or self.forms.single_query
        empty = [] if decodes else self.forms.taken(tags.EMPTY)
        yield from self.form(*wanted, tags.UNEQUAL, *empty)

    def only(self, probes: list[Probe], *wanted: Tag) -> Steps:
        """These probes on a form, which does not count as checked for that."""
        form = Form(wanted)
        return (Step(probe, self.forms.shape(form), form, covers=False) for probe in probes)

    def only_backward(self, probe: Probe, *wanted: Tag) -> Steps:
        """The same for a probe of the backward pass, if the function has one."""
        if self.has_backward:
            yield from self.only([probe], tags.GRADIENTS, *wanted)

    def catch_up(self, most: int = 0) -> Steps:
        """The backward steps that are waiting, but for the newest `most`."""
        while len(self._waiting) > most:
            yield self._waiting.pop(next(iter(self._waiting)))

    @property
    def has_backward(self) -> bool:
        return self.forms.framework.differentiable and self.forms.spec.gradients

    def takes(self, tag: Tag) -> bool:
        """Whether the function has taken this kind of queries: chunks, a single one or `L > S`."""
        return tag == tags.SINGLE if self.forms.single_query else tag in self.forms.tags_checked()

    def few_queries(self) -> list[Tag]:
        """Chunks and single queries, as far as the function takes them."""
        return [tag for tag in (tags.CHUNK, tags.SINGLE) if self.takes(tag)]
