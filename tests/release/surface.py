"""Describe what programs rely on, as JSON data: public names, flags and JSON keys."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
from pathlib import Path
from unittest import mock

import numpy as np

import xattn
from xattn import cli, conformance

RECORDED = Path(__file__).parent / "recorded"
RELEASES = {"v1": RECORDED, "v2": RECORDED / "v2"}
# Each public module, and the packages that it needs.
FIRST_MODULES = {
    "xattn": (),
    "xattn.cli": (),
    "xattn.conformance": (),
    "xattn.cost": (),
    "xattn.integrations.flax": ("flax",),
    "xattn.integrations.transformers": ("torch", "transformers"),
}
MODULES = FIRST_MODULES | {
    "xattn.mods": (),
    "xattn.integrations.jax": ("jax",),
    "xattn.integrations.torch": ("torch",),
}
SMALL = "--backend numpy --dtype float32 --json"
COMMANDS = (
    f"check --implementation tiled {SMALL}",
    f"check release.surface:sees_ahead --max-length 32 {SMALL}",
    "cost --json",
    f"cost --measure --heads 2 --head-dim 4 --lengths 16 32 {SMALL}",
)


def sees_ahead(q, k, v):
    """Not causal, so its report holds failures and their examples."""
    return xattn.attention(q, k, v, window=(None, 1))


REPORTS = {
    "check": lambda: conformance.check(
        sees_ahead, backend="numpy", dtypes=["float32"], max_length=32
    ),
    "check_causal": lambda: conformance.check_causal(lambda x: x[::-1], np.eye(6), axis=0),
}


def parameters(function):
    """Return `{name: "KIND"}`, or `"KIND=default"` where there is a default, in order."""
    return {
        name: p.kind.name + ("" if p.default is p.empty else f"={p.default!r}")
        for name, p in inspect.signature(function).parameters.items()
    }


def public_names(module_name):
    """Return each exported name and class member, with its parameters if it is a function."""
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        is_record = dataclasses.is_dataclass(value)
        found[name] = parameters(value) if inspect.isfunction(value) or is_record else None
        if inspect.isclass(value) and not issubclass(value, Exception):
            fields = dataclasses.fields(value) if is_record else ()
            found |= {f"{name}.{field.name}": None for field in fields}
            for key, member in inspect.getmembers(value):
                if not key.startswith("_"):
                    found[f"{name}.{key}"] = parameters(member) if callable(member) else None
    return found


def parsers():
    """Return the parser of `xattn` and of each subcommand, by the words that call it."""
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        cli.main([])
    root = parse.call_args.args[0]
    (commands,) = (a.choices for a in root._actions if a.nargs == argparse.PARSER)
    return {"xattn": root} | {f"xattn {name}": parser for name, parser in commands.items()}


def flags(parser):
    """Return the action of each flag and positional argument."""
    return {
        flag: action
        for action in parser._actions
        if action.nargs != argparse.PARSER
        for flag in action.option_strings or [action.dest]
    }


def json_output(command):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        cli.main(command.split())
    return json.loads(out.getvalue())


def key_paths(data, prefix=""):
    """Return every key as a path, such as `reports[].results[].status`."""
    if isinstance(data, list):
        return set().union(*(key_paths(item, f"{prefix}[]") for item in data))
    if not isinstance(data, dict):
        return set()
    paths = {f"{prefix}.{key}".removeprefix("."): value for key, value in data.items()}
    return set(paths).union(*(key_paths(value, path) for path, value in paths.items()))
