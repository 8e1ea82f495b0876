"""Reads what `XATTN_DUMP_DIR` gets from calls that are made as in a new process."""

import sys
from contextlib import contextmanager

import pytest
from backends import forget_answers

from xattn._compile.llvm import jit


@contextmanager
def dumped(folder):
    """Gives a dict, which at the end holds the text of each file, by pass and name."""
    files = {}
    forget_answers()
    if launch := sys.modules.get("xattn._compile.triton.launch"):
        launch.generate.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XATTN_DUMP_DIR", str(folder))
        patch.setattr(jit, "_compiled", {})
        try:
            yield files
        finally:
            forget_answers()
    for path in folder.glob("*/*"):
        pass_name = path.parent.name.split("-")[0]
        files.setdefault(pass_name, {})[path.name] = path.read_text(encoding="utf-8")
