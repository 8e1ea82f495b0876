"""`paged_attention` under the frameworks' compilers and transforms."""

import dataclasses
import io
from functools import partial

import numpy as np
import pytest
from backends import Backend, assert_close, need
from paging import converter, make_step

import xattn

pytestmark = pytest.mark.slow

FIRST, SECOND = [(1, 20), (6, 9), (2, 14)], [(4, 13), (0, 10), (5, 20)]  # of the same shapes


def same_shapes(**options):
    steps = [make_step(x, **options) for x in (FIRST, SECOND)]
    assert steps[0].table.shape == steps[1].table.shape
    return steps


def compiled(framework, function, traces, **options):
    module = need(framework)
    if framework == "jax":
        return module.jit(lambda *x, **named: traces.append(1) or function(*x, **named))
    module.compiler.reset()
    return module.compile(
        function, fullgraph=True, backend=lambda g, _: traces.append(1) or g, **options
    )


@pytest.mark.parametrize("kernel", ["llvm", "tiled"])
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_one_compilation_serves_all_tables_and_a_bad_one_spoils_its_sequence(framework, kernel):
    traces, convert = [], converter(Backend(framework))
    attend = partial(xattn.paged_attention, window=(7, 0), return_lse=True, implementation=kernel)
    function = compiled(framework, attend, traces)
    steps = same_shapes(stored="int8", left=7)
    for step in steps:
        expected = step.expected(window=(7, 0))
        for actual, wanted in zip(step.call(convert, function), expected, strict=True):
            assert_close(actual, wanted, "float32")

    step, (expected, _) = steps[0], steps[0].expected(window=(7, 0))
    spoilt = [
        {"lengths": np.int32([20, n, 14])} for n in (-1, step.table.shape[1] * 4 + 1, 2**31 - 1)
    ]
    for entry in -1, len(step.k_pages), 2**31 - 1:
        spoilt.append({"table": step.table.copy()})
        spoilt[-1]["table"][1, 2] = entry  # which only the last of its queries sees
    for change in spoilt:
        out, lse = map(np.asarray, dataclasses.replace(step, **change).call(convert, function))
        assert np.isnan(out[1:7]).all() and np.isnan(lse[:, 1:7]).all()
        assert_close(out[[0, 7, 8]], expected[[0, 7, 8]], "float32")
    falling = dataclasses.replace(step, bounds=np.int32([0, 8, 2, 9]))
    assert np.isnan(np.asarray(falling.call(convert, function)[0])).all()
    assert len(traces) == 1


def test_a_traced_window_frees_pages_too():
    jax, step = need("jax"), make_step(FIRST, left=3)

    @jax.jit
    def attend(*arrays, left, **named):
        return xattn.paged_attention(*arrays, window=(left, 0), implementation="tiled", **named)

    out = step.call(jax.numpy.asarray, attend, left=3)
    assert_close(out, step.expected(window=(3, 0))[0], "float32")
    assert np.isnan(step.call(jax.numpy.asarray, attend, left=30)[0]).all()


def test_sizes_may_be_dynamic_and_a_program_may_be_saved():
    torch, traces = need("torch"), []
    function = compiled("torch", xattn.paged_attention, traces, dynamic=True)
    shapes = {"heads": (6, 2), "sizes": (16, 16), "page_size": 11}
    # PyTorch takes sizes that are equal in the first call to be equal always, so none is.
    for sequences in [(1, 80), (6, 9), (2, 14)], [(3, 50), (7, 7), (1, 9), (1, 2), (1, 30)]:
        step = make_step(sequences, **shapes)
        assert_close(step.call(torch.tensor, function), step.expected()[0], "float32")
    assert len(traces) == 1

    class Attend(torch.nn.Module):
        def forward(self, *arrays, cu_seqlens_q):
            return xattn.paged_attention(*arrays, cu_seqlens_q=cu_seqlens_q)

    (first, second), file = same_shapes(), io.BytesIO()
    program = first.call(torch.tensor, lambda *x, **named: torch.export.export(Attend(), x, named))
    torch.export.save(program, file)
    file.seek(0)
    out = second.call(torch.tensor, torch.export.load(file).module())
    assert_close(out, second.expected()[0], "float32")


@pytest.mark.parametrize("kernel", ["llvm", "tiled"])
@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_vmap_over_whole_steps(framework, kernel):
    steps, convert = same_shapes(), converter(Backend(framework))
    names = "q", "k_pages", "v_pages", "table", "lengths", "bounds"
    stacked = [convert(np.stack([getattr(step, name) for step in steps])) for name in names]

    def attend(*arrays):
        return xattn.paged_attention(*arrays[:-1], cu_seqlens_q=arrays[-1], implementation=kernel)

    expected = np.stack([step.expected()[0] for step in steps])
    assert_close(need(framework).vmap(attend)(*stacked), expected, "float32")


@pytest.mark.parametrize("heads", [(4, 2), (4, 1)], ids=["by-key-heads", "within-a-group"])
def test_a_pool_is_not_gathered_from_the_devices(heads):
    jax, step = need("jax"), make_step(FIRST, heads=heads, stored="int8")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("heads",))

    def shard(x):
        axis = 1 if x is step.q else 2
        names = [None] * axis + ["heads"] if x.ndim > 2 and x.shape[axis] > 1 else []
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*names)))

    function = jax.jit(xattn.paged_attention)
    assert_close(step.call(shard, function), step.expected()[0], "float32")
    assert "all-gather" not in step.call(shard, function.lower).compile().as_text()


@pytest.mark.parametrize(("kernel", "held"), [("llvm", "bfloat16"), ("tiled", "int8")])
def test_xla_copies_no_pool(kernel, held):
    jax = need("jax")
    q, pool = jax.ShapeDtypeStruct((4, 8, 64), "bfloat16"), (2**16, 16, 4, 64)
    pool, scale = jax.ShapeDtypeStruct(pool, held), jax.ShapeDtypeStruct(pool[:3], "float32")
    table, lengths = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((4, 64), (4,)))
    function = jax.jit(partial(xattn.paged_attention, implementation=kernel))
    program = function.lower(q, pool, pool, table, lengths, k_scale=scale, v_scale=scale).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**23  # the scales alone have 2**24


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_asking_pytorch_for_a_gradient_raises():
    torch, step = need("torch"), make_step(FIRST, stored="int8")
    q, k, v, table, lengths, bounds = map(torch.tensor, dataclasses.astuple(step)[:6])

    def attend(q, scale=1.0):
        scales = {"k_scale": scale, "v_scale": 1.0}
        return xattn.paged_attention(q, k, v, table, lengths, cu_seqlens_q=bounds, **scales).sum()

    learnt, scale = q.clone().requires_grad_(), torch.ones((), requires_grad=True)
    assert torch.equal(attend(learnt), attend(q))  # a model that is run without no_grad still works
    in_one_graph = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for ask in (
        lambda: attend(learnt).backward(),
        lambda: attend(q, scale).backward(),
        lambda: in_one_graph(learnt).backward(),
        lambda: torch.func.grad(attend)(q),
        lambda: torch.func.jvp(attend, (q,), (q,)),
    ):
        with pytest.raises(RuntimeError, match="for inference, and has no gradient"):
            ask()


def test_asking_jax_for_a_gradient_raises():
    jax, step = need("jax"), make_step(FIRST)
    q, *rest = map(jax.numpy.asarray, dataclasses.astuple(step)[:5])

    def attend(q):
        return xattn.paged_attention(q, *rest, cu_seqlens_q=step.bounds).sum()

    for transform in jax.grad, jax.jacfwd:
        with pytest.raises(RuntimeError, match="for inference, and has no gradient"):
            transform(attend)(q)
