"""What kernels need of a framework. `xattn._frameworks` supplies it, with each `Request`."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from xattn._compile.llvm.launch import Launch, Relaunch
from xattn._core.array import Array, DType, Namespace, Shape
from xattn._core.call import Call
from xattn._core.ops import Ops

T = TypeVar("T")


class Native(Protocol):
    """Memory and threads for a compiled kernel."""

    def unsupported_reason(self, call: Call) -> str | None:
        """Why the arrays' memory cannot be read, if it cannot."""
        return None

    def dtype_name(self, x: Array) -> str: ...

    def in_memory(self, x: Array) -> Array:
        """``x``, or a copy if its memory does not hold its numbers."""
        return x

    def for_each_item(
        self, function: Callable[..., Iterable[Array]], x: Array, y: Array
    ) -> list[Array]:
        """Map ``function(x, y, xp)`` over all axes but the last. It gives three arrays like x."""

    def run(self, launch: Launch) -> list[Array]:
        """The outputs that are not absent."""

    def relaunch(self, launch: Launch, out_shape: Shape) -> Relaunch | None:
        """`run` for other inputs that lie alike, if Python points to their memory.

        The first output is given as a contiguous array of ``out_shape``.
        """
        return None


class Execution(Protocol):
    def dense_ops(self, like: Array) -> Ops: ...
    def tiled_ops(self, call: Call, platform: str | None) -> Ops: ...
    def exact(self, like: Array) -> AbstractContextManager[object]: ...
    def constant(self, function: Callable[[], T]) -> T: ...
    def is_transforming(self) -> bool: ...


class Host(Hashable, Protocol):
    name: str
    xp: Namespace

    @property
    def native(self) -> Native | None: ...
    @property
    def execution(self) -> Execution: ...
    def cast(self, x: Array, dtype: DType) -> Array: ...
    def work_dtype(self, x: Array) -> DType: ...
    def describe(self, arrays: Iterable[Array]) -> Hashable | None: ...
    def check_memory(self, arrays: Iterable[Array]) -> None: ...
