"""Find the shape of a mask from its function, at positions far beyond the watched pass."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from xattn.cost._files import ConfigError

MaskFunction = Callable[..., torch.Tensor]  # (batch, head, query, key), as transformers has it

_FAR = 2**41 - 21  # Beyond every window. It and the next share a chunk of any likely size.
_NEAR = 48


@dataclass(frozen=True)
class Mask:
    """The fields of a `Layer` that say which keys a query sees."""

    left: int | None = None
    right: int | None = None
    chunk: int | None = None

    def sees(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        seen = torch.ones_like(query - key, dtype=torch.bool)
        if self.left is not None:
            seen &= key >= query - self.left
        if self.right is not None:
            seen &= key <= query + self.right
        if self.chunk is not None:
            seen &= key // self.chunk == query // self.chunk
        return seen


def shape_of(function: MaskFunction) -> Mask:
    """The window or the chunks that `function` leaves visible. Any other pattern is refused."""
    zero = torch.tensor(0)

    def sees(query: torch.Tensor | int, key: torch.Tensor | int) -> torch.Tensor:
        return function(zero, zero, torch.as_tensor(query), torch.as_tensor(key))

    try:
        mask = _guess(lambda query, key: bool(sees(query, key)))
        # The guess rests on a few queries, so try it around each place where a mask can change.
        edges = {0, _FAR, *(n * (size or 0) for size in vars(mask).values() for n in (1, 2))}
        positions = (torch.tensor(sorted(edges))[:, None] + torch.arange(-_NEAR, _NEAR)).flatten()
        keys = positions[positions >= 0]
        if (sees(keys[:, None], keys) == mask.sees(keys[:, None], keys)).all():
            return mask
    except IndexError:  # It looks positions up in a table made for the watched pass.
        pass
    raise ConfigError("its mask is not causal, a window or chunks")


def _guess(sees: Callable[[int, int], bool]) -> Mask:
    def first_key(query: int) -> int:
        return bisect.bisect_left(range(query), True, key=lambda key: sees(query, key))

    first = first_key(_FAR)
    ahead = bisect.bisect_left(range(1, _FAR), True, key=lambda n: not sees(_FAR, _FAR + n))
    if first > 0 and first_key(_FAR + 1) == first:
        return Mask(right=None if ahead else 0, chunk=first - first_key(first - 1))
    return Mask(left=_FAR - first if first else None, right=ahead if ahead < _FAR - 1 else None)
