"""The options that the public functions share. Each is declared here once, with its default."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, get_args

from xattn._api.types import (
    AnyArray,
    ArrayLike,
    Implementation,
    Integer,
    Layout,
    MaskMod,
    Precision,
    Real,
    ScoreMod,
    Window,
)

F = TypeVar("F", bound=Callable[..., object])


class ScoreOptions(TypedDict, total=False):
    """Those that every function takes."""

    window: Window | None
    scale: Real | AnyArray | None
    softcap: Real | None
    alibi: ArrayLike | None
    sinks: ArrayLike | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    precision: Precision
    implementation: Implementation


class SequenceOptions(ScoreOptions, total=False):
    segment_ids: ArrayLike | None
    dropout: Real
    seed: Integer | AnyArray | None


class PairOptions(SequenceOptions, total=False):
    mask: ArrayLike | bool | None
    bias: ArrayLike | float | None


class PlacedOptions(PairOptions, total=False):
    q_offset: Integer | ArrayLike | None
    kv_lengths: Integer | ArrayLike | None


class Options(PlacedOptions, total=False):
    causal: bool
    layout: Layout


class StatsOptions(ScoreOptions, total=False):
    """`Options` without dropout."""

    causal: bool
    q_offset: Integer | ArrayLike | None
    kv_lengths: Integer | ArrayLike | None
    segment_ids: ArrayLike | None
    mask: ArrayLike | bool | None
    bias: ArrayLike | float | None
    layout: Layout


# In the order of the signatures
DEFAULTS: dict[str, Any] = {
    "causal": False,
    "window": None,
    "q_offset": None,
    "kv_lengths": None,
    "segment_ids": None,
    "mask": None,
    "scale": None,
    "softcap": None,
    "bias": None,
    "alibi": None,
    "sinks": None,
    "score_mod": None,
    "mask_mod": None,
    "dropout": 0.0,
    "seed": None,
    "layout": "bhsd",
    "return_lse": False,
    "precision": "highest",
    "implementation": "auto",
}

_taken: dict[str, frozenset[str]] = {}  # by the function's name


def with_keywords(function: F) -> F:
    """Spells out a function's ``**options: Unpack[...]``, for `help`, `inspect` and `jax.jit`.

    It wraps nothing, so compilers see the function itself, which calls `check_keywords`.
    """
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    (declared,) = get_args(options.annotation)
    shared = [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=DEFAULTS[name], annotation=kind)
        for name, kind in declared.__annotations__.items()
    ]
    places = {name: n for n, name in enumerate(DEFAULTS)}
    parameters = sorted(
        own + shared, key=lambda x: (x.kind, x.kind is x.KEYWORD_ONLY and places.get(x.name, -1))
    )
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__annotations__ |= declared.__annotations__
    del function.__annotations__[options.name]
    _taken[function.__qualname__] = frozenset(
        x.name for x in parameters if x.kind is x.KEYWORD_ONLY
    )
    return function


def check_keywords(function_name: str, options: Mapping[str, object]) -> None:
    for name in options:
        if name not in _taken[function_name]:
            raise TypeError(f"{function_name}() got an unexpected keyword argument {name!r}")
