"""The release's names, signatures, flags and JSON keys are all still there. More may be added."""

import json

import pytest
from backends import need
from release import surface

import xattn


def recorded(name):
    return json.loads((surface.RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def breaks(old, new):
    """Return how a call that fits the old parameters could fail, or mean something else."""

    def positional(parameters):
        return [name for name, text in parameters.items() if text.startswith("POSITIONAL")]

    found = [f"{n} was {text}, is {new.get(n)}" for n, text in old.items() if new.get(n) != text]
    if positional(new)[: len(positional(old))] != positional(old):
        found.append(f"the order was {positional(old)}, is {positional(new)}")
    added = {name: text for name, text in new.items() if name not in old}
    return found + [f"{n} is required" for n, t in added.items() if "=" not in t and "VAR" not in t]


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_keep_their_signatures_and_defaults(module):
    for package in surface.MODULES[module]:
        need(package)
    old, new = recorded("names")[module], surface.public_names(module)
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


@pytest.mark.parametrize("command", recorded("flags"))
def test_flags_keep_their_arguments_and_choices(command):
    parser, old = surface.parsers()[command], recorded("flags")[command]
    new = surface.flags(parser)
    assert not old.keys() - new.keys()
    for flag, was in old.items():
        assert new[flag].nargs == was["nargs"], flag
        for choice in was["choices"]:
            assert getattr(parser.parse_args([flag, choice]), new[flag].dest) in (choice, [choice])


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_commands_keep_their_json_keys(command):
    assert not set(recorded("keys")[command]) - surface.key_paths(surface.json_output(command))


@pytest.mark.parametrize("name", surface.REPORTS)
def test_reports_keep_their_json_keys(name):
    assert not set(recorded("keys")[name]) - surface.key_paths(surface.REPORTS[name]().to_dict())
