"""`record_stats`: the statistics of a model's attention calls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from xattn._api.checks.call import check_call
from xattn._api.checks.options import check_flag
from xattn._api.keywords import Options
from xattn._api.statistics import AttentionStats, measure

Records: TypeAlias = list[tuple[torch.nn.Module, AttentionStats[Tensor]]]


class _Recorder(NamedTuple):
    records: Records
    key_mass: bool


# Not a context variable, which torch.compile cannot read.
_thread = threading.local()


@contextmanager
def record_stats(key_mass: bool = False) -> Iterator[Records]:
    """Give a list that gains ``(module, stats)`` for each attention call of an "xattn" model.

    ``stats`` is what `xattn.attention_stats` gives for the call, before any dropout. Only this
    thread's calls are recorded, and the model's results do not change.
    """
    check_flag("key_mass", key_mass)
    recorder = _Recorder([], bool(key_mass))
    _thread.recorders = (*_recorders(), recorder)
    try:
        yield recorder.records
    finally:
        _thread.recorders = tuple(x for x in _recorders() if x is not recorder)


def _recorders() -> tuple[_Recorder, ...]:
    return getattr(_thread, "recorders", ())


def record(
    module: torch.nn.Module, q: Tensor, k: Tensor, row_sinks: Tensor | None, options: Options
) -> None:
    """``row_sinks`` has a sink for each query, and broadcasts to ``(B, Hq, L, 1)``."""
    recorders = _recorders()
    if not recorders:
        return
    checked = check_call({"q": q, "k": k}, **options)
    if row_sinks is not None:  # kernels read the sinks as a column, so each row may have its own
        sinks = row_sinks.to(checked.framework.work_dtype(q)).expand(*q.shape[:-1], 1)
        sinks = sinks.unflatten(1, (checked.sizes.kv_heads, checked.sizes.groups))
        if checked.call.sinks is not None:
            sinks = sinks.logaddexp(checked.call.sinks)
        checked = checked.with_arrays({"sinks": sinks})
    stats = measure(checked, key_mass=any(x.key_mass for x in recorders))
    for records, key_mass in recorders:
        records.append((module, stats if key_mass else AttentionStats(*stats[:-1], None)))
