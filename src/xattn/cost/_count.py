"""The arithmetic: FLOPs and bytes of a layer, and the crossover of a stack of layers."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace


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
class CrossAttention:
    """Attention to a second sequence, the source: an encoder's output, or an image.

    Attributes:
        source_weights: multiply-adds that project one token of the source.
        cache_dim: numbers cached for each token of the source.
        source_len: the source's tokens. None is as many as the queries.
    """

    heads: int
    head_dim: int
    kv_heads: int
    source_weights: int
    cache_dim: int
    source_len: int | None = None


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Checked sizes. Query `i` sees keys `i - left` to `i + right`, and None leaves a side open.

    With no `heads` it has no self-attention, and with no `ffn_dim` no feed-forward. The fields up
    to `right` are those of `layer_flops`. Only a layer read from a built model sets the others.

    Attributes:
        value_dim: the width of a value, if not `head_dim`.
        calls: attention calls of these sizes; differential attention makes two.
        chunk: a query sees only keys of its own run of this many tokens.
        cache_dim: numbers cached for each token, if not one key and value for each key head.
        projection_weights: multiply-adds for each token, if not those of q, k, v and the output.
        expert_input_dim: the width that routed experts read and write, if not `model_dim`.
        downsample: the model's tokens for each of this layer's.
        encoder: part of an encoder-decoder's encoder, which no flag makes causal.
    """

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
    value_dim: int | None = None
    calls: int = 1
    chunk: int | None = None
    cache_dim: int | None = None
    projection_weights: int | None = None
    expert_input_dim: int | None = None
    downsample: int = 1
    cross: CrossAttention | None = None
    encoder: bool = False

    def __post_init__(self) -> None:
        if self.heads and self.heads % self.kv_heads:
            raise ValueError(
                f"heads must be a multiple of kv_heads, got {self.heads} and {self.kv_heads}"
            )

    @property
    def span(self) -> int | None:
        """The most keys that a query sees, or None if that grows with the length."""
        if self.left is None or self.right is None:
            return self.chunk
        return self.left + self.right + 1

    @property
    def pair_flops(self) -> int:
        """FLOPs of one query-key pair, over all heads."""
        return 2 * self.calls * self.heads * self._key_and_value

    @property
    def plain_cache_dim(self) -> int:
        return self.kv_heads * self._key_and_value

    @property
    def cached_per_token(self) -> int:
        return self.plain_cache_dim if self.cache_dim is None else self.cache_dim

    @property
    def plain_projection_weights(self) -> int:
        return self.model_dim * (self.heads + self.kv_heads) * self._key_and_value

    @property
    def _key_and_value(self) -> int:
        return self.head_dim + (self.value_dim or self.head_dim)

    def tokens(self, length: int) -> int:
        """How many tokens this layer has when the model has `length`."""
        return -(-length // self.downsample)

    def pairs(self, tokens: int) -> int:
        """The visible query-key pairs."""
        if self.chunk is None:
            return self._pairs_in_square(tokens)
        whole, rest = divmod(tokens, self.chunk)
        return whole * self._pairs_in_square(self.chunk) + self._pairs_in_square(rest)

    def _pairs_in_square(self, tokens: int) -> int:
        """The square, less a triangle for each closed side."""
        sides = (max(tokens - 1 - side, 0) for side in (self.left, self.right) if side is not None)
        return tokens * tokens - sum(n * (n + 1) // 2 for n in sides)

    def cost(self, length: int, itemsize: int = 2) -> LayerCost:
        tokens = self.tokens(length)
        weights = self.projection_weights
        if weights is None:
            weights = self.plain_projection_weights
        routed = self.active_experts * self.ffn_dim * (self.expert_input_dim or self.model_dim)
        shared = self.shared_ffn_dim * self.model_dim

        projections = 2 * tokens * weights
        quadratic = self.pairs(tokens) * self.pair_flops
        cached = min(tokens, self.span or tokens) * self.cached_per_token
        # An image's windows are attended to as a batch. A causal model's chunks are a mask.
        in_windows = self.chunk and self.right is None
        scores = self.heads * (self.pairs(tokens) if in_windows else tokens * tokens)
        if self.cross:
            keys = self.cross.source_len or tokens
            projections += 2 * keys * self.cross.source_weights
            quadratic += 4 * tokens * keys * self.cross.heads * self.cross.head_dim
            cached += keys * self.cross.cache_dim
            scores = max(scores, self.cross.heads * tokens * keys)
        return LayerCost(
            projections=projections,
            quadratic=quadratic,
            ffn=2 * tokens * (routed + shared) * (3 if self.gated else 2),
            kv_cache_bytes=cached * itemsize,
            score_bytes=scores * itemsize,
        )


Stack = Mapping[Layer, int]  # How many layers of each kind a model has.


def replace_all(stack: Stack, **fields: object) -> Counter[Layer]:
    """The stack with these fields set in every layer; kinds that become equal are merged."""
    merged: Counter[Layer] = Counter()
    for layer, count in stack.items():
        merged[replace(layer, **fields)] += count  # type: ignore[arg-type]
    return merged


def unmasked(stack: Stack) -> Counter[Layer]:
    return replace_all(stack, left=None, right=None, chunk=None)


def masked(stack: Stack, **mask: int | None) -> Counter[Layer]:
    """The stack with these fields of the mask set, but for an encoder-decoder's encoder."""
    encoder = Counter({layer: count for layer, count in stack.items() if layer.encoder})
    others = {layer: count for layer, count in stack.items() if not layer.encoder}
    return encoder + replace_all(others, **mask)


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
        return cost.quadratic >= max(cost.ffn, 1)

    # Pairs per token never fall as the length T grows, but for a dip after each chunk's end. So
    # one bisection finds the first whole period that has crossed, and another the length in it.
    # If there is a crossing, it is at most `high`:
    # - A layer with an open side has at least T^2 / 2 pairs, so it has crossed once T is the
    #   feed-forward FLOPs of one token.
    # - With windows alone, quadratic - ffn becomes a * T - c for integers a and c. If a > 0, that
    #   is past zero at T = c, and c is less than `window_flops`, the cost of span^2 pairs a layer.
    period = math.lcm(*((layer.chunk or 1) * layer.downsample for layer in stack))
    window_flops = sum(
        layer.pair_flops * (layer.span or 0) ** 2 * count for layer, count in stack.items()
    )
    high = stack_cost(stack, period).ffn + window_flops + 1
    if not reached(high * period):
        return None
    end = period * _first(lambda periods: reached(periods * period), 0, high)
    return _first(reached, end - period, end)


def _first(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The first integer after `low` that `holds`, as `high` does. `bisect` stops at 2**63."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
