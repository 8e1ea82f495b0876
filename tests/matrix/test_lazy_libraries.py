"""The matrix's columns for Dask, ndonnx and MLX: leak, distribution and scale, and every option."""

import functools

import numpy as np
import pytest
from backends import Cell, need, tiles
from matrix import test_probes as probes
from mixes import every_option
from scripts import implementations

import xattn
from xattn._frameworks import lookup
from xattn._frameworks.lazy import LazyFramework

pytestmark = pytest.mark.slow


class Library:
    """What a `Cell` needs of a backend. Arrays stay NumPy's until the call."""

    def __repr__(self):
        return type(self).__name__

    def arrays(self, tree, dtype):
        self.dtype = dtype
        return tree

    def held(self, x):
        return x.astype(self.dtype) if x.dtype.kind == "f" else x

    def call(self, function, *args, **options):
        options = {n: self.array(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
        found = function(*map(self.array, args), **options)
        return tuple(map(self.compute, found)) if type(found) is tuple else self.compute(found)

    def read(self, x, dtype):
        assert x.dtype == dtype
        return x.astype(np.float64)


class Dask(Library):
    def __init__(self):
        self.xp = need("dask.array")

    def array(self, x):
        def unread(block):
            assert self.computing, "xattn computed a lazy array"
            return block

        self.computing, x = False, self.held(x)
        return self.xp.from_array(x, chunks=(1, *x.shape[1:])).map_blocks(unread, meta=x[:0])

    def compute(self, x):
        self.computing = True
        with np.errstate(all="ignore"):
            return x.compute(scheduler="synchronous")


class Mlx(Library):
    def __init__(self):
        self.xp = need("mlx.core")

    def array(self, x):
        return self.xp.array(self.held(x))

    def compute(self, x):
        assert isinstance(x, self.xp.array)
        return np.array(x)


class Ndonnx(Library):
    """q, k and v have no values: the call builds a graph, which onnxruntime runs."""

    def __init__(self):
        self.xp, self.runtime, self.sessions = need("ndonnx"), need("onnxruntime"), {}

    def call(self, function, *args, **options):
        given = {f"x{n}": self.held(x) for n, x in enumerate(args)}
        key = repr((function, [x.shape for x in args], options))
        if key not in self.sessions:
            dtype = getattr(self.xp, self.dtype)
            inputs = {n: self.xp.argument(shape=x.shape, dtype=dtype) for n, x in given.items()}
            found = function(*inputs.values(), **options)
            outputs = {f"y{n}": y for n, y in enumerate(found if type(found) is tuple else [found])}
            model = self.xp.build(inputs, outputs).SerializeToString()
            self.sessions[key] = self.runtime.InferenceSession(model)
        found = self.sessions[key].run(None, given)
        return tuple(found) if len(found) > 1 else found[0]


@pytest.fixture(params=[Dask, Ndonnx, Mlx])
def column(request):
    return Cell(request.param(), "float32", "auto")


@pytest.fixture
def four_tiles():
    with tiles(10, 10):
        yield


def test_leak_and_distribution(column, four_tiles):
    found = (probes.mask, probes.distribution, probes.leak)
    probes.probe(column, *(probes.Step(p, probes.SEVERAL_TILES) for p in found))


def test_scale(column):
    probes.test_entropy_stays_level_when_scaled_and_collapses_when_not(column)


def test_every_option_and_the_pullback(column, four_tiles):
    options = every_option("float32", length=11)
    q, k, v, d_out = column.normal((2, 4, 11, 8), (2, 2, 11, 8), (2, 2, 11, 8), (2, 4, 11, 8))
    options |= {"dropout": 0.2, "seed": 1}
    out, pullback = xattn.attention_vjp(q, k, v, implementation="dense", **options)
    for x, y in zip(column.vjp(q, k, v, d_out, **options), (out, *pullback(d_out)), strict=True):
        column.assert_close(x, y)


def test_statistics_and_weights(column, four_tiles):
    def both(q, k, **options):
        stats = xattn.attention_stats(q, k, key_mass=True, **options)
        return *stats, xattn.attention_weights(q, k, **options)

    options = {"causal": True, "sinks": np.ones(4)}
    q, k = column.normal((2, 4, 11, 8), (2, 2, 11, 8))
    expected = both(q, k, implementation="dense", **options)
    for x, y in zip(column.call(both, q, k, **options), expected, strict=True):
        column.assert_close(x, y)


@pytest.mark.parametrize("kernel", implementations("Dask, ndonnx and MLX"))
def test_a_mask_function(column, kernel):
    column.implementation = kernel

    def every_other(b, h, q_idx, kv_idx, *, step):
        return (q_idx - kv_idx + h) % step == 0

    (x,), mask_mod = column.normal((2, 2, 6, 4)), functools.partial(every_other, step=2)
    expected = xattn.attention(x, x, x, mask_mod=mask_mod, implementation="dense")
    column.assert_close(column.attention(x, x, x, mask_mod=mask_mod), expected)


def test_arrays_that_cannot_be_written(monkeypatch, four_tiles):
    xp = need("array_api_strict")

    def refuse(*_):
        raise TypeError("immutable")

    x = np.random.default_rng(0).standard_normal((2, 19, 4))
    y = xp.asarray(x)
    monkeypatch.setattr(type(y), "__setitem__", refuse)
    monkeypatch.setattr("xattn._frameworks.lookup._generic", lookup._generic.__wrapped__)
    assert isinstance(lookup.framework_of(y), LazyFramework)
    found = xattn.attention(y, y, y, causal=True)
    np.testing.assert_allclose(np.from_dlpack(found), xattn.attention(x, x, x, causal=True))


def test_unknown_sizes_are_refused():
    xp = need("ndonnx")
    x = xp.argument(shape=("N", 4), dtype=xp.float32)
    with pytest.raises(ValueError, match="every size of q must be known"):
        xattn.attention(x, x, x)
