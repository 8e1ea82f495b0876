"""Fixtures of the test matrix, which `backends.py` describes.

A test that takes `cell` runs on every backend x dtype x implementation; one that takes `backend`,
`dtype` or `implementation` runs along those axes. A mark keeps part of the matrix:

    @pytest.mark.only(dtype="float32", implementation=("tiled", "dense"))

`on_jax` takes the same arguments and narrows only JAX's CPU cells, where each call costs a
compilation and "auto" is "tiled".
"""

import contextlib
import os

# JAX reads these once, when it starts. Ring attention needs several devices, and PyTorch needs
# its share of the GPU.
if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = (
        os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
    ).strip()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import pytest

pytest.register_assert_rewrite("backends")

import backends  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # A cell holds no state that one example could leave for the next, and JAX compiles slowly.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    for name, cells in (("only", "the matrix"), ("on_jax", "JAX on the CPU")):
        line = f"{name}(backend=, dtype=, implementation=): keep these cells of {cells}"
        config.addinivalue_line("markers", line)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _in_matrix(item)]


def _in_matrix(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "dtype" in params and not backends.has_dtype(params.get("backend"), params["dtype"]):
        return False
    on_jax = params.get("backend") in ("jax", "jax-jit")
    return _kept_by(item, "only", params) and (not on_jax or _kept_by(item, "on_jax", params))


def _kept_by(item, name, params):
    only = {}
    for mark in item.iter_markers(name):  # a test's own mark comes first, and wins
        only = mark.kwargs | only
    return all(
        params[axis] in ([kept] if isinstance(kept, str) else kept)
        for axis, kept in only.items()
        if axis in params
    )


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    # "fused" either keeps the contract or refuses, and the cell has checked the refusal.
    try:
        return (yield)
    except backends.Refused:
        return True


@pytest.fixture(params=backends.BACKENDS)
def backend(request):
    backend = backends.Backend(request.param)
    with contextlib.ExitStack() as stack:
        if backend.framework == "jax":
            # Other cells run as JAX does by default, where int64 is silently cut to int32.
            wide = request.node.callspec.params.get("dtype") == "float64"
            stack.enter_context(backend.module.enable_x64(wide))
            stack.enter_context(backend.module.default_device(backend.device))
        yield backend


@pytest.fixture(params=backends.DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(params=backends.IMPLEMENTATIONS)
def implementation(request):
    return request.param


@pytest.fixture
def cell(backend, dtype, implementation):
    return backends.Cell(backend, dtype, implementation)


@pytest.fixture
def quick_compiler(monkeypatch):
    """Turn XLA's optimiser off under `Backend.jit`, for tests about what is traced."""
    monkeypatch.setattr(backends.Backend, "compiler_options", backends.QUICK_COMPILER)


@pytest.fixture
def small_tiles():
    """Tiles of 4 queries by 8 keys: a length of 19 spans several and leaves a ragged last one."""
    with backends.tiles(*backends.SMALL_TILES):
        yield backends.SMALL_TILES
