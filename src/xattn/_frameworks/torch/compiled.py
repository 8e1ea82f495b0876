"""The way in from ``torch.compile``. Imported on demand, since it loads the whole compiler."""

from typing import Any

import torch

from xattn._core.call import Array
from xattn._frameworks.torch import derivatives, operators
from xattn._frameworks.torch.modes import transformed


@torch.compiler.assume_constant_result
def call_once(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


@torch.compiler.allow_in_graph
def attend(*arguments: Any) -> tuple[Array, ...]:
    """The compiler's front end, which refuses a function with a ``jvp``, does not look in here."""
    call, request = operators.unpack(arguments)
    # A custom operator has a backward pass, but no rules for torch.func.
    return tuple((derivatives if transformed() else operators).attend(call, request))
