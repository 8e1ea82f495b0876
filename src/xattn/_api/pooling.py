"""One head's weights, pooled to pixels in linear memory.

A line of pixels is a strip of queries. That strip is a call like any other, and the mass on each of
its keys is the line before it is pooled sideways.
"""

from typing import NamedTuple

import numpy as np

from xattn._api.statistics import run_statistics, run_with_statistics
from xattn._core.array import Array, ceil_div
from xattn._core.call import FIELDS, Call
from xattn._core.fields import ROWS
from xattn._core.ops import Span
from xattn._core.passes import PICTURE
from xattn._frameworks.base import Framework
from xattn._frameworks.plan import index
from xattn._kernels.base import Request


class Pooled(NamedTuple):
    means: np.ma.MaskedArray  # of each pixel's visible weights, and masked where there are none
    queries: int  # in a pixel; the last may have fewer
    keys: int


def one_head(call: Call, place: tuple[int, ...]) -> Call:
    """``place`` is an index along each of ``(*batch, Hkv, G)``."""
    box = (*[Span(n, 1) for n in place], None, None)
    return call.with_arrays({name: x[index(box, x.shape)] for name, x in call.arrays().items()})


def pool_weights(call: Call, size: int, request: Request, framework: Framework) -> Pooled:
    """Of a call with one head, to at most ``size`` pixels a side."""
    queries, keys = call.q.shape[-2], call.k.shape[-2]
    height, width = ceil_div(queries, size), ceil_div(keys, size)
    first_keys = np.arange(0, keys, width)

    def pooled(by_key: Array) -> np.ndarray:
        values = framework.fetch(by_key)
        if values is None:
            raise ValueError(
                "plot_weights needs the values of q and k, and these are traced, distributed or on "
                "the meta device. Call it on plain arrays, outside any compiler or transform"
            )
        return np.add.reduceat(values.ravel(), first_keys, dtype=np.float64)

    mass, pairs = [], []
    for start in range(0, queries, height):
        strip = _strip(call, Span(start, min(height, queries - start)), framework)
        rows = run_statistics(strip, request, framework)
        found = run_with_statistics(PICTURE, strip, rows, request, framework)
        mass.append(pooled(found["key_mass"]))
        pairs.append(pooled(found["key_viewers"]))
    means = np.ma.masked_array(np.stack(mass) / np.maximum(pairs, 1), mask=np.stack(pairs) == 0)
    return Pooled(means, height, width)


def _strip(call: Call, rows: Span, framework: Framework) -> Call:
    by_row = {name: x for name, x in call.arrays().items() if FIELDS[name].axes[0] == ROWS}
    arrays = {name: x[index((rows, None), x.shape)] for name, x in by_row.items()}
    if not framework.compiles_per_spec:
        spec = call.spec.at(call.spec.offset + rows.start, call.spec.length)
        return call.with_arrays(arrays)._replace(spec=spec)
    start = framework.to_device(np.full((1,) * call.q.ndim, rows.start, np.int32), call.q)
    offsets = start if call.offsets is None else call.offsets + start
    return call.with_arrays(arrays | {"offsets": offsets})
