"""Each planted bug changes a result, and is caught and named, with an input that shows it again."""

import numpy as np
import pytest
from backends import need
from conformance import functions
from conformance.functions import ALL, LISTED, UNLISTED, correct, formula, times, widened
from conformance.planted import BUGS
from conformance.with_features import featured
from conformance.witness import differs

from xattn.conformance import check


def first_failure(fn, backend="numpy", dtypes="float32", **declared):
    report = check(fn, backend=backend, dtypes=dtypes, **declared)
    assert not report.passed
    return report.failures[0]


def sizes_for(name):
    """Sizes just past the bug's witness, which save time. The benchmark declares none."""
    witness = BUGS[name].witness
    keys, heads = witness.get("keys", 12), {"heads", "kv_heads", "batch"} & witness.keys()
    if name in LISTED | UNLISTED and keys <= 64:
        return {}
    sizes = {"max_length": 20 if keys == 12 else keys if keys % 64 == 0 else keys + 40}
    sizes |= (
        {} if {"head_dim", "value_dim"} & witness.keys() else {"head_dim": 64 if keys < 256 else 16}
    )
    return sizes | ({"heads": 2, "kv_heads": 2} if keys > 64 and not heads else {})


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.slow
def test_a_bug_changes_a_result_and_is_caught_and_named(name):
    bug = BUGS[name]
    need(bug.backend)
    right = featured() if bug.features else correct
    # The checker goes first, as one bug keeps the scale of its first call.
    failure = first_failure(bug.fn, bug.backend, features=bug.features, **sizes_for(name))
    assert differs(bug.fn, right, bug.backend, **bug.witness)
    assert not differs(right, right, bug.backend, **bug.witness)
    assert failure.cause == bug.cause, failure.message
    assert bug.evidence in failure.message, failure.message
    assert failure.example.inputs["q"].ndim == 4


@pytest.mark.slow
def test_each_mistake_of_a_kernel_changes_a_result_and_is_caught():
    need("torch")
    from conformance.planted import kernel_bugs

    missed = []
    for name, bug in kernel_bugs.BUGS.items():
        assert kernel_bugs.differs(bug), name
        (q, k, v), _ = bug.witness()
        sizes = {"max_length": 20 if k.shape[2] < 20 else 299}
        sizes |= {"head_dim": 16} if q.shape[3] == v.shape[3] == 16 else {}
        if check(bug.fn, backend="torch", dtypes=bug.dtype, features=bug.features, **sizes).passed:
            missed.append(name)
    assert not missed


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    [
        *("one ahead", "mask added", "mask multiplied", "mask after softmax", "+1", "no scale"),
        *("scaled twice", "model width", "length", "hard-coded", "fill -1e4", "no maximum"),
        *("softcap", "only the sum is rescaled", "window of 8", "one column, 5%", "clamp"),
    ],
)
def test_the_name_is_the_same_in_every_dtype(name, dtype):
    assert first_failure(widened(BUGS[name].fn), dtypes=dtype).cause == BUGS[name].cause


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize("name", ["one cell", "mask after softmax", "scaled twice", "fill -1e4"])
def test_the_name_is_the_same_on_every_backend(name, backend):
    need(backend)
    failure = first_failure(BUGS[name].fn, backend, max_length=12)
    assert failure.cause == BUGS[name].cause and BUGS[name].evidence in failure.message


@pytest.mark.parametrize(
    "fn",
    [
        formula(scores=times(1.03, ALL, 1)),
        formula(output=times(1.04, ALL, ALL, 200)),
        formula(lambda i, j: (j <= i) & ~((i == 290) & (j == 100))),
    ],
)
def test_a_few_percent_shows_even_in_bfloat16(fn):
    first_failure(widened(fn), dtypes="bfloat16", max_length=300)


@pytest.mark.slow
def test_a_fault_past_length_2048_is_found():
    failure = first_failure(
        functions.online(2048, rescale="none"), heads=1, head_dim=16, max_length=2060
    )
    assert failure.cause == "no-rescaling" and "query 2048" in failure.message


@pytest.mark.slow
def test_a_window_of_4096_is_found():
    fn = formula(lambda i, j: (j <= i) & (j > i - 4096))
    report = check(fn, backend="numpy", dtypes="float32", heads=1, head_dim=16)
    assert report.failures[0].cause == "window" and report.conventions["window"] == "(4095, 0)"


@pytest.mark.parametrize(
    ("fn", "declared", "cause", "evidence"),
    [
        (
            formula(lambda i, j: (j <= i) & (j >= i - 128)),
            {"window": (127, 0)},
            "window",
            "(128, 0)",
        ),
        (correct, {"window": (3, 0)}, "window", "expected (3, 0)"),
        (correct, {"causal": False}, "causal", "causal=False"),
        (correct, {"scale": 1.0}, "scale", "0.125 = 1/sqrt(D), expected 1"),
        (correct, {"softcap": 30}, "softcap", "no softcap, expected 30"),
        (LISTED["softcap"][0], {"softcap": 30}, "softcap", "about 50, expected 30"),
        (correct, {"alignment": "top-left", "max_length": 20}, "alignment", "bottom-right"),
        (
            formula(top_left=True),
            {"alignment": "bottom-right", "max_length": 20},
            "alignment",
            "top-left",
        ),
        (correct, {"grouping": "cycled", "max_length": 20}, "heads-grouped", "not cycled"),
        (
            lambda q, k, v: functions.softmax(q @ k.mT / q.shape[-1] ** 0.5, axis=-2) @ v,
            {"causal": False},
            "softmax-over-queries",
            "over queries",
        ),
    ],
)
def test_a_function_is_held_to_what_is_declared(fn, declared, cause, evidence):
    failure = first_failure(fn, **declared)
    assert failure.cause == cause and evidence in failure.message


def test_a_wrong_window_is_the_headline_of_a_function_that_takes_only_self_attention():
    def attention(q, k, v):
        if q.shape[2] > k.shape[2]:
            return np.zeros_like(q)
        return formula(lambda i, j: (j <= i) & (j >= i - 32), top_left=True)(q, k, v)

    failure = first_failure(attention, window=(31, 0), max_length=100, heads=1, head_dim=8)
    assert failure.cause == "window" and "(32, 0), expected (31, 0)" in failure.message


@pytest.mark.parametrize(
    ("fn", "evidence"),
    [
        (correct, "q . k overflows before the scale: query 0 gives nan, expected 1"),
        (functions.online(), "the values are summed in float16"),
    ],
)
def test_an_overflow_on_the_way_to_a_result_that_fits_float16_fails(fn, evidence):
    failure = first_failure(fn, dtypes="float16", head_dim=128, heads=1, max_length=12)
    assert failure.cause == "overflow" and evidence in failure.message
    with np.errstate(all="ignore"):
        inputs = {name: x.astype(np.float16) for name, x in failure.example.inputs.items()}
        assert not np.isfinite(fn(**inputs)).all() and np.isfinite(widened(fn)(**inputs)).all()


def test_a_stopped_gradient_is_caught_in_jax():
    jax = need("jax")
    fn = jax.jit(lambda q, k, v: correct(jax.lax.stop_gradient(q), k, v))
    failure = first_failure(fn, "jax", max_length=12, head_dim=16, heads=2)
    assert "gradient of q is zero everywhere" in failure.message


def test_the_example_of_a_mask_bug_shows_the_weight():
    fn = UNLISTED["one cell"][0]
    example = first_failure(fn, seed=7).example
    assert example.seed == 7
    assert (fn(**example.inputs)[:, :, 5, 6] > 0).all()
    assert (correct(**example.inputs)[:, :, 5, 6] == 0).all()


def test_the_example_of_a_leak_is_a_pair_that_differs_only_later():
    fn = LISTED["renormalised"][0]
    failure = first_failure(fn)
    assert "query 1 changes" in failure.message and "from position 2 on" in failure.message
    before, after = (
        {name: x.astype(np.float32) for name, x in inputs.items()}
        for inputs in (failure.example.inputs, failure.example.changed)
    )
    assert all(np.array_equal(before[name][:, :, :2], after[name][:, :, :2]) for name in "qkv")
    assert not np.array_equal(fn(**before)[:, :, :2], fn(**after)[:, :, :2])


def test_the_example_of_a_long_bug_is_cut_down():
    batch, heads, length, _ = first_failure(UNLISTED["one row, 2%"][0]).example.inputs["q"].shape
    assert batch == heads == 1 and 200 < length < 210


def test_the_recovered_mask_is_drawn_beside_the_expected_one():
    picture = first_failure(formula(lambda i, j: (j <= i + 1) & (j != 0) | (i + j == 0))).picture
    assert picture.splitlines()[1:4] == [
        "    recovered                  expected",
        " 0  # X . . . . . . . . . .    # . . . . . . . . . . .",
        " 1  o # X . . . . . . . . .    # # . . . . . . . . . .",
    ]
