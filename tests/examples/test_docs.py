"""Every Python block of the README and the docs runs, and their links lead somewhere."""

import re
import sys
import tomllib
import types

import pytest
from backends import need, need_nnx
from scripts import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
OPTIONAL = re.compile(r"^(?:import|from) (torch|jax|flax|transformers|matplotlib)\b", re.MULTILINE)


def python_blocks(page):
    """Yield each block, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            yield "\n" * text.count("\n", 0, block.start(2)) + block[2]


def as_case(page):
    downloads = any(".from_pretrained(" in code for code in python_blocks(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.network] if downloads else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if any(python_blocks(page))])
@pytest.mark.slow
def test_python_blocks_run(page, tmp_path, monkeypatch):
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look their module up
    monkeypatch.chdir(tmp_path)
    for code in python_blocks(page):
        for package in OPTIONAL.findall(code):
            need(package)
        if "from flax import nnx" in code:
            need_nnx()
        exec(compile(code, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_install_without_llvmlite_names_every_other_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    command = f"$ pip install --only-binary :all: {' '.join(sorted(names - {'llvmlite'}))}\n"
    assert command in (ROOT / "docs/platforms.md").read_text(encoding="utf-8")
