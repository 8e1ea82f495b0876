"""Rollback, beams, rolling and tree decoding: their rules, and their use under transformations."""

import tracemalloc

import numpy as np
import pytest
from backends import UNJITTED, assert_close, need, normal

import xattn
from xattn import KVCache
from xattn._core import forward

EDITS = {"truncate": 2, "select": [1, 0], "resize": 9}


def filled(backend, tokens=3, **options):
    q, k = backend.arrays(normal((2, 2, 1, 4), (2, 1, tokens, 4)))
    return KVCache.empty(k, k, capacity=4, **options).append(k, k), q, k[..., :1, :]


def compiler(framework):
    """Return the framework's compiler, its way to make an array, and a list of its compilations."""
    module, traces = need(framework), []
    if framework == "jax":
        return (
            lambda f: module.jit(lambda *x: traces.append(1) or f(*x)),
            module.numpy.array,
            traces,
        )
    module.compiler.reset()
    backend = lambda graph, _: traces.append(1) or graph  # noqa: E731
    return lambda f: module.compile(f, fullgraph=True, backend=backend), module.tensor, traces


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.parametrize("method", EDITS)
def test_the_old_cache_is_used_up(backend, method):
    old, *_ = filled(backend)
    getattr(old, method)(EDITS[method])
    for use in (lambda: old.keys, lambda: old.truncate(0), lambda: old.resize(8)):
        with pytest.raises(ValueError, match="used up"):
            use()


@pytest.mark.only(backend=("numpy", "torch", "jax"))
def test_bad_input_names_its_cause_and_changes_nothing(backend):
    (cache, q, k), (ring, *_) = filled(backend), filled(backend, 7, rolling=True)
    single, before = KVCache.empty(k[0], k[0], capacity=2), backend.numpy(cache.attend(q))
    cases = [
        (TypeError, "rolling must be", lambda: KVCache.empty(k, k, capacity=4, rolling=4)),
        (TypeError, "lengths must be an int", lambda: cache.truncate(1.0)),
        (ValueError, r"batch shape \(2,\)", lambda: cache.truncate([1, 1, 1])),
        (ValueError, r"holds, \[3, 3\]; got -1", lambda: cache.truncate(-1)),
        (ValueError, "between 0 and", lambda: cache.truncate([1, 2**32 + 1])),
        (TypeError, "indices must be integers", lambda: cache.select([True, False])),
        (ValueError, "one axis", lambda: cache.select(0)),
        (ValueError, r"\[-2, 1\] for a cache of 2", lambda: cache.select([2])),
        (ValueError, "batch axis", lambda: single.select([0])),
        (TypeError, "capacity must be an int", lambda: cache.resize(8.0)),
        (ValueError, "Call truncate first", lambda: cache.resize(2)),
        (ValueError, r"mask must cover the \[3, 3\]", lambda: cache.attend(q, mask=[True] * 2)),
        (ValueError, "at most the capacity", lambda: cache.attend(q, bias=[0.0] * 5)),
        (TypeError, "mask_mod=", lambda: cache.attend(q, mask=lambda: True)),
        (ValueError, "Give a window", lambda: ring.attend(q)),
        (ValueError, "need a capacity of 5", lambda: ring.attend(q, window=(4, 0))),
        (ValueError, r"dropped its first \[3, 3\]", lambda: ring.truncate(3)),
    ]
    for error, message, misuse in cases:
        with pytest.raises(error, match=message):
            misuse()
    np.testing.assert_array_equal(backend.numpy(cache.attend(q)), before)
    assert ring.lengths.tolist() == [7, 7]


@pytest.mark.only(backend=UNJITTED)
@pytest.mark.parametrize("lead", [(), (2,), (2, 3, 1)])
@pytest.mark.parametrize("counts", [None, 3])
def test_a_rolling_cache_of_any_batch_shape(backend, lead, counts):
    (x,), options = normal((*lead, 9, 2)), {"window": (1, 0), "implementation": "dense"}
    cache = KVCache.empty(*backend.arrays([x, x]), capacity=4, rolling=True)
    for start in (0, 3, 6):
        chunk = backend.array(x[..., start : start + 3, :])
        cache = cache.append(chunk, chunk, counts=counts)
    out = backend.numpy(cache.resize(5).attend(chunk, **options))
    assert_close(out, xattn.attention(x, x, x, **options)[..., 6:, :], "float32")


@pytest.mark.only(backend=UNJITTED)
def test_each_branch_of_a_tree_sees_only_its_ancestors(backend):
    (x,), paths = normal((2, 7, 4)), [[3], [4], [3, 5], [4, 6]]
    mask = np.array([np.isin(np.arange(7), [0, 1, 2, *path]) for path in paths])
    held = backend.array(x)
    cache = KVCache.empty(held, held, capacity=64).append(held, held)
    out = backend.numpy(cache.attend(held[:, 3:, :], mask=mask, implementation="dense"))
    for row, path in enumerate(paths):
        own = x[:, [0, 1, 2, *path]]
        expected = xattn.attention(own, own, own, causal=True, implementation="dense")
        assert_close(out[:, row], expected[:, -1], "float32")


@pytest.mark.parametrize("spare", [0, 16])
def test_neither_a_truncate_nor_a_rolling_step_copies_the_buffers(spare):
    x, window = np.ones((1, 1, 1, 64), np.float32), (2**12 - 1 - spare, 0)
    prompt = np.broadcast_to(x, (1, 1, 10**5, 64))
    cache = KVCache.empty(x, x, capacity=2**12, rolling=True).append(prompt, prompt)
    cache.attend(x, window=window)  # compiles
    tracemalloc.start()
    try:
        cache = cache.append(x, x)
        cache.attend(x, window=window)
        cache = cache.truncate(10**5)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < cache.keys.nbytes / 16 and cache.keys.shape == (1, 1, 2**12, 64)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "torch"])
@pytest.mark.parametrize("rolling", [False, True])
def test_a_serving_step_compiles_once(framework, rolling):
    def step(cache, x, keep, order, mask):
        cache = cache.truncate(keep).select(order).append(x, x)
        return cache, cache.attend(x, window=(2, 0), mask=mask, alibi=[0.5, 1.0])

    (compile_, array, traces), rng = compiler(framework), np.random.default_rng(0)
    compiled, like = compile_(step), np.zeros((2, 2, 0, 4), np.float32)
    ours, eager = (
        KVCache.empty(x, x, capacity=5 if rolling else 16, rolling=rolling)
        for x in (array(like), like)
    )
    for _ in range(6):
        x, keep = rng.standard_normal((2, 2, 2, 4), np.float32), eager.lengths
        keep = np.maximum(keep - rng.integers(0, 2, 2, np.int32), 0)
        given = x, keep, rng.integers(0, 2, 2), rng.random((2, 13)) < 0.8
        (ours, out), (eager, expected) = compiled(ours, *map(array, given)), step(eager, *given)
        assert_close(out, expected, "float32")
    assert len(traces) == 1 and ours.lengths.tolist() == eager.lengths.tolist()

    # What raises eagerly spoils one item, until it is freed.
    x, order, mask = array(x), array(np.arange(2)), array(np.ones((2, 13), bool))
    length, none = int(eager.lengths[1]), np.int32(0)
    for keep, indices, is_spoilt in [
        (length + 1, [0, 1], True),
        (1, [0, 1], True),
        (0, [0, 1], False),
        (0, [0, 2], True),
    ]:
        keep, order = array(np.array([none, keep], np.int32)), array(np.array(indices))
        ours, out = compiled(ours, x, keep, order, mask)
        assert np.isfinite(np.asarray(out[0])).all()
        assert np.isnan(np.asarray(out[1])).all() == is_spoilt


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_cache_made_and_resized_under_a_compiler(framework):
    def run(x):
        cache = KVCache.empty(x, x, capacity=3, rolling=True).append(x, x, counts=[4, 2])
        options = {"window": (1, 0), "implementation": "dense"}
        return [cache.copy().resize(n).attend(x, **options) for n in (5, 2)]

    compile_, array, _ = compiler(framework)
    x = normal((2, 1, 4, 2))[0].astype(np.float32)
    grown, shrunk = map(np.asarray, compile_(run)(array(x)))
    expected = xattn.attention(x, x, x, window=(1, 0))
    assert np.isnan(grown[0, :, :2]).all() and np.isnan(shrunk[0]).all()
    assert_close(grown[0, :, 2:], expected[0, :, 2:], "float32")
    assert_close([grown[1, :, :2], shrunk[1, :, :2]], [expected[1, :, :2]] * 2, "float32")


def test_a_cache_is_a_pytorch_pytree():
    torch = need("torch")
    x = torch.tensor(normal((2, 1, 3, 4))[0]).float()
    cache = KVCache.empty(x, x, capacity=2, rolling=True)

    def step(cache, x):
        cache = cache.append(x, x)
        return cache, cache.attend(x[..., 2:, :], window=(1, 0))

    after, out = torch.vmap(step)(cache, x)
    assert after.lengths.tolist() == [3, 3]
    assert_close(out, xattn.attention(x, x, x, window=(1, 0))[..., 2:, :], "float32")
    paths = torch.utils._pytree.tree_leaves_with_path(after)
    assert [torch.utils._pytree.keystr(path) for path, _ in paths][:2] == [".keys", ".values"]


@pytest.mark.parametrize("wrt", ["q", "qk"])
@pytest.mark.parametrize("rolling", [False, True])
def test_overwritten_tokens_keep_their_gradients(wrt, rolling):
    torch, options = need("torch"), {"window": (1, 0), "implementation": "tiled"}
    q, k = (
        torch.tensor(x, requires_grad=name in wrt)
        for name, x in zip("qk", normal((2, 5, 4), (2, 5, 4)), strict=True)
    )
    cache, outs = KVCache.empty(k, k, capacity=2 if rolling else 8, rolling=rolling), []
    for t in range(5):
        cache = cache.append(k[:, t : t + 1], k[:, t : t + 1])
        outs.append(cache.attend(q[:, t : t + 1], **options))
    cache.truncate(0).append(-k[:, :2].detach(), -k[:, :2].detach())
    leaves = [x for x in (q, k) if x.requires_grad]
    results = torch.cat(outs, 1), xattn.attention(q, k, k, **options)
    grads = (torch.autograd.grad((x**2).sum(), leaves) for x in results)
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected, "float64")


def roll_back_and_step(cache, x, keep):
    cache = cache.truncate(keep).append(x, x)
    return cache, cache.attend(x, window=(63, 0))


@pytest.mark.parametrize("rolling", [False, True])
def test_a_jitted_rollback_copies_no_buffer(rolling):
    jax = need("jax")
    x, keep = jax.numpy.ones((2, 4, 1, 64)), np.zeros(2, np.int32)
    cache = jax.eval_shape(lambda: KVCache.empty(x, x, capacity=2**16, rolling=rolling))
    compiled = jax.jit(roll_back_and_step, donate_argnums=0).lower(cache, x, keep).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes * 2**16 / 8


@pytest.mark.slow
def test_a_compiled_torch_rollback_works_in_place():
    torch = need("torch")
    torch.compiler.reset()
    step = torch.compile(roll_back_and_step, backend="aot_eager", fullgraph=True)
    x = torch.tensor(normal((2, 1, 80, 4))[0]).float()
    cache = KVCache.empty(x, x, capacity=64, rolling=True).append(x[:, :, :70], x[:, :, :70])
    address, expected = cache.keys.data_ptr(), xattn.attention(x, x, x, window=(63, 0))
    for t in (69, 70, 71):
        cache, out = step(cache, x[:, :, t : t + 1], torch.tensor([t, t]))
        assert_close(out, expected[:, :, t : t + 1], "float32")
    assert cache.keys.data_ptr() == address


@pytest.mark.slow
@pytest.mark.only(backend="numpy", dtype="float32", implementation=("tiled", "llvm"))
@pytest.mark.parametrize("counts", [[1, 0, 1], [9, 1, 0]])
def test_rows_of_padding_visit_no_key(cell, small_tiles, monkeypatch, counts):
    q, k, new = cell.normal((3, 1, max(counts), 4), (3, 1, 16, 4), (3, 1, max(counts), 4))
    q, k, new = cell.backend.arrays((q, k, new))
    cache = xattn.KVCache.empty(k, k, capacity=32).append(k, k).append(new, new, counts=counts)
    pairs, original = [], forward.tile_scores

    def counted(call, block, keys, *rest):
        pairs.append(block.heads[0].size * block.rows.size * keys.size)
        return original(call, block, keys, *rest)

    if cell.implementation == "tiled":
        monkeypatch.setattr(forward, "tile_scores", counted)
        monkeypatch.setattr("xattn._kernels.tiling._fill", lambda axes, *_: (1,) * len(axes))
    out = cache.attend(q, causal=False, implementation=cell.implementation)
    assert sum(pairs) == sum(n * (16 + n) for n in counts) * (cell.implementation == "tiled")
    monkeypatch.setattr(forward, "tile_scores", original)
    for slot, n in enumerate(counts):
        keys = cache.keys[slot, :, : 16 + n]
        alone = xattn.attention(q[slot, :, :n], keys, keys, implementation="dense")
        cell.assert_close(out[slot, :, :n], alone)
        assert not out[slot, :, n:].any()
