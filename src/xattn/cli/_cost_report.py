"""What `xattn cost` has found, and the JSON for it."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace

from xattn._backends.loading import LoadedFramework
from xattn.cost import layer_flops
from xattn.cost._count import Layer, LayerCost, Stack, stack_cost, stack_crossover, unmasked
from xattn.cost._measure import Sweep
from xattn.cost._model import Model

_ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_LENGTHS = (128, 512, 1024, 2048, 4096, 8192)
_LONGEST = 2**20
_ALWAYS_LISTED = (*inspect.signature(layer_flops).parameters, "left", "right")


@dataclass(frozen=True)
class Measurement:
    sweep: Sweep
    framework: LoadedFramework
    dtype: str

    def to_dict(self) -> dict[str, object]:
        sweep = self.sweep
        return {
            "backend": self.framework.name,
            "version": self.framework.version,
            "device": self.framework.device,
            "hardware": self.framework.hardware,
            "dtype": self.dtype,
            "rows": [
                {"seq_len": s.length, "quadratic_seconds": s.quadratic, "ffn_seconds": s.ffn}
                for s in sweep.samples
            ],
            "crossover": sweep.crossover,
            "between": sweep.bracket and [sample.length for sample in sweep.bracket],
            "stopped": sweep.stopped,
        }


@dataclass(frozen=True)
class CostReport:
    source: str
    model: Model
    stack: Stack  # The model's layers under the mask that is counted
    lengths: Sequence[int]
    dtype: str
    measured: Measurement | None = None

    def total(self, length: int) -> LayerCost:
        cost = stack_cost(self.stack, length, _ITEMSIZE[self.dtype])
        # Only a decoder keeps keys and values. --causal and --window make any model one.
        has_cache = self.model.causal or any(layer.right == 0 for layer in self.stack)
        return cost if has_cache else replace(cost, kv_cache_bytes=0)

    @property
    def layers(self) -> int:
        return sum(self.stack.values())

    def to_dict(self) -> dict[str, object]:
        model = self.model
        return {
            "source": self.source,
            "model_type": model.model_type,
            "max_length": model.max_length,
            "causal": model.causal,
            "defaults": dict(model.defaults),
            "built": model.built,
            "not_counted": list(model.not_counted),
            "layers": [_layer(layer, count) for layer, count in self.stack.items()],
            "dtype": self.dtype,
            "rows": [self._row(length) for length in self.lengths],
            "crossover": stack_crossover(self.stack),
            "crossover_full": stack_crossover(unmasked(self.stack)),
            "crossover_own_mask": stack_crossover(model.stack),
            "measured": self.measured and self.measured.to_dict(),
        }

    def _row(self, length: int) -> dict[str, float]:
        cost = self.total(length)
        per_layer = ("attention", "projections", "quadratic", "ffn", "kv_cache_bytes")
        return {
            "seq_len": length,
            **{name: getattr(cost, name) // self.layers for name in per_layer},
            "quadratic_share": cost.quadratic_share,
            "score_bytes": cost.score_bytes,
            "model_kv_cache_bytes": cost.kv_cache_bytes,
        }


def usual_lengths(stack: Stack) -> list[int]:
    """From 128 to 8192, and on to the crossover."""
    lengths, end = list(_LENGTHS), min(stack_crossover(stack) or 0, _LONGEST)
    while lengths[-1] < end:
        lengths.append(2 * lengths[-1])
    return lengths


def _layer(layer: Layer, count: int) -> dict[str, object]:
    """`count`, the keywords of `layer_flops`, and whatever else sets this layer apart."""
    sizes = asdict(layer)
    for field in fields(layer):
        if field.name not in _ALWAYS_LISTED and sizes[field.name] == field.default:
            del sizes[field.name]
    left, right = sizes.pop("left"), sizes.pop("right")
    window = None if left is None else [left, right]
    return {"count": count, **sizes, "causal": right == 0, "window": window}
