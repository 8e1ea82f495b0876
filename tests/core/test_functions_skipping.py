"""A mask function's hidden tiles are skipped, no visible pair is lost, and memory is linear."""

import ctypes
import math
import re
import tracemalloc
from random import Random

import numpy as np
import pytest
import threadpoolctl
from array_api_compat import array_namespace
from backends import normal, tiles
from variants import FUNCTIONS, attend, bind, make_tables, results, seen_pairs

import xattn
from xattn._api.checks.call import check_call
from xattn._compile.ir import KEYS, ROWS
from xattn._compile.llvm import jit, kernel, planner
from xattn._compile.llvm.emitter import Emitter
from xattn._compile.llvm.walk import Walker
from xattn._core.functions import Evaluator
from xattn._core.intervals import mask_bounds
from xattn._core.ops import Ops
from xattn._core.tape import Tape

pytestmark = [
    pytest.mark.uses("mask_mod"),
    pytest.mark.only(dtype="float32"),
    pytest.mark.usefixtures("quick_compiler"),
]

CONSTANTS = [0, 1, -1, 2, 3, -3, 5, 8, 13, -20, 2**16, 2**30, 2**31 - 1, -(2**31)]
ARITHMETIC = ["add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]


def integer(random, xp, leaves, depth):
    """A random int32 expression. The same seed gives the same one on symbols and on NumPy."""

    def inner():
        return integer(random, xp, leaves, depth - 1)

    def constant(choices=CONSTANTS):
        return xp.asarray(random.choice(choices), dtype=xp.int32)

    if depth <= 0:
        return random.choice(leaves)
    forms = [
        *[lambda: getattr(xp, random.choice(ARITHMETIC))(inner(), inner())] * 3,
        *[lambda: getattr(xp, random.choice(ARITHMETIC))(inner(), constant())] * 4,
        lambda: getattr(xp, random.choice(ARITHMETIC))(constant(), inner()),
        lambda: getattr(xp, random.choice(BITWISE))(inner(), constant()),
        lambda: getattr(xp, random.choice(["abs", "negative", "bitwise_invert"]))(inner()),
        lambda: inner() >> constant([0, 1, 2, 31]),
        lambda: inner() << constant([1, 28]),
        lambda: xp.where(boolean(random, xp, leaves, depth - 1), inner(), inner()),
        lambda: xp.astype(boolean(random, xp, leaves, depth - 1), xp.int32),
    ]
    return random.choice(forms)()


def boolean(random, xp, leaves, depth):
    def inner():
        return boolean(random, xp, leaves, depth - 1)

    def comparison():
        sides = (integer(random, xp, leaves, random.randint(0, depth)) for _ in "ab")
        return getattr(xp, random.choice(COMPARISONS))(*sides)

    forms = [
        *[comparison] * 4,
        lambda: getattr(xp, random.choice(BITWISE))(inner(), inner()),
        lambda: ~inner(),
        lambda: xp.where(inner(), inner(), inner()),
    ]
    return random.choice(forms)() if depth else comparison()


def random_mask(seed):
    def mask_mod(b, h, q_idx, kv_idx):
        return boolean(Random(seed), array_namespace(q_idx), [q_idx, kv_idx], 3)

    return mask_mod


@np.errstate(all="ignore")
@pytest.mark.slow
def test_intervals_hold_every_value_even_where_it_overflows():
    starts = np.array([0, 3, 8, 21, -2, -17, 2**15, 2**30 - 2, 2**31 - 5, -(2**31)], np.int32)
    low = {"q_idx": starts[:, None], "kv_idx": starts[None, :]}
    high = {name: x + 4 for name, x in low.items()}
    within = np.arange(5, dtype=np.int32)[:, None, None]
    q_idx, kv_idx = low["q_idx"] + within[:, None], low["kv_idx"] + within
    ops, decided = Ops(np, np.float32, "cpu"), []
    for seed in range(1500):
        mask_mod = random_mask(seed)
        call = check_call(dict.fromkeys("qk", np.ones((1, 1))), mask_mod=mask_mod)[-1]
        text, evaluator = call.spec.mask_mod, Evaluator(call, None, low, ops)
        surely, possibly = mask_bounds(text, evaluator, high)
        seen = mask_mod(0, 0, q_idx, kv_idx)
        assert not (surely & ~seen).any() and not (seen & ~possibly).any(), (seed, text)
        decided.append(np.mean(surely == possibly))
    assert np.mean(decided) > 0.2  # the whole range is always right, and proves nothing


@pytest.mark.slow
@pytest.mark.on_jax(backend="jax-jit", implementation=("tiled", "llvm"))
@np.errstate(all="ignore")
def test_random_masks_lose_no_pair(cell, small_tiles):
    i, j = np.arange(-4, 33, dtype=np.int32)[:, None], np.arange(33, dtype=np.int32)
    masks = (random_mask(seed) for seed in range(100))
    masks = [f for f in masks if 0.1 < np.mean(f(0, 0, i, j)) < 0.6 and f(0, 0, i, j).size > 99][:8]

    def mask_mod(b, h, q_idx, kv_idx):
        return sum((h == n) & f(b, h, q_idx, kv_idx) for n, f in enumerate(masks)) > 0

    assert (seen_pairs(cell, (1, 8, 37, 33), mask_mod) == [f(0, 0, i, j) for f in masks]).all()


LENGTH = 256


def sparse(b, h, q_idx, kv_idx, *, case, documents):
    """The first three are proved by intervals. A table must be read to know the last."""
    masks = [
        (kv_idx <= q_idx) & (q_idx - kv_idx < 16),
        (q_idx // 16 - kv_idx // 16) % 4 == 0,
        kv_idx >= 0,
        documents[q_idx] == documents[kv_idx],
    ]
    return sum((case == n) & mask for n, mask in enumerate(masks)) > 0


# The share of the L x S scores that tiles of 16 x 16 need in each case.
SHARES = [31 / 256, 1 / 4, 1, 1 / 4]


@pytest.fixture
def computed(cell, monkeypatch, tmp_path):
    """A counter of the scores that are computed, by array operations or by native code."""
    counter, watch, run, plans = ctypes.c_int64(), Tape.watch, Emitter.run, []

    def count(size):
        counter.value += size

    def counting_watch(tape, name, x, *index):
        size = math.prod(x.shape) if name == "product" else 0
        if cell.backend.framework == "jax":
            cell.backend.module.debug.callback(lambda: count(size))
        else:
            count(size)
        return watch(tape, name, x, *index)

    def counting_run(self, code):
        if any(code is step for plan in plans for step in (plan.full, plan.edge)):
            address = self.f.word(ctypes.addressof(counter)).cast("inttoptr", "ptr")
            address.atomic("add", self.cursor.count[ROWS] * self.cursor.count[KEYS])
        run(self, code)

    def recording_plan(*args):
        plans.append(planner.plan(*args))
        return plans[-1]

    if cell.implementation == "llvm":
        monkeypatch.setenv("XATTN_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(jit, "_compiled", {})
        monkeypatch.setattr(kernel, "plan", recording_plan)
        monkeypatch.setattr(Emitter, "run", counting_run)
    else:
        monkeypatch.setattr(Tape, "watch", counting_watch)
    return counter


@pytest.mark.slow
@pytest.mark.only(backend=("numpy", "torch", "jax-jit"), implementation=("tiled", "llvm"))
@pytest.mark.on_jax(implementation="tiled")
def test_hidden_tiles_are_skipped_forward_and_backward(cell, computed):
    def train(x, tables, **options):
        out, pullback = xattn.attention_vjp(x, x, x, mask_mod=bind(sparse, tables), **options)
        return pullback(out)[0]

    (x,) = cell.normal((1, 1, LENGTH, 8))
    for case, share in enumerate(SHARES):
        tables = {"case": np.array(case), "documents": np.repeat([7, 2, 9, 4], LENGTH // 4)}
        computed.value = 0
        with tiles(16, 16):
            cell.backend.numpy(cell.call(train, x, tables))
        if cell.backend.framework == "jax":
            cell.backend.module.effects_barrier()
        assert 0.9 * share <= computed.value / (2 * LENGTH**2) <= share


@pytest.mark.slow
@pytest.mark.only(backend="numpy", implementation="llvm")
def test_blocks_of_any_size_cost_few_more_probes_than_there_are_tiles(cell, monkeypatch, tmp_path):
    probes, probe = ctypes.c_int64(), Walker._probe

    def counting_probe(self, *args, **kwargs):
        self.f.word(ctypes.addressof(probes)).cast("inttoptr", "ptr").atomic("add", 1)
        return probe(self, *args, **kwargs)

    def diagonal(b, h, q_idx, kv_idx, *, blocks, size):
        return blocks[q_idx // size, kv_idx // size]

    monkeypatch.setenv("XATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_compiled", {})
    monkeypatch.setattr(Walker, "_probe", counting_probe)
    (x,), count = cell.normal((1024, 4)), 1024 // 16
    for size in (16, 23, 64):
        probes.value, block = 0, np.arange(len(x)) // size
        tables = {"blocks": np.eye(block[-1] + 1, dtype=bool), "size": np.array(size)}
        with tiles(16, 16):
            out = xattn.attention(x, x, x, mask_mod=bind(diagonal, tables), implementation="llvm")
        cell.assert_close(out, xattn.attention(x, x, x, segment_ids=block, implementation="dense"))
        assert 0 < probes.value <= 1.5 * count**2


@pytest.mark.slow
@pytest.mark.only(backend="numpy", implementation=("tiled", "llvm"))
def test_numpy_peak_is_under_a_byte_a_score(cell):
    length = 2048
    with tiles(128, 128), threadpoolctl.threadpool_limits(1):
        results(cell, normal((1, 1, 8, 8)) * 3, make_tables(), **FUNCTIONS)  # it compiles
        tracemalloc.start()
        try:
            results(cell, normal((1, 1, length, 8)) * 3, make_tables(), **FUNCTIONS)
            assert tracemalloc.get_traced_memory()[1] < length**2
        finally:
            tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.only(backend="torch", implementation=("tiled", "llvm"))
def test_torch_learns_a_table_with_no_large_allocation(cell):
    length = 1024
    with tiles(256, 256), cell.backend.module.autograd.profiler.profile(profile_memory=True) as run:
        found = results(cell, normal((1, 1, length, 8)) * 3, make_tables(), **FUNCTIONS)
    sizes = [e.nbytes() for e in run.kineto_results.events() if e.name() == "[memory]"]
    assert found["table"].any() and max(sizes) < length**2


@pytest.mark.slow
@pytest.mark.only(backend="jax", implementation=("tiled", "llvm"))
def test_jax_learns_a_table_with_no_large_array(cell):
    jax, length = cell.backend.module, 2**16

    def loss(x, tables):
        return attend(x, x, x, tables, implementation=cell.implementation, **FUNCTIONS)[0].sum()

    arrays = cell.backend.arrays((np.ones((1, 1, length, 8)), make_tables()))
    text = jax.jit(jax.grad(loss, (0, 1), allow_int=True)).lower(*arrays).as_text()
    shapes = re.findall(r"tensor<((?:\d+x)+)", text)
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) <= 64 * length


@pytest.mark.only(backend="numpy", implementation=("tiled", "llvm"))
def test_an_index_that_passes_zero_within_a_tile_loses_no_pair(cell):
    def mask_mod(b, h, q_idx, kv_idx, *, flags):
        return flags[(q_idx - 6) // 4, (kv_idx - 12) // 8]

    flags, i, j = np.eye(2, dtype=bool), np.arange(13)[:, None], np.arange(27)
    for table in (flags, ~flags, np.eye(5, 4, 0, dtype=bool)):
        with tiles(4, 16):
            seen = seen_pairs(cell, (1, 1, 13, 27), mask_mod, {"flags": table}, q_offset=0)
        assert (seen == mask_mod(0, 0, i, j, flags=table)).all()
