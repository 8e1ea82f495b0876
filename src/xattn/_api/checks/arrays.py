"""Whether the floating arrays of a call belong together."""

from typing import Any

from xattn._core.call import Array
from xattn._frameworks.base import Framework
from xattn._frameworks.lookup import framework_of
from xattn._text import type_name


def check_arrays(arrays: dict[str, Any]) -> tuple[Framework, dict[str, Array]]:
    """The framework of floating arrays that share one, and a device and a dtype."""
    framework = framework_of(next(iter(arrays.values())))
    if framework is None or not all(map(framework.owns, arrays.values())):
        problem = "arrays of one framework (NumPy, PyTorch, JAX or another of the array API)"
        raise TypeError(_which_is_which(arrays, problem, [type_name(x) for x in arrays.values()]))
    arrays = framework.unify(arrays)
    first, *others = arrays.values()
    dtypes = [x.dtype for x in arrays.values()]
    if not framework.is_float(first.dtype) or dtypes.count(first.dtype) != len(dtypes):
        problem = "of one dtype: float64, float32, float16 or bfloat16"
        raise TypeError(_which_is_which(arrays, problem, dtypes))
    if not framework.same_device(first, others):
        devices = [f"on {framework.device(x)}" for x in arrays.values()]
        raise ValueError(_which_is_which(arrays, "on one device", devices))
    return framework, arrays


def _which_is_which(arrays: dict[str, Array], problem: str, facts: list[Any]) -> str:
    *most, last = arrays
    names = f"{', '.join(most)} and {last}" if most else last
    found = ", ".join(f"{name} is {fact}" for name, fact in zip(arrays, facts, strict=True))
    return f"{names} must be {problem}; {found}"
