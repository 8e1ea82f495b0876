"""Time `xattn.attention` against a real feed-forward at growing lengths."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import xattn
from xattn.cost._count import Layer, Stack, replace_all, stack_cost, unmasked

if TYPE_CHECKING:
    from xattn._backends.loading import LoadedFramework

FIRST_LENGTH = 128
_REPEATS = 7
_ENOUGH_SECONDS = 0.3  # Calls this long vary little, so repeating them only spends the budget.
_NOISE_SIZE = 2**20 + 7  # Not a multiple of a row's width, so rows cut from the noise differ.


@dataclass(frozen=True)
class Sample:
    """Seconds per layer at one length, for the quadratic term and for the feed-forward."""

    length: int
    quadratic: float
    ffn: float

    @property
    def reached(self) -> bool:
        return self.quadratic >= self.ffn


Stop = Literal["crossed", "budget", "memory", "lengths"]


@dataclass(frozen=True)
class Sweep:
    """The samples in order of length, and why there are no more."""

    samples: Sequence[Sample]
    stopped: Stop

    @property
    def bracket(self) -> tuple[Sample, Sample] | None:
        """The two samples between which attention overtakes the feed-forward and stays slower.

        The last crossing counts, because on a few tokens the fixed cost of a call can exceed a
        small feed-forward.
        """
        for below, above in reversed(list(itertools.pairwise(self.samples))):
            if not above.reached:
                return None
            if not below.reached:
                return below, above
        return None

    @property
    def crossover(self) -> int | None:
        """The length at which the times are equal, by log-log interpolation within the bracket."""
        if self.bracket is None:
            return None
        below, above = self.bracket
        low, high = (math.log(sample.quadratic / sample.ffn) for sample in self.bracket)
        return round(below.length * (above.length / below.length) ** (low / (low - high)))


def sweep(
    stack: Stack,
    measure: Callable[[int], Sample],
    *,
    lengths: Iterable[int] | None = None,
    budget: float,
    clock: Callable[[], float] = time.perf_counter,
) -> Sweep:
    """Measure `lengths`, or double from 128 until two lengths in a row are past a crossing.

    After the first, a length is started only if it is expected to end within `budget` seconds.
    """
    samples: list[Sample] = []
    deadline = clock() + budget
    for length in lengths or (FIRST_LENGTH * 2**n for n in itertools.count()):
        if samples and clock() + _forecast(stack, samples[-1], length) > deadline:
            return Sweep(samples, "budget")
        try:
            samples.append(measure(length))
        except MemoryError:
            return Sweep(samples, "memory")
        bracket = Sweep(samples, "crossed").bracket
        if not lengths and bracket and bracket[1].length < length:
            return Sweep(samples, "crossed")
    return Sweep(samples, "lengths")


def _forecast(stack: Stack, last: Sample, length: int) -> float:
    """Seconds for a warm-up and a timed call of every distinct part, scaled by the FLOPs."""
    before, after = stack_cost(stack, last.length), stack_cost(stack, length)
    quadratic = last.quadratic * after.quadratic / before.quadratic
    return 2 * len(stack) * (quadratic + last.ffn * after.ffn / before.ffn)


class Bench:
    """`Bench(stack, framework, "float32", max_bytes)(length)` is a `Sample` of the mean layer."""

    def __init__(
        self, stack: Stack, framework: LoadedFramework, dtype: str, max_bytes: float
    ) -> None:
        self._stack, self._framework, self._dtype = stack, framework, dtype
        self._max_bytes = max_bytes
        self._weights: dict[Layer, list[list[Any]]] = {}
        self._noise = np.random.default_rng(0).standard_normal(_NOISE_SIZE, dtype=np.float32)
        self._forward = feed_forward(framework)

    def __call__(self, length: int) -> Sample:
        if self.bytes_needed(length) > self._max_bytes:
            raise MemoryError
        # Erasing the sizes that a part ignores merges layers, so each distinct part is timed once.
        attentions = replace_all(self._stack, ffn_dim=1, active_experts=1, shared_ffn_dim=0)
        ffns = unmasked(self._stack)
        try:
            with self._framework.context(self._dtype):
                quadratic = self._mean_seconds(attentions, self.attention, length)
                ffn = self._mean_seconds(ffns, self.ffn, length)
        except RuntimeError as error:
            # PyTorch and JAX both report a failed allocation as a RuntimeError.
            if any(words in str(error).lower() for words in ("out of memory", "allocate memory")):
                raise MemoryError from error
            raise
        return Sample(length, quadratic, ffn)

    def bytes_needed(self, length: int) -> int:
        """An estimate of the peak: the weights, a temporary copy of one, and the activations."""
        weights = sum(
            4 * layer.model_dim * (layer.ffn_dim + layer.shared_ffn_dim)
            for layer in unmasked(self._stack)
        )
        per_token = max(
            max(
                5 * layer.heads * layer.head_dim,
                3 * (layer.model_dim + max(layer.ffn_dim, layer.shared_ffn_dim)),
            )
            for layer in self._stack
        )
        return (weights + length * per_token) * (8 if self._dtype == "float64" else 4)

    def attention(self, layer: Layer, length: int) -> Callable[[], Any]:
        """The call whose FLOPs are `layer.cost(length).quadratic`."""
        q = self._random(1, layer.heads, length, layer.head_dim)
        k, v = (self._random(1, layer.kv_heads, length, layer.head_dim) for _ in "kv")
        window = None if layer.left is None else (layer.left, layer.right)
        call = functools.partial(xattn.attention, causal=layer.right == 0, window=window)
        return functools.partial(_compiled(self._framework, call), q, k, v)

    def ffn(self, layer: Layer, length: int) -> Callable[[], Any]:
        """The call whose FLOPs are `layer.cost(length).ffn`."""
        if layer not in self._weights:
            # Routed experts reuse one set of weights: the same products, in far less memory.
            experts = [self._matrices(layer, layer.ffn_dim)] * layer.active_experts
            shared = [self._matrices(layer, layer.shared_ffn_dim)] if layer.shared_ffn_dim else []
            self._weights[layer] = experts + shared
        x = self._random(length, layer.model_dim)

        def call() -> Any:
            outputs = (self._forward(x, *matrices) for matrices in self._weights[layer])
            return functools.reduce(lambda total, output: total + output, outputs)

        return call

    def _matrices(self, layer: Layer, width: int) -> list[Any]:
        up, down = (layer.model_dim, width), (width, layer.model_dim)
        shapes = (up, down, up) if layer.gated else (up, down)
        return [self._random(*shape, scale=shape[0] ** -0.5) for shape in shapes]

    def _random(self, *shape: int, scale: float = 1.0) -> Any:
        # Reuse shifted noise: drawing a large model's weights would take longer than timing them.
        self._noise = np.roll(self._noise, 4099)
        return self._framework.array(np.resize(self._noise * scale, shape), self._dtype)

    def _mean_seconds(self, stack: Stack, prepare: Callable[..., Any], length: int) -> float:
        seconds = [self._time(prepare(layer, length)) for layer in stack]
        return statistics.fmean(seconds, list(stack.values()))

    def _time(self, call: Callable[[], Any]) -> float:
        """The best of a few calls, after one that compiles and warms up."""
        self._framework.synchronize(call())
        times: list[float] = []
        while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
            start = time.perf_counter()
            self._framework.synchronize(call())
            times.append(time.perf_counter() - start)
        return min(times)


def feed_forward(framework: LoadedFramework) -> Callable[..., Any]:
    """`f(x, up, down)` with GELU, or `f(x, up, down, gate)` with SwiGLU, in the framework's ops."""
    if framework.name == "numpy":
        gelu, silu, matmul = _gelu, _silu, _matmul
    else:
        nn = framework.module.nn.functional if framework.name == "torch" else framework.module.nn
        gelu, silu, matmul = nn.gelu, nn.silu, lambda a, b: a @ b

    def forward(x: Any, up: Any, down: Any, gate: Any = None) -> Any:
        hidden = gelu(matmul(x, up)) if gate is None else silu(matmul(x, gate)) * matmul(x, up)
        return matmul(hidden, down)

    return _compiled(framework, forward)


def _compiled(framework: LoadedFramework, function: Callable[..., Any]) -> Callable[..., Any]:
    return framework.module.jit(function) if framework.name == "jax" else function


def _matmul(a: Any, b: Any) -> Any:
    # NumPy has no fast 16-bit product, so this widens as attention does.
    return np.matmul(a, b, dtype=np.promote_types(a.dtype, np.float32))


def _gelu(x: Any) -> Any:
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


def _silu(x: Any) -> Any:
    y = np.negative(x)
    np.exp(y, out=y)
    y += 1
    return np.divide(x, y, out=y)
