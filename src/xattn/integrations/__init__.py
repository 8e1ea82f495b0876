"""xattn inside other libraries: `torch`, `jax`, `transformers` and `flax`. Each is an extra.

>>> import xattn
>>> xattn.integrations.transformers.register()
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("flax", "jax", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
