"""The kernel inside JAX programs."""

import gc
import math
import re
import shutil
import subprocess
import tomllib
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from backends import assert_close, need, normal
from compile.jobs import assert_same_bits
from scripts import ROOT

import xattn
from xattn._compile.llvm import jit, launch, xla

jax = need("jax")
P = jax.sharding.PartitionSpec


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_code_that_xla_may_call_is_never_freed(monkeypatch):
    x, mask_mod = np.ones((9, 4), np.float32), lambda b, h, i, j: i - j != 7919  # a new kernel
    monkeypatch.setattr(jit, "_compiled", {})
    xattn.attention(*[jax.numpy.asarray(x)] * 3, mask_mod=mask_mod).block_until_ready()
    kernel = weakref.ref(jit._compiled.popitem()[1])
    launch.jobs.clear()
    gc.collect()
    assert kernel() is not None


HEADER = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def test_the_handler_claims_the_newest_version_that_the_lowest_jax_has():
    """XLA drops old versions, so this fails when the bound on JAX rises and the claim does not."""
    numbers = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", HEADER.read_text("utf-8"))
    installed, claimed = tuple(map(int, numbers)), (xla.API_MAJOR, xla.API_MINOR)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lowest = project["optional-dependencies"]["jax"][0].removeprefix("jax>=")
    assert claimed <= installed
    assert claimed == installed or not jax.__version__.startswith(lowest)


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler to read XLA's header")
def test_the_offsets_are_those_of_xlas_header():
    lines = [f'#include "{HEADER}"']
    for name, offset in xla.OFFSETS.items():
        structure, _, field = name.partition(".")
        lines.append(f'static_assert(offsetof(XLA_FFI_{structure}, {field}) == {offset}, "");')
    command = ["c++", "-fsyntax-only", "-x", "c++", "-std=c++17", "-"]
    compiler = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


def attend(q, k, v, d_out, **options):
    return [xattn.attention(q, k, v, causal=True, **options)]


def train(q, k, v, d_out, **options):
    out, pullback = jax.vjp(partial(xattn.attention, causal=True, **options), q, k, v)
    return [out, *pullback(d_out)]


def inputs(layout="bhsd"):
    q, k = (4, 6, 40, 16), (4, 2, 40, 16)
    arrays = [x.astype(np.float32) for x in normal(q, k, k, q)]
    return [jax.numpy.array(x if layout == "bhsd" else x.swapaxes(1, 2)) for x in arrays]


def assert_like_dense(found, step, arrays, **options):
    expected = jax.jit(partial(step, implementation="dense", **options))(*arrays)
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y, "float32")


each_step = pytest.mark.parametrize("step", [attend, train])


@each_step
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_nothing_is_copied_round_the_call(step, layout):
    arrays = inputs(layout)
    program = jax.jit(partial(step, layout=layout)).lower(*arrays).compile()
    text = program.as_text()
    assert text.count('custom_call_target="xattn_') == (1 if step is attend else 2)
    # A fusion with no operand only writes the zeros that the gradients start from.
    entry = text[text.index("ENTRY") :]
    moves = re.findall(r"\[([\d,]+)\]\S* (copy|transpose|fusion)\(%(?!constant)", entry)
    assert [x for x in moves if math.prod(map(int, x[0].split(","))) >= arrays[1].size] == []
    assert program.memory_analysis().temp_size_in_bytes < arrays[1].nbytes
    assert_like_dense(program(*arrays), step, arrays, layout=layout)


@each_step
@pytest.mark.slow
def test_an_exported_program_holds_no_native_code(step):
    arrays = inputs()
    function = jax.jit(partial(step))
    function(*arrays)  # what this traces and lowers must not be taken for the export
    exported = jax.export.export(function, platforms=["cpu"])(*arrays)
    assert "custom_call" not in exported.mlir_module()
    assert_like_dense(exported.call(*arrays), step, arrays)
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(jax.jit(partial(step, implementation="llvm")), platforms=["cpu"])(*arrays)


@each_step
@pytest.mark.slow
def test_under_shard_map(step):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("batch", "heads"))
    spec, local = P("batch", "heads"), partial(step, implementation="llvm")
    sharded = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))
    found = sharded(*inputs())
    assert "all-gather" not in sharded.lower(*inputs()).compile().as_text()
    assert_like_dense(found, step, inputs())
    assert_same_bits(found[0], local(*inputs())[0])


@pytest.mark.parametrize("queries", [1, 700])
@pytest.mark.slow
def test_more_tasks_than_xla_has_threads(monkeypatch, queries):
    monkeypatch.setattr("xattn._frameworks.jax.native.usable_cores", lambda: 16)
    q, k = (queries, 64), (9001 if queries == 1 else queries, 64)
    arrays = [x.astype(np.float32) for x in normal(q, k, k, q)]
    function, held = jax.jit(train), list(map(jax.numpy.array, arrays))
    first, *others = (function(*held) for _ in range(20))
    assert_same_bits(first[0], attend(*arrays)[0])
    assert_like_dense(first, train, held)
    for other in others:
        assert_same_bits(np.concatenate(other), np.concatenate(first))
