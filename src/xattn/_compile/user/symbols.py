"""What a user's function gets in place of its indices, its score and its arrays."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, overload

from xattn._compile.user.host import Kind, Range
from xattn._core.array import Device, DType, Shape

if TYPE_CHECKING:
    from xattn._compile.user.namespace import Functions

CAPTURED = (
    "reads an array that it captured, which only a tensor allows. Pass arrays by "
    "functools.partial, as in partial(function, table=table)"
)
USE_XP = "Use operators, or the functions of xp = array_api_compat.array_namespace(q_idx)"
BEFOREHAND = (
    "It sees one query and one key at a time, so compute that beforehand and index the result"
)


@overload
def fixed(number: int) -> int: ...
@overload
def fixed(number: float) -> float: ...
def fixed(number: float) -> float:
    """The same number, which ``torch.compile`` no longer treats as one that varies."""
    return float(f"{number}") if isinstance(number, float) else operator.index(number)


def _operator(name: str) -> Callable[..., "Traced"]:
    return lambda x, *others: x.xp.call(name, x, *others)


def _reflected(name: str) -> Callable[..., "Traced"]:
    return lambda x, other: x.xp.call(name, other, x)


class Traced:
    """The operators of an array, and errors for all that cannot be traced."""

    xp: "Functions"
    kind: Kind
    sizes: Shape  # under a compiler they may vary, which those of `shape` do not
    __array_ufunc__ = None  # NumPy's operators then leave the work to ours

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _reflected("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _reflected("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")

    @property
    def shape(self) -> Shape:
        return tuple([fixed(size) for size in self.sizes])

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def dtype(self) -> DType:
        return self.xp.dtype_of(self.kind)

    @property
    def device(self) -> Device:
        return self.xp.host.device

    def astype(self, dtype: DType) -> "Traced":
        return self.xp.astype(self, dtype)

    def __getitem__(self, index: object) -> "Traced":
        return self.xp.index(self, index)

    def __matmul__(self, other: object) -> "Traced":
        return self.xp.matmul(self, other)

    def __array_namespace__(self, api_version: str | None = None) -> "Functions":
        return self.xp

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        traced = traced_among([*args, *(kwargs or {}).values()])
        return traced[0].xp.call_torch(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.xp.method(self, name)

    def __bool__(self) -> NoReturn:
        self.xp.refuse(
            "branches on an argument, by if, and, or, not, min or max. It runs on whole tiles, so "
            "use xp.where, &, |, ~, xp.minimum and xp.maximum, or those of torch"
        )

    def __index__(self) -> NoReturn:
        self.xp.refuse(f"uses an argument as a Python number, or {CAPTURED}")

    def __float__(self) -> NoReturn:
        self.xp.refuse(f"uses an argument as a Python number. {USE_XP}")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self.xp.refuse(f"calls NumPy on an argument. {USE_XP}. Or it {CAPTURED}")


class Symbol(Traced):
    """One number for each pair of a query and a key: a step of the function.

    A leaf has no operands, but a ``value``: the name of an "input", the number of a "constant", or
    that of a "number" or a "size", which the kernel reads at run time. The "start" of an array has
    its `Source`.
    """

    sizes = ()
    depth = 0  # the longest chain of steps that leads to it
    is_int64 = False  # it is computed as int32, which must then be enough
    place = -1  # of its step in the text, once it has one

    def __init__(
        self,
        xp: "Functions",
        op: str,
        kind: Kind,
        operands: tuple["Symbol", ...] = (),
        value: Any = None,
        range: Range | None = None,
    ) -> None:
        self.xp, self.op, self.kind = xp, op, kind
        self.operands, self.value, self.range = operands, value, range
        for x in operands:
            if x.depth >= self.depth:
                self.depth = x.depth + 1

    def __len__(self) -> NoReturn:
        self.xp.refuse("takes the length of a single number")

    def __iter__(self) -> NoReturn:
        self.xp.refuse("loops over a single number")


class Table(Traced):
    """An array with at least one axis, of which ``element`` gives one number at a time.

    Nothing is computed for the elements that nobody reads. ``element`` takes indices that are in
    range. ``given`` is the user's own array, if the table is just that.
    """

    def __init__(
        self,
        xp: "Functions",
        kind: Kind,
        sizes: Shape,
        element: Callable[[list[Symbol]], Symbol],
        given: object = None,
    ) -> None:
        self.xp, self.kind, self.sizes, self.element, self.given = xp, kind, sizes, element, given
        self.extents = [Symbol(xp, "size", "int", value=size) for size in sizes]
        self._latest: list[Symbol | None] = [None] * len(sizes)

    def within(self, axis: int, n: Symbol) -> Symbol:
        """``n`` as an index that is in range. Reads in a row often share their first indices."""
        index = self._latest[axis]
        if index is None or index.operands[0] is not n:
            index = self._latest[axis] = Symbol(self.xp, "index", "int", (n, self.extents[axis]))
        return index

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return iter([self[n] for n in range(len(self))])


def traced_among(values: list[object] | tuple[object, ...]) -> list[Traced]:
    """Those of ``values``, and of the tuples and lists among them."""
    found: list[Traced] = []
    for x in values:
        if isinstance(x, Traced):
            found.append(x)
        elif isinstance(x, (tuple, list)):
            found += traced_among(x)
    return found
