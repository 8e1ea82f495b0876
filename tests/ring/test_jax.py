"""The ring on several JAX CPU devices. Each case compiles, so each mixes several options."""

import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from backends import assert_close, need, normal, tiles
from ring.cases import (
    DOCUMENTS,
    EVERYTHING,
    SINGLE,
    assert_functions_match,
    assert_matches,
    assert_no_leak,
    assert_shares_are_equal,
    large_equal_scores,
    make_case,
    queries_before_the_keys,
)
from ring.worlds import free_port
from scripts import ROOT
from variants import FUNCTIONS, bind

import xattn
from xattn._frameworks.lookup import framework_of

jax = need("jax")

from ring.jax_devices import attend, on_ring, ring_of, trainer  # noqa: E402

jnp = jax.numpy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "order", "case", "more"),
    [
        (4, "zigzag", make_case(EVERYTHING), {}),
        (3, "contiguous", make_case(EVERYTHING, "float32"), {"check_vma": False}),
        (2, "zigzag", make_case({"causal": True}, "bfloat16"), {}),
        (3, "contiguous", make_case({}, "float16"), {"implementation": "dense"}),
        (1, "zigzag", make_case({"causal": True}, "float32", queries=24, width=3, key_batch=1), {}),
        (2, "contiguous", make_case(SINGLE["sinks"], "float32", keys=0), {}),
        (3, "zigzag", queries_before_the_keys(), {}),
    ],
    ids=["everything", "untracked", "bfloat16", "dense", "one-device", "no-keys", "tall"],
)
def test_matches_one_device(size, order, case, more):
    with jax.enable_x64(case.dtype == "float64"):
        assert_matches(trainer(case, ring_of(size), order, **more)(case), case)


@pytest.mark.parametrize(("order", "kernel"), [("zigzag", "auto"), ("contiguous", "tiled")])
def test_functions_see_the_whole_sequence_and_learn(order, kernel):
    rows, whole = jax.sharding.PartitionSpec(None, None, "tokens"), jax.sharding.PartitionSpec()

    @partial(jax.shard_map, mesh=ring_of(3), in_specs=(rows, whole), out_specs=rows)
    def ring(qkv, tables):
        options = {name: bind(function, tables) for name, function in FUNCTIONS.items()}
        options |= {"order": order, "implementation": kernel}
        return xattn.ring_attention(*qkv, axis_name="tokens", **options)

    @jax.jit
    def step(qkv, tables):
        out, pullback = jax.vjp(lambda x, t: ring(x, tables | {"table": t}), qkv, tables["table"])
        return out, *pullback(2 * out)

    def train(qkv, tables):
        out, grads, table = step(
            [xattn.ring_shard(x, 3, axis=-2, order=order) for x in qkv], tables
        )
        unshard = partial(xattn.ring_unshard, axis=-2, order=order)
        return [*(unshard(np.asarray(x), 3) for x in (out, *grads)), table]

    assert_functions_match(train)


def test_beside_a_sharded_batch_with_several_tiles_a_shard():
    options = {"causal": True, "segment_ids": DOCUMENTS, **SINGLE["alibi"], **SINGLE["sinks"]}
    case = make_case(options, "float32")
    mesh = jax.make_mesh((2, 2), ("batch", "tokens"), devices=jax.devices("cpu")[:4])
    with tiles(5, 8), jax.set_mesh(mesh):
        assert_matches(trainer(case, mesh, "contiguous")(case), case)


@pytest.mark.parametrize(
    ("order", "options"),
    [("contiguous", {"window": (3, 5)}), ("zigzag", {"causal": True, "segment_ids": DOCUMENTS})],
)
def test_hidden_keys_do_not_leak_across_shard_edges(order, options):
    case = make_case(options, "float32")
    train = trainer(case, ring_of(4), order)
    assert_matches(train(case), case)
    assert_no_leak(train, case, [1e15, np.nan])


def test_large_scores_keep_their_shares_across_devices():
    case = large_equal_scores()
    assert_shares_are_equal(trainer(case, ring_of(3), "zigzag")(case), case)


def test_unseen_shards_cost_no_arithmetic(monkeypatch):
    execution, visits = framework_of(jnp.ones(1)).execution, []

    def counting(call, *args, attend=execution.attend):
        jax.debug.callback(lambda rank: visits.append(int(rank)), jax.lax.axis_index("tokens"))
        return attend(call, *args)

    monkeypatch.setattr(execution, "attend", counting)
    # No other test has this depth, so none shares the compiled program.
    jax.jit(on_ring(partial(attend, causal=True), ring_of(4)))(jnp.ones((8, 7))).block_until_ready()
    jax.effects_barrier()
    assert np.bincount(visits).tolist() == [1, 2, 3, 4]


def training_program(size, shard, **options):
    mesh = jax.sharding.AbstractMesh((size,), ("tokens",), (jax.sharding.AxisType.Auto,))
    ring = on_ring(partial(attend, **options), mesh)
    x = jax.ShapeDtypeStruct((size * shard, 4), jnp.float32)
    return str(jax.make_jaxpr(jax.grad(lambda x: ring(x).sum()))(x))


def test_the_program_does_not_grow_with_the_ring_and_gathers_nothing():
    small, large = (training_program(size, 16, causal=True) for size in (4, 64))
    assert 0 < small.count("ppermute") == large.count("ppermute")
    assert "all_gather" not in large and "callback" not in large


def test_a_window_ends_the_ring_early():
    def scans(left):
        return set(re.findall(r"length=(\d+)", training_program(64, 16, window=(left, 0))))

    assert scans(5 * 16) == {"5", "4"}  # five hops; going backward, the first step stands apart


def test_without_jit_and_under_checkpoint_and_vmap():
    (x,) = normal((2, 8, 4))
    ring = jax.vmap(on_ring(jax.checkpoint(partial(attend, causal=True)), ring_of(2)))
    out, pullback = xattn.attention_vjp(x, x, x, causal=True)
    x = jnp.asarray(x, jnp.float32)
    assert_close(on_ring(partial(attend, causal=True), ring_of(2))(x[0]), out[0], "float32")
    found = jax.jit(jax.grad(lambda x: jnp.square(ring(x)).sum()))(x)
    assert_close(found, sum(pullback(2 * out)), "float32")


def test_other_derivatives_raise():
    x, ring = jnp.ones((8, 4)), on_ring(attend, ring_of(2))
    gradient = jax.grad(lambda x: ring(x).sum())
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(lambda x: jax.jvp(ring, (x,), (x,)))(x)
    for second in (jax.jacfwd(gradient), jax.grad(lambda x: gradient(x).sum())):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            jax.jit(second)(x)


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_that_disagree_on_a_value_are_an_error(check_vma):
    def with_own_seed(x):
        return attend(x, dropout=0.1, seed=x[0, 0].astype(int))

    ring = jax.jit(on_ring(with_own_seed, ring_of(3), check_vma=check_vma))
    x = jnp.ones((6, 4))
    assert np.isfinite(ring(x)).all()
    with pytest.raises(Exception, match=r"disagree on seed \(ranks 0, 2: .*; rank 1: "):
        ring(x.at[2].set(2)).block_until_ready()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"axis_name": None}, TypeError, "inside jax.shard_map"),
        ({"axis_name": "heads"}, ValueError, "'heads', which is not bound"),
        ({"axis_name": ("tokens",)}, TypeError, "the one axis"),
        ({"group": 0}, TypeError, "group is for PyTorch"),
        ({"mask": np.ones((4, 4), bool)}, ValueError, "does not take mask"),
        ({"dropout": 0.1}, ValueError, "needs a seed"),
        ({"implementation": "cudnn"}, ValueError, "cannot take"),
    ],
)
def test_bad_arguments(options, kind, words):
    def call(x):
        return xattn.ring_attention(x, x, x, **{"axis_name": "tokens"} | options)

    with pytest.raises(kind, match=words):
        jax.eval_shape(on_ring(call, ring_of(2)), jnp.ones((8, 4)))


def in_two_processes(work, flags=""):
    """What each printed."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    environment = {name: x for name, x in environment.items() if "proxy" not in name.lower()}
    command = [sys.executable, "-m", "ring.jax_devices", work, str(free_port())]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([*command, n], cwd=ROOT / "tests", env=environment, **pipes) for n in "01"
    ]
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
    return [printed for printed, _ in outputs]


def test_two_processes():
    outputs = in_two_processes("one_program")
    for printed in outputs:
        assert "matches" in printed and "disagree on seed (rank 0: " in printed
    assert "noticed the death" in outputs[0]


def test_two_processes_that_trace_different_programs():
    flags = "--xla_cpu_collective_timeout_seconds=10"
    for printed in in_two_processes("different_programs", flags):
        if jax.__version_info__ >= (0, 12, 1):  # no collective passes between different programs
            assert printed.count("Gloo AllGather failed") == 2
        else:
            assert "disagree on causal (rank 0: False; rank 1: True)" in printed
            assert "disagree on q (rank 0: float32 of shape (4, 4); rank 1: " in printed


def test_a_long_ring_that_jumps_over_its_far_side():
    # Twelve ranks, as a mapped axis: the window reaches three of them back and four ahead.
    x, d_out = normal((24, 4), (24, 4))
    out, pullback = xattn.attention_vjp(x, x, x, window=(5, 8))

    def on_each_rank(x, d_out):
        out, pullback = jax.vjp(partial(attend, window=(5, 8)), x)
        return out, *pullback(d_out)

    shards = (jnp.asarray(y.reshape(12, 2, 4), jnp.float32) for y in (x, d_out))
    found, dx = jax.jit(jax.vmap(on_each_rank, axis_name="tokens"))(*shards)
    assert_close(found.reshape(24, 4), out, "float32")
    assert_close(dx.reshape(24, 4), sum(pullback(d_out)), "float32")
