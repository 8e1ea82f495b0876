"""What a user's function gets in place of its indices, its score and its arrays."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions

CAPTURED = (
    "reads an array that it captured. Pass arrays by functools.partial, as in "
    "partial(function, table=table), so that they can be traced and get gradients"
)
USE_XP = "Use operators, or the functions of xp = array_api_compat.array_namespace(q_idx)"
REDUCTIONS = (
    "all",
    "any",
    "argmax",
    "argmin",
    "cumsum",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
)


def fixed(number: Any) -> Any:
    """The same number, which ``torch.compile`` no longer treats as one that varies."""
    return float(f"{number}") if isinstance(number, float) else operator.index(number)


def _function(name: str, *, swapped: bool = False) -> Callable[..., Any]:
    def method(x: "Traced", *others: Any) -> Any:
        return getattr(x.xp, name)(*((*others, x) if swapped else (x, *others)))

    return method


class Traced:
    """The operators of an array, and errors for all that cannot be traced."""

    xp: "Functions"
    kind: str  # "float", "int" or "bool"
    device = None  # for code that passes it on to xp.asarray
    __array_ufunc__ = None  # NumPy's operators then leave the work to ours

    __add__, __radd__ = _function("add"), _function("add", swapped=True)
    __sub__, __rsub__ = _function("subtract"), _function("subtract", swapped=True)
    __mul__, __rmul__ = _function("multiply"), _function("multiply", swapped=True)
    __truediv__, __rtruediv__ = _function("divide"), _function("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _function("floor_divide"), _function("floor_divide", swapped=True)
    __mod__, __rmod__ = _function("remainder"), _function("remainder", swapped=True)
    __pow__, __rpow__ = _function("pow"), _function("pow", swapped=True)
    __and__ = __rand__ = _function("bitwise_and")
    __or__ = __ror__ = _function("bitwise_or")
    __xor__ = __rxor__ = _function("bitwise_xor")
    __lshift__ = _function("bitwise_left_shift")
    __rlshift__ = _function("bitwise_left_shift", swapped=True)
    __rshift__ = _function("bitwise_right_shift")
    __rrshift__ = _function("bitwise_right_shift", swapped=True)
    __lt__, __le__ = _function("less"), _function("less_equal")
    __gt__, __ge__ = _function("greater"), _function("greater_equal")
    __eq__, __ne__ = _function("equal"), _function("not_equal")
    __neg__, __pos__ = _function("negative"), _function("positive")
    __abs__, __invert__ = _function("abs"), _function("bitwise_invert")
    astype = _function("astype")

    @property
    def dtype(self) -> str:
        return (
            self.xp.precision if self.kind == "float" else "int32" if self.kind == "int" else "bool"
        )

    def __array_namespace__(self, api_version: str | None = None) -> "Functions":
        return self.xp

    def __bool__(self) -> NoReturn:
        self.xp.refuse(
            "branches on an argument, by if, and, or, not, min or max. It runs on whole tiles, so "
            "use xp.where, &, |, ~, xp.minimum and xp.maximum"
        )

    def __index__(self) -> NoReturn:
        self.xp.refuse(f"uses an argument as a Python number, or {CAPTURED}")

    def __float__(self) -> NoReturn:
        self.xp.refuse(f"uses an argument as a Python number. {USE_XP}")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self.xp.refuse(f"calls NumPy on an argument. {USE_XP}. Or it {CAPTURED}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"a score or mask function calls PyTorch on an argument. {USE_XP}. Or it {CAPTURED}"
        )

    def __getattr__(self, name: str) -> Any:
        if name in REDUCTIONS:
            return getattr(self.xp, name)
        raise AttributeError(f"an argument of a score or mask function has no {name}. {USE_XP}")


class Symbol(Traced):
    """One number for each pair of a query and a key: a step of the function."""

    shape, ndim = (), 0

    def __init__(self, xp: "Functions", op: str, kind: str, args: tuple[Any, ...]) -> None:
        self.xp, self.op, self.kind, self.args = xp, op, kind, args
        self.number = -1  # of its step in the text, once it has one

    def __getitem__(self, index: Any) -> NoReturn:
        self.xp.refuse("indexes a single number. Give one index for each axis of an array")


class Table(Traced):
    """A user's array, with ``indices`` given for its first axes.

    ``first_size`` is the place in `Spec.sizes` of where it starts, which its shape follows.
    """

    def __init__(
        self,
        xp: "Functions",
        kind: str,
        shape: tuple[int, ...],
        first_size: int,
        indices: tuple[Any, ...] = (),
    ) -> None:
        self.xp, self.kind, self.first_size, self.indices = xp, kind, first_size, indices
        self.whole_shape, self.ndim = shape, len(shape) - len(indices)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([fixed(size) for size in self.whole_shape[len(self.indices) :]])

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter([self[n] for n in range(len(self))])

    def __getitem__(self, index: Any) -> Traced:
        xp, given = self.xp, index if isinstance(index, tuple) else (index,)
        if len(given) > self.ndim or any(
            n is None or n is ... or isinstance(n, slice) for n in given
        ):
            xp.refuse(
                f"must give one integer for each axis of an array of shape {self.whole_shape}"
            )
        indices = (*self.indices, *(xp.lift(n) for n in given))
        if any(n.kind != "int" for n in indices):
            xp.refuse("indexes an array by floats or booleans. Use xp.astype(index, xp.int32)")
        rest = Table(xp, self.kind, self.whole_shape, self.first_size, indices)
        return rest if rest.ndim else rest.read()

    def read(self) -> Symbol:
        """A negative index counts from the end, and any other that is out of range is clamped."""
        xp, flat = self.xp, None
        for axis, n in enumerate(self.indices):
            size = Symbol(xp, "size", "int", (str(self.first_size + 1 + axis),))
            n = xp.clip(xp.where(n < 0, n + size, n), 0, size - 1)
            flat = n if flat is None else flat * size + n
        start = Symbol(xp, "size", "int", (str(self.first_size),))
        kind = "float" if self.kind == "float" else "int"
        x = Symbol(xp, "gather", kind, (start if flat is None else flat + start,))
        return x != 0 if self.kind == "bool" else x
