"""Score and mask functions under transforms and compilers, and what makes a new kernel."""

from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace
from backends import TORCH, Backend, assert_close
from variants import FUNCTIONS, SHAPES, attend, dense, make_tables, seen_pairs

import xattn
from xattn._compile.llvm import jit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.uses("score_mod", "mask_mod"),
    pytest.mark.only(backend=(*TORCH, "jax-jit", "jax-gpu"), dtype="float32"),
    pytest.mark.on_jax(implementation=("tiled", "llvm")),
    pytest.mark.usefixtures("quick_compiler"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
    # This is of a cache within array_namespace, which changes no result.
    pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`"),
]


def transforms(module):
    return getattr(module, "func", module)


def compare(cell, transformed, *arrays):
    """`transformed(module, attention, *arrays)` gives the same on the cell and on the formula."""
    torch, backend = Backend("torch"), cell.backend
    expected = transformed(
        torch.module, partial(dense, **FUNCTIONS), *torch.arrays(arrays, "float64")
    )
    function = partial(attend, implementation=cell.implementation, **FUNCTIONS)
    found = backend.call(partial(transformed, backend.module, function), *backend.arrays(arrays))
    for x, y in zip(found, expected, strict=True):
        y = torch.numpy(y)
        cell.assert_close(backend.numpy(x), y, factor=np.abs(y).max(initial=1))


def test_vmap_over_the_arrays_of_the_functions_and_their_gradients(cell):
    def transformed(module, function, qkv, tables):
        def loss(table, tables):
            return (function(*qkv, tables | {"table": table})[0] ** 2).sum()

        each = transforms(module).vmap(lambda tables: function(*qkv, tables)[0])(tables)
        gradient = transforms(module).grad(loss)
        shared = transforms(module).vmap(partial(gradient, tables["table"][0]))(tables)
        return each, shared, transforms(module).vmap(gradient)(tables["table"], tables)

    stacked = {
        name: np.stack([make_tables(seed=n)[name] for n in range(3)]) for name in make_tables()
    }
    compare(cell, transformed, cell.normal(*SHAPES), stacked)


def test_forward_mode_and_a_second_derivative(cell):
    def transformed(module, function, qkv, tables):
        def out(q, table):
            return function(q, *qkv[1:], tables | {"table": table})[0]

        jvp, grad = transforms(module).jvp, transforms(module).grad
        point = qkv[0], tables["table"]
        gradient = grad(lambda q, table: (out(q, table) ** 2).sum(), 1)
        return jvp(out, point, point)[1], jvp(gradient, point, point)[1]

    compare(cell, transformed, cell.normal(*SHAPES), make_tables())


@pytest.fixture
def compile_whole(backend):
    backend.module.compiler.reset()
    return partial(backend.module.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.only(backend=TORCH, implementation=("tiled", "auto"))
def test_torch_compile_takes_new_values_and_gives_gradients(cell, compile_whole):
    torch = cell.backend.module

    def function(q, table, lengths):
        score_mod = xattn.mods.relative_bias(table, 12)
        mask_mod = xattn.mods.any_of(xattn.mods.prefix_lm(lengths), lambda b, h, i, j: j == 17)
        options = {"score_mod": score_mod, "mask_mod": mask_mod}
        return xattn.attention(q, q, q, implementation=cell.implementation, **options)

    compiled = compile_whole(function)
    for seed in range(2):
        q, table = (
            x.requires_grad_()
            for x in cell.backend.arrays(cell.normal(SHAPES[0], (8, 4), seed=seed))
        )
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            outs = [f(q, table, cell.backend.array([seed, 9])) for f in (compiled, function)]
        pairs = ([out, *torch.autograd.grad(out.sin().sum(), (q, table))] for out in outs)
        for x, y in zip(*pairs, strict=True):
            cell.assert_close(cell.backend.numpy(x), cell.backend.numpy(y))


@pytest.mark.only(backend=TORCH, implementation="auto")
def test_torch_compile_with_dynamic_shapes(cell, compile_whole):
    def function(q, lengths):
        return xattn.attention(q, q, q, mask_mod=xattn.mods.prefix_lm(lengths))

    compiled = compile_whole(function, dynamic=True)
    for items, length in [(2, 19), (3, 11)]:
        arrays = cell.backend.arrays([*cell.normal((items, 4, length, 8)), np.arange(items) * 4])
        with cell.backend.module.compiler.set_stance(
            "fail_on_recompile" if items > 2 else "default"
        ):
            cell.assert_close(*(cell.backend.numpy(f(*arrays)) for f in (compiled, function)))


def only_key(b, h, q_idx, kv_idx, *, key, slope):
    return (kv_idx == key) | (array_namespace(kv_idx).abs(kv_idx * slope) > 7)


@pytest.mark.only(backend=TORCH, implementation="tiled")
def test_torch_compile_fixes_the_numbers_of_a_partial(cell, compile_whole):
    def function(x, key, slope):
        mask_mod = partial(only_key, key=key, slope=slope)
        return xattn.attention(x, x, x, mask_mod=mask_mod, implementation=cell.implementation)

    compiled, (x,) = compile_whole(function), cell.backend.arrays(cell.normal((9, 8)))
    for numbers in [(2, 1.0), (3, 1.5), (4, 0.5)]:  # a number that has changed becomes dynamic
        cell.assert_close(*(cell.backend.numpy(f(x, *numbers)) for f in (compiled, function)))


@pytest.mark.only(backend=TORCH, implementation="tiled")
@pytest.mark.parametrize(
    "rule",
    [
        lambda i, j, n: j == n,
        lambda i, j, n: (j <= i) | (j < n),
        lambda i, j, n: array_namespace(j).where(i > 2, j == n, j <= i),
    ],
    ids=["equal", "less", "within-where"],
)
def test_torch_compile_never_misreads_a_captured_dynamic_int(cell, compile_whole, rule):
    def function(x, n):
        return xattn.attention(x, x, x, mask_mod=lambda b, h, i, j: rule(i, j, n))

    (x,) = cell.backend.arrays(cell.normal((9, 8)))
    with pytest.raises(cell.backend.module._dynamo.exc.TorchDynamoException):
        compile_whole(function, dynamic=True)(x, 3)


@pytest.mark.only(backend=("numpy", "torch", "jax"), implementation="llvm")
def test_a_new_lambda_and_new_values_or_sizes_compile_nothing(cell, monkeypatch):
    def run(seed):
        tables = make_tables(seed=seed) | {"gain": np.full(2 + seed, 0.5)}
        functions = {
            "score_mod": lambda *args, table, gain: FUNCTIONS["score_mod"](
                *args, table=table, gain=gain
            ),
            "mask_mod": lambda *args, prefix: FUNCTIONS["mask_mod"](*args, prefix=prefix),
        }
        return cell.backend.numpy(cell.call(attend, *cell.normal(*SHAPES), tables, **functions)[0])

    first = run(0)
    monkeypatch.setattr(jit, "_compile", lambda *_: pytest.fail("a kernel was compiled"))
    assert not np.allclose(run(1), first)


@pytest.mark.only(backend="jax", implementation="tiled")
def test_jax_compiles_nothing_for_a_new_lambda_outside_jit(cell, caplog):
    def run(n):
        seen_pairs(cell, (1, 1, 7, 7), lambda b, h, i, j, *, n: j < n, {"n": np.array(n)})

    with cell.backend.module.log_compiles():
        run(2)
        assert "Compiling" in caplog.text
        caplog.clear()
        run(3)
    assert "Compiling" not in caplog.text


@pytest.mark.only(backend="jax", implementation="llvm")
def test_jax_takes_one_function_with_its_arrays_in_either_order(cell):
    qkv, tables = cell.normal(*SHAPES), make_tables()
    orders = tables, dict(reversed(tables.items()))
    assert np.array_equal(*(cell.call(attend, *qkv, x, **FUNCTIONS)[0] for x in orders))


@pytest.mark.only(backend=("numpy", *TORCH, "jax"))
def test_a_changed_python_number_gets_no_stale_kernel(cell):
    state = {}
    q, v = np.zeros((1, 8)), np.eye(8)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + state["slope"] * kv_idx

    for state["slope"] in (0.5, 0.5001, 0.5):
        weights = np.exp(state["slope"] * np.arange(8))
        assert_close(
            cell.attention(q, v, v, score_mod=score_mod)[0], weights / weights.sum(), "float32"
        )


COUNTED = {
    "prefix": xattn.mods.prefix_lm,
    "prefix-list": lambda n: xattn.mods.prefix_lm([n, n + 1]),
    "global": lambda n: xattn.mods.any_of(xattn.mods.global_window(n, 1)),
}


@pytest.mark.only(backend="torch", implementation="auto")
@pytest.mark.parametrize("case", COUNTED)
def test_torch_compile_makes_one_graph_for_every_count(cell, compile_whole, case):
    def function(x, n):
        return xattn.attention(x, x, x, mask_mod=COUNTED[case](n))

    compiled = compile_whole(function, dynamic=True)
    (x,) = cell.backend.arrays(cell.normal((2, 3, 9, 8)))
    for n in (4, 5, 7):
        with cell.backend.module.compiler.set_stance("fail_on_recompile" if n > 4 else "default"):
            cell.assert_close(*(cell.backend.numpy(f(x, n)) for f in (compiled, function)))


@pytest.mark.only(backend="torch", implementation="auto")
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_takes_a_count_that_varies(cell, strict):
    torch = cell.backend.module

    class Prefix(torch.nn.Module):
        def forward(self, x, n):
            return xattn.attention(x, x, x, mask_mod=xattn.mods.prefix_lm(n))

    (x,) = cell.backend.arrays(cell.normal((2, 3, 9, 8)))
    varying = None, torch.export.Dim.DYNAMIC
    exported = torch.export.export(Prefix(), (x, 4), dynamic_shapes=varying, strict=strict).module()
    for n in (4, 7):
        cell.assert_close(*(cell.backend.numpy(f(x, n)) for f in (exported, Prefix())))
