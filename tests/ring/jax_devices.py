"""The ring under `shard_map`. Run as a module, this is one of two `jax.distributed` processes."""

import functools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xattn

from .cases import EVERYTHING, LEARNT, assert_matches, make_case


def ring_of(size):
    return Mesh(np.array(jax.devices("cpu")[:size]), ("tokens",))


def trainer(case, mesh, order, check_vma=True, **more):
    """A function from cases like this one to their results and gradients by name."""
    size, batch = mesh.shape["tokens"], "batch" if "batch" in mesh.shape else None
    outputs = ("out", "lse") if "d_lse" in case.arrays else ("out",)

    def spec(name):
        if name in LEARNT:
            return P()
        rank = {"q_ids": 2, "k_ids": 2, "lse": 3, "d_lse": 3}.get(name, 4)
        return P(batch, *[None] * (rank + case.axis(name) - 1), "tokens")

    def on_each_device(arrays):
        options = case.with_ids(arrays) | {n: arrays[n] for n in LEARNT if n in arrays} | more
        qkv = map(arrays.get, "qkv")
        result = xattn.ring_attention(*qkv, axis_name="tokens", order=order, **options)
        return dict(zip(outputs, result if "lse" in outputs else [result], strict=True))

    @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, P()))
    def step(arrays):
        specs = {
            "in_specs": ({n: spec(n) for n in arrays},),
            "out_specs": {n: spec(n) for n in outputs},
        }
        ring = jax.shard_map(on_each_device, mesh=mesh, check_vma=check_vma, **specs)
        inputs = {name: arrays[name] for name in (*"qkv", *LEARNT) if name in arrays}
        results, pullback = jax.vjp(lambda inputs: ring(arrays | inputs), inputs)
        assert results["out"].dtype == arrays["q"].dtype
        return (
            results | pullback({n: arrays[f"d_{n}"].astype(x.dtype) for n, x in results.items()})[0]
        )

    def place(name, x):
        if name not in LEARNT:
            x = xattn.ring_shard(x, size, axis=case.axis(name), order=order)
        x = x.astype(jnp.dtype(case.dtype) if x.dtype.kind == "f" else np.int32)
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec(name)), x.__getitem__)

    def whole(name, x):
        x = np.asarray(x, np.float64)
        return (
            x if name in LEARNT else xattn.ring_unshard(x, size, axis=case.axis(name), order=order)
        )

    def train(case):
        arrays = case.arrays | {name: x for name, x in case.options.items() if name in LEARNT}
        found = step({name: place(name, x) for name, x in arrays.items()})
        return {name: whole(name, x) for name, x in found.items()}

    return train


def on_ring(function, mesh, **options):
    """`function` on each device's rows of one matrix."""
    rows = P("tokens")
    return jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, **options)


def attend(x, **options):
    return xattn.ring_attention(x, x, x, axis_name="tokens", **options)


def wait_for_the_other(name):
    jax._src.distributed.global_state.client.wait_at_barrier(name, 300_000)


def print_error(name, ring, rows):
    """Both compile first, so that neither waits long for the other in a collective."""
    program = jax.jit(lambda: ring(jnp.ones((rows, 4)))).lower().compile()
    wait_for_the_other(name)
    try:
        program().block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        print(error, flush=True)


def one_program(mesh, process):
    case = make_case(EVERYTHING, "float32")
    train = trainer(case, mesh, "zigzag")
    assert_matches(train(case), case)
    print("matches")

    def with_own_seed(x):
        return attend(x, dropout=0.1, seed=jax.lax.axis_index("tokens"))

    print_error("seed", on_ring(with_own_seed, mesh), 8)
    wait_for_the_other("last words")
    if process == 0:
        try:
            train(case)
        except (jax.errors.JaxRuntimeError, ValueError):
            print("noticed the death", flush=True)


def different_programs(mesh, process):
    print_error("causal", on_ring(functools.partial(attend, causal=process == 1), mesh), 8)
    print_error("rows", on_ring(functools.partial(attend, causal=True), mesh), 8 + 4 * process)
    wait_for_the_other("last words")


def main(work, port, process):
    # JAX would have Gloo listen on the machine's own address.
    module = jax._src.xla_bridge._jax
    module.make_gloo_tcp_collectives = functools.partial(
        module.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    mesh = ring_of(2)
    assert [device.process_index for device in mesh.devices] == [0, 1]
    work(mesh, process)
    os._exit(0)


if __name__ == "__main__":
    main(globals()[sys.argv[1]], *map(int, sys.argv[2:]))
