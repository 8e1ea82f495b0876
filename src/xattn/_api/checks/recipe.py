"""What the checks find for arrays of these dtypes and shapes, with these settings.

For one token the checks take as long as the kernel, and every layer of a model repeats them at
every step. So their answer is kept. The lengths, the offsets and all array options but ``mask`` and
``bias`` are no part of it. If k and v have grown, only their length is checked again.
"""

from collections.abc import Hashable
from operator import is_
from typing import Any, NamedTuple

from xattn._api.checks.array_options import CHECKS, ArrayOptions
from xattn._api.checks.arrays import check_arrays
from xattn._api.checks.settings import SETTINGS, UserOptions, check_settings
from xattn._api.checks.shapes import Sizes, check_shapes
from xattn._api.layout import geometry_in_call, repeat_key_heads
from xattn._core.array import Array, Arrays
from xattn._core.call import Spec, check_lengths
from xattn._frameworks.base import Framework, Memory
from xattn._frameworks.lookup import framework_of
from xattn._kernels.base import Request
from xattn._memo import Memo

_PLAIN = frozenset((type(None), bool, int, float, str))
_PAIRWISE = "mask", "bias"  # their checks read no value, and only reshape them


class Recipe(NamedTuple):
    framework: Framework
    request: Request
    spec: Spec  # with no length or function yet. A recipe that is kept has the default offset
    sizes: Sizes


recipes: Memo[Recipe] = Memo()
recipes_for_any_keys: Memo[Recipe] = Memo()  # whose `sizes` are those of some other k and v


def find_recipe(arrays: dict[str, Any], options: UserOptions) -> tuple[Recipe, Arrays, UserOptions]:
    """The recipe, the arrays as it takes them, and the options that are left to check."""
    framework = framework_of(arrays["q"])
    memory = None if framework is None else framework.describe_memory(arrays.values())
    if framework is None or memory is None:
        return _make_recipe(arrays, options)
    settings, pairwise, others = _sort(options, type(arrays["q"]))
    key = memory, settings, framework.describe_memory(pairwise.values()) if pairwise else ()
    if None in key:
        return _make_recipe(arrays, options)
    given = arrays | pairwise if pairwise else arrays
    if recipe := recipes.get(key):
        return recipe, given, others

    kind, keys = _but_for_length(memory, options.get("layout"))
    recipe = recipes_for_any_keys.get((kind, settings))
    if recipe is None:
        recipe, converted, rest = _make_recipe(arrays, options)
        if not all(map(is_, converted.values(), arrays.values())):
            return recipe, converted, rest  # as by autocast. A kept recipe would skip that
        recipe = recipe._replace(sizes=recipe.sizes._replace(kind=object()))
        recipes_for_any_keys.keep((kind, settings), recipe)
    recipe = _with_keys(recipe, keys, memory[1], memory[-1])
    if pairwise:
        with_pairwise = _with_pairwise(recipe, arrays["q"], pairwise)
        if with_pairwise is None:
            return recipe, arrays, pairwise | others
        recipe = with_pairwise
    return recipes.keep(key, recipe), given, others


def _sort(options: UserOptions, array_type: type) -> tuple[Hashable | None, Arrays, UserOptions]:
    """The settings as a key, if they are all plain values; mask and bias; and the other options."""
    key: tuple[object, ...] = ()
    pairwise, others = {}, {}
    for name, value in options.items():
        kind = type(value)  # 1, 1.0 and True are equal, but are not checked alike
        if name not in SETTINGS:
            if name in _PAIRWISE and kind is array_type:
                key += (name,)
                pairwise[name] = value
            elif value is not None:
                others[name] = value
        elif kind in _PLAIN:
            key += name, value, kind
        elif kind is tuple and _PLAIN.issuperset(map(type, value)):
            key += name, value, tuple(map(type, value))
        else:
            return None, {}, options
    return key, pairwise, others


def _but_for_length(memory: tuple[Memory, ...], layout: object) -> tuple[Hashable, int]:
    """What stays the same while k and v grow, and the length of k."""
    kind: list[Hashable] = [memory[0]]
    lengths = []
    for shape, strides, *others in memory[1:]:
        if len(shape) < 2:
            return memory, 0  # the checks refuse it
        sizes, axis = list(shape), -3 if layout == "bshd" and len(shape) > 2 else -2
        lengths.append(sizes.pop(axis))
        step = abs(strides[axis])
        within_a_key = [None if n == 0 else abs(n) < step for n in strides]  # None is broadcast
        kind.append((*sizes, *within_a_key, *others))
    return (*kind, lengths[0] == lengths[-1]), lengths[0]


def _with_keys(recipe: Recipe, keys: int, k: Memory, v: Memory) -> Recipe:
    framework, request, spec, sizes = recipe
    check_lengths(sizes.queries, keys)
    growing = ("k", geometry_in_call(*k[:2], sizes)), ("v", geometry_in_call(*v[:2], sizes))
    sizes = sizes._replace(keys=keys, growing=growing)
    return Recipe(framework, request, spec.at(keys - sizes.queries, None), sizes)


def _with_pairwise(recipe: Recipe, q: Array, pairwise: Arrays) -> Recipe | None:
    """None if one must be converted or moved, which a kept recipe would skip."""
    framework, _, _, sizes = recipe
    checker = ArrayOptions(framework, sizes, q)
    for name, x in pairwise.items():
        CHECKS[name](checker, name, x)
    fields = checker.fields.values()
    placed = framework.describe_memory(fields)
    if placed is None or framework.describe(fields) != framework.describe(pairwise.values()):
        return None
    kind, growing = [sizes.kind], sizes.growing
    for name, (shape, strides, *others) in zip(pairwise, placed, strict=True):
        kind.append((name, shape[:-1], shape[-1] == sizes.keys, *others))
        growing += ((name, (shape, strides)),)
    return recipe._replace(sizes=sizes._replace(kind=tuple(kind), growing=growing))


def _make_recipe(
    arrays: dict[str, Any], options: UserOptions
) -> tuple[Recipe, Arrays, UserOptions]:
    framework, arrays = check_arrays(arrays)
    request, spec, options = check_settings(framework, arrays["q"], options)
    sizes = check_shapes(arrays, spec.layout)
    if not framework.execution.rewrites_python():  # there a limit would bound a dynamic size
        check_lengths(sizes.queries, sizes.keys)
    if sizes.groups != 1 and sizes.kv_heads != 1:
        arrays, sizes = repeat_key_heads(arrays, sizes, framework)
    return Recipe(framework, request, spec, sizes), arrays, options
