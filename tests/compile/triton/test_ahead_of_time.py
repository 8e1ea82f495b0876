"""The kernels compile for cards that are not here, to code that should run well on them.

A spill passes every test of results, so this is the only place where one shows.
"""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from backends import need
from mixes import EFFORT

pytestmark = pytest.mark.slow

SHARED_KIB = {80: 163, 89: 99, 90: 227}  # for one block
TRAINING = ["by_rows", "by_rows", "prepare_rows", "by_keys"]


@pytest.fixture
def compile_for(tmp_path):
    need("torch"), need("triton")

    def run(capability, dtype, depth, *cases):
        """For each case, a description of each of its kernels."""
        words = [str(x) for case in cases for x in (capability, dtype, depth, case)]
        command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), *words]
        variables = {"TRITON_CACHE_DIR": str(tmp_path), **os.environ}
        result = subprocess.run(command, capture_output=True, text=True, env=variables, check=False)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


def assert_sound(kernels, capability, dtype):
    for kernel in kernels:
        assert not kernel["recompiled"], "another length compiled anew"
        assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024
        assert kernel["spilled_bytes"] < 1024
        if kernel["name"] in ("prepare_rows", "merge_splits"):
            continue
        assert kernel["loops"] and not kernel["serialized"]
        assert bool(kernel["tensor_core"]) == (dtype != "float32")  # which would be TF32
        if capability == 90:
            assert not any(loop["spills"] for loop in kernel["loops"]), kernel


@pytest.mark.parametrize(("capability", "instruction"), [(80, "HMMA"), (90, "HGMMA")])
def test_plain_causal_attention_is_as_lean_as_a_kernel_by_hand(
    compile_for, capability, instruction
):
    kernels, (by_hand,) = compile_for(capability, "bfloat16", 128, "causal", "by-hand")
    assert [kernel["name"] for kernel in kernels] == TRAINING
    assert_sound(kernels, capability, "bfloat16")
    assert all(x["tensor_core"] in ([instruction], []) and not x["atomics"] for x in kernels)
    ours, theirs = (kernel["loops"][0]["instructions"] for kernel in (kernels[0], by_hand))
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize(("capability", "dtype"), [(90, "bfloat16"), (89, "float32")])
def test_statistics_and_weights_need_no_atomics(compile_for, capability, dtype):
    (kernels,) = compile_for(capability, dtype, 128, "statistics")
    names = ["by_rows", "prepare_rows", "by_keys", "by_rows", "by_rows"]
    assert [kernel["name"] for kernel in kernels] == names
    assert_sound(kernels, capability, dtype)
    assert not any(kernel["atomics"] for kernel in kernels)


@pytest.mark.parametrize(
    ("capability", "dtype", "case", "names"),
    [
        (90, "bfloat16", "paged-decode-int8", ["split_keys", "merge_splits"]),
        (80, "float16", "paged-prefill-float8_e4m3fn", ["by_rows"]),
    ],
)
def test_paged_steps_fit_the_cards(compile_for, capability, dtype, case, names):
    (kernels,) = compile_for(capability, dtype, 128, case)
    assert [kernel["name"] for kernel in kernels] == names
    assert_sound(kernels, capability, dtype)


SAMPLE = [
    (90, "bfloat16", 128, "scored"),
    (90, "float16", 80, "lookup"),
    (89, "bfloat16", 128, "everything"),
    (89, "float16", 256, "causal"),
    (90, "bfloat16", 256, "documents"),
    (80, "bfloat16", 40, "functions"),
    (90, "float32", 256, "softcap"),
    (89, "bfloat16", 128, "decode"),
    (90, "float32-high", 128, "causal"),
    (89, "float32-high", 128, "everything"),
]
CASES = ["causal", "decode", "softcap", "scored", "functions", "padded", "bias", "documents"]
CASES += ["lookup", "everything"]
GRID = list(product(SHARED_KIB, ("bfloat16", "float32", "float32-high"), (64, 128, 256), CASES))


@pytest.mark.parametrize(("capability", "dtype", "depth", "case"), GRID if EFFORT > 1 else SAMPLE)
def test_options_dtypes_and_head_sizes_fit_the_cards(compile_for, capability, dtype, depth, case):
    (kernels,) = compile_for(capability, dtype, depth, case)
    names = ["split_keys", "merge_splits"] if case == "decode" else TRAINING
    assert [kernel["name"] for kernel in kernels] == names
    assert_sound(kernels, capability, dtype)
    # Only the gradients of a bias and of a function's array are summed by atomics.
    atomic = [n for n, kernel in enumerate(kernels) if kernel["atomics"]]
    assert atomic == ([1] if case in ("everything", "functions", "bias", "lookup") else [])
