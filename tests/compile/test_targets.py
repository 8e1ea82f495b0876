"""Each vector width gives the right result, and keeps a product's sums in registers."""

import re
from random import Random

import numpy as np
import pytest
from backends import assert_close, normal, numpy_dtype
from compile.cpu_units import on_unit
from compile.jobs import assert_same_bits, both_passes, watch_jobs

import xattn
from xattn._compile.llvm import jit, target
from xattn._compile.llvm.kernel import generate

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# By the lanes of float32: a CPU's name, and the features that decide the width.
X86_CPUS = {
    4: ("x86-64", "+sse2"),
    8: ("x86-64-v3", "+avx2,+fma,+f16c"),
    16: ("x86-64-v4", "+avx512f,+avx512vl,+avx512bw,+avx512dq,+avx2,+fma,+f16c"),
}
OPTIONS = {
    "float32": {"causal": True, "softcap": 3.0, "dropout": 0.2, "seed": 1},
    "float64": {"window": (90, 4), "mask": np.arange(200) % 7 > 0},
}


@pytest.fixture(params=X86_CPUS)
def lanes(request, monkeypatch):
    host, (cpu, features) = target.host(), X86_CPUS[request.param]
    if host.lanes("float32") != request.param:
        if not (host.is_x86 and all(host.has(name[1:]) for name in features.split(","))):
            pytest.skip(f"this CPU cannot run {cpu}")
        monkeypatch.setattr(target, "host", lambda: target.target_for(host.triple, cpu, features))
    assert target.host().lanes("float32") == request.param


@pytest.mark.slow
@pytest.mark.parametrize("precision", OPTIONS)
def test_each_width_matches_dense(lanes, precision):
    random, options = Random(0), OPTIONS[precision]
    for queries in 1, 2, 3, 5, 9, 17, 41, 77:
        groups, (depth, width) = random.choice([1, 1, 3]), random.choices([4, 7, 16, 24, 64], k=2)
        rows = 2, 2 * groups, queries
        wide = normal((*rows, depth), (2, 2, 200, depth), (2, 2, 200, width), (*rows, width))
        found = both_passes(*(x.astype(precision) for x in wide), **options)
        for name, x in both_passes(*wide, "dense", **options).items():
            assert_close(found[name], x, precision)


def test_each_width_decodes_the_bits_of_prefill(lanes):
    q, k, v = (x.astype(np.float32) for x in normal(*[(2, 300, 32)] * 3))
    options = OPTIONS["float32"] | {"implementation": "llvm"}
    prefill = xattn.attention(q, k, v, **options)
    for rows in 1, 3, 8:
        assert_same_bits(xattn.attention(q[:, -rows:], k, v, **options), prefill[:, -rows:])


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [4], indirect=True)
@pytest.mark.parametrize("unit", ["software-amx", "software-avx512-bf16"])
def test_decoding_keeps_a_units_tiny_products_on_a_cpu_without_fma(lanes, unit):
    """Two weights times v are denormal numbers, which count only within a fused sum."""
    q, k, v = np.zeros((3, 16, 16), numpy_dtype("bfloat16"))
    q[:, 0], k[4:6, 0], k[6:, 0], v[:6] = 4, -1, -50, 2e-38
    with on_unit(unit):
        assert_same_bits(xattn.attention(q[-1:], k, v), xattn.attention(q, k, v)[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8], indirect=True)
def test_a_block_adds_only_to_its_own_keys_of_a_shared_tile(lanes):
    """AVX2's register block has six lines. The first 64 rows end at key 96, within a tile."""
    inputs = [x.astype(numpy_dtype("bfloat16")) for x in normal(*[(1, 200, 16)] * 4)]
    seen = (np.arange(200) < 96) | (np.arange(200) >= 100)
    with on_unit("software-avx512-bf16"), watch_jobs(1):
        found = both_passes(*inputs, window=(None, 32), mask=seen)
    for name in "k", "v":
        assert np.array_equal(found[name].any(axis=-1).ravel(), seen)


def product_loops(program, cpu):
    """The routine's name and the instructions of each innermost loop that multiplies vectors."""
    machine = jit.target_machine(cpu)
    assembly = machine.emit_assembly(jit.optimise(generate(program, cpu), machine))
    routines = re.findall(
        r"^((?:by_broadcasts|few_rows)\w*):(.*?)^\.Lfunc_end", assembly, re.M | re.S
    )
    for name, code in routines:
        for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", code, re.M | re.S):
            loop, jumps_back, _ = block.partition(f"{label}\n")
            if jumps_back and re.search("vfmadd|fmla", loop):
                yield name, loop


def spills(loop):
    return re.findall(r"^.*(?:mm\d.*\(%rsp\)|\(%rsp\).*mm\d|\b[qds]\d+, \[sp).*", loop, re.M)


@pytest.fixture
def program(monkeypatch):
    monkeypatch.setattr(jit, "_compiled", {})
    x = np.ones((2, 2), np.float32)
    xattn.attention(x, x, x, implementation="llvm")
    (kernel,) = jit._compiled.values()
    return kernel.program


CROSS = {
    "avx2": target.target_for(X86, *X86_CPUS[8]),
    "avx512": target.target_for(X86, *X86_CPUS[16]),
    "neon": target.target_for(ARM, "neoverse-n1", "+neon"),
}


@pytest.mark.parametrize("cpu", CROSS.values(), ids=CROSS)
def test_the_products_do_not_spill(program, cpu):
    loops = list(product_loops(program, cpu))
    sums = [len(re.findall("vfmadd|fmla", loop)) for name, loop in loops if "few" not in name]
    assert cpu.vectors * cpu.columns in sums
    assert [(name, spills(loop)) for name, loop in loops if spills(loop)] == []


@pytest.mark.parametrize("cpu", CROSS.values(), ids=CROSS)
def test_a_block_that_is_too_large_is_seen_to_spill(program, cpu):
    assert any(spills(loop) for _, loop in product_loops(program, cpu._replace(columns=10)))
