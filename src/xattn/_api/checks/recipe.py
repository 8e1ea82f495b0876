"""What the checks find for arrays of these dtypes and shapes, with these settings.

For one token the checks take as long as the kernel, and every layer of a model repeats them at
every step. So their answer is kept. ``kv_lengths``, ``q_offset`` and the options that are arrays
are no part of it, and if k and v have grown, only their shapes are checked again.
"""

from typing import Any, NamedTuple

from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.settings import SETTINGS, UserOptions, check_settings
from xattn._api.checks.shapes import Sizes, check_shapes
from xattn._api.layout import repeat_key_heads
from xattn._core.array import Arrays
from xattn._core.call import Spec, check_lengths
from xattn._frameworks.base import Framework
from xattn._frameworks.lookup import framework_of
from xattn._kernels.base import Request
from xattn._memo import Memo

_PLAIN = frozenset((type(None), bool, int, float, str))


class Recipe(NamedTuple):
    framework: Framework
    request: Request
    spec: Spec  # with no offset, length or function yet
    sizes: Sizes


recipes: Memo[Recipe] = Memo()
recipes_for_any_keys: Memo[Recipe] = Memo()  # whose `sizes` are those of some other k and v


def find_recipe(arrays: dict[str, Any], options: UserOptions) -> tuple[Recipe, Arrays, UserOptions]:
    """The recipe, and the arguments as it takes them: converted, if they were unusual."""
    framework = framework_of(arrays["q"])
    memory = None if framework is None else framework.describe_memory(arrays.values())
    settings = None if memory is None else _plain_settings(options)
    if memory is None or settings is None:
        return _make_recipe(arrays, options)
    if recipe := recipes.get((memory, settings)):
        return recipe, arrays, options

    q_memory, *_ = memory
    kind = q_memory, *[x.dtype for x in arrays.values()], settings
    if recipe := recipes_for_any_keys.get(kind):
        sizes = _check_sizes(recipe.framework, arrays, recipe.spec.layout)
    else:
        recipe, converted, options = _make_recipe(arrays, options)
        if converted is not arrays:  # as by autocast. A kept recipe would skip that
            return recipe, converted, options
        sizes = recipes_for_any_keys.keep(kind, recipe).sizes
    recipe = recipe._replace(sizes=sizes._replace(memory=memory))
    return recipes.keep((memory, settings), recipe), arrays, options


def _make_recipe(
    arrays: dict[str, Any], options: UserOptions
) -> tuple[Recipe, Arrays, UserOptions]:
    framework, arrays = check_arrays(arrays)
    request, spec, options = check_settings(framework, arrays["q"], options)
    sizes = _check_sizes(framework, arrays, spec.layout)
    if sizes.groups != 1 and sizes.kv_heads != 1:
        arrays, sizes = repeat_key_heads(arrays, sizes, framework)
    return Recipe(framework, request, spec, sizes), arrays, options


def _check_sizes(framework: Framework, arrays: Arrays, layout: str) -> Sizes:
    sizes = check_shapes(arrays, layout)
    if not framework.execution.rewrites_python():  # there a limit would bound a dynamic size
        check_lengths(sizes.queries, sizes.keys)
    return sizes


def _plain_settings(options: UserOptions) -> tuple[object, ...] | None:
    """The settings as a key, if they are all plain values."""
    key: list[object] = []
    for name, value in options.items():
        if name in SETTINGS:
            # 1, 1.0 and True are equal, but are not checked alike.
            kinds = tuple(map(type, value)) if type(value) is tuple else (type(value),)
            if not _PLAIN.issuperset(kinds):
                return None
            key += name, value, kinds
    return tuple(key)
