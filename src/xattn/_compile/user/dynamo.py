"""Calls a user's function where ``torch.compile`` interprets the call. Imported on demand.

The compiler follows ``__torch_function__`` less far than PyTorch itself does. It does not see the
symbol in ``table[0, q_idx]``, and it cannot compare a symbol with a number that varies. A mode
mends the first, and tensors that stand for the symbols mend the second.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from xattn._compile.user import pytorch
from xattn._compile.user.symbols import Traced, traced_among

Function = Callable[..., object]


@torch.compiler.assume_constant_result
def _name_of(function: Function) -> str:
    return pytorch.name_of(function)


class _Mode(TorchFunctionMode):
    """Gives every call with a traced argument to the tracer."""

    def to_tracer(self, x: Any) -> Any:
        return x

    def from_tracer(self, x: Any) -> Any:
        return x

    def __torch_function__(
        self,
        function: Function,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        own_args = self.to_tracer(args)
        own_kwargs = {key: self.to_tracer(x) for key, x in kwargs.items()}
        traced = traced_among([*own_args, *own_kwargs.values()])
        name = _name_of(function) if traced else ""
        if name in ("", "__get__"):  # a stand-in knows its own shape and dtype
            return function(*args, **kwargs)
        return self.from_tracer(pytorch.call(traced[0].xp, function, name, own_args, own_kwargs))


class _StandIns(_Mode):
    """The function sees only tensors, whose values nothing reads."""

    def __init__(self, zero: torch.Tensor) -> None:
        super().__init__()
        self.zero = zero
        self.symbols: dict[torch.Tensor, Traced] = {}

    def to_tracer(self, x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return type(x)([self.to_tracer(part) for part in x])
        return self.symbols.get(x, x) if isinstance(x, torch.Tensor) else x

    def from_tracer(self, x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        stand_in = self.zero.to(x.dtype, copy=True).expand(x.sizes)
        self.symbols[stand_in] = x
        return stand_in


def call_on_symbols(function: Function, *symbols: Traced) -> object:
    if torch.compiler.is_exporting():  # a strict export takes a mode for a side effect, and warns
        return function(*symbols)
    with _Mode():
        return function(*symbols)


def call_on_tensors(function: Function, q: torch.Tensor, *symbols: Traced) -> object:
    # The floats need a gradient if q does, or an autograd.Function would pass unnoticed.
    mode = _StandIns(q[..., :0].sum())
    stand_ins = [mode.from_tracer(x) for x in symbols]
    with mode:
        result = function(*stand_ins)
    return mode.to_tracer(result)
