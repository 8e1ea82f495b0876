"""Which unit a call gets, that software gives AMX's bits, and the code for CPUs not at hand."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from backends import forget_answers, numpy_dtype
from compile import cpu_units
from compile.cpu_units import on_unit
from compile.jobs import both_passes
from compile.test_targets import X86, X86_CPUS, spills

import xattn
from xattn._compile.llvm import amx, jit, known_product, packing, target, units
from xattn._compile.llvm.kernel import generate

AVX512 = X86_CPUS[16][1]
CPUS = {
    name: target.target_for(X86, name, AVX512 + features)
    for name, features in {
        "sapphirerapids": ",+avx512bf16,+amx-tile,+amx-bf16",
        "znver4": ",+avx512bf16,+sse4a",
        "cooperlake": ",+avx512bf16",
        "icelake-server": "",
    }.items()
}


def unit_of(dtype, **options):
    x = np.ones((3, 4), numpy_dtype(dtype))
    return xattn.explain(x, x, x, **options).unit


def host_with(name):
    return target.host()._replace(unit=units.BY_NAME[name])


@pytest.mark.parametrize("name", cpu_units.AMX)
def test_the_products_that_real_amx_gave(name):
    """Twelve of `c + a @ b`, from a Xeon, with denormal numbers, NaN, inf and signed zeros."""
    multiply = known_product.compile_product(host_with(name))
    with np.load(Path(__file__).with_name("tdpbf16ps.npz")) as file:
        products = list(zip(*(file[key] for key in ("a", "b", "c", "result")), strict=True))
    assert len(products) == 12
    for a, b, c, expected in products:
        a, b = ((x.astype(np.uint32) << 16).view(np.float32) for x in (a, b))
        found = multiply(np.tile(a, (2, 1)), np.tile(b, (1, 3)), np.tile(c, (2, 3)))
        found, expected = (
            np.where(np.isnan(x), np.float32("nan"), x) for x in (found, np.tile(expected, (2, 3)))
        )
        np.testing.assert_array_equal(found.view("u4"), expected.view("u4"))


@pytest.mark.parametrize("name", cpu_units.EVERY)
def test_the_known_product_passes_a_right_unit(name):
    assert known_product.is_right(host_with(name))


def test_the_known_product_fails_a_wrong_unit(monkeypatch):
    tiles, rounded = amx.SoftwareTiles, packing._rounded
    for owner, name, fault in [
        (tiles, "multiply", lambda self, c, a, b: amx.Tiles.multiply(self, c, b, a)),
        (tiles, "zero", lambda self, tile: None),
        (packing, "_rounded", lambda x, y, unit: rounded(y, x, unit)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            assert not known_product.is_right(host_with("software-amx")), name


@pytest.fixture
def pretend(monkeypatch):
    """Start afresh on another machine. It gives the list of what is asked of that machine."""

    def start(cpu, variable="", granted=True, right=True):
        asked = []
        monkeypatch.setenv("XATTN_CPU_UNIT", variable)
        monkeypatch.setattr(target, "host", lambda: CPUS[cpu])
        monkeypatch.setattr(units, "_request_tiles", lambda: asked.append("tiles") or granted)
        monkeypatch.setattr(known_product, "is_right", lambda _: asked.append("product") or right)
        monkeypatch.setattr(units, "matrix_unit", functools.cache(units.matrix_unit.__wrapped__))
        return asked

    yield start
    forget_answers()


@pytest.mark.parametrize(
    ("cpu", "machine", "bfloat16", "high"),
    [
        ("sapphirerapids", {}, "amx", "amx"),
        ("sapphirerapids", {"granted": False}, "vector", "vector"),
        ("sapphirerapids", {"right": False}, "vector", "vector"),
        ("sapphirerapids", {"variable": "vector"}, "vector", "vector"),
        ("sapphirerapids", {"variable": "avx512-bf16"}, "avx512-bf16", "vector"),
        ("znver4", {}, "avx512-bf16", "vector"),
        ("znver4", {"right": False}, "vector", "vector"),
        ("cooperlake", {}, "vector", "vector"),
        ("icelake-server", {}, "vector", "vector"),
    ],
)
def test_the_unit_of_each_machine(pretend, cpu, machine, bfloat16, high):
    pretend(cpu, **machine)
    assert unit_of("bfloat16") == unit_of("bfloat16", precision="high") == bfloat16
    assert unit_of("float32", precision="high") == high
    assert unit_of("float32") == unit_of("float16", precision="high") == "vector"
    assert unit_of("float64", precision="high") == "vector"
    assert unit_of("bfloat16", implementation="tiled") is None


def test_amx_is_asked_for_once_and_only_when_it_is_needed(pretend):
    asked = pretend("sapphirerapids")
    assert (unit_of("float32"), asked) == ("vector", [])
    assert unit_of("bfloat16") == unit_of("float32", precision="high") == "amx"
    assert asked == ["tiles", "product"]


def test_no_tile_is_touched_after_a_refusal(pretend):
    asked = pretend("sapphirerapids", granted=False)
    assert (unit_of("bfloat16"), asked) == ("vector", ["tiles"])


@pytest.mark.parametrize(
    ("variable", "message"),
    [("tensor", "must be one of vector, amx.*got 'tensor'"), ("amx", "lacks amx-tile, amx-bf16")],
)
def test_a_unit_that_cannot_be_had_is_an_error(pretend, variable, message):
    pretend("znver4", variable)
    with pytest.raises(ValueError, match=f"XATTN_CPU_UNIT.*{message}"):
        unit_of("bfloat16")


def routines(cpu, unit, dtype, monkeypatch):
    """For the forward and the backward pass on a real unit, the assembly of each function."""
    monkeypatch.setattr(jit, "_compiled", {})
    x, machine = np.ones((2, 2), numpy_dtype(dtype)), jit.target_machine(CPUS[cpu])
    with on_unit(f"software-{unit}"):
        both_passes(x, x, x, x, precision="high")
    assert len(jit._compiled) == 2
    for kernel in jit._compiled.values():
        real = CPUS[cpu]._replace(unit=kernel.target.unit._replace(in_software=False))
        text = machine.emit_assembly(jit.optimise(generate(kernel.program, real), machine))
        yield dict(re.findall(r"^(\w+):(.*?)^\.Lfunc_end", text, re.M | re.S))


def loops_with(instruction, code):
    for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", code, re.M | re.S):
        loop, jumps_back, _ = block.partition(f"{label}\n")
        if jumps_back and instruction in loop:
            yield loop


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "products", "loads"), [("bfloat16", 4, 4), ("float32", 12, 8)])
def test_the_code_for_sapphire_rapids(monkeypatch, dtype, products, loads):
    for code in routines("sapphirerapids", "amx", dtype, monkeypatch):
        work, product = code.pop("work"), code.pop("by_tiles_float32")
        assert work.count("ldtilecfg") == work.count("tilerelease") == 1
        assert not re.search("tmm|tile", "".join(code.values()))
        assert not re.search("software|call|vfmadd|ldtilecfg", product)
        counts = {(x.count("tdpbf16ps"), x.count("tileloadd")) for x in loops_with("tdp", product)}
        assert counts == {(products, loads), (products // 2, loads * 3 // 4)}
        # One loop makes the weights and packs them.
        weights = list(loops_with("vscalefps", work))
        assert weights and all("vcvtne2ps2bf16" in loop for loop in weights)


@pytest.mark.slow
def test_the_code_for_zen_4(monkeypatch):
    for code in routines("znver4", "avx512-bf16", "bfloat16", monkeypatch):
        assert not re.search("tmm|tile", "".join(code.values()))
        products = code["by_broadcasts_float32"]
        loops = list(loops_with("vdpbf16ps", products))
        assert 16 in [loop.count("vdpbf16ps") for loop in loops]
        assert "vfmadd" not in products and not any(map(spills, loops))


@pytest.mark.slow
def test_the_code_that_decodes_on_zen_4(monkeypatch):
    """Four rows against k, with 32 or 64 FMAs in a loop, spill a few vectors. Nothing else may."""
    code = next(routines("znver4", "avx512-bf16", "bfloat16", monkeypatch))
    decoding = code["few_rows_by_squares_bfloat16"] + code["few_rows_by_lines_bfloat16"]
    blocks = [x for x in re.split(r"^\.LBB|^# %bb", decoding, flags=re.M) if "vfmadd" in x]
    assert {x.count("vfmadd") for x in blocks if not spills(x)} >= {4, 8, 16}
    assert {x.count("vfmadd") for x in blocks if spills(x)} <= {32, 64}
