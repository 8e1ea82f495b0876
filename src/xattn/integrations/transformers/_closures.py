"""What a mask function of transformers has captured, with or without ``torch.compile``.

The compiler cannot look inside a closure. So where it meets one of the functions that make them,
it runs a stand-in, which makes the same closure and keeps its arguments beside it.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeAlias

import torch
from transformers import masking_utils as hf

MaskFunction: TypeAlias = Callable[..., torch.Tensor]

_MAKERS = (
    "and_masks",
    "or_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "blockwise_overlay",
    "packed_sequence_mask_function",
)
_PRESENT: dict[str, FunctionType] = {name: getattr(hf, name) for name in _MAKERS}
_REMAP = "remap_positions_for_packed_sequence"  # The oldest supported release lacks it.
if hasattr(hf, _REMAP):
    _PRESENT[_REMAP] = getattr(hf, _REMAP)
# A closure is recognised by its code, so no function from elsewhere is mistaken for one.
_MAKER_OF = {
    code: name
    for name, maker in _PRESENT.items()
    for code in maker.__code__.co_consts
    if isinstance(code, CodeType)
}


class _Opened:
    """A closure and its origin. PyTorch 2.11's compiler would lose an attribute of a function."""

    def __init__(self, function: MaskFunction, maker: str, given: dict[str, Any]) -> None:
        self.function, self.maker, self.given = function, maker, given

    def __call__(self, *indices: torch.Tensor) -> torch.Tensor:
        return self.function(*indices)


def read_closure(function: MaskFunction) -> tuple[str | None, dict[str, Any]]:
    """The name of the function of transformers that made this one, and what it was given."""
    if isinstance(function, _Opened):
        return function.maker, function.given
    if torch.compiler.is_dynamo_compiling():
        return None, {}
    if not isinstance(function, FunctionType) or function.__code__ not in _MAKER_OF:
        return None, {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return _MAKER_OF[function.__code__], {name: cell.cell_contents for name, cell in cells}


@functools.cache  # the compiler refuses a second stand-in
def open_closures_to_compiler() -> None:
    for name, maker in _PRESENT.items():
        substitute = torch.compiler.substitute_in_graph(maker, skip_signature_check=True)
        substitute(_stand_in(name, maker))


def _stand_in(name: str, maker: FunctionType) -> Callable[..., MaskFunction]:
    # A copy, since a call of the original would lead back here.
    make = FunctionType(maker.__code__, maker.__globals__, argdefs=maker.__defaults__)
    parameters = tuple(inspect.signature(maker).parameters)
    takes_many = name in ("and_masks", "or_masks")

    def stand_in(*args: object, **kwargs: object) -> MaskFunction:
        given = dict(zip(parameters, (args,) if takes_many else args, strict=False))
        return _Opened(make(*args, **kwargs), name, {**given, **kwargs})

    return stand_in
