"""`attention_stats` and `attention_weights` under maps, derivatives, compilers and exporters."""

import io
from functools import partial

import numpy as np
import pytest
from backends import TORCH, assert_close, need, normal
from mixes import every_option

import xattn
from xattn._kernels import table

SHAPES = (2, 4, 11, 8), (2, 2, 11, 8)
WITH_AUTODIFF = (*TORCH, "jax", "jax-gpu")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiler")]


def stats(q, k, **options):
    return tuple(xattn.attention_stats(q, k, key_mass=True, causal=True, **options))


def assert_same(backend, found, expected):
    for x, y in zip(found, expected, strict=True):
        assert_close(backend.numpy(x), y, "float32")


@pytest.fixture
def passes(monkeypatch):
    """The names of the passes that kernels are asked to run."""
    names, run = [], table.run
    monkeypatch.setattr(table, "run", lambda x, *rest: names.append(x.name) or run(x, *rest))
    return names


@pytest.mark.only(backend=WITH_AUTODIFF, dtype="float32", implementation=("tiled", "auto"))
@pytest.mark.parametrize("mapped", ["q", "k", "options"])
def test_vmap_is_a_loop(cell, mapped):
    q, k = normal(*SHAPES)
    every = every_option("float32", length=11)
    arrays = {"q": q, "k": k} | {name: every[name] for name in ("kv_lengths", "mask", "sinks")}
    names = ["kv_lengths", "mask", "sinks"] if mapped == "options" else [mapped]
    versions = [{name: change(arrays[name]) for name in names} for change in (np.copy, np.flip)]

    def function(fixed, own, **options):
        return stats(**(fixed | own), **options)

    stacked = {name: np.stack([x[name] for x in versions]) for name in names}
    fixed, stacked = cell.backend.arrays((arrays, stacked))
    function_of_own = partial(function, fixed, implementation=cell.implementation)
    found = cell.backend.module.vmap(function_of_own)(stacked)
    expected = zip(*[function(arrays, x, implementation="dense") for x in versions], strict=True)
    assert_same(cell.backend, found, expected)


@pytest.mark.only(backend=WITH_AUTODIFF, dtype="float32", implementation=("auto", "dense"))
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_statistics_are_constants_to_differentiation(cell):
    (q, k), transforms = normal(*SHAPES), getattr(cell.backend.module, "func", cell.backend.module)
    keys = cell.backend.array(k)

    def loss(q):
        lse, max_score, entropy, mass = stats(q, keys, implementation=cell.implementation)
        return (q[..., 0] * (lse + max_score + entropy + mass)).sum()

    expected, queries = np.zeros_like(q), cell.backend.array(q)
    expected[..., 0] = sum(stats(q, k, implementation="dense"))
    assert_same(cell.backend, [transforms.grad(loss)(queries)], [expected])
    _, tangent = transforms.jvp(loss, (queries,), (queries,))
    assert float(tangent) == pytest.approx((expected * q).sum(), rel=1e-4)


@pytest.mark.only(backend=TORCH, dtype="float32", implementation=("auto", "tiled", "dense"))
def test_autograd_keeps_nothing(cell):
    q, k, sinks = (x.requires_grad_() for x in cell.backend.arrays(normal(*SHAPES, (4,))))
    found = stats(q, k, sinks=sinks, implementation=cell.implementation)
    assert not any(x.requires_grad for x in found)


@pytest.mark.only(backend=TORCH)
def test_autocast_does_not_narrow_them(backend):
    q, k = normal(*SHAPES)
    with backend.module.autocast(backend.device.type, backend.module.bfloat16):
        found = stats(*backend.arrays((q, k)), implementation="tiled")
    assert_same(backend, found, stats(q, k, implementation="dense"))


@pytest.mark.only(backend=TORCH)
def test_torch_compile_makes_one_graph_for_all_lengths(backend):
    torch, graphs = backend.module, []

    def function(q, k, lengths):
        found = xattn.attention_stats(q, k, key_mass=True, kv_lengths=lengths, layout="bshd")
        return found, xattn.attention_weights(q, k, kv_lengths=lengths, layout="bshd")

    def record(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(function, backend=record, fullgraph=True, dynamic=True)
    for length in 11, 37:
        arrays = *normal((3, length, 4, 8), (3, length, 2, 8)), np.array([length, 0, 5])
        with torch._dynamo.config.patch(error_on_recompile=True):
            found, weights = compiled(*backend.arrays(arrays))
        expected, dense = function(*arrays)
        assert_same(backend, [*found, weights], [*expected, dense])
        assert found.entropy is found[2]
    assert sum("run_pass" in str(node.target) for node in graphs[-1].graph.nodes) == 4


def test_a_named_kernel_that_cannot_give_them_says_why():
    q, k = map(need("torch").tensor, normal(*SHAPES))
    for function in xattn.attention_stats, xattn.attention_weights:
        with pytest.raises(ValueError, match=r"it has no pass for the (statistics|weights)"):
            function(q, k, implementation="sdpa")


@pytest.mark.only(backend="torch")
def test_torch_export_saves_them_and_keeps_the_weights_differentiable(backend):
    torch = backend.module

    class Model(torch.nn.Module):
        def forward(self, q, k):
            return *stats(q, k), xattn.attention_weights(q, k, causal=True)

    lengths, file = [{2: torch.export.Dim.DYNAMIC}] * 2, io.BytesIO()
    example = tuple(backend.arrays(normal(*SHAPES)))
    torch.export.save(torch.export.export(Model(), example, dynamic_shapes=lengths), file)
    q, k = normal((2, 4, 23, 8), (2, 2, 23, 8))
    found = torch.export.load(file).module()(backend.array(q).requires_grad_(), backend.array(k))
    assert_same(backend, found, Model().forward(q, k))
    assert [x.requires_grad for x in found] == [False] * 4 + [True]


@pytest.mark.only(backend="jax")
def test_jax_export_holds_no_native_code_and_takes_any_length(backend):
    jax = backend.module

    def function(q, k):
        return *stats(q, k), xattn.attention_weights(q, k, causal=True)

    (length,) = jax.export.symbolic_shape("length")
    types = [jax.ShapeDtypeStruct((1, heads, length, 8), "float32") for heads in (4, 2)]
    exported = jax.export.export(jax.jit(function))(*types)
    assert "xattn_" not in exported.mlir_module().replace("xattn_pass", "")
    q, k = normal((1, 4, 530, 8), (1, 2, 530, 8))
    assert_same(backend, exported.call(*backend.arrays((q, k))), function(q, k))


@pytest.mark.only(backend=("torch", "jax"))
def test_weights_are_compiled_unless_a_gradient_is_needed(backend, passes):
    q, k = backend.arrays(normal((2, 4, 13, 8), (2, 2, 13, 8)))
    grad = getattr(backend.module, "func", backend.module).grad

    def loss(q, implementation="auto"):
        return (
            xattn.attention_weights(q, k, causal=True, implementation=implementation) ** 2
        ).sum()

    staged = backend.module.jit(loss) if backend.name == "jax" else loss
    found = (backend.module.jit(grad(staged)) if backend.name == "jax" else grad(loss))(q)
    assert passes == []
    assert_same(backend, [found], [backend.numpy(grad(partial(loss, implementation="dense"))(q))])
    assert float(loss(q)) == pytest.approx(float(loss(q, "dense")), rel=1e-5)
    assert passes == ["statistics", "weights"]
