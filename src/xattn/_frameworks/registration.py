"""Registers the ``xattn::`` operators once PyTorch is imported, before or after xattn.

A saved program names them, and may be loaded before any tensor has reached xattn.
"""

import importlib
import sys
from contextlib import suppress
from typing import Any


def _register() -> None:
    # A PyTorch that xattn cannot use must not break an import. The first call on a tensor raises.
    with suppress(Exception):
        importlib.import_module("xattn._frameworks.torch")


class _AfterTorch:
    """An import hook that lets the later finders find PyTorch, and waits until it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [finder for finder in later if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenRegister(spec.loader)
        return spec


class _ThenRegister:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        # If one of xattn's own modules is importing PyTorch, its package registers them.
        if "xattn._frameworks.torch" not in sys.modules:
            _register()


def register_torch_operators() -> None:
    if sys.modules.get("torch") is not None:
        _register()
    else:
        sys.meta_path.insert(0, _AfterTorch())
