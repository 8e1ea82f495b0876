"""`KVCache` under jit, scan, vmap, torch.compile and differentiation."""

import pickle

import numpy as np
import pytest
from backends import assert_close, need, normal
from scripts import run_python

import xattn
from xattn import KVCache

SHAPES = (2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8)


@pytest.fixture
def jax():
    return need("jax")


@pytest.fixture
def torch():
    torch = need("torch")
    yield torch
    torch.compiler.reset()


def step(cache, q, k, v, counts=None):
    cache = cache.append(k, v, counts=counts)
    return cache, cache.attend(q, window=(3, 0))


def whole(q, k, v):
    return xattn.attention(q, k, v, window=(3, 0))


def token(t, *arrays):
    return [x[..., t : t + 1, :] for x in arrays]


def in_two_steps(q, k, v, counts=None):
    """The sum of two steps' outputs, so that a derivative must pass through both."""
    cache, total = KVCache.empty(k, v, capacity=7), 0
    for half in (slice(0, 3), slice(3, 6)):
        cache, out = step(cache, *(x[..., half, :] for x in (q, k, v)), counts)
        total = total + (out**2).sum()
    return total


def in_one_call(q, k, v):
    return (whole(q, k, v) ** 2).sum()


def assert_overflow_is_nan(run, array):
    """Item 1 overflows, and item 0 goes on. `run` is a compiled `step`."""
    q, k = (array(x) for x in normal((2, 1, 2, 4), (2, 1, 2, 4)))
    cache, _ = run(KVCache.empty(k, k, capacity=3), q, k, k, array([1, 2]))
    stored = np.asarray(cache._state.keys).copy()
    for counts, lengths in ([1, 2], [2, 4]), ([1, 0], [3, 4]):
        cache, out = run(cache, q, -k, -k, array(counts))
        assert np.isfinite(np.asarray(out[0])).all() and np.isnan(np.asarray(out[1])).all()
        assert cache.lengths.tolist() == lengths
        np.testing.assert_array_equal(np.asarray(cache._state.keys[1]), stored[1])
    assert np.isnan(np.asarray(cache.attend(q, return_lse=True)[1][1])).all()
    with pytest.raises(ValueError, match="overflows"):
        cache.append(k, k, counts=0)
    _, out = run(KVCache.empty(k, k, capacity=3), q, k, k, array([-1, 3]))  # impossible counts
    assert np.isnan(np.asarray(out)).all()


def test_jit_compiles_once_and_can_donate(jax):
    arrays = [jax.device_put(x, jax.devices()[-1]) for x in normal(*SHAPES)]
    jitted, expected = jax.jit(lambda *args: step(*args), donate_argnums=0), whole(*arrays)
    cache = KVCache.empty(*arrays[1:], capacity=8)
    for t in range(6):
        cache, out = jitted(cache, *token(t, *arrays))
        assert_close(out, *token(t, expected), "float32")
    assert jitted._cache_size() == 1
    assert cache.lengths.devices() == arrays[0].devices()


@pytest.mark.slow
def test_scan_continues_an_eager_prefill(jax):
    q, k, v = map(jax.numpy.asarray, normal(*SHAPES))
    cache = KVCache.empty(k, v, capacity=8).append(k[:, :, :2], v[:, :, :2])
    tokens = [jax.numpy.moveaxis(x[:, :, 2:, None], 2, 0) for x in (q, k, v)]
    after, outs = jax.lax.scan(lambda cache, x: step(cache, *x), cache, tokens)
    assert_close(jax.numpy.concat(list(outs), axis=2), whole(q, k, v)[:, :, 2:], "float32")
    assert (cache.lengths.tolist(), after.lengths.tolist()) == ([2, 2], [6, 6])


def test_vmap_maps_over_the_items_of_a_cache(jax):
    q, k, v = map(jax.numpy.asarray, normal(*SHAPES))
    cache, out = jax.vmap(step)(KVCache.empty(k, v, capacity=8), q, k, v, np.array([6, 2]))
    assert cache.lengths.tolist() == [6, 2]
    assert_close(out[:, :, :2], whole(q, k, v)[:, :, :2], "float32")


def test_a_sharded_cache_stays_sharded(jax):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "items")
    sharding = jax.NamedSharding(mesh, jax.P("items"))
    q, k, v = jax.device_put(normal(*SHAPES), sharding)
    cache, out = step(KVCache.empty(k, v, capacity=8), q, k, v)
    assert cache._state.keys.sharding.is_equivalent_to(sharding, 4)
    assert_close(out, whole(*normal(*SHAPES)), "float32")


@pytest.mark.parametrize("wrt", [(0, 1, 2), (0,)], ids=["qkv", "q"])
@pytest.mark.slow
def test_jax_gradients(jax, wrt):
    arrays = list(map(jax.numpy.asarray, normal(*SHAPES)))
    gradients = (jax.grad(f, wrt)(*arrays) for f in (in_two_steps, in_one_call))
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected, "float32")


@pytest.mark.slow
def test_overflow_under_jit_gives_nan_and_overwrites_nothing(jax):
    assert_overflow_is_nan(jax.jit(step), jax.numpy.asarray)


def test_an_eager_jax_append_reuses_the_buffers(jax):
    x = jax.numpy.ones((2, 2, 1, 8))
    old = KVCache.empty(x, x, capacity=64)
    alias = jax.tree.map(lambda leaf: leaf, old)
    address = old._state.keys.unsafe_buffer_pointer()
    assert old.append(x, x)._state.keys.unsafe_buffer_pointer() == address
    with pytest.raises(ValueError, match="used up"):
        jax.jit(step)(old, x, x, x)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        alias.attend(x)


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_a_jax_step_makes_nothing_of_the_capacitys_size(jax, kind):
    x = jax.numpy.ones((2, 1, 4, 64), kind)
    cache = jax.eval_shape(lambda: KVCache.empty(x, x, capacity=2**16, layout="bshd"))
    compiled = jax.jit(step, donate_argnums=0).lower(cache, x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes * 2**16 / 8


@pytest.mark.slow
def test_an_unpickled_cache_is_a_pytree_in_a_new_process(jax, tmp_path):
    x, path = jax.numpy.ones((2, 4)), tmp_path / "cache"
    path.write_bytes(pickle.dumps(KVCache.empty(x, x, capacity=3).append(x, x)))
    code = f"""
        import jax, pathlib, pickle
        print(jax.jit(lambda c: c.lengths)(pickle.loads(pathlib.Path({str(path)!r}).read_bytes())))
    """
    assert run_python(code) == "2"


@pytest.mark.parametrize("counts", [None, [3, 3]])
@pytest.mark.parametrize("wrt", ["qkv", "q", "v"])
def test_torch_gradients(torch, wrt, counts):
    arrays = [
        torch.tensor(x, requires_grad=name in wrt)
        for name, x in zip("qkv", normal(*SHAPES), strict=True)
    ]
    leaves = [x for x in arrays if x.requires_grad]
    losses = in_two_steps(*arrays, counts), in_one_call(*arrays)
    for actual, expected in zip(*(torch.autograd.grad(x, leaves) for x in losses), strict=True):
        assert_close(actual, expected, "float64")


def test_torch_func_gives_gradients_item_by_item(torch):
    arrays = [torch.tensor(x) for x in normal(*SHAPES)]
    actual = torch.vmap(torch.func.grad(in_two_steps, 1))(*arrays)
    assert_close(actual, torch.func.grad(in_one_call, 1)(*arrays), "float64")


@pytest.mark.parametrize("counts", [None, [1, 0]])
def test_torch_appends_in_place(torch, counts):
    x = torch.ones(2, 2, 1, 8, requires_grad=True)
    with torch.inference_mode():
        old = KVCache.empty(x, x, capacity=8)
        assert old.append(x, x, counts=counts)._state.keys is old._state.keys


def test_autocast_follows_the_caches_dtype(torch):
    q, k, v = (torch.tensor(x).float() for x in normal(*SHAPES, dtype="bfloat16"))
    cache = KVCache.empty(k.bfloat16(), v.bfloat16(), capacity=8)
    with torch.autocast("cpu"):
        _, out = step(cache, q, k, v.bfloat16())
    assert out.dtype == torch.bfloat16
    assert_close(out.float(), whole(q, k, v), "bfloat16")


@pytest.mark.slow
def test_torch_compile_makes_one_graph(torch):
    from torch._dynamo.testing import CompileCounterWithBackend

    arrays, counter = (
        [torch.tensor(x) for x in normal(*SHAPES)],
        CompileCounterWithBackend("aot_eager"),
    )
    compiled, expected = torch.compile(step, backend=counter, fullgraph=True), whole(*arrays)
    cache = KVCache.empty(*arrays[1:], capacity=8)
    for t in range(6):
        old = cache
        cache, out = (step if t in (0, 4) else compiled)(cache, *token(t, *arrays))
        assert_close(out, *token(t, expected), "float64")
        assert cache._state.keys is old._state.keys
        with pytest.raises(ValueError, match="used up"):
            old.attend(arrays[0])
    assert counter.frame_count == 1


@pytest.mark.slow
def test_overflow_under_torch_compile_gives_nan_and_overwrites_nothing(torch):
    assert_overflow_is_nan(torch.compile(step, backend="eager", fullgraph=True), torch.tensor)
