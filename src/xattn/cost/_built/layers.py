"""Turn the events of a watched layer into sizes to count, or say what cannot be counted."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xattn.cost._built.hollow import Mark, Mixing, Origins, Product, Softmax
from xattn.cost._built.masks import Mask, shape_of
from xattn.cost._built.watch import LENGTH, Attention, Event, LayerRun
from xattn.cost._count import CrossAttention, Layer
from xattn.cost._files import ConfigError

OWN_ATTENTION = "it computes attention in its own code, whose mask cannot be read"


@dataclass(frozen=True)
class _FeedForward:
    """One or two products up, an activation function, and one down; perhaps for many experts."""

    ups: Sequence[Product]
    downs: Sequence[Product]
    router: Product | None

    @property
    def matrices_up(self) -> float:
        up, down = (sum(p.multiply_adds for p in products) for products in (self.ups, self.downs))
        return up / down


class LayerReader:
    """Reads the layers of one model, in order.

    Args:
        text: the input is tokens, so a mask that no function describes may hide any pair.
        has_source: there is a second sequence, for cross-attention.
        has_recurrence: the config names linear-attention layers, which may work in blocks.
    """

    def __init__(self, *, text: bool, has_source: bool, has_recurrence: bool) -> None:
        self._text, self._has_source, self._has_recurrence = text, has_source, has_recurrence
        self._shape_of = functools.cache(shape_of)
        self._first_tokens: dict[bool, int] = {}

    def read(self, run: LayerRun, *, encoder: bool) -> Iterator[Layer]:
        if any(isinstance(event, Softmax) for event in run.events):
            raise ConfigError(OWN_ATTENTION)
        for events in _split(run.events):
            yield self._layer(events, run.model_dim, encoder)

    def _layer(self, events: Sequence[Event], model_dim: int, encoder: bool) -> Layer:
        calls = [event for event in events if isinstance(event, Attention)]
        own = [call for call in calls if call.queries == call.keys]
        crossing = [call for call in calls if call.queries != call.keys]
        tokens = calls[0].batch * calls[0].queries if calls else LENGTH
        if calls or not self._has_recurrence:
            _refuse_other_squares(events, tokens)

        products = [event for event in events if isinstance(event, Product)]
        feed_forwards = list(_feed_forwards(products))
        taken = {product for ffn in feed_forwards for product in (*ffn.ups, *ffn.downs)}
        # A product with one output is the gate of a shared expert, and so part of the router.
        projections = [p for p in products if p not in taken and not p.routes and p.outputs > 1]

        layer = Layer(heads=0, head_dim=0, kv_heads=0, model_dim=model_dim, ffn_dim=0)
        layer = _with_feed_forward(layer, feed_forwards, tokens)
        if own:
            layer = self._with_attention(layer, own, encoder)
        if crossing:
            of_source = [p for p in projections if p.rows == crossing[0].keys]
            projections = [p for p in projections if p not in of_source]
            layer = replace(layer, cross=self._cross_attention(crossing, of_source))
        weights = _per_token(sum(p.multiply_adds for p in projections), tokens)
        first_tokens = self._first_tokens.setdefault(encoder, tokens)
        return replace(
            layer,
            projection_weights=None if weights == layer.plain_projection_weights else weights,
            downsample=_per_token(first_tokens, tokens),
            encoder=encoder,
        )

    def _with_attention(self, layer: Layer, calls: Sequence[Attention], encoder: bool) -> Layer:
        call = calls[0]
        if len({replace(other, cache_dim=0) for other in calls}) > 1:
            raise ConfigError("one layer makes attention calls of different sizes")
        if call.heads % call.kv_heads:
            raise ConfigError(f"{call.heads} heads are not a multiple of {call.kv_heads} key heads")
        mask = self._mask(call)
        layer = replace(
            layer,
            heads=call.heads,
            head_dim=call.head_dim,
            kv_heads=call.kv_heads,
            value_dim=None if call.value_dim == call.head_dim else call.value_dim,
            calls=len(calls),
            left=mask.left,
            right=mask.right,
            chunk=mask.chunk,
        )
        cache_dim = sum(other.cache_dim or 0 for other in calls)
        # A lone encoder keeps the plain size, for the cache that it has with --causal.
        lone_encoder = mask.right != 0 and not encoder and not cache_dim
        if lone_encoder or cache_dim == layer.plain_cache_dim:
            return layer
        return replace(layer, cache_dim=cache_dim)

    def _mask(self, call: Attention) -> Mask:
        masks = {self._shape_of(function) for function in call.functions}
        if len(masks) == 1 and call.batch == 1:
            return masks.pop()
        if masks or (self._text and (call.has_mask or call.batch > 1)):
            raise ConfigError("it makes its own mask, whose shape cannot be read")
        # An image's windows come as a batch, and its mask is a bias for the positions.
        return Mask(
            right=0 if call.causal else None, chunk=call.queries if call.batch > 1 else None
        )

    def _cross_attention(
        self, calls: Sequence[Attention], projections: Sequence[Product]
    ) -> CrossAttention:
        call = calls[0]
        if not self._has_source or len(calls) > 1 or call.value_dim != call.head_dim:
            raise ConfigError(
                f"{call.queries} queries attend to {call.keys} keys, which are compressed, "
                "chosen or added to"
            )
        return CrossAttention(
            heads=call.heads,
            head_dim=call.head_dim,
            kv_heads=call.kv_heads,
            source_weights=sum(p.inputs * p.outputs for p in projections),
            cache_dim=call.cache_dim or 0,
        )


def _split(events: Sequence[Event]) -> Iterator[Sequence[Event]]:
    """The events of a module, cut after each feed-forward that another attention follows."""
    products = [event for event in events if isinstance(event, Product)]
    downs = {down for ffn in _feed_forwards(products) for down in ffn.downs}
    start, end, attended = 0, None, False
    for index, event in enumerate(events):
        if isinstance(event, Attention):
            if end is not None:
                yield events[start:end]
                start, end = end, None
            attended = True
        elif attended and event in downs:
            end = index + 1
    yield events[start:]


def _refuse_other_squares(events: Sequence[Event], tokens: int) -> None:
    for event in events:
        if isinstance(event, Mixing) and _is_square(event.shape, tokens):
            raise ConfigError(
                "it scores pairs of tokens outside its attention calls, as the indexer of sparse "
                "attention does"
            )


def _is_square(shape: Sequence[int], tokens: int) -> bool:
    """Whether two axes are the tokens, one of them perhaps folded with the heads."""
    return tokens in shape and sum(size % tokens == 0 for size in shape) > 1


def _feed_forwards(products: Sequence[Product]) -> Iterator[_FeedForward]:
    routers = [product for product in products if product.routes]
    activated: defaultdict[Origins, list[Product]] = defaultdict(list)
    for product in products:
        if Mark.ACTIVATED in product.origins:
            activated[product.origins].append(product)
    for origins, downs in activated.items():
        sources = origins - {Mark.ACTIVATED, *routers}
        ups = [source for source in sources if isinstance(source, Product)]
        # Any other origin is attention, a convolution or the residual stream.
        if not ups or len(ups) < len(sources):
            continue
        feeding = origins.union(*(up.origins for up in ups))
        ffn = _FeedForward(ups, downs, next((r for r in routers[::-1] if r in feeding), None))
        widths = {up.inputs for up in ups} | {down.outputs for down in downs}
        if len(widths) == 1 and ffn.matrices_up in (1, 2):
            yield ffn


def _with_feed_forward(layer: Layer, feed_forwards: Sequence[_FeedForward], tokens: int) -> Layer:
    if not feed_forwards:
        return layer
    dense = [down for ffn in feed_forwards if ffn.router is None for down in ffn.downs]
    experts: Counter[tuple[int, int, int | None]] = Counter()
    for ffn in feed_forwards:
        if ffn.router:
            for down in ffn.downs:
                experts[down.inputs, down.outputs, ffn.router.top_k] += down.rows
    gatings = {ffn.matrices_up == 2 for ffn in feed_forwards}
    if len(experts) > 1 or len(gatings) > 1 or any(d.outputs != layer.model_dim for d in dense):
        raise ConfigError("one layer has feed-forwards of several designs")

    dense_dim = _per_token(sum(down.rows * down.inputs for down in dense), tokens)
    if not experts:
        return replace(layer, ffn_dim=dense_dim, gated=gatings.pop())
    ((width, input_dim, top_k), rows) = experts.popitem()
    passes = _per_token(rows, tokens)
    return replace(
        layer,
        ffn_dim=width,
        gated=gatings.pop(),
        # Llama 4 runs every expert on every token, with zeros for those that were not chosen.
        active_experts=min(passes, top_k or passes),
        shared_ffn_dim=dense_dim,
        expert_input_dim=None if input_dim == layer.model_dim else input_dim,
    )


def _per_token(total: int, tokens: int) -> int:
    if total % tokens:
        raise ConfigError("a layer's work is not the same for each token")
    return total // tokens
