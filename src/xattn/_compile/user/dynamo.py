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


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked from outside the compiler, since that of PyTorch 2.11 always answers True."""
    return torch.compiler.is_exporting()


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
    """The function sees only tensors. One with axes holds in each row the number of that row."""

    def __init__(self, zero: torch.Tensor) -> None:
        super().__init__()
        self.zero = zero
        self.symbols: dict[torch.Tensor, Traced] = {}
        self.tables: dict[torch.Tensor, Traced] = {}  # by the tensor that their stand-ins view

    def to_tracer(self, x: Any) -> Any:
        if isinstance(x, (tuple, list)):
            return type(x)([self.to_tracer(part) for part in x])
        if isinstance(x, slice):
            return slice(*self.to_tracer([x.start, x.stop, x.step]))
        if not isinstance(x, torch.Tensor):
            return x
        return self.symbols[x] if x in self.symbols else self._unseen_view(x)

    def _unseen_view(self, x: torch.Tensor) -> torch.Tensor | Traced:
        """The compiler unpacks and transposes a tensor without asking the mode."""
        base = x._base if self.tables else None
        if base is None or base not in self.tables:
            return x
        table = self.tables[base]
        if x.ndim != table.ndim - 1 or table.kind == "bool":
            table.xp.refuse(
                "transposes part of a tensor, or unpacks two axes or booleans, which torch.compile "
                "does not show to the tracer. Index it instead"
            )
        return table[x[(0,) * x.ndim].detach().long()]

    def from_tracer(self, x: Any) -> Any:
        if not isinstance(x, Traced):
            return x
        stand_in = self.zero.to(x.dtype, copy=True)
        if x.ndim:
            numbers = torch.arange(x.sizes[0], device=stand_in.device).to(x.dtype)
            column = stand_in + numbers[(..., *[None] * (x.ndim - 1))]
            stand_in, self.tables[column] = column.expand(x.sizes), x
        self.symbols[stand_in] = x
        return stand_in


def call_on_symbols(function: Function, *symbols: Traced) -> object:
    if _is_exporting():  # a strict export takes a mode for a side effect, and warns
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
