"""xattn takes the calls that `kernel_table.py` gives a kernel, and refuses the others by name."""

import itertools

import numpy as np
import pytest
from backends import BACKENDS, DTYPES, Cell, normal
from kernel_table import FEATURES, IMPLEMENTATIONS, PORTABLE, call_features, kernel_for
from mixes import keep_pattern

import xattn
from xattn.conformance._reference import reference_attention

SPECIALISED = [name for name in IMPLEMENTATIONS if name not in (*PORTABLE, "auto")]


def call(batch=1, queries=6, depth=8, v_depth=None, **options):
    return normal(
        (batch, 4, queries, depth), (1, 2, 6, depth), (1, 2, 6, v_depth or depth)
    ), options


# A call with each feature, and a pattern that a refusal of it must hold.
CALLS = {
    "plain": (call(), None),
    "causal": (call(causal=True), None),
    "window": (call(window=(2, 0)), "window|mask array"),
    "lookahead": (call(window=(2, 1)), "window|mask array"),
    "q_offset": (call(causal=True, q_offset=np.array([-2])), "q_offset|mask array"),
    "kv_lengths": (call(batch=2, kv_lengths=np.array([4, 5])), "kv_lengths|mask array"),
    "segment_ids": (call(segment_ids=np.arange(6) // 4), "segment_ids|mask array"),
    "mask": (call(mask=np.arange(6) != 2), "mask"),
    "softcap": (call(softcap=2.0), "softcap"),
    "bias": (call(bias=np.arange(6) / 4), "bias|mask array"),
    "alibi": (call(alibi=np.arange(4) / 4), "alibi"),
    "sinks": (call(sinks=np.arange(4) / 4), "sinks"),
    "score_mod": (call(score_mod=lambda score, b, h, i, j: score + j / 4), "score_mod"),
    "mask_mod": (call(mask_mod=lambda b, h, i, j: j != 2), "mask_mod"),
    "dropout": (call(dropout=0.5, seed=0), "dropout"),
    "return_lse": (call(return_lse=True), "lse"),
    "scale<=0": (call(scale=-0.25), "scale"),
    "Dv!=D": (call(v_depth=16), "Dv"),
    "D%8": (call(depth=12), "multiple of 8"),
    "D>128": (call(depth=136), "128"),
    "D>256": (call(depth=264), "head size"),
    "empty": (call(queries=0), "length"),
}
# The reference takes no functions, so it gets the options that mean the same.
SAME_AS = {"score_mod": "bias", "mask_mod": "mask"}
USED = {case: call_features(*qkv, **options) for case, ((qkv, options), _) in CALLS.items()}


def refusals():
    """Yield each refused call; just the plain one, where a kernel takes none in that dtype."""
    for cell in itertools.product(BACKENDS, DTYPES, SPECIALISED):
        cases = [case for case in CALLS if not kernel_for(*cell, USED[case])]
        yield from ((*cell, case) for case in (["plain"] if "plain" in cases else cases))


def test_every_feature_has_a_call():
    assert {case for case in CALLS if case in USED[case]} == FEATURES


@pytest.mark.only(implementation=SPECIALISED)
@pytest.mark.on_jax(backend="jax-jit", dtype="float32")
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.uses(*USED[case])) for case in CALLS]
)
@pytest.mark.slow
def test_a_kernel_takes_its_calls(cell, case):
    (qkv, options), _ = CALLS[case]
    if case in SAME_AS:
        (_, same), _ = CALLS[SAME_AS[case]]
        cell.assert_close(cell.attention(*qkv, **options), reference_attention(*qkv, **same)[0])
    else:
        cell.check(*qkv, keep=keep_pattern((1, 4, 6, 6), **options), **options)


@pytest.mark.only(implementation=IMPLEMENTATIONS)
@pytest.mark.on_jax(backend="jax")
def test_explain_names_the_kernel_of_the_table(cell):
    for (qkv, options), _ in CALLS.values():
        expected = cell.kernel(*qkv, **options)
        arrays, options = cell.backend.arrays((qkv, options), cell.dtype)
        options["implementation"] = cell.implementation
        if expected is None:
            with pytest.raises(ValueError, match=cell.implementation):
                xattn.explain(*arrays, **options)
        else:
            assert xattn.explain(*arrays, **options).kernel == expected


# The name `implementation` would make these cells of the matrix, which leaves refusals out.
@pytest.mark.parametrize(
    ("backend", "dtype", "asked", "case"), list(refusals()), indirect=["backend"]
)
def test_any_other_call_is_refused_with_its_cause(backend, dtype, asked, case):
    (qkv, options), cause = CALLS[case]
    with pytest.raises(ValueError, match=f'implementation="{asked}".*({cause or ""})'):
        Cell(backend, dtype, asked).attention(*qkv, **options)
