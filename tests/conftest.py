"""Fixtures of the test matrix, which `backends.py` describes.

A test that takes `cell` runs on every backend x dtype x implementation; one that takes `backend`,
`dtype` or `implementation` runs along those axes. A mark keeps part of the matrix:

    @pytest.mark.only(dtype="float32", implementation=("tiled", "dense"))

`on_jax` takes the same arguments and narrows only JAX's CPU cells, where each call costs a
compilation. `uses` names the features of a test's calls, and leaves out the cells whose kernel
cannot take them according to `kernel_table.py`:

    @pytest.mark.uses("softcap", "return_lse")

A GPU's cells exist only where there is one.
"""

import contextlib
import gc
import importlib.util
import itertools
import os
from pathlib import Path

# JAX reads these once, when it starts. Ring attention needs several devices, a small program costs
# less to compile in one piece, and PyTorch needs its share of the GPU.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_cpu_parallel_codegen_split_count=1 "
    + os.environ.get("XLA_FLAGS", "")  # the last of a flag's values counts
).strip()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# What passes under the strictest setting passes under the others.
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
# Idle threads that spin take the cores from the other workers, and slow some tests fourfold.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# The tests compile hundreds of kernels, which have no place in the user's own cache.
os.environ.setdefault("XATTN_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernels"))

import hypothesis
import pytest

pytest.register_assert_rewrite("backends")

import backends  # noqa: E402
import quick  # noqa: E402
from kernel_table import NAMED, kernel_for  # noqa: E402
from mixes import EFFORT  # noqa: E402

# The frameworks hold millions of objects, and Python's default would walk them again and again.
gc.set_threshold(20_000, 10, 20)

backends.import_triton()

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


AXES = {
    "backend": backends.BACKENDS,
    "dtype": backends.DTYPES,
    "implementation": backends.IMPLEMENTATIONS,
}


def pytest_addoption(parser):
    parser.addoption(
        "--part",
        choices=("quick", "rest", "all"),
        help="the sample of tests/quick.py, all but that, or both. "
        "The default is quick, or all once a path, -k, -m or --lf selects tests",
    )


@pytest.hookimpl(tryfirst=True)  # before xdist reads -n
def pytest_cmdline_main(config):
    option = config.option
    has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    selects = has_paths or option.keyword or option.markexpr or config.getoption("lf", False)
    option.part = option.part or ("all" if selects else "quick")
    # A whole part is worth two workers, unless -n or the debugger says otherwise.
    may_choose = getattr(option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if may_choose and not (selects or option.usepdb):
        option.numprocesses = 2
        if option.dist == "no":
            option.dist = "worksteal"  # neighbouring tests share kernels, so keep them together


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    own = {name for mark in test.iter_markers("parametrize") for name in _names(*mark.args)}
    axes = [name for name in metafunc.fixturenames if name in AXES and name not in own]
    if axes:
        every = list(itertools.product(*(AXES[axis] for axis in axes)))
        cells = [cell for cell in every if _in_matrix(test, dict(zip(axes, cell, strict=True)))]
        # An empty list would show as a skip. The hook below drops the stand-in.
        metafunc.parametrize(axes, cells or every[:1], indirect=True)


def _names(names, *_):
    return names.replace(",", " ").split() if isinstance(names, str) else names


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # A test's own parameters can rule a cell out too: they may be axes, or carry marks.
    items[:] = [x for x in items if not hasattr(x, "callspec") or _in_matrix(x, x.callspec.params)]
    yield  # to -k and -m, so that the sample is of what they select
    if config.option.part != "all":
        sample = quick.sample(items)
        kept = sample if config.option.part == "quick" else set(items) - sample
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _in_matrix(test, params):
    backend, dtype, implementation = (params.get(axis) for axis in AXES)
    if not _kept_by(test, "only", params):
        return False
    if backend in ("jax", "jax-jit") and not _kept_by(test, "on_jax", params):
        return False
    if dtype and not backends.has_dtype(backend, dtype):
        return False
    if backend in backends.ON_GPU and not backends.has_gpu(backends.ON_GPU[backend]):
        return False
    if (backend, implementation) == ("torch", "triton") and backends.has_gpu("torch"):
        return False  # one process cannot both interpret and compile
    if implementation and backend and _is_repeat(test, backend, implementation):
        return False
    features = {feature for mark in test.iter_markers("uses") for feature in mark.args}
    return not (backend and implementation) or kernel_for(backend, dtype, implementation, features)


def _is_repeat(test, backend, implementation):
    """On a CPU a test must ask for "auto" and "fused", which repeat a kernel, and slow "triton"."""
    if implementation == "triton" and EFFORT > 1:
        return False
    named = any("implementation" in mark.kwargs for mark in test.iter_markers("only"))
    own = any("implementation" in _names(*mark.args) for mark in test.iter_markers("parametrize"))
    return implementation not in NAMED and backend not in backends.ON_GPU and not (named or own)


def _kept_by(test, name, params):
    only = {}
    for mark in test.iter_markers(name):  # a test's own mark comes first, and wins
        only = mark.kwargs | only
    return all(
        params[axis] in ([kept] if isinstance(kept, str) else kept)
        for axis, kept in only.items()
        if axis in params
    )


def pytest_terminal_summary(terminalreporter, config):
    if config.option.part == "quick":
        terminalreporter.write_line("This was the quick run. `pytest --part rest` runs the rest.")
    absent = [name for name, module in backends.ON_GPU.items() if not backends.has_gpu(module)]
    if absent:
        terminalreporter.write_line(f"No GPU: the cells of {' and '.join(absent)} are left out.")


@pytest.fixture
def backend(request):
    backend = backends.Backend(request.param)
    with contextlib.ExitStack() as stack:
        if backend.framework == "jax":
            # Other cells run as JAX does by default, where int64 is silently cut to int32.
            wide = request.node.callspec.params.get("dtype") == "float64"
            stack.enter_context(backend.module.enable_x64(wide))
            stack.enter_context(backend.module.default_device(backend.device))
        yield backend


@pytest.fixture(autouse=True)
def no_kept_answers():
    """Tests change what the machine seems to be, and kernels are asked about that only once."""
    backends.forget_answers()


@pytest.fixture
def dtype(request):
    return request.param


@pytest.fixture
def implementation(request, monkeypatch):
    if request.param == "triton" and not backends.has_gpu("torch"):
        backends.need("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param


@pytest.fixture
def cell(backend, dtype, implementation):
    return backends.Cell(backend, dtype, implementation)


@pytest.fixture
def rank_promotion_allowed(monkeypatch):
    """JAX's default, for code that stands for a user's own."""
    if importlib.util.find_spec("jax") is None:
        yield
        return
    with importlib.import_module("jax").numpy_rank_promotion("allow"):
        monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "allow")  # for the command's own process
        yield


@pytest.fixture
def quick_compiler(monkeypatch):
    """Turn XLA's optimiser off under `Backend.jit`, for tests about what is traced."""
    monkeypatch.setattr(backends.Backend, "compiler_options", backends.QUICK_COMPILER)


@pytest.fixture
def small_tiles():
    """Tiles of 4 queries by 8 keys: a length of 19 spans several and leaves a ragged last one."""
    with backends.tiles(*backends.SMALL_TILES):
        yield backends.SMALL_TILES
