"""A call as the flat arguments of a custom operator.

Saved programs hold these arguments, so they keep their names and their order. The fields that
`Spec` and `Call` have gained since come last, with their defaults.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xattn._core.call import ARRAYS, Call, Spec
from xattn._frameworks.lookup import framework_of
from xattn._kernels.base import Request

_SAVED_NUMBERS, _SAVED_ARRAYS = Spec._fields.index("sizes") + 1, ARRAYS.index("heads") + 1
_FLAGS = "str implementation", "bool need_lse", "bool for_backward"
_TYPES = {
    int: "SymInt",
    int | None: "SymInt?",
    tuple[int, ...]: "SymInt[]",
    tuple[float, ...]: "float[]",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


def _declare_number(name: str) -> str:
    return f"{_TYPES[Spec.__annotations__[name]]} {name}"


def _declare_array(name: str) -> str:
    kind = "Tensor?" if name in Call._field_defaults else "Tensor"
    return f"{kind} learnt_{name}" if name in Spec._fields else f"{kind} {name}"


def request_for(call: Call, implementation: str, need_lse: bool, for_backward: bool) -> Request:
    """A saved program holds no framework or platform, so they come from the tensors."""
    framework = framework_of(call.q)
    assert framework is not None
    return Request(framework, implementation, call.q.device.type, need_lse, for_backward)


class Schema(NamedTuple):
    own: tuple[str, ...]  # the operator's arguments beyond the call and the request
    results: str

    def text(self) -> str:
        declared: dict[str, object] = Spec._field_defaults
        defaults = {name: [] if x == () else x for name, x in declared.items()}
        arguments = [
            *map(_declare_number, Spec._fields[:_SAVED_NUMBERS]),
            *map(_declare_array, ARRAYS[:_SAVED_ARRAYS]),
            *_FLAGS,
            *self.own,
            *(f"{_declare_number(x)}={defaults[x]!r}" for x in Spec._fields[_SAVED_NUMBERS:]),
            *(f"{_declare_array(x)}=None" for x in ARRAYS[_SAVED_ARRAYS:]),
        ]
        return f"({', '.join(arguments)}) -> {self.results}"

    def pack(self, call: Call, request: Request, *own: object) -> tuple[Any, ...]:
        numbers = [list(x) if isinstance(x, tuple) else x for x in call.spec]
        flags = request.implementation, request.need_lse, request.for_backward
        return self._in_order(numbers, call[1:], (*flags, *own))

    def array_names(self) -> tuple[str, ...]:
        """For each argument, the name of the call's array that it is, or an empty string."""
        others = [""] * (len(_FLAGS) + len(self.own))
        return self._in_order([""] * len(Spec._fields), ARRAYS, others)

    def _in_order(self, numbers: Sequence, arrays: Sequence, others: Sequence) -> tuple[Any, ...]:
        saved = *numbers[:_SAVED_NUMBERS], *arrays[:_SAVED_ARRAYS]
        return *saved, *others, *numbers[_SAVED_NUMBERS:], *arrays[_SAVED_ARRAYS:]

    def unpack(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The call, the request and the operator's own arguments. PyTorch omits final defaults."""
        rest = list(arguments)

        def take(count: int) -> list[Any]:
            taken = rest[:count]
            del rest[:count]
            return taken

        numbers, arrays = take(_SAVED_NUMBERS), take(_SAVED_ARRAYS)
        implementation, need_lse, for_backward = take(len(_FLAGS))
        own = take(len(self.own))
        numbers += take(len(Spec._fields) - _SAVED_NUMBERS)
        spec = Spec(*[tuple(x) if isinstance(x, list) else x for x in numbers])  # type: ignore[arg-type]
        call = Call(spec, *arrays, *rest)
        return call, request_for(call, implementation, need_lse, for_backward), *own
