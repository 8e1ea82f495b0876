"""PyTorch's compiler, autocast, inference mode, vmap and checkpointing."""

import functools

import numpy as np
import pytest
from backends import TORCH, assert_close, normal
from mixes import every_option
from scripts import run_python

import xattn

SHAPES = (2, 4, 19, 8), (2, 2, 19, 8), (2, 2, 19, 8)

pytestmark = pytest.mark.only(
    backend=TORCH, dtype="float32", implementation=("tiled", "dense", "auto")
)


@pytest.fixture
def torch(backend):
    backend.module.compiler.reset()
    return backend.module


def out_and_gradients(torch, function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out.float().sin().sum(), inputs)]


def assert_same(backend, function, twin, inputs):
    """Two functions agree in value and gradients."""
    results = (out_and_gradients(backend.module, f, inputs) for f in (function, twin))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(backend.numpy(actual), backend.numpy(expected), "float32")


def attend(cell, **options):
    options = cell.backend.arrays(options) | {"implementation": cell.implementation}
    return lambda q, k, v: xattn.attention(q, k, v, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (5, 0)},
        {"causal": True, "kv_lengths": [19, 7], "segment_ids": np.arange(19) // 7},
        {"causal": True, "dropout": 0.3, "seed": np.array(4)},
        {"causal": True, "dropout": 0.3, "seed": 4},
    ],
    ids=["window", "padded-documents", "array-seed", "int-seed"],
)
@pytest.mark.slow
def test_compile_in_one_graph(cell, torch, options):
    function = attend(cell, **options)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(cell.backend, compiled, function, cell.backend.arrays(cell.normal(*SHAPES)))


@pytest.mark.only(implementation="auto")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.slow
def test_compile_with_inductor(cell, torch):
    function = attend(cell, causal=True, softcap=3.0, layout="bshd")
    inputs = cell.backend.arrays([x.swapaxes(1, 2) for x in cell.normal(*SHAPES)])
    assert_same(cell.backend, torch.compile(function, fullgraph=True), function, inputs)


@pytest.mark.slow
def test_compile_before_any_eager_call(backend):
    printed = run_python("""
        import torch, xattn
        x = torch.ones(1, 2, 5, 4)
        f = lambda x: xattn.attention(x, x, x, causal=True, softcap=2.0)
        print(torch.allclose(torch.compile(f, fullgraph=True, backend="eager")(x), x))
    """)
    assert printed == "True"


@pytest.mark.slow
def test_compile_the_siblings(backend, torch):
    def function(x, w):
        y, weights = xattn.self_attention(x, w, w, w, causal=True, heads=2, return_weights=True)
        part = xattn.attention(y, y, y, return_lse=True)
        return xattn.merge([part, part])[0] + xattn.row_entropy(weights).mean()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    x, w = backend.arrays(normal((5, 4), (4, 4)))
    assert_same(backend, compiled, function, [x, w / 4])


@pytest.mark.slow
def test_compiled_unseeded_dropout_draws_anew_and_backward_follows(cell, torch):
    compiled = torch.compile(attend(cell, dropout=0.5), fullgraph=True, backend="aot_eager")
    identity = cell.backend.array(np.eye(16)[None, None])
    v = identity.clone().requires_grad_()
    out = compiled(identity, identity, v)
    torch.testing.assert_close(torch.autograd.grad(out, v, identity)[0], out.mT)
    assert not torch.equal(out, compiled(identity, identity, v))


@pytest.mark.only(implementation="tiled")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "backward-twice"])
@pytest.mark.slow
def test_other_transforms_with_compile(cell, torch, name):
    function, (x,) = attend(cell, causal=True), cell.backend.arrays(cell.normal((2, 2, 5, 4)))

    def loss(x):
        return function(x, x, x).sin().sum()

    def run(stage):
        if name == "backward-twice":
            leaf = x.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(stage(loss)(leaf), leaf, create_graph=True)
            return gradient.square().sum().backward()
        if name == "jvp":
            return stage(lambda x: torch.func.jvp(loss, (x,), (x,))[1])(x)
        return stage(getattr(torch.func, name)(loss))(x)

    compiler = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    if name == "backward-twice":
        with pytest.raises(RuntimeError, match="double backward"):
            run(compiler)
    else:
        torch.testing.assert_close(run(compiler), run(lambda function: function))


class Graphs(list):
    """A compiler backend that notes the size of each graph, nested ones included."""

    def __call__(self, graph, _):
        self.append(sum(len(m.graph.nodes) for m in graph.modules() if hasattr(m, "graph")))
        return graph.forward


@pytest.mark.only(implementation=("tiled", "auto"))
@pytest.mark.parametrize(
    "options", [{"window": (100, 0)}, {"causal": True, "softcap": 9.0}], ids=str
)
@pytest.mark.slow
def test_the_graph_does_not_grow_with_length(cell, torch, options):
    graphs = Graphs()
    function = attend(cell, **options)
    compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=graphs)
    for length in (1100, 3300):
        inputs = cell.backend.arrays(cell.normal(*[(1, 1, length, 4)] * 3))
        compiled(*(x.requires_grad_() for x in inputs))
    assert len(graphs) == 2
    assert graphs[0] == graphs[1]


@pytest.mark.only(implementation=("tiled", "auto"))
@pytest.mark.slow
def test_one_graph_serves_new_lengths_and_values(cell, torch):
    def function(x, lengths, seed):
        options = {"dropout": 0.1, "seed": seed, "implementation": cell.implementation}
        return xattn.attention(x, x, x, causal=True, kv_lengths=lengths, **options)

    graphs = Graphs()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=graphs)
    for n in (9, 13, 21):
        args = cell.backend.arrays([*cell.normal((2, 3, n, 4)), np.array([n, 5]), np.array(n)])
        torch.testing.assert_close(compiled(*args), function(*args))
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_one_tensor_as_q_k_and_v(cell, torch, compiled):
    def shared(x):
        return function(x, x, x)

    def copied(x):
        return function(x.clone(), x.clone(), x.clone())

    function = attend(cell, causal=True)
    if compiled:
        shared = torch.compile(shared, fullgraph=True, backend="aot_eager")
    assert_same(cell.backend, shared, copied, cell.backend.arrays(cell.normal(SHAPES[0])))


@pytest.mark.only(implementation=("tiled", "dense", "auto"))
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (4, 0)}], ids=str)
def test_autocast_changes_neither_dtype_nor_accuracy(cell, torch, small_tiles, options):
    function, inputs = attend(cell, **options), cell.backend.arrays(cell.normal(*SHAPES))
    autocast = torch.autocast(cell.backend.device.type, torch.bfloat16)
    assert_same(cell.backend, autocast(function), function, inputs)


@pytest.mark.only(implementation=("tiled", "auto"))
def test_backward_inside_autocast(cell, torch):
    function = attend(cell, causal=True, softcap=3.0)
    inputs = cell.backend.arrays(cell.normal(*SHAPES))
    with torch.autocast(cell.backend.device.type, torch.bfloat16):
        results = out_and_gradients(torch, function, inputs)
    torch.testing.assert_close(results, out_and_gradients(torch, function, inputs))


def test_autocast_casts_keys_and_values_to_the_dtype_of_q(cell, torch):
    q, k, v = cell.backend.arrays(cell.normal(*SHAPES))
    function, v = attend(cell, causal=True), v.bfloat16()
    with torch.autocast(cell.backend.device.type, torch.bfloat16):
        out = function(q, k, v)
    torch.testing.assert_close(out, function(q, k, v.float()))


def test_self_attention_under_autocast(backend, torch):
    x, w = backend.arrays(normal((2, 5, 8), (8, 8)))
    layer = functools.partial(xattn.self_attention, x, *[w / 8] * 4, causal=True, heads=2)
    with torch.autocast(backend.device.type, torch.bfloat16):
        y = layer()
    assert_close(backend.numpy(y), backend.numpy(layer()), "bfloat16")


@pytest.mark.parametrize("mode", ["inference_mode", "no_grad"])
@pytest.mark.parametrize(
    "options", [{"causal": True}, every_option("float32")], ids=["causal", "all"]
)
def test_without_autograd_and_then_with_it(cell, torch, small_tiles, mode, options):
    function, inputs = attend(cell, **options), cell.backend.arrays(cell.normal(*SHAPES))
    with getattr(torch, mode)():
        out = function(*(x.clone() for x in inputs))
    assert not out.requires_grad
    torch.testing.assert_close(out, out_and_gradients(torch, function, inputs)[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_unseeded_dropout(cell, torch, reentrant):
    from torch.utils.checkpoint import checkpoint

    identity = cell.backend.array(np.eye(16))
    v = identity.clone().requires_grad_()
    out = checkpoint(attend(cell, dropout=0.5), identity, identity, v, use_reentrant=reentrant)
    out.backward(identity)
    torch.testing.assert_close(v.grad, out.mT)


def test_writing_to_an_input_before_backward_never_gives_a_wrong_gradient(cell, torch):
    q, k, v = cell.backend.arrays(cell.normal(*SHAPES))
    function = attend(cell, causal=True)
    expected = out_and_gradients(torch, function, (q, k, v))[1]
    out = function(q.requires_grad_(), k, v)
    k += 1
    try:
        out.sin().sum().backward()
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        torch.testing.assert_close(q.grad, expected)


@pytest.mark.only(implementation=("tiled", "auto"))
def test_meta_tensors_give_the_shape(cell, torch):
    inputs = [torch.empty(shape, device="meta") for shape in SHAPES]
    out = attend(cell, causal=True, window=(4, 0))(*inputs)
    assert (out.shape, out.device.type) == (SHAPES[0], "meta")


@pytest.mark.only(implementation=("tiled", "auto"))
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("transform", ["vmap", "grad", "jvp"])
@pytest.mark.slow
def test_func_transforms_inside_compile(cell, torch, transform):
    def f(x):
        return attend(cell, causal=True)(x, x, x)

    function = {
        "vmap": torch.vmap(f),
        "grad": torch.func.grad(lambda x: f(x).sin().sum()),
        "jvp": lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    }[transform]
    (x,) = cell.backend.arrays(cell.normal(SHAPES[0]))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    cell.assert_close(cell.backend.numpy(compiled(x)), cell.backend.numpy(function(x)))


@pytest.mark.parametrize("mode", ["real", "fake"])
@pytest.mark.slow
def test_a_traced_graph_keeps_no_values_of_the_example(cell, torch, mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    def f(x, lengths):
        return xattn.attention(x, x, x, kv_lengths=lengths, implementation=cell.implementation)

    (x,) = cell.backend.arrays(cell.normal(SHAPES[0]))
    example, other = cell.backend.arrays((np.array([3, 3]), np.array([19, 7])))
    graph = make_fx(f, tracing_mode=mode)(x, example)
    cell.assert_close(cell.backend.numpy(graph(x, other)), cell.backend.numpy(f(x, other)))


def test_a_bshd_result_can_be_viewed_with_its_heads_joined(cell, torch):
    (x,) = cell.backend.arrays(cell.normal((2, 19, 4, 8)))
    assert attend(cell, causal=True, layout="bshd")(x, x, x).is_contiguous()
