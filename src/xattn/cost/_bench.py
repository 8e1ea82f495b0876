"""One layer's attention and feed-forward as real calls, and their times."""

import functools
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

import xattn
from xattn._backends.loading import LoadedFramework, Native
from xattn.cost._count import Layer, Stack, replace_all, unmasked
from xattn.cost._measure import Sample

Timed = Callable[[], Native]

_REPEATS = 7
_ENOUGH_SECONDS = 0.3  # Calls this long vary little, so repeating them only spends the budget.
_NOISE_SIZE = 2**20 + 7  # Not a multiple of a row's width, so rows cut from the noise differ.


class Bench:
    """`Bench(stack, framework, "float32", max_bytes)(length)` is a `Sample` of the mean layer."""

    def __init__(
        self, stack: Stack, framework: LoadedFramework, dtype: str, max_bytes: float
    ) -> None:
        self._stack, self._framework, self._dtype = stack, framework, dtype
        self._max_bytes = max_bytes
        self._weights: dict[Layer, list[list[Native]]] = {}
        self._noise = np.random.default_rng(0).standard_normal(_NOISE_SIZE, dtype=np.float32)
        self._forward = feed_forward(framework)

    def __call__(self, length: int) -> Sample:
        if self.bytes_needed(length) > self._max_bytes:
            raise MemoryError
        # Erasing the sizes that a part ignores merges layers, so each distinct part is timed once.
        attentions = replace_all(self._stack, ffn_dim=1, active_experts=1, shared_ffn_dim=0)
        ffns = self._feed_forwards()
        try:
            with self._framework.context(self._dtype):
                quadratic = self._mean_seconds(attentions, self.attention_calls, length)
                ffn = self._mean_seconds(ffns, self.ffn_calls, length)
        except RuntimeError as error:
            # PyTorch and JAX both report a failed allocation as a RuntimeError.
            if any(words in str(error).lower() for words in ("out of memory", "allocate memory")):
                raise MemoryError from error
            raise
        return Sample(length, quadratic, ffn)

    def _feed_forwards(self) -> Stack:
        no_attention = {"heads": 0, "head_dim": 0, "kv_heads": 0, "value_dim": None, "cross": None}
        unused = {"cache_dim": None, "projection_weights": None, "encoder": False}
        return replace_all(unmasked(self._stack), **no_attention, **unused)

    def bytes_needed(self, length: int) -> int:
        """An estimate of the peak: the weights, a temporary copy of one, and the activations."""
        weights = sum(
            4 * layer.model_dim * (layer.ffn_dim + layer.shared_ffn_dim)
            for layer in self._feed_forwards()
        )
        attention = max(5 * layer.heads * layer.head_dim for layer in self._stack)
        ffn = max(3 * (x.model_dim + max(x.ffn_dim, x.shared_ffn_dim)) for x in self._stack)
        per_token = max(attention, ffn)
        crosses = [layer.cross for layer in self._stack if layer.cross]
        source = max(
            (5 * c.heads * c.head_dim * (c.source_len or length) for c in crosses), default=0
        )
        return (weights + length * per_token + source) * (8 if self._dtype == "float64" else 4)

    def attention_calls(self, layer: Layer, length: int) -> list[Timed]:
        """The calls whose FLOPs are `layer.cost(length).quadratic`."""
        tokens, calls = layer.tokens(length), []
        # Whole chunks go as one batch, and what is left as a second call.
        size = layer.chunk or tokens
        for batch, rows in ((tokens // size, size), (1, tokens % size)):
            if layer.heads and batch and rows:
                calls += [self.attention(layer, rows, batch)] * layer.calls
        if cross := layer.cross:
            q = self._random(1, cross.heads, tokens, cross.head_dim)
            shape = (1, cross.kv_heads, cross.source_len or tokens, cross.head_dim)
            k, v = self._random(*shape), self._random(*shape)
            calls.append(functools.partial(_compiled(self._framework, xattn.attention), q, k, v))
        return calls

    def attention(self, layer: Layer, tokens: int, batch: int = 1) -> Timed:
        """One call of the layer's self-attention."""
        q = self._random(batch, layer.heads, tokens, layer.head_dim)
        k = self._random(batch, layer.kv_heads, tokens, layer.head_dim)
        v = self._random(batch, layer.kv_heads, tokens, layer.value_dim or layer.head_dim)
        window = None if layer.left is None else (layer.left, layer.right)
        call = functools.partial(xattn.attention, causal=layer.right == 0, window=window)
        return functools.partial(_compiled(self._framework, call), q, k, v)

    def ffn_calls(self, layer: Layer, length: int) -> list[Timed]:
        """The calls whose FLOPs are `layer.cost(length).ffn`."""
        if layer.expert_input_dim is None:
            return [self.ffn(layer, length)] if layer.ffn_dim else []
        plain = replace(layer, expert_input_dim=None, shared_ffn_dim=0)
        routed = replace(plain, model_dim=layer.expert_input_dim)
        shared = replace(plain, ffn_dim=layer.shared_ffn_dim, active_experts=1)
        return self.ffn_calls(routed, length) + self.ffn_calls(shared, length)

    def ffn(self, layer: Layer, length: int) -> Timed:
        """The sum of a layer's experts, which all read the model's width."""
        if layer not in self._weights:
            # Routed experts reuse one set of weights: the same products, in far less memory.
            experts = [self._matrices(layer, layer.ffn_dim)] * layer.active_experts
            shared = [self._matrices(layer, layer.shared_ffn_dim)] if layer.shared_ffn_dim else []
            self._weights[layer] = experts + shared
        x = self._random(layer.tokens(length), layer.model_dim)

        def call() -> Native:
            outputs = (self._forward(x, *matrices) for matrices in self._weights[layer])
            return functools.reduce(operator.add, outputs)

        return call

    def _matrices(self, layer: Layer, width: int) -> list[Native]:
        up, down = (layer.model_dim, width), (width, layer.model_dim)
        shapes = (up, down, up) if layer.gated else (up, down)
        return [self._random(*shape, scale=shape[0] ** -0.5) for shape in shapes]

    def _random(self, *shape: int, scale: float = 1.0) -> Native:
        # Reuse shifted noise: drawing a large model's weights would take longer than timing them.
        self._noise = np.roll(self._noise, 4099)
        return self._framework.array(np.resize(self._noise * scale, shape), self._dtype)

    def _mean_seconds(
        self, stack: Stack, prepare: Callable[[Layer, int], list[Timed]], length: int
    ) -> float:
        seconds = [self._time(prepare(layer, length)) for layer in stack]
        return statistics.fmean(seconds, list(stack.values()))

    def _time(self, calls: Sequence[Timed]) -> float:
        """The best of a few rounds of the calls, after one that compiles and warms up."""

        def seconds() -> float:
            start = time.perf_counter()
            for call in calls:
                self._framework.synchronize(call())
            return time.perf_counter() - start

        seconds()
        times: list[float] = []
        while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
            times.append(seconds())
        return min(times)


def feed_forward(framework: LoadedFramework) -> Callable[..., Native]:
    """`f(x, up, down)` with GELU, or `f(x, up, down, gate)` with SwiGLU, in the framework's ops."""
    matmul: Callable[[Native, Native], Native]
    if framework.name == "numpy":
        gelu, silu, matmul = _gelu, _silu, _matmul
    else:
        nn = framework.module.nn.functional if framework.name == "torch" else framework.module.nn
        gelu, silu, matmul = nn.gelu, nn.silu, operator.matmul

    def forward(x: Native, up: Native, down: Native, gate: Native | None = None) -> Native:
        hidden = gelu(matmul(x, up)) if gate is None else silu(matmul(x, gate)) * matmul(x, up)
        return matmul(hidden, down)

    return _compiled(framework, forward)


def _compiled(framework: LoadedFramework, function: Callable[..., Native]) -> Callable[..., Native]:
    return framework.module.jit(function) if framework.compiles else function


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # NumPy has no fast 16-bit product, so this widens as attention does.
    return np.matmul(a, b, dtype=np.promote_types(a.dtype, np.float32))


def _gelu(x: np.ndarray) -> np.ndarray:
    """The tanh form, in place: a temporary for each step would inflate the time."""
    y = x * x
    y *= 0.0356774081
    y += 0.7978845608
    y *= x
    np.tanh(y, out=y)
    y += 1
    y *= x
    y *= 0.5
    return y


def _silu(x: np.ndarray) -> np.ndarray:
    y = np.negative(x)
    np.exp(y, out=y)
    y += 1
    return np.divide(x, y, out=y)
