"""One rank's checked arguments, and whether all the ranks have the same."""

import zlib
from typing import Any, NamedTuple, TypeAlias

from xattn._api.checks.call import check_call
from xattn._api.checks.options import check_dropout, check_name, check_window
from xattn._api.checks.shapes import Sizes
from xattn._api.keywords import DEFAULTS, check_keywords
from xattn._api.layout import present
from xattn._core.array import Array, Arrays
from xattn._core.call import Call, Result, Spec
from xattn._frameworks.base import Framework
from xattn._kernels.base import Request
from xattn._ring import schedule
from xattn._ring.order import ORDERS
from xattn._ring.ring import Ring

Facts: TypeAlias = dict[str, str]  # what the ranks must agree on, in words, by option

_REFUSED = {
    "mask": "it spans the whole sequence. Use causal, window, segment_ids or mask_mod",
    "bias": "it spans the whole sequence. Use alibi or score_mod",
    "kv_lengths": "give the padding its own id in segment_ids",
    "q_offset": "positions come from the rank and the order",
}
# The fields of `Call` whose values every rank must share, by the option that they come from
REPLICATED = {
    "alibi": "alibi",
    "sinks": "sinks",
    "seed": "streams",
    "scale array": "scale",
    "floats of the functions": "floats",
    "integers of the functions": "ints",
}


class Settings(NamedTuple):
    framework: Framework
    request: Request
    sizes: Sizes
    order: str

    def present(self, ring: Ring, call: Call, result: Result) -> Any:
        framework = self.framework
        lse = schedule.log_sum_exp(ring, call, result) if self.request.need_lse else None
        return present(framework.cast(result.out, call.q.dtype), lse, self.sizes, framework)


CheckedRank: TypeAlias = tuple[Settings, Call, Facts]


def check_request(arrays: dict[str, Any], order: str, options: dict[str, Any]) -> CheckedRank:
    """The call is not yet arranged."""
    for name, advice in _REFUSED.items():
        if options.pop(name, None) is not None:
            raise ValueError(f"ring_attention does not take {name}: {advice}")
    check_keywords("ring_attention", options)
    options = DEFAULTS | options
    check_name("order", order, ORDERS)
    if check_dropout(options["dropout"]) and options["seed"] is None:
        raise ValueError("ring_attention needs a seed for dropout, the same on every rank")
    framework, request, sizes, call = check_call(arrays, **options)
    if order == "zigzag" and (sizes.queries % 2 or sizes.keys % 2):
        raise ValueError(
            'order="zigzag" needs shards of even length, as ring_shard makes them; '
            f"got {sizes.queries} queries and {sizes.keys} keys"
        )

    ids = []
    if call.q_ids is not None and call.k_ids is not None:
        ids = [call.q_ids[..., 0, 0, :, 0], call.k_ids[..., 0, 0, 0, :]]
    facts = {
        **{name: _kind(getattr(call, name)) for name in arrays},
        **{name: options[name] for name in ("layout", "causal")},
        "window": check_window(options["window"], False),
        **{name: getattr(call.spec, name) for name in ("scale", "softcap", "dropout", "precision")},
        "segment_ids": " and ".join(map(_kind, ids)) or None,
        **{name: "given" if name in replicated(call) else None for name in REPLICATED},
        **{name: _digest(call.spec, name) for name in ("score_mod", "mask_mod")},
        "order": order,
        "implementation": request.implementation,
        "return_lse": request.need_lse,
    }
    settings = Settings(framework, request, sizes, order)
    return settings, call, {name: str(fact) for name, fact in facts.items()}


def _digest(spec: Spec, function: str) -> str | None:
    """Of a function's steps, and of the numbers that they read."""
    text = getattr(spec, function)
    checksum = zlib.crc32(f"{text} {spec.sizes} {spec.numbers}".encode())
    return text and f"a function with checksum {checksum:08x}"


def _kind(x: Array) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}"


def replicated(call: Call) -> Arrays:
    arrays = call.arrays()
    return {option: arrays[name] for option, name in REPLICATED.items() if name in arrays}


def with_checksums(facts: Facts, checksums: dict[str, int]) -> Facts:
    return facts | {name: f"values with checksum {n:08x}" for name, n in checksums.items()}


def check_agreement(by_rank: list[Facts]) -> None:
    """A rank whose own arguments were refused has the one fact ``"error"``."""
    for rank, facts in enumerate(by_rank):
        if "error" in facts:
            raise ValueError(
                f"ring_attention refused the arguments of rank {rank}: {facts['error']}"
            )
    differences = []
    for name in by_rank[0]:
        holders: dict[str, list[int]] = {}
        for rank, facts in enumerate(by_rank):
            holders.setdefault(facts[name], []).append(rank)
        if len(holders) > 1:
            sides = "; ".join(f"{_ranks(ranks)}: {fact}" for fact, ranks in holders.items())
            differences.append(f"{name} ({sides})")
    if differences:
        raise ValueError(
            "every rank must pass ring_attention the same shapes and options, but they disagree on "
            + ", and on ".join(differences)
        )


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:4]))}{more}"
