"""Every example in a docstring of the package runs, and prints what it shows."""

import doctest
import importlib
from pathlib import Path

import pytest
from backends import need, need_nnx

import xattn

PACKAGE = Path(xattn.__file__).parent
OPTIONAL = ("torch", "jax", "flax", "transformers")
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): text
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in (text := path.read_text(encoding="utf-8"))
}


@pytest.mark.parametrize("name", SOURCES)
def test_examples_run(name):
    prompts = [line for line in SOURCES[name].splitlines() if line.lstrip().startswith(">>> ")]
    for package in OPTIONAL:
        if package in name or any(package in line for line in prompts):
            need(package)
    if any("nnx" in line for line in prompts):
        need_nnx()
    results = doctest.testmod(importlib.import_module(name), verbose=False)
    # doctest passes over some docstrings in silence, such as those of nested functions.
    assert (results.failed, results.attempted) == (0, len(prompts))
