"""The test matrix: backend x dtype x implementation. `conftest.py` turns it into fixtures.

Tests hold their data in NumPy and hand it to a cell:

    def test_causal(cell):
        q, k, v = cell.normal((2, 3, 7, 4), (2, 3, 9, 4), (2, 3, 9, 4))
        out = cell.attention(q, k, v, causal=True)  # NumPy float64; type, dtype, device checked
        cell.check(q, k, v, causal=True)            # against the float64 reference
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from array_api_compat import array_namespace, device, is_array_api_obj
from kernel_table import IMPLEMENTATIONS as IMPLEMENTATIONS
from kernel_table import call_features, kernel_for, option_features

import xattn
from xattn._api.attention import replays
from xattn._compile.llvm import launch
from xattn._compile.llvm.tasks import Tiling
from xattn._compile.triton import tiles as triton_tiles
from xattn._kernels import table, tiling
from xattn.conformance._reference import reference_attention

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
DTYPES = tuple(TOLERANCE)
TORCH = ("torch", "torch-cuda")
JAX = ("jax", "jax-jit", "jax-gpu")
BACKENDS = ("numpy", "strict", *TORCH, *JAX)
ON_GPU = {"torch-cuda": "torch", "jax-gpu": "jax"}
UNJITTED = tuple(name for name in BACKENDS if name != "jax-jit")
SMALL_TILES = (4, 8)
QUICK_COMPILER = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
if importlib.util.find_spec("jax") and importlib.metadata.version("jax").startswith("0.10."):
    QUICK_COMPILER["xla_cpu_use_fusion_emitters"] = False  # later releases reject this option

_forced = []  # the tile sizes in force: a jitted function is only reused under the same ones


def need(module):
    """Import a CPU framework. Its absence skips the test, but fails it in CI."""
    may_be_absent = module in ("triton", "mlx.core") and sys.platform != "linux"
    if os.environ.get("CI", "").lower() == "true" and not may_be_absent:
        return importlib.import_module(module)
    return pytest.importorskip(module)


def need_jit_trace():
    torch = need("torch")
    if not hasattr(torch.jit, "trace"):
        pytest.skip(f"PyTorch {torch.__version__} no longer has torch.jit.trace")
    return torch.jit.trace


def need_nnx():
    need("flax")
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:  # Flax 0.12.12 reads a private name that JAX 0.12.2 has dropped
        if not error.name.startswith("jax._src"):
            raise
        pytest.skip(f"Flax's own nnx does not import on this JAX: {error.msg}")


@functools.cache
def has_gpu(framework):
    if importlib.util.find_spec(framework) is None:
        return False
    module = importlib.import_module(framework)
    return module.cuda.is_available() if framework == "torch" else module.default_backend() == "gpu"


def import_triton():
    """Triton decides at its import whether to interpret. Other programs must not see the flag."""
    if importlib.util.find_spec("triton") and not has_gpu("torch"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            knobs = importlib.import_module("triton").knobs
        # It asks again for each kernel, and one that is made for meta tensors may be run later.
        knobs.propagate_env, knobs.runtime.interpret = False, True


def cases(options_by_name, names=None):
    """Return the names as a test's parameters, each marked with the features of its options."""
    return [
        pytest.param(name, marks=pytest.mark.uses(*option_features(options_by_name.get(name, {}))))
        for name in names or options_by_name
    ]


def has_dtype(backend, dtype):
    return backend != "strict" or dtype in ("float64", "float32")


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def rounded(x, dtype):
    """Return x in float64, holding only numbers that `dtype` can."""
    return np.asarray(x, np.float64).astype(numpy_dtype(dtype)).astype(np.float64)


def normal(*shapes, dtype="float32", seed=0):
    """Return one standard-normal float64 array a shape, rounded to `dtype`."""
    rng = np.random.default_rng(seed)
    return [rounded(rng.standard_normal(shape), dtype) for shape in shapes]


def assert_close(actual, expected, dtype, factor=1):
    """Compare shapes and values, within the contract's tolerance. NaN never matches."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    tolerance = factor * TOLERANCE[dtype]
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def forget_answers():
    """Make xattn choose and plan again, for a test that changes what the machine seems to be."""
    table.answers_by_kind.clear()
    replays.clear()


@functools.cache
def _jit_with_tiles(sizes, function, static):
    jax = importlib.import_module("jax")
    return jax.jit(functools.partial(function), static_argnums=tuple(range(static)))


@contextlib.contextmanager
def tiles(queries, keys):
    """Make every kernel use this tile size, so that tiny inputs span several tiles."""
    budget = tiling.Budget(queries, keys, 2 * queries * keys, queries, 1)

    def choose_tiles(call, _, uniform=False, choose=tiling.choose_tiles):
        return choose(call, budget, uniform=uniform)

    def choose_tiling(unit, _):
        return Tiling(queries, keys, 2, panel_blocks=1 if unit.name == "vector" else 3)

    _forced.append((queries, keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "choose_tiles", choose_tiles)
        patch.setattr(launch, "choose_tiling", choose_tiling)
        smallest = triton_tiles.Config(*map(triton_tiles.padded, (queries, keys)), 4, 2)
        patch.setattr(triton_tiles, "choose_config", lambda *_: smallest)
        patch.setattr(triton_tiles, "FEW_ROWS", queries)
        if "jax" in sys.modules:  # a program that was traced with other tiles must not be reused
            jit = functools.partial(_jit_with_tiles, (queries, keys))
            patch.setattr("xattn._frameworks.jax.execution._jit", jit)
        forget_answers()
        try:
            yield
        finally:
            _forced.pop()
            forget_answers()


def map_leaves(function, tree):
    if isinstance(tree, dict):
        return {name: map_leaves(function, value) for name, value in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map_leaves(function, value) for value in tree)
    return function(tree)


class Backend:
    """An array library on one device: makes arrays, calls functions, reads results."""

    compiler_options = None

    def __init__(self, name):
        self.name = name
        self.framework = name.partition("-")[0]
        self.on_gpu = name in ON_GPU
        self.module = need("array_api_strict" if name == "strict" else self.framework)
        self.device = self._find_device()
        self._jitted = {}

    def __repr__(self):
        return self.name

    def _find_device(self):
        if self.framework == "strict":
            return self.module.Device("device1")
        if self.framework == "torch":
            return self.module.device("cuda:0" if self.on_gpu else "cpu")
        if self.framework == "jax":
            return self.module.devices("gpu" if self.on_gpu else "cpu")[0]
        return "cpu"

    def array(self, x, dtype=None):
        """Copy x to this backend. `dtype` (float32 by default) applies to floats only."""
        x = np.array(x)
        if x.dtype.kind not in "biuc":
            x = x.astype(numpy_dtype(dtype or "float32"))
        if self.framework == "numpy":
            x.flags.writeable = False
            return x
        if self.framework == "jax":
            return self.module.device_put(x, self.device)
        if x.dtype == ml_dtypes.bfloat16:
            return self.module.tensor(x.astype(np.float32), device=self.device).bfloat16()
        return self.module.asarray(x, device=self.device)

    def arrays(self, tree, dtype=None):
        """Copy every NumPy array in nested tuples, lists and dicts to this backend."""
        return map_leaves(lambda x: self.array(x, dtype) if isinstance(x, np.ndarray) else x, tree)

    def numpy(self, x):
        """Copy x back to NumPy; floats become float64, which loses nothing."""
        if self.framework == "torch":
            x = (x.double() if x.is_floating_point() else x).detach().cpu()
        elif self.framework == "strict":
            x = np.from_dlpack(x.to_device(self.module.Device("CPU_DEVICE")))
        x = np.asarray(x)
        return x.astype(x.dtype if x.dtype.kind in "biu" else np.float64)

    def jit(self, function):
        return self.module.jit(function, compiler_options=self.compiler_options)

    def call(self, function, *args, **kwargs):
        """Call a function on this backend's arrays; "jax-jit" jits it and traces them all."""
        if self.name != "jax-jit":
            return function(*args, **kwargs)
        jax = self.module
        leaves, tree = jax.tree.flatten((args, kwargs))
        traced = [x if isinstance(x, jax.Array) else None for x in leaves]
        fixed = [None if isinstance(x, jax.Array) else x for x in leaves]

        def staged(traced):
            leaves = [b if a is None else a for a, b in zip(traced, fixed, strict=True)]
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return function(*args, **kwargs)

        constants = tuple(repr(np.asarray(x).tolist()) for x in fixed)
        key = (function, tree, constants, tuple(_forced))
        return self._jitted.setdefault(key, self.jit(staged))(traced)

    def read(self, x, dtype):
        """Check a result's array type, device and dtype, and return it in NumPy."""
        like = self.array(np.zeros(1), dtype)
        assert is_array_api_obj(x) and not isinstance(x, np.generic)
        assert array_namespace(x) is array_namespace(like)
        assert device(x) == device(like)
        assert x.dtype == like.dtype
        return self.numpy(x)


@dataclasses.dataclass
class Cell:
    """One cell of the matrix. Its methods take NumPy arrays and return NumPy float64 arrays."""

    backend: Backend
    dtype: str
    implementation: str

    @property
    def wide_dtype(self):
        """The dtype of lse."""
        return "float64" if self.dtype == "float64" else "float32"

    def normal(self, *shapes, seed=0):
        return normal(*shapes, dtype=self.dtype, seed=seed)

    def assert_close(self, actual, expected, factor=1):
        assert_close(actual, expected, self.dtype, factor)

    def need_the_nan_guard(self):
        if self.backend.on_gpu and self.implementation == "auto":
            pytest.skip('on a GPU, "auto" may pick a fused kernel that lets hidden NaN through')

    def kernel(self, q, k, v, **options):
        """Return the kernel that the table gives this call, or None."""
        features = call_features(q, k, v, **options)
        return kernel_for(self.backend.name, self.dtype, self.implementation, features)

    def call(self, function, *args, **options):
        """Call `function(*args, implementation=..., **options)`; the result stays native."""
        args, options = self.backend.arrays((args, options), self.dtype)
        return self.backend.call(function, *args, implementation=self.implementation, **options)

    def attention(self, q, k, v, **options):
        result = self.call(xattn.attention, q, k, v, **options)
        if not options.get("return_lse"):
            return self.backend.read(result, self.dtype)
        out, lse = result
        return self.backend.read(out, self.dtype), self.backend.read(lse, self.wide_dtype)

    def weights(self, q, k, **options):
        return self.backend.read(self.call(xattn.attention_weights, q, k, **options), self.dtype)

    def vjp(self, q, k, v, d_out, **options):
        """Return `(out, dq, dk, dv)` by `attention_vjp`."""
        results = self.call(_out_and_gradients, q, k, v, d_out, **options)
        return tuple(self.backend.read(x, self.dtype) for x in results)

    def check(self, q, k, v, keep=None, **options):
        """Assert that attention, and lse if asked for, agree with the float64 reference."""
        as_held = functools.partial(map_leaves, self._as_held)
        out, lse = reference_attention(*as_held((q, k, v)), keep=keep, **as_held(options))
        result = self.attention(q, k, v, **options)
        if options.get("return_lse"):
            result, actual_lse = result
            self.assert_close(actual_lse, lse)
        self.assert_close(result, out)

    def _as_held(self, x):
        return rounded(x, self.dtype) if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x


def _out_and_gradients(q, k, v, d_out, **options):
    out, pullback = xattn.attention_vjp(q, k, v, **options)
    return (out, *pullback(d_out))
