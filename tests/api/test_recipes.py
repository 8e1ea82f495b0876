"""A call of a known kind is not checked or planned again, and nobody can tell."""

import inspect
import weakref

import numpy as np
import pytest
from backends import Backend, assert_close, need, normal
from compile.jobs import watch_jobs

import xattn
from xattn._api.attention import replays
from xattn._api.checks import recipe
from xattn._compile.llvm import launch
from xattn._kernels import table
from xattn._kernels.llvm import Llvm

MEMOS = recipe.recipes, recipe.recipes_for_any_keys, replays, table.answers_by_kind, launch.jobs


@pytest.fixture(autouse=True)
def forget():
    for memo in MEMOS:
        memo.clear()


@pytest.fixture(params=["numpy", "torch"])
def eager(request):
    return Backend(request.param)


def floats(backend, *shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [backend.array(rng.standard_normal(shape), "float32") for shape in shapes]


def same(a, b):
    return np.array_equal(np.asarray(a), np.asarray(b))


def afresh(q, k, v, **options):
    """With nothing kept from any earlier call."""
    kept = [memo.copy() for memo in MEMOS]
    for memo in MEMOS:
        memo.clear()
    out = xattn.attention(q, k, v, **options)
    for memo, answers in zip(MEMOS, kept, strict=True):
        memo.clear()
        memo.update(answers)
    return out


@pytest.fixture
def work(monkeypatch):
    """The checks of settings, and the preparations of a kernel, that run within the test."""
    done = []

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: done.append(name) or real(*args))

    watch(recipe, "check_settings")
    watch(Llvm, "unsupported_reason")
    watch(Llvm, "replay")
    return done


ONCE = ["check_settings", "unsupported_reason", "replay"]


@pytest.mark.parametrize(
    ("shapes", "layout"),
    [
        ([(5, 4), (7, 4), (7, 3)], "bhsd"),
        ([(5, 4), (7, 4), (7, 1)], "bshd"),
        ([(2, 6, 5, 4), (2, 2, 7, 4), (2, 2, 7, 3)], "bhsd"),
        ([(2, 5, 6, 4), (2, 7, 2, 4), (2, 7, 2, 1)], "bshd"),
        ([(5, 6, 4), (3, 1, 7, 1, 4), (2, 7, 1, 3)], "bshd"),
    ],
)
def test_new_arrays_of_the_same_shapes(eager, shapes, layout):
    for seed in range(3):
        *qkv, bias, mask = floats(eager, *shapes, (5, 7), (7,), seed=seed)
        options = {"layout": layout, "bias": bias, "mask": mask > -1, "window": (3, 0)}
        assert same(xattn.attention(*qkv, **options), afresh(*qkv, **options))
        assert [len(memo) for memo in MEMOS] == [1] * len(MEMOS)


def test_lengths_and_offsets_are_run_time_values(eager, work):
    q, k, v = floats(eager, (1, 2, 1, 8), (1, 2, 70, 8), (1, 2, 70, 8))
    steps = []
    for n in range(1, 70):
        place = {"kv_lengths": eager.array(np.array([n])), "q_offset": n - 1}
        steps.append(xattn.attention(q, k, v, window=(9, 0), **place))
    assert work == ONCE
    for n, out in enumerate(steps, 1):
        assert same(out, afresh(q, k[..., :n, :], v[..., :n, :], window=(9, 0)))


def test_keys_that_grow_keep_their_kernel(eager, work):
    q, k = floats(eager, (2, 1, 8), (2, 9, 8))
    for n in range(1, 10):
        for _ in range(3):  # layers
            xattn.attention(q, k[:, :n, :], k[:, :n, :])
    assert [work.count(step) for step in ONCE] == [1, 1, 1]


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("options", [{}, {"window": (40, 0), "return_lse": True}])
def test_keys_that_are_copied_as_they_grow_are_read_where_they_lie(eager, work, layout, options):
    def shape(heads, length, n):
        return (2, heads, length, n) if layout == "bhsd" else (2, length, heads, n)

    calls = []
    with watch_jobs(threads=5):
        for n in 2, 0, 1, 7, 8, 9, 130, 2100, 2049, 5:
            q, k, v = floats(eager, shape(4, 1, 8), shape(2, n, 8), shape(2, n, 3)[1:], seed=n)
            calls.append((q, k, v, xattn.attention(q, k, v, layout=layout, **options)))
    assert work.count("replay") <= 3  # strides say little of an array with no key or one
    for q, k, v, found in calls:
        wide = [np.asarray(x, np.float64) for x in (q, k, v)]
        expected = xattn.attention(*wide, layout=layout, implementation="dense", **options)
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b, "float32")


def test_a_mask_and_a_bias_may_grow_with_the_keys(eager, work):
    calls = []
    for n in 2, 3, 9, 200, 4:
        q, k, mask, bias = floats(
            eager, (2, 4, 3, 8), (2, 2, n, 8), (2, 1, 1, n), (4, n, 3), seed=n
        )
        options = {"mask": mask > -1, "bias": bias.mT}
        calls.append((q, k, options, xattn.attention(q, k, k, **options)))
    assert work == ONCE
    for q, k, options, out in calls:
        assert_close(out, xattn.attention(q, k, k, implementation="dense", **options), "float32")
    with pytest.raises(ValueError, match="mask must broadcast"):
        xattn.attention(q, k, k, **options | {"mask": calls[0][2]["mask"]})


def test_a_mask_is_read_at_each_call(eager):
    q, k = floats(eager, (2, 3, 8), (2, 5, 8))
    mask = q[0, 0, :5] < np.inf
    xattn.attention(q, k, k, mask=mask)
    mask[2:] = False
    assert same(xattn.attention(q, k, k, mask=mask), xattn.attention(q, k, k, kv_lengths=2))


def test_packed_and_paged_calls_follow_integers_that_are_changed_in_place(eager, work):
    q, pages = floats(eager, (2, 2, 8), (4, 4, 2, 8))
    k = pages.reshape(16, 2, 8)
    bounds, lengths = (eager.array(np.array(x)) + 0 for x in ([0, 8, 16], [8, 8]))  # writable
    for n in 8, 3, 3, 5:
        bounds[1] = lengths[0] = n
        expected = xattn.attention(q[:1], k[:n], k[:n], layout="bshd", implementation="dense")
        work.clear()
        packed = xattn.varlen_attention(q, k, k, [0, 1, 2], bounds)
        paged = xattn.paged_attention(q, pages, pages, [[0, 1], [2, 3]], lengths)
        assert work == [] or n == 8
        assert_close(packed[:1], expected, "float32")
        assert_close(paged[:1], expected, "float32")


def test_a_call_that_needs_a_gradient_keeps_its_checks(work):
    torch = need("torch")
    x = torch.ones(6, 4, requires_grad=True)
    with torch.autocast("cpu"):
        assert all(xattn.attention(x, x, x).requires_grad for _ in range(3))
    assert work.count("check_settings") == 1 and "replay" not in work
    with torch.no_grad():
        assert not xattn.attention(x, x, x).requires_grad
    assert xattn.attention(x, x, x).requires_grad


def test_devices_tell_calls_apart(work):
    torch = need("torch")
    x = torch.ones(6, 4)
    for y in [x, x.to("meta")] * 2:
        assert xattn.attention(y, y, y, implementation="tiled").device == y.device
    assert work.count("check_settings") == 2
    with pytest.raises(ValueError, match="one device"):
        xattn.attention(x, y, y, implementation="tiled")


def test_keys_that_grow_are_still_checked(eager):
    q, k = floats(eager, (2, 1, 8), (2, 9, 8))
    xattn.attention(q, k, k)
    with pytest.raises(ValueError, match="same length; got 9 and 8"):
        xattn.attention(q, k, k[:, :8, :])


def test_the_steps_of_a_cache_share_one_recipe(eager, work):
    q, k = floats(eager, (1, 4, 1, 8), (1, 2, 1, 8))
    cache = xattn.KVCache.empty(k, k, capacity=100)
    for _ in range(70):
        cache = cache.append(k, k)
        cache.attend(q)
    assert work == ONCE and len(launch.jobs) == 9  # one for each 8 keys


@pytest.mark.parametrize("options", [{}, {"window": (2, 0)}, {"alibi": [1.0, 2.0]}])
def test_a_cache_places_its_queries_as_attention_does(eager, options):
    q, k = floats(eager, (2, 2, 8), (1, 6, 8))
    cache = xattn.KVCache.empty(k, k, capacity=6)
    for n in range(1, 7):
        cache, held = cache.append(k[:, n - 1 : n], k[:, n - 1 : n]), k[:, :n]
        assert same(cache.attend(q, **options), afresh(q, held, held, causal=True, **options))


def test_packed_calls_share_one_recipe(eager, work):
    for bounds in [0, 3, 7], [0, 1, 7], [0, 7, 7]:
        (x,) = floats(eager, (bounds[-1], 2, 8))
        xattn.varlen_attention(x, x, x, bounds, bounds, causal=True)
    assert work == ONCE


@pytest.mark.slow
def test_every_option_tells_calls_apart(eager):
    q, k, v, bias = floats(eager, (2, 7, 4), (2, 7, 4), (2, 7, 4), (7, 7))
    changes = {
        "causal": False, "window": (1, 0), "q_offset": 2, "kv_lengths": 3, "mask": bias > 0,
        "segment_ids": [0] * 3 + [1] * 4, "scale": 2.0, "softcap": 0.5, "bias": bias,
        "alibi": [1.0, 2.0], "sinks": [1.0, 2.0], "layout": "bshd", "dropout": 0.5,
        "score_mod": lambda s, b, h, i, j: -s, "mask_mod": lambda b, h, i, j: j > 1,
    }  # fmt: skip
    others = {"q", "k", "v", "seed", "return_lse", "precision", "implementation"}
    assert changes.keys() | others == inspect.signature(xattn.attention).parameters.keys()
    first = xattn.attention(q, k, v, causal=True, seed=0)
    for name, value in changes.items():
        options = {"causal": True, "seed": 0, name: value}
        out = xattn.attention(q, k, v, **options)
        assert not same(out, first), name
        assert same(out, afresh(q, k, v, **options)), name


def test_strides_dtypes_and_gradients_tell_calls_apart():
    torch = need("torch")
    (x,) = floats(Backend("torch"), (6, 6))
    xattn.attention(x, x, x)
    for y in (x.T, x.double(), x[:1].expand(6, 6), torch._neg_view(x)):
        assert same(xattn.attention(x.to(y.dtype), y, y), afresh(x.to(y.dtype), y, y))
    assert xattn.attention(x, x, x.clone().requires_grad_()).requires_grad


def test_the_default_scale_follows_the_head_size(eager):
    for depth in 4, 16:
        (x,) = floats(eager, (6, depth))
        assert same(xattn.attention(x, x, x), afresh(x, x, x, scale=depth**-0.5))


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"window": (2, 0)}, {"window": (2.0, 0)}),
        ({"window": None}, {"window": (None,)}),
        ({"scale": 1}, {"scale": True}),
        ({"kv_lengths": 6}, {"kv_lengths": 7}),
        ({"implementation": "auto"}, {"implementation": "cudnn"}),
    ],
)
def test_bad_input_is_still_refused(eager, good, bad):
    (x,) = floats(eager, (6, 4))
    xattn.attention(x, x, x, **good)
    assert recipe.recipes
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        xattn.attention(x, x, x, **bad)


def test_what_autocast_allowed_is_not_remembered():
    torch = need("torch")
    x = torch.ones(6, 4)
    with torch.autocast("cpu"):
        xattn.attention(x, x, x.bfloat16())
    with pytest.raises(TypeError, match="one dtype"):
        xattn.attention(x, x, x.bfloat16())


def test_the_other_byte_order_is_converted_every_time():
    x = normal((6, 4))[0].astype(">f4")
    for _ in range(2):
        assert same(xattn.attention(x, x, x), xattn.attention(*[x.astype("<f4")] * 3))


def test_kept_answers_are_few_and_hold_no_array(eager):
    (x,) = floats(eager, (3, 4))
    for n in range(1, 300):
        xattn.attention(x, x, x, scale=1 / n)
    assert all(0 < len(memo) <= 256 for memo in MEMOS)
    held = weakref.ref(x)
    del x
    assert held() is None
