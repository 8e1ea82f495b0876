"""The arithmetic: FLOPs and bytes of a layer, and the crossover of a stack of layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """What one layer's forward pass costs on one sequence. A multiply-add is two FLOPs.

    Attributes:
        projections: FLOPs of the query, key, value and output projections.
        quadratic: FLOPs of `q @ k.T` and `weights @ v`, over the counted pairs.
        ffn: FLOPs of the feed-forward.
        kv_cache_bytes: the keys and values that must be kept; a window bounds them.
        score_bytes: the `(heads, T, T)` matrix that dense attention makes, whatever the mask.
    """

    projections: int
    quadratic: int
    ffn: int
    kv_cache_bytes: int
    score_bytes: int

    @property
    def attention(self) -> int:
        """FLOPs of the projections plus the quadratic term."""
        return self.projections + self.quadratic

    @property
    def quadratic_share(self) -> float:
        """The quadratic term as a fraction of attention + ffn; 0 for an empty sequence."""
        return self.quadratic / (self.attention + self.ffn) if self.quadratic else 0.0


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Checked sizes. Query `i` sees keys `i - left` to `i + right`, and None leaves a side open."""

    heads: int
    head_dim: int
    kv_heads: int
    model_dim: int
    ffn_dim: int
    gated: bool = False
    active_experts: int = 1
    shared_ffn_dim: int = 0
    left: int | None = None
    right: int | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}"
            )

    @property
    def span(self) -> int | None:
        """The most keys that a query sees, or None if that grows with the length."""
        return None if self.left is None or self.right is None else self.left + self.right + 1

    def pairs(self, length: int) -> int:
        """The visible query-key pairs: the square less a triangle for each closed side."""
        sides = (max(length - 1 - side, 0) for side in (self.left, self.right) if side is not None)
        return length * length - sum(n * (n + 1) // 2 for n in sides)

    def cost(self, length: int, itemsize: int = 2) -> LayerCost:
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        ffn_width = self.active_experts * self.ffn_dim + self.shared_ffn_dim
        ffn_matrices = 3 if self.gated else 2
        return LayerCost(
            projections=2 * length * self.model_dim * (2 * q_width + 2 * kv_width),
            quadratic=4 * self.pairs(length) * q_width,
            ffn=2 * length * self.model_dim * ffn_width * ffn_matrices,
            kv_cache_bytes=2 * min(length, self.span or length) * kv_width * itemsize,
            score_bytes=self.heads * length * length * itemsize,
        )


Stack = Mapping[Layer, int]  # How many layers of each kind a model has.


def replace_all(stack: Stack, **fields: Any) -> Counter[Layer]:
    """The stack with these fields set in every layer; kinds that become equal are merged."""
    merged: Counter[Layer] = Counter()
    for layer, count in stack.items():
        merged[replace(layer, **fields)] += count
    return merged


def unmasked(stack: Stack) -> Counter[Layer]:
    return replace_all(stack, left=None, right=None)


def stack_cost(stack: Stack, length: int, itemsize: int = 2) -> LayerCost:
    """The sum over all layers, but for the score matrix, of which one exists at a time."""
    costs = [(layer.cost(length, itemsize), count) for layer, count in stack.items()]
    return LayerCost(
        projections=sum(cost.projections * count for cost, count in costs),
        quadratic=sum(cost.quadratic * count for cost, count in costs),
        ffn=sum(cost.ffn * count for cost, count in costs),
        kv_cache_bytes=sum(cost.kv_cache_bytes * count for cost, count in costs),
        score_bytes=max(cost.score_bytes for cost, _ in costs),
    )


def stack_crossover(stack: Stack) -> int | None:
    """The smallest length at which the quadratic terms reach the feed-forwards, if any does."""

    def reached(length: int) -> bool:
        cost = stack_cost(stack, length)
        return cost.quadratic >= cost.ffn

    # Pairs per token never fall as the length T grows, so bisection finds the first crossing.
    # If there is one, it is at most `high`:
    # - A layer with an open side has at least T^2 / 2 pairs, so it has crossed once T is the
    #   feed-forward FLOPs of one token.
    # - With windows alone, quadratic - ffn becomes a * T - c for integers a and c. If a > 0, that
    #   is past zero at T = c, and c is less than `window_flops`, the cost of span^2 pairs a layer.
    window_flops = sum(
        4 * layer.heads * layer.head_dim * (layer.span or 0) ** 2 * count
        for layer, count in stack.items()
    )
    low, high = 0, stack_cost(stack, 1).ffn + window_flops
    if not reached(high):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if reached(middle) else (middle, high)
    return high
