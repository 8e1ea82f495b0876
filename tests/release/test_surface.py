"""Each release's names, signatures, flags and JSON keys are all still there. More may be added."""

import functools
import json

import numpy as np
import pytest
from backends import need
from release import surface

import xattn


def recorded(name):
    """Return `(entry, what it held)` for each entry of this file in each release."""
    return [
        pytest.param(entry, held, id=f"{release}-{entry}")
        for release, folder in surface.RELEASES.items()
        for entry, held in json.loads((folder / f"{name}.json").read_text("utf-8")).items()
    ]


def breaks(old, new):
    """Return how a call that fits the old parameters could fail, or mean something else."""

    def positional(parameters):
        return [name for name, text in parameters.items() if text.startswith("POSITIONAL")]

    found = [f"{n} was {text}, is {new.get(n)}" for n, text in old.items() if new.get(n) != text]
    if positional(new)[: len(positional(old))] != positional(old):
        found.append(f"the order was {positional(old)}, is {positional(new)}")
    added = {name: text for name, text in new.items() if name not in old}
    return found + [f"{n} is required" for n, t in added.items() if "=" not in t and "VAR" not in t]


@pytest.mark.parametrize(("module", "old"), recorded("names"))
def test_names_keep_their_signatures_and_defaults(module, old):
    for package in surface.MODULES[module]:
        need(package)
    new = surface.public_names(module)
    assert not old.keys() - new.keys()
    found = {name: breaks(old[name], new[name] or {}) for name in old if old[name] is not None}
    assert not {name: changes for name, changes in found.items() if changes}


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, extra=0, *, c=None, more=2, **rest: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=2, *, c=None: None, False),
        (lambda a, *, b=1, c=None: None, False),
        (lambda a, extra=0, b=1, *, c=None: None, False),
        (lambda a, b=1, *, c=None, more: None, False),
    ],
    ids=["additions", "removed", "default", "kind", "order", "required"],
)
def test_the_comparison_allows_only_additions(function, compatible):
    old = surface.parameters(lambda a, b=1, *, c=None: None)
    assert (not breaks(old, surface.parameters(function))) == compatible


def test_attributes_outside_all():
    assert isinstance(xattn.__version__, str)
    for name in ("flax", "transformers"):
        need(name)
        assert getattr(xattn.integrations, name).__name__ == f"xattn.integrations.{name}"


@pytest.mark.parametrize(("command", "old"), recorded("flags"))
def test_flags_keep_their_arguments_and_choices(command, old):
    parser = surface.parsers()[command]
    new = surface.flags(parser)
    assert not old.keys() - new.keys()
    for flag, was in old.items():
        assert new[flag].nargs == was["nargs"], flag
        for choice in was["choices"]:
            assert getattr(parser.parse_args([flag, choice]), new[flag].dest) in (choice, [choice])


@functools.cache
def json_keys(source):
    if source in surface.REPORTS:
        return surface.key_paths(surface.REPORTS[source]().to_dict())
    return surface.key_paths(surface.json_output(source))


@pytest.mark.parametrize(("source", "old"), recorded("keys"))
def test_commands_and_reports_keep_their_json_keys(source, old):
    assert not set(old) - json_keys(source)


def test_an_explanation_keeps_its_fields():
    x = np.ones((2, 4))
    found = xattn.explain(x, x, x, implementation="tiled")
    assert found.kernel == "tiled" and isinstance(found.skipped, dict)
