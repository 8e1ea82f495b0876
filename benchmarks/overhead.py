"""Short calls, where Python weighs as much as the kernel: one query of 12 heads of 64.

    python benchmarks/overhead.py

Every way to give the keys is timed against a plain call that repeats, and against SDPA.
"""

from functools import partial
from itertools import cycle

import harness
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import xattn

KEYS, CAPACITY, LAYERS = 250, 1024, 12
GROWING = range(KEYS - 200, KEYS + 201)  # more lengths than xattn keeps answers for
ARRAYS = {"PyTorch": torch.from_numpy, "NumPy": np.asarray}


class GrowingCache:
    """Only `KVCache.attend` is timed. The cache goes through the lengths of `GROWING`."""

    def __init__(self, q, k, v, cache: xattn.KVCache) -> None:
        self.q, self.token, self.cache, self.length = q, (k[:, :, :1], v[:, :, :1]), cache, KEYS

    def before(self) -> None:
        if self.length == GROWING[-1]:
            self.cache, self.length = self.cache.truncate(GROWING[0]), GROWING[0]
        else:
            self.cache, self.length = self.cache.append(*self.token), self.length + 1

    def __call__(self) -> object:
        return self.cache.attend(self.q)


def ways(q, k, v, array) -> dict[str, harness.Run]:
    """k and v have room for `CAPACITY` keys. The first call of each way sees `KEYS` of them."""

    def lengths(repeats: int) -> cycle:
        return cycle([KEYS, *np.repeat(GROWING, repeats).tolist()])

    def sliced(n: int) -> object:
        return xattn.attention(q, k[:, :, :n], v[:, :, :n])

    own_k, own_v = (array(np.array(np.asarray(x)[:, :, :KEYS])) for x in (k, v))
    cache = xattn.KVCache.empty(k, v, capacity=CAPACITY).append(own_k, own_v)
    by_step, by_layer, by_call = lengths(1), lengths(LAYERS), lengths(1)
    as_arrays = cycle([array(np.array([n])) for n in (KEYS, *GROWING)])
    return {
        "A plain call": partial(xattn.attention, q, own_k, own_v),
        "`KVCache.attend`": partial(cache.attend, q),
        "An array of `kv_lengths`": partial(
            xattn.attention, q, k, v, kv_lengths=array(np.array([KEYS]))
        ),
        "`kv_lengths` grows at each call": lambda: xattn.attention(
            q, k, v, kv_lengths=next(by_step)
        ),
        "An array of `kv_lengths` grows at each call": lambda: xattn.attention(
            q, k, v, kv_lengths=next(as_arrays)
        ),
        "A `KVCache` grows at each call": GrowingCache(q, k, v, cache.copy()),
        f"k and v grow after {LAYERS} layers": lambda: sliced(next(by_layer)),
        "k and v grow at each call": lambda: sliced(next(by_call)),
    }


def main() -> None:
    print(f"{harness.hardware(('numpy', 'torch', 'llvmlite'))}\n")
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 12, n, 64), np.float32) for n in (1, CAPACITY, CAPACITY))
    peer = partial(sdpa, *[torch.from_numpy(x[:, :, :KEYS].copy()) for x in (q, k, v)])
    harness.print_header("Backend", "Keys", "Time", "Against a plain call", "Against SDPA")
    for backend, array in ARRAYS.items():
        runs = ways(*map(array, (q, k, v)), array)
        for run in runs.values():
            np.testing.assert_allclose(run(), peer(), atol=1e-5)
        times = harness.interleave(runs | {"SDPA": peer}, seconds=0, rounds=25)
        for name in runs:
            own = times[name].median
            ratios = [f"{times[other].median / own:.2f}x" for other in ("A plain call", "SDPA")]
            harness.print_row(backend, name, harness.duration(own), *ratios)


if __name__ == "__main__":
    main()
