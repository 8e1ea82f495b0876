"""Which kernel must take which call. It shares no code with xattn.

The matrix holds only cells that this table says can compute, so any refusal fails its test.
`kernels/test_table.py` checks each entry, the refusals too.
"""

from typing import NamedTuple

import numpy as np

# What a kernel may be unable to do. A test declares its own with `@pytest.mark.uses(...)`.
FUNCTIONS = {"score_mod", "mask_mod"}
OPTIONS = {"window", "kv_lengths", "segment_ids", "mask", "softcap", "bias", "alibi", "sinks"}
OPTIONS |= FUNCTIONS
FEATURES = OPTIONS | {
    "dropout",
    "return_lse",  # `attention_vjp` needs lse too
    "q_offset",  # causal or a window, where query 0 does not stand at key 0, or L > S
    "lookahead",  # a window that lets a query see later keys
    "scale<=0",
    "Dv!=D",
    "D%8",
    "D>128",
    "D>256",
    "empty",  # an axis of size 0
}


class Kernel(NamedTuple):
    name: str
    backends: tuple[str, ...] | None = None  # None is all
    ruled_out_by: set[str] = frozenset()  # features and dtypes


_SDPA = {"softcap", "alibi", "dropout", "sinks", "return_lse", "Dv!=D", "scale<=0"} | FUNCTIONS
# With these SDPA would need a mask array, unless they happen to hide only a slice of the keys.
_SDPA |= {"window", "kv_lengths", "segment_ids", "mask", "bias", "q_offset", "empty"}
_TRITON = {"float64", "D>256"}
_CUDNN = FEATURES - {"window", "scale<=0"} | {"float64", "float32"}

# "auto" is the first row that takes a call, and "fused" the first that is not portable.
PORTABLE = ("tiled", "dense")
KERNELS = [
    # "auto" gives SDPA long calls too, which `kernels/test_accelerator_rules.py` tests.
    Kernel("triton", ("torch-cuda",), _TRITON),
    Kernel("sdpa", ("torch-cuda",), _SDPA | _TRITON | {"D%8"}),
    Kernel("cudnn", ("jax-gpu",), _CUDNN),
    Kernel("llvm", ("numpy", "torch", "jax", "jax-jit")),
    Kernel("sdpa", ("torch",), _SDPA),
    Kernel("triton", ("torch",), _TRITON),  # under its interpreter
    Kernel("tiled"),
    Kernel("dense"),
]
NAMED = ("tiled", "dense", "llvm", "sdpa", "cudnn")
IMPLEMENTATIONS = (*NAMED, "triton", "fused", "auto")


def kernel_for(backend, dtype, implementation, features=()):
    """Return the name of the kernel that must run, or None if the call is to be refused."""
    assert FEATURES.issuperset(features), f"unknown features among {features}"
    for name, backends, ruled_out_by in KERNELS:
        asked = implementation in (name, "auto") or (
            implementation == "fused" and name not in PORTABLE
        )
        if asked and backend in (backends or [backend]) and not ruled_out_by & {dtype, *features}:
            return name
    return None


def option_features(options):
    """Return the features that follow from the options alone."""
    given = {name: x for name, x in options.items() if x is not None}
    by_position = given.get("causal") or "window" in given
    offset = given.get("q_offset", 0)
    found = {
        "dropout": given.get("dropout"),
        "return_lse": given.get("return_lse"),
        "q_offset": by_position and not (np.isscalar(offset) and offset == 0),
        "lookahead": "window" in given and not given.get("causal") and given["window"][1] != 0,
        "scale<=0": given.get("scale", 1) <= 0,
    }

    return (OPTIONS & given.keys()) | {name for name, used in found.items() if used}


def call_features(q, k, v, **options):
    """Return the features of `attention(q, k, v, **options)`."""
    axis = -3 if options.get("layout") == "bshd" and q.ndim > 2 else -2
    queries, keys, depth = q.shape[axis], k.shape[axis], q.shape[-1]
    if options.get("q_offset") is None or queries > keys:
        options = options | {"q_offset": keys - queries}
    found = {
        "Dv!=D": v.shape[-1] != depth,
        "D%8": depth % 8,
        "D>128": depth > 128,
        "D>256": depth > 256,
        "empty": 0 in (*q.shape, *k.shape),
    }
    return option_features(options) | {name for name, used in found.items() if used}
