"""Arrays sharded over four CPU devices, under plain `jit`, on Auto and on Explicit mesh axes."""

import re
from functools import partial

import numpy as np
import pytest
from backends import assert_close, need, normal
from scripts import implementations

import xattn

jax = need("jax")
P, AxisType = jax.sharding.PartitionSpec, jax.sharding.AxisType

pytestmark = pytest.mark.slow
both_kinds = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
QUICK = {"xla_backend_optimization_level": 0}
B, L, H, D = 4, 24, 8, 8


def mesh_of(kind, shape=(2, 2)):
    kinds = [getattr(AxisType, name) for name in (kind.split("+") * 2)[:2]]
    return jax.make_mesh(shape, ("x", "y"), tuple(kinds), devices=jax.devices("cpu")[:4])


def place(mesh, x, *spec):
    x = x.astype(np.float32) if x.dtype.kind == "f" else x
    return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))


def with_gradients(function):
    def step(learnt, fixed):
        out, pullback = jax.vjp(lambda learnt: function(*learnt, **fixed), learnt)
        return out, *pullback(out)[0]

    return step


def run_sharded(function, learnt, fixed=None, like=None):
    """Check the output and the gradients against one device's. Return the collectives."""
    fixed, step = fixed or {}, with_gradients(function)
    program = jax.jit(step).lower(learnt, fixed).compile(QUICK)
    found = program(learnt, fixed)
    expected = jax.jit(with_gradients(like or function), compiler_options=QUICK)(
        *jax.device_get((learnt, fixed))
    )
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y, "float32", factor=np.abs(y).max(initial=1))
    names = set(
        re.findall(r"(all-gather|all-reduce|all-to-all|collective-permute)", program.as_text())
    )
    if names <= {"all-reduce"}:
        for x, given in zip(found, (learnt[0], *learnt), strict=True):
            assert x.sharding.is_equivalent_to(given.sharding, x.ndim)
    return names


def inputs(mesh, spec, kv_heads=H, kv_spec=None):
    q, k, v = normal((B, L, H, D), *[(B, L, kv_heads, D)] * 2)
    return [place(mesh, q, *spec), *(place(mesh, x, *(kv_spec or spec)) for x in (k, v))]


causal = partial(xattn.attention, causal=True, layout="bshd")


@both_kinds
@pytest.mark.parametrize(
    ("implementation", "spec"),
    [
        ("llvm", [("x", "y")]),
        ("llvm", [None, None, ("y", "x")]),
        *((x, ["y", None, "x"]) for x in implementations("JAX arrays sharded by batch or heads")),
    ],
    ids=str,
)
def test_devices_exchange_nothing(kind, implementation, spec):
    function = partial(causal, implementation=implementation)
    assert run_sharded(function, inputs(mesh_of(kind), spec, kv_heads=4), like=causal) == set()


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Explicit+Auto"])
def test_options_follow_their_items_and_heads(kind):
    def function(q, k, v, bias, sinks, **options):
        def tilt(score, b, h, q_idx, kv_idx):
            return score * (1 + 0.1 * b + 0.05 * h)

        more = {"dropout": 0.3, "seed": 5, "alibi": np.linspace(0, 0.3, H), "score_mod": tilt}
        return causal(q, k, v, bias=bias, sinks=sinks, **options, **more)

    mesh = mesh_of(kind)
    bias, sinks = normal((H, L, L), (H,), seed=1)
    learnt = [*inputs(mesh, ["x", None, "y"], 2), place(mesh, bias, "y"), place(mesh, sinks, "y")]
    fixed = {
        "kv_lengths": place(mesh, np.array([24, 3, 0, 17], np.int32), "x"),
        "segment_ids": place(mesh, np.arange(B * L, dtype=np.int32).reshape(B, L) // 10, "x"),
    }
    assert run_sharded(function, learnt, fixed) <= {"all-reduce"}  # of the shared gradients


@both_kinds
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_more_devices_than_key_heads(kind, kv_heads):
    arrays = inputs(mesh_of(kind, (4, 1)), [None, None, "x"], kv_heads, [None])
    forward = jax.jit(causal).lower(*arrays).compile(QUICK)
    assert "all-gather" not in forward.as_text()
    assert forward(*arrays).sharding.is_equivalent_to(arrays[0].sharding, 4)
    run_sharded(causal, arrays)


@both_kinds
def test_a_sharded_length_is_gathered(kind):
    assert "all-gather" in run_sharded(causal, inputs(mesh_of(kind), ["x", "y"]))


@both_kinds
def test_eager_calls_and_the_explicit_pullback_inside_a_mesh(kind):
    mesh = mesh_of(kind)
    q, k, v = inputs(mesh, ["x", None, "y"], 1, ["x"])
    out, pullback = xattn.attention_vjp(*jax.device_get((q, k, v)), causal=True, layout="bshd")
    with jax.set_mesh(mesh):
        found, sharded_pullback = xattn.attention_vjp(q, k, v, causal=True, layout="bshd")
        results = causal(q, k, v, implementation="tiled"), *sharded_pullback(found)
    for x, y, like in zip(results, (out, *pullback(out)), (q, q, k, v), strict=True):
        assert_close(x, y, "float32", factor=np.abs(y).max())
        assert x.sharding.is_equivalent_to(like.sharding, 4)


@both_kinds
@pytest.mark.parametrize("spec", [["x"], ["x", None, "y"]], ids=str)
def test_vmap_over_a_sharded_axis(kind, spec):
    assert not run_sharded(jax.vmap(causal), inputs(mesh_of(kind), spec), like=causal)


def test_forward_mode_and_export_on_explicit_axes():
    def tangent(q, k, v):
        return jax.jvp(causal, (q, k, v), (v, q, k))[1]

    arrays, step = (
        inputs(mesh_of("Explicit"), ["x", None, "y"]),
        jax.jit(tangent, compiler_options=QUICK),
    )
    assert_close(step(*arrays), step(*jax.device_get(arrays)), "float32")
    program = jax.export.export(jax.jit(causal))(*arrays)
    assert_close(program.call(*arrays), causal(*jax.device_get(arrays)), "float32")


def test_a_program_may_have_two_meshes_or_an_abstract_one():
    q, k, v = inputs(mesh_of("Auto"), ["x"])
    line = jax.sharding.Mesh(mesh_of("Auto").devices.ravel(), ("z",))
    found = jax.jit(causal)(q, place(line, np.asarray(k), "z"), v)
    assert_close(found, causal(*jax.device_get((q, k, v))), "float32")
    sharding = jax.NamedSharding(line.abstract_mesh, P("z"))
    x = jax.ShapeDtypeStruct(q.shape, q.dtype, sharding=sharding)
    assert jax.export.export(jax.jit(causal), platforms=["cpu"])(x, x, x).nr_devices == 4


@both_kinds
def test_the_drop_in_function(kind):
    from xattn.integrations.jax import dot_product_attention

    mesh = mesh_of(kind)
    lengths = place(mesh, np.int32([24, 3, 1, 17]), "x")
    fixed = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    arrays = inputs(mesh, ["x", None, "y"], 2)
    assert not run_sharded(dot_product_attention, arrays, fixed, jax.nn.dot_product_attention)


@both_kinds
def test_through_flax(kind):
    need("flax")
    from xattn.integrations.flax import attention_fn

    def layer(q, k, v, mask):
        key = jax.random.key(0)
        return attention_fn(q, k, v, mask=mask, dropout_rate=0.2, dropout_rng=key)

    mesh = mesh_of(kind)
    mask = place(mesh, normal((B, 1, L, L))[0] > 0, "x")
    assert run_sharded(layer, inputs(mesh, ["x", None, "y"]), {"mask": mask}) == set()


def statistics_and_weights(q, k):
    stats = xattn.attention_stats(q, k, key_mass=True, causal=True, layout="bshd")
    return *stats, xattn.attention_weights(q, k, causal=True, layout="bshd")


@both_kinds
@pytest.mark.parametrize("spec", [["x", None, "y"], ["x", "y"]], ids=["heads", "length"])
def test_statistics_and_weights(kind, spec):
    q, k, _ = inputs(mesh_of(kind), spec, kv_heads=4)
    program = jax.jit(statistics_and_weights).lower(q, k).compile(QUICK)
    for x, y in zip(program(q, k), statistics_and_weights(*jax.device_get((q, k))), strict=True):
        assert_close(x, y, "float32")
    assert ("all-" in program.as_text()) == (spec[1] is not None)


def test_statistics_and_weights_inside_shard_map():
    mesh = mesh_of("Auto")
    q, k, _ = inputs(mesh, ["x", None, "y"], kv_heads=4)
    specs = {"in_specs": P("x", None, "y"), "out_specs": P("x", "y")}
    found = jax.jit(jax.shard_map(statistics_and_weights, mesh=mesh, **specs))(q, k)
    for x, y in zip(found, statistics_and_weights(*jax.device_get((q, k))), strict=True):
        assert_close(x, y, "float32")
