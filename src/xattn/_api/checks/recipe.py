"""The checks whose answer serves every call with these dtypes, this head size and these settings.

For one token they take as long as the kernel, and every layer of a model repeats them at every
step. So their answer is kept. Lengths, offsets and arrays are no part of it.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.options import (
    IMPLEMENTATIONS,
    LAYOUTS,
    PRECISIONS,
    check_dropout,
    check_flag,
    check_name,
    check_softcap,
    check_window,
)
from xattn._api.checks.scale import split_scale
from xattn._api.checks.window import split_window
from xattn._api.keywords import DEFAULTS
from xattn._core.array import Arrays
from xattn._core.call import Spec
from xattn._frameworks.base import Framework
from xattn._frameworks.lookup import framework_of
from xattn._kernels.base import Request
from xattn._memo import Memo

Given = dict[str, Any]  # options as the user gave them

# The options that a recipe depends on. `_make_recipe` sees no others.
_SETTINGS = {
    name: DEFAULTS[name]
    for name in (
        *("causal", "window", "scale", "softcap", "dropout"),
        *("layout", "return_lse", "precision", "implementation"),
    )
}
_PLAIN = frozenset((type(None), bool, int, float, str))


class Recipe(NamedTuple):
    framework: Framework
    request: Request
    spec: Spec  # with no offset, length or function yet


recipes: Memo[Recipe] = Memo()


def find_recipe(arrays: Arrays, options: Given) -> tuple[Recipe, Arrays, Given]:
    """The recipe, and the arguments as it takes them: converted, if they were unusual."""
    key = _key(arrays, options)
    if key is not None and (kept := recipes.get(key)):
        return kept, arrays, options
    framework, converted = check_arrays(arrays)
    # A setting that is an array with unknown values becomes another option.
    if options.get("window") is not None:
        window, mask_mod = split_window(options["window"], options.get("mask_mod"), framework)
        options = options | {"window": window, "mask_mod": mask_mod}
    scale, scale_array = split_scale(options.get("scale"), framework, converted["q"])
    options = options | {"scale": scale, "scale_array": scale_array}

    settings = {name: options.get(name, default) for name, default in _SETTINGS.items()}
    recipe = _make_recipe(framework, converted, settings)
    if key is not None and converted is arrays:
        recipes.keep(key, recipe)
    return recipe, converted, options


def _key(arrays: Arrays, options: Given) -> Hashable | None:
    """All that the checks read. None unless the arrays and the settings are plain."""
    framework = framework_of(arrays["q"])
    types = None if framework is None else framework.describe(arrays.values())
    if types is None:
        return None
    key = [types, arrays["q"].shape[-1:]]
    for name, value in options.items():
        if name in _SETTINGS:
            # 1, 1.0 and True are equal, but are not checked alike.
            kinds = tuple(map(type, value)) if type(value) is tuple else (type(value),)
            if not _PLAIN.issuperset(kinds):
                return None
            key += name, value, kinds
    return tuple(key)


def _make_recipe(framework: Framework, arrays: Arrays, settings: Given) -> Recipe:
    check_name("implementation", settings["implementation"], IMPLEMENTATIONS)
    check_name("layout", settings["layout"], LAYOUTS)
    check_name("precision", settings["precision"], PRECISIONS)
    check_flag("return_lse", settings["return_lse"])
    q = arrays["q"]
    left, right = check_window(settings["window"], settings["causal"])
    spec = Spec(
        left=left,
        right=right,
        scale=settings["scale"],
        softcap=check_softcap(settings["softcap"], settings["scale"], framework.work_name(q)),
        dropout=check_dropout(settings["dropout"]),
        layout=settings["layout"],
        precision=settings["precision"] if q.dtype == framework.xp.float32 else "highest",
    )
    request = Request(
        framework, settings["implementation"], framework.platform(q), bool(settings["return_lse"])
    )
    return Recipe(framework, request, spec)
