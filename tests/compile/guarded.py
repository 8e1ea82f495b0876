"""Calls whose every array lies against a page that cannot be touched. Each needs its own process.

An access beyond an input, an output, the workspace or the scratch memory ends that process.
"""

import ctypes
import math
import mmap
import sys
import types
from random import Random

import llvmlite.binding as llvm
import numpy as np
import pytest
from backends import assert_close, forget_answers, normal, numpy_dtype, tiles
from compile.jobs import assert_same_bits, both_passes, watch_jobs
from paging import draw_step

import xattn
from xattn._compile.llvm import jit, units
from xattn._frameworks.numpy import NumpyNative

PAGE = mmap.PAGESIZE
EXTREMES = (-(2**31), -(2**31) + 1, -(2**30), -70, -1, 0, 1, 70, 2**30, 2**31 - 2, 2**31 - 1)
UNTRUSTED = ("offsets", "lengths", "origin", "segment_", "cu_seqlens", "block_table")


def protect(pages, access=0):
    where = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    assert ctypes.CDLL(None).mprotect(*where, access) == 0


def fenced(size, at_end):
    """`size` bytes that end, or start, at a forbidden page. As floats they are NaN."""
    room = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    memory[:] = 0xFF
    protect(memory[:PAGE])
    protect(memory[PAGE + room :])
    start = PAGE + (room - size if at_end else 0)
    return memory[start : start + size]


def scattered(x, random):
    """A fenced copy, with its axes in any order, reversed, spread out or misaligned."""
    order, plain = list(range(x.ndim))[::-1], random.random() < 0.5
    if not plain and random.random() < 0.5:
        random.shuffle(order)
    strides, step = [0] * x.ndim, x.itemsize
    for axis in order:
        if x.strides[axis]:  # a broadcast axis stays one
            step += 0 if plain else random.choice([0, 0, 0, 1, 3, step])
            strides[axis] = step if plain or random.random() < 0.75 else -step
            step *= max(x.shape[axis], 1)
    reach = [stride * max(size - 1, 0) for stride, size in zip(strides, x.shape, strict=True)]
    memory = fenced(sum(map(abs, reach)) + x.itemsize, random.random() < 0.6)
    copy = np.ndarray(x.shape, x.dtype, memory, -sum(n for n in reach if n < 0), strides)
    copy[...] = x
    return copy


def fence_everything(random, hostile=False):
    """Return the sizes of the scratch memory that kernels ask for from now on."""
    patch, run, allocator = pytest.MonkeyPatch(), NumpyNative.run, NumpyNative.allocator
    held, sizes = {}, []
    jit._compiled.clear()  # a kernel finds malloc when it is loaded
    forget_answers()

    def fenced_run(native, launch):
        names = (ref.name for ref in launch.kernel.program.refs)
        inputs = dict(zip(names, launch.inputs, strict=False))
        for name in [name for name in inputs if hostile and name.startswith(UNTRUSTED)]:
            shape = (*inputs["q"].shape[:-4], 1, 1, 1, 1)
            shape = shape if inputs[name] is None else inputs[name].shape
            if random.random() < 0.6:
                inputs[name] = np.int32(random.choices(EXTREMES, k=math.prod(shape))).reshape(shape)
        fenced_inputs = [x if x is None else scattered(x, random) for x in inputs.values()]
        return run(native, launch._replace(inputs=fenced_inputs))

    def fenced_like(x, zeroed=True):
        memory = fenced(x.nbytes, random.random() < 0.6)
        memory[:] = 0 if zeroed else 0xFF
        return np.ndarray(x.shape, x.dtype, memory, 0, x.strides) if x.size else x

    def fenced_allocator(native, output, zeroed):
        return lambda: fenced_like(allocator(native, output, zeroed)(), zeroed)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def malloc(size):
        memory = fenced(size, at_end=True)
        held[memory.ctypes.data] = memory
        sizes.append(size)
        return memory.ctypes.data

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def free(address):
        del held[address]

    fenced_run.callbacks = malloc, free  # they must live as long as the kernels
    for name, callback in zip(("malloc", "free"), fenced_run.callbacks, strict=True):
        llvm.add_symbol(name, ctypes.cast(callback, ctypes.c_void_p).value)
    patch.setattr(NumpyNative, "run", fenced_run)
    patch.setattr(NumpyNative, "relaunch", lambda *_: None)  # strides change with each scattering
    patch.setattr(NumpyNative, "allocator", fenced_allocator)
    zeros = {"zeros": lambda *args: fenced_like(np.zeros(*args))}
    patch.setattr("xattn._frameworks.native.np", types.SimpleNamespace(**vars(np) | zeros))
    return sizes


def draw_call(random, dtype, arrays):
    """q, k, v, d_out, and options: those named in `arrays`, and any that compile nothing."""

    def size(*choices):
        return 0 if random.random() < 0.03 else random.choice(choices)

    def broadcast(*shape):
        return tuple(n if random.random() < 0.7 else 1 for n in shape)

    def floats(*shape):
        x = rng.standard_normal(broadcast(*shape) if random.random() < 0.1 else shape)
        return np.broadcast_to(x.astype(numpy_dtype(dtype)), shape)

    rng = np.random.default_rng(random.getrandbits(32))
    batch, kv_heads, groups = size(1, 2, 3), size(1, 2), size(1, 1, 2, 3, 4)
    queries, keys = size(1, 1, 1, 2, 4, 9, 17, 33, 70), size(1, 7, 16, 17, 40, 129, 150)
    depth, width = (size(1, 3, 8, 16, 16, 17, 32, 48, 80) for _ in "kv")
    heads = kv_heads * groups
    inputs = [
        floats(batch, heads, queries, depth),
        floats(*broadcast(batch), kv_heads, keys, depth),
        floats(*broadcast(batch), kv_heads, keys, width),
        floats(batch, heads, queries, width),
    ]
    scores = batch, heads, queries, keys
    ids = [rng.integers(0, 3, (*broadcast(batch), n)) for n in (queries, keys)]
    bias = floats(*broadcast(*scores))
    given = {
        "mask": rng.random(broadcast(*scores)) < random.choice([0, 0.7, 0.99, 1]),
        "bias": np.where(rng.random(bias.shape) < random.choice([0, 0.2]), -np.inf, bias),
        "segment_ids": tuple(map(np.sort, ids) if random.random() < 0.7 else ids),
        "alibi": rng.random(heads) / 8,
        "sinks": rng.standard_normal(heads),
        "softcap": 3.0,
        "dropout": 0.3,
    }
    free = {
        "causal": True,
        "window": tuple(random.choice([None, 0, 5, 40, 2**31 - 2]) for _ in "lr"),
        "kv_lengths": rng.integers(0, keys + 1, batch),
        "layout": "bshd",
    }
    options = {name: given[name] for name in arrays}
    options |= {name: x for name, x in free.items() if random.random() < 0.4}
    options |= {"q_offset": rng.integers(-5, keys + 5, batch), "seed": 1}
    return [x.swapaxes(1, 2) if "layout" in options else x for x in inputs], options


def random_calls(dtype, arrays, count, hostile, precision="highest"):
    """With `hostile`, lengths and offsets are spoilt after the checks, so any result will do."""
    random = Random(f"{dtype} {arrays} {hostile}")
    scratch, splits = fence_everything(random, hostile), set()
    on_vectors = units.target_for_call(dtype, precision).unit == units.VECTOR
    for n in range(count):
        inputs, options = draw_call(random, dtype, arrays)
        print(n, [x.shape for x in inputs], file=sys.stderr)
        tile = random.choice([(64, 128), (64, 16), (4, 8), (20, 33)])
        with tiles(*tile), watch_jobs(random.choice([1, 1, 2, 5])) as jobs:
            found = both_passes(*inputs, precision=precision, **options)
        splits |= {index for index, job in enumerate(jobs) if job.splits > 1}
        if not hostile:
            wide = [x.astype(np.float64) for x in inputs]
            for name, x in both_passes(*wide, "dense", **options).items():
                size = np.abs(x).max(initial=1) * (30 if name == "alibi" else 1)  # times distances
                if on_vectors:
                    assert_close(found[name] / size, x / size, found[name].dtype.name)
                else:  # the factors are rounded, to one bfloat16 or two
                    assert_close(
                        found[name] / size, x / size, dtype, 10 if dtype == "float32" else 1
                    )
    assert scratch and splits == {0, 1}


def paged_steps(dtype, stored, count, hostile):
    """With `hostile`, the table and the bounds are spoilt after the checks too."""
    random = Random(f"{dtype} {stored} {hostile}")
    fence_everything(random, hostile)
    for seed in range(count):
        step, options = draw_step(seed, dtype, stored)
        print(seed, step.q.shape, step.k_pages.shape, file=sys.stderr)
        with tiles(*random.choice([(64, 128), (4, 32)])), watch_jobs(random.choice([1, 1, 5])):
            out = step.call(implementation="llvm", **options)
        if not hostile:
            assert_close(out, step.expected(**options)[0], dtype)


def read_past_the_end():
    """Shows that the fences work: k and v claim one more key than they have."""
    x = fenced(16 * 8 * 4, at_end=True).view(np.float32)
    x = np.lib.stride_tricks.as_strided(x, (17, 8), (32, 4))
    xattn.attention(np.ones((1, 8), np.float32), x, x, implementation="llvm")


def scratch_sizes():
    sizes = fence_everything(Random(0))
    for queries, keys in (64, 128), (900, 3000):
        q, k = (np.ones((2, n, 16), np.float32) for n in (queries, keys))
        sizes.clear()
        both_passes(q, k, k, q, causal=True)
        print(max(sizes))


def hidden_keys_are_unreadable(dtype="float32", precision="highest"):
    """Decode with a window of 128 over items of 200 to 8,000 tokens."""
    lengths, keys_a_page = np.linspace(200, 8000, 16).astype(int), PAGE // 256
    memory = fenced(16 * 8192 * 256, at_end=False).reshape(16, 8192 * 256)
    k = memory.view(numpy_dtype(dtype)).reshape(16, 1, 8192, -1)
    k[...] = np.random.default_rng(0).standard_normal(k.shape, np.float32)
    options = {"window": (127, 0), "kv_lengths": lengths, "q_offset": lengths - 1}
    options["precision"] = precision
    q = k[:, :, :1].repeat(4, axis=1)
    expected = both_passes(q, k, k, q, **options)
    for item, length in zip(memory, lengths, strict=True):
        protect(item[: (length - 128) // keys_a_page * PAGE])
        protect(item[-(-length // keys_a_page) * PAGE :])
    for name, x in both_passes(q, k, k, q, **options).items():
        assert_same_bits(x, expected[name])


def on_a_matrix_unit(dtype):
    """All of the above in one process. It prints the scratch memory of two lengths."""
    hidden_keys_are_unreadable(dtype, "high")
    sizes = fence_everything(Random(0))
    for length in 1024, 2100:
        x = np.ones((length, 16), numpy_dtype(dtype))
        sizes.clear()
        with watch_jobs(1):
            both_passes(x, x, x, x, window=(99, 0), precision="high")
        print(max(sizes))
    random_calls(dtype, (), 100, False, "high")
    random_calls(dtype, (), 60, True, "high")


def far_apart():
    """Each axis of q, k, v and d_out in turn has a stride over 2**32 bytes, in a sparse mapping."""
    step, no_reserve = 2**32 + PAGE, 0x4000
    memory = mmap.mmap(-1, 16 * step, flags=mmap.MAP_PRIVATE | no_reserve)
    for queries in 1, 5:
        shapes = (2, 4, queries, 16), (2, 2, 16, 16), (2, 2, 16, 16), (2, 4, queries, 16)
        inputs = [x.astype(np.float32) for x in normal(*shapes)]
        expected = both_passes(*inputs)
        for axis in range(4):
            spread = []
            for n, x in enumerate(inputs):
                strides = (*x.strides[:axis], step, *x.strides[axis + 1 :])
                spread.append(np.ndarray(x.shape, x.dtype, memory, n * 2**14, strides))
                spread[-1][...] = x
            for name, x in both_passes(*spread).items():
                assert_same_bits(x, expected[name])
