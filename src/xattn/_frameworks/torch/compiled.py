"""The way in from ``torch.compile``. Imported on demand, since it loads the whole compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xattn._frameworks.torch import derivatives, operators
from xattn._frameworks.torch.modes import exporting, transformed


@torch.compiler.assume_constant_result
def call_once(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def replayable_seed(like: Tensor) -> Tensor:
    """A backward pass that is short of memory draws again. In a checkpoint it draws the same."""
    if exporting() or not torch.is_grad_enabled():
        return torch.randint(2**62, (), device=like.device)
    # The compiler merges equal calls, but takes no two empty tensors to be equal.
    return checkpoint(operators.draw_seed, torch.empty(0, device=like.device), use_reentrant=False)


@torch.compiler.allow_in_graph
def attend(*arguments: Any) -> tuple[Tensor, ...]:
    """The compiler's front end, which refuses a function with a ``jvp``, does not look in here."""
    call, request = operators.FORWARD.unpack(arguments)
    # A custom operator has a backward pass, but no rules for torch.func.
    return tuple((derivatives if transformed() else operators).attend(call, request))
