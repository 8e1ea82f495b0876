"""The way in from ``torch.compile``. Imported on demand, since it loads the whole compiler."""

from typing import Any

import torch

from xattn._backends.torch import derivatives, operators
from xattn._backends.torch.ops import transformed
from xattn._call import Array, Call, Spec


@torch.compiler.allow_in_graph
def attend(fuse: bool, *fields: Any) -> tuple[Array, ...]:
    """The compiler's front end, which refuses a function with a ``jvp``, does not look in here."""
    call = Call(Spec(*fields[: len(Spec._fields)]), *fields[len(Spec._fields) :])
    # A custom operator has a backward pass, but no rules for torch.func.
    return (derivatives if transformed() else operators).attend(call, fuse)
