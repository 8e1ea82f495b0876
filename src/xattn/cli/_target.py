"""Finding the function that `my_file.py:fn` or `pkg.mod:fn` names."""

import difflib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from xattn._text import describe_error
from xattn.cli._console import UsageError
from xattn.conformance._runner.run import WHOLE_MODELS, takes_one_input
from xattn.conformance._runner.target import Function

_BACKEND_OF = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "flax": "jax"}


def load_target(target: str, extras: Sequence[str] = ()) -> Function:
    """The function, which must take q, k, v and these further arguments."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"the target {target!r} must be FILE.py:FUNCTION or MODULE:FUNCTION")
    found: object = _import(source)
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            fix = f"did you mean {close[0]}?" if close else "name a function of q, k and v in it"
            raise UsageError(f"{source} has no {name}: {fix}")
        found = getattr(found, part)
    if inspect.isclass(found):
        raise UsageError(f"{name} is a class: make an instance in {source}, and name that")
    if not callable(found):
        raise UsageError(f"{name} is {type(found).__name__}: name a function of q, k and v")
    try:
        inspect.signature(found).bind("q", "k", "v", *extras)
    except ValueError:
        pass  # A built-in function may have no signature to read.
    except TypeError as error:
        if takes_one_input(found):
            message = f"{name} takes one input, not q, k and v. {WHOLE_MODELS}"
            raise UsageError(message) from error
        call = f"{name}({', '.join(['q', 'k', 'v', *extras])})"
        fix = "wrap it in a function that can, or if its arrays are packed or paged, see --storage"
        raise UsageError(f"{name} cannot be called as {call} ({error}): {fix}") from error
    return found


def _import(source: str) -> ModuleType:
    path = Path(source)
    is_file = source.endswith(".py") or len(path.parts) > 1
    if is_file and not (path.suffix == ".py" and path.is_file()):
        raise UsageError(f"there is no Python file {source}: check the path")
    # As with `python FILE` and `python -m MODULE`, the code may import its neighbours.
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing in ("torch", "jax"):
            fix = f"install it with pip install 'xattn[{missing}]'"
        elif missing and f"{source}.".startswith(f"{missing}."):
            fix = "install it, or give a file as FILE.py:FUNCTION"
        else:
            fix = "it must import without error, with any script under if __name__ == '__main__'"
        raise UsageError(f"cannot import {source} ({describe_error(error)}): {fix}") from error


def _import_file(path: Path) -> ModuleType:
    # The name is private, so that a file called jax.py or random.py replaces no real module.
    spec = importlib.util.spec_from_file_location("_xattn_target", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def guess_backend(fn: Function) -> str:
    """The framework that the function's module imports: NumPy, if neither of the others."""
    inner = inspect.unwrap(getattr(fn, "func", fn))
    module = sys.modules.get(getattr(inner, "__module__", ""))
    origins = [
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        for value in (fn, inner, *(vars(module).values() if module else ()))
    ]
    found = {_BACKEND_OF.get(str(origin).partition(".")[0]) for origin in origins}
    if {"torch", "jax"} <= found:
        raise UsageError("the target imports both PyTorch and JAX: pass --backend torch or jax")
    return next((name for name in ("torch", "jax") if name in found), "numpy")
