"""PyTorch's functions and methods, by the operations of the namespace.

PyTorch hands any call with a symbol among its arguments to ``__torch_function__``, which is how
a captured tensor is found. A call on tensors alone is PyTorch's own, and gives one more tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from xattn._compile.user import tables
from xattn._compile.user.special import ACTIVATIONS, TORCH_ELEMENTWISE
from xattn._compile.user.symbols import BEFOREHAND, USE_XP, Symbol, Table, Traced, traced_among
from xattn._core.array import DType

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions

Keywords = dict[str, Any]

_SYNONYMS = {
    "absolute": "abs", "and": "bitwise_and", "arccos": "acos", "arccosh": "acosh",
    "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan", "arctan2": "atan2", "arctanh": "atanh",
    "clip": "clamp", "div": "divide", "eq": "equal", "expit": "sigmoid", "fix": "trunc",
    "floordiv": "floor_divide", "ge": "greater_equal", "gt": "greater", "invert": "bitwise_invert",
    "bitwise_not": "bitwise_invert", "le": "less_equal", "logsigmoid": "log_sigmoid",
    "lshift": "bitwise_left_shift", "lt": "less", "mod": "remainder", "mul": "multiply",
    "ne": "not_equal", "neg": "negative", "or": "bitwise_or", "pos": "positive",
    "rshift": "bitwise_right_shift", "sgn": "sign", "sub": "subtract", "true_divide": "divide",
    "truediv": "divide", "xor": "bitwise_xor",
}  # fmt: skip
_OPERATORS = (
    "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift",
    "rshift", "matmul",
)  # fmt: skip
_KEYWORDS_OF_OPERANDS = ("condition", "input", "self", "other", "exponent")


def _approximate_tanh(xp: "Functions", x: Symbol) -> Traced:
    """attention-gym's operator ``approx::tanh``, which is tanh but for a GPU's last bits."""
    return xp.tanh(x)


def _to(xp: "Functions", x: Traced, *args: Any, dtype: DType = None, **placement: object) -> Traced:
    """The device does not matter, since all that a function reads goes to that of q."""
    for given in args:
        if hasattr(given, "dtype"):
            dtype = given.dtype
        elif given is bool or given is int or given is float:
            dtype = given.__name__
        elif xp.host.torch is not None and isinstance(given, xp.host.torch.dtype):
            dtype = given
    return x if dtype is None else xp.astype(x, dtype)


def _type(xp: "Functions", x: Traced, dtype: DType, non_blocking: bool = False) -> Traced:
    """``dtype`` may also be a name, such as "torch.LongTensor"."""
    if isinstance(dtype, str) and dtype.endswith("Tensor"):
        dtype = getattr(xp.host.torch, dtype.rpartition(".")[2])
    return _to(xp, x, dtype)


def _cast(dtype: str, xp: "Functions", x: Traced) -> Traced:
    return xp.astype(x, dtype)


def _new_full(
    xp: "Functions",
    x: Traced,
    size: Sequence[int],
    fill_value: object,
    dtype: DType = None,
    device: object = None,
) -> Traced:
    value = xp.asarray(fill_value, x.dtype if dtype is None else dtype)
    sizes = (size,) if isinstance(size, int) else tuple(size)
    return Table(xp, value.kind, sizes, lambda indices: value) if sizes else value


def _new(fill: int, xp: "Functions", x: Traced, size: Sequence[int], **options: Any) -> Traced:
    return _new_full(xp, x, size, xp.leaf("constant", fill), **options)


def _full_like(
    xp: "Functions", x: Traced, fill_value: object, dtype: DType = None, device: object = None
) -> Traced:
    return xp.full_like(x, fill_value, dtype)


def _like(fill: int, xp: "Functions", x: Traced, **options: Any) -> Traced:
    return _full_like(xp, x, xp.leaf("constant", fill), **options)


def _unsqueeze(xp: "Functions", x: Traced, dim: int) -> Traced:
    return x[(*[slice(None)] * tables.checked_axis(xp, dim, x.ndim + 1), None)]


def _squeeze(xp: "Functions", x: Traced, dim: int | None = None) -> Traced:
    if x.ndim == 0:
        return x
    axes = range(x.ndim) if dim is None else [tables.checked_axis(xp, dim, x.ndim)]
    first = xp.leaf("constant", 0)
    return x[
        tuple([first if n in axes and x.sizes[n] == 1 else slice(None) for n in range(x.ndim)])
    ]


def _reduce(
    name: str, xp: "Functions", x: Traced, dim: Any = None, keepdim: bool = False
) -> Traced:
    return xp.mean(x, dim, keepdim) if name == "mean" else xp.reduce(name, x, dim, keepdim)


def _extreme(name: str, xp: "Functions", x: Traced, other: object = None, **options: Any) -> Traced:
    """``max`` and ``min`` are elementwise for two tensors, and a reduction for one."""
    if isinstance(other, int) or options:
        xp.refuse(f"calls {name} along an axis, which gives indices too. Use a{name}")
    return xp.reduce(name, x) if other is None else xp.call(f"{name}imum", x, other)


def _isin(xp: "Functions", x: Traced, test_elements: object) -> Traced:
    candidates = xp.lift(test_elements)
    found = x[(..., *[None] * candidates.ndim)] == candidates
    return xp.reduce("any", found, list(range(x.ndim, found.ndim))) if candidates.ndim else found


# These take a `Traced`, and then their arguments as they were given.
_OTHERS: dict[str, Callable[..., Any]] = {
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "size": lambda xp, x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda xp, x: x.ndim,
    "numel": lambda xp, x: math.prod(x.shape),
    "is_floating_point": lambda xp, x: x.kind == "float",
    "to": _to,
    "type": _type,
    "type_as": _to,
    "bool": partial(_cast, "bool"),
    "int": partial(_cast, "int32"),
    "long": partial(_cast, "int64"),
    **{name: partial(_cast, "float") for name in ("half", "bfloat16", "float", "double")},
    "new_full": _new_full,
    "new_zeros": partial(_new, 0),
    "new_ones": partial(_new, 1),
    "new_tensor": lambda xp, x, data, **options: _new_full(xp, x, (), data, **options),
    "full_like": _full_like,
    "zeros_like": partial(_like, 0),
    "ones_like": partial(_like, 1),
    **{name: partial(_reduce, name) for name in ("sum", "prod", "any", "all", "mean")},
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    **{name: lambda xp, x, other: xp.matmul(x, other) for name in ("dot", "inner", "matmul")},
    "isin": _isin,
}


def method(xp: "Functions", x: Traced, name: str) -> object:
    """``x.name``"""
    torch = xp.host.torch
    if torch is not None and isinstance(x, Table) and isinstance(x.given, torch.Tensor):
        return getattr(x.given, name)
    if name == "where":
        return partial(_where_method, xp, x)
    if name in _OTHERS or _SYNONYMS.get(name, name) in TORCH_ELEMENTWISE:
        return lambda *args, **kwargs: _call_by_name(xp, name, (x, *args), kwargs)
    if torch is not None and hasattr(torch.Tensor, name):
        _refuse(xp, name)
    raise AttributeError(f"an argument of a score or mask function has no {name}. {USE_XP}")


def _where_method(xp: "Functions", x: object, condition: object, other: object) -> Traced:
    return xp.where(condition, x, other)


def name_of(function: Callable[..., object]) -> str:
    """What the tables call it. A function from elsewhere keeps its module, so it is in none."""
    name, module = function.__name__, getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        library, name = module.removeprefix("torch._ops."), name.removesuffix(".default")
        return name if library == "aten" else f"{library}.{name}"
    if module == "_operator":  # a strict export gives `operator.and_` for `Tensor.__and__`
        return f"__{name.rstrip('_')}__"
    if module.partition(".")[0] != "torch":
        return f"{module}.{name}"
    is_method = function.__qualname__.startswith(("Tensor.", "TensorBase."))
    return "Tensor.where" if is_method and name == "where" else name.removeprefix("special_")


def call(
    xp: "Functions",
    function: Callable[..., Any],
    name: str,
    args: tuple[Any, ...],
    kwargs: Keywords,
) -> object:
    """``function(*args, **kwargs)``, where an argument is traced."""
    torch, traced = xp.host.torch, traced_among([*args, *kwargs.values()])
    if torch is None:
        xp.refuse(f"calls PyTorch, and q is not a tensor. {USE_XP}")
    if all(isinstance(x, Table) and isinstance(x.given, torch.Tensor) for x in traced):
        return function(*_given(args), **{key: _given(x) for key, x in kwargs.items()})
    if name == "approx.tanh":
        return xp.apply(_approximate_tanh, *args)
    if name == "Tensor.where":
        return _where_method(xp, *args, **kwargs)
    if name == "__getitem__":
        return xp.index(*args)
    return _call_by_name(xp, name, args, kwargs)


def _given(x: Any) -> Any:
    if isinstance(x, (tuple, list)):
        return type(x)([_given(part) for part in x])
    return x.given if isinstance(x, Table) else x


def _call_by_name(xp: "Functions", name: str, args: tuple[Any, ...], kwargs: Keywords) -> object:
    if name.startswith("__"):
        name = name[2:-2]
        if name[0] == "r" and name[1:] in _OPERATORS:
            name, args = name[1:], (args[1], args[0])
    if name == "equal":  # unlike eq, it gives one Python bool
        xp.refuse("calls equal, which gives a Python bool. Use ==")
    known = _SYNONYMS.get(name, name)
    is_traceable = known in _OTHERS or known in TORCH_ELEMENTWISE or known == "stack"
    if kwargs.get("out") is not None or not is_traceable:
        _refuse(xp, name, writes="out" in kwargs)
    args = (*args, *[kwargs[key] for key in _KEYWORDS_OF_OPERANDS if key in kwargs])
    kwargs = {key: x for key, x in kwargs.items() if key not in (*_KEYWORDS_OF_OPERANDS, "out")}
    try:
        if known == "stack":
            return xp.stack(*args, **{"axis": kwargs["dim"]} if kwargs else {})
        if known in _OTHERS:
            return _OTHERS[known](xp, xp.lift(args[0]), *args[1:], **kwargs)
        return _call_elementwise(xp, known, args, kwargs)
    except TypeError as error:
        if str(error).startswith(xp.name):
            raise
        options = f"with {', '.join(kwargs)}" if kwargs else f"on {len(args)} arguments"
        xp.refuse(f"calls {name} {options}, which cannot be traced. Write that out in steps")


def _call_elementwise(
    xp: "Functions", name: str, args: tuple[Any, ...], kwargs: Keywords
) -> object:
    if name in ACTIVATIONS:
        if any(x is True for x in (*args, *kwargs.values())):
            _refuse(xp, name, writes=True)
        args = tuple([x for x in args if x is not False])
        kwargs = {key: x for key, x in kwargs.items() if key != "inplace"}
    values = [*args, *kwargs.values()]
    places = [n for n, x in enumerate(values) if not (x is None or isinstance(x, str))]

    def on_symbols(xp: "Functions", *symbols: Symbol) -> object:
        filled = list(values)
        for n, symbol in zip(places, symbols, strict=True):
            filled[n] = symbol
        keywords = dict(zip(kwargs, filled[len(args) :], strict=True))
        return TORCH_ELEMENTWISE[name](xp, *filled[: len(args)], **keywords)

    return xp.apply(on_symbols, *[values[n] for n in places])


def _refuse(xp: "Functions", name: str, writes: bool = False) -> NoReturn:
    if writes or (name.endswith("_") and not name.endswith("__")) or name == "setitem":
        xp.refuse(f"calls {name}, which writes in place. Use the form that gives a new tensor")
    if name in ("item", "tolist", "numpy"):
        xp.refuse(f"calls {name}, which makes Python numbers of an argument. Leave it a tensor")
    xp.refuse(
        f"calls {name}, which cannot be traced. Write it with elementwise functions and indexing. "
        f"{BEFOREHAND}"
    )


def check_gradients_flow(xp: "Functions", function: Callable[..., object]) -> None:
    """Only the forward steps are traced, so a gradient that differs from theirs would be lost."""
    torch = xp.host.torch
    if torch is not None and not torch.is_grad_enabled() and function is not _approximate_tanh:
        xp.refuse(
            "computes under torch.no_grad or in a torch.autograd.Function, whose gradient cannot "
            "be traced. Write it with elementwise functions and detach"
        )
