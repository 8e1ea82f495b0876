"""The ring on Gloo, in real processes."""

import contextlib
import functools
import itertools
from random import Random

import numpy as np
import pytest
from backends import DTYPES, assert_close, need
from ring.cases import (
    DOCUMENTS,
    EVERYTHING,
    LEARNT,
    LENGTH,
    ORDERS,
    SINGLE,
    assert_functions_match,
    assert_matches,
    assert_no_leak,
    assert_shares_are_equal,
    large_equal_scores,
    make_case,
    on_one_device,
    queries_before_the_keys,
)
from ring.worlds import World

import xattn

torch = need("torch")

from ring import torch_ranks as ranks  # noqa: E402

every_size = pytest.mark.parametrize("size", [2, 3, 4])
every_order = pytest.mark.parametrize("order", ORDERS)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A function from a size to the one world of that size."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda size: stack.enter_context(World(size, tmp_path_factory.mktemp("world")))
        )


def train(world, case, order, **more):
    """Results and gradients on the whole sequence."""
    parts = [part for part in world.run(ranks.train, case, order, **more) if part is not None]

    def whole(name):
        shards = [part[name] for part in parts]
        if name in LEARNT:
            return sum(shards)
        return xattn.ring_unshard(shards, axis=case.axis(name), order=order)

    return {name: whole(name) for name in parts[0]}


@every_size
@every_order
@pytest.mark.parametrize("name", ["plain", *SINGLE])
def test_each_option_matches_one_device(world, size, order, name):
    case = make_case(SINGLE.get(name, {}))
    assert_matches(train(world(size), case, order), case)


@every_order
def test_large_scores_keep_their_shares_across_ranks(world, order):
    case = large_equal_scores()
    assert_shares_are_equal(train(world(3), case, order), case)


@every_order
def test_alibi_and_sinks_with_queries_before_the_keys(world, order):
    case = queries_before_the_keys()
    assert_matches(train(world(3), case, order), case)


def test_a_learnt_scale_gets_its_gradient(world):
    x = torch.linspace(-2, 2, 96, dtype=torch.float64).sin().reshape(2, 12, 4)
    scale = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    weights = (x @ x.mT * scale).softmax(-1)
    (expected,) = torch.autograd.grad((weights @ x).square().sum(), scale)
    assert_close(sum(world(2).run(ranks.scale_gradient, x.numpy(), 0.3)), expected, "float64")


@every_order
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("options", [EVERYTHING, SINGLE["causal"]], ids=["everything", "fused"])
def test_every_dtype_matches_one_device(world, order, precision, options):
    case = make_case(options, precision)
    assert_matches(train(world(3), case, order), case)


@pytest.mark.parametrize("seed", range(60))
def test_mixes_of_options_and_shapes_match_one_device(world, seed):
    random = Random(seed)
    size, order = random.choice([1, 2, 3, 4]), random.choice(ORDERS)
    queries = random.choice([LENGTH, LENGTH, 24, 2 * size, 0])
    keys = random.choice([queries, queries, LENGTH, 2 * size, 0])
    options = {}
    for name in random.sample(sorted(SINGLE), random.randint(1, 5)):
        options |= SINGLE[name]
    if "window" in options:
        options["window"] = tuple(random.choice([0, 1, 5, 6, 12, 13, 25, None]) for _ in "lr")
    if "segment_ids" in options:
        options["segment_ids"] = DOCUMENTS[:, :queries], DOCUMENTS[0, :keys]
    shapes = {"width": random.choice([4, 4, 3]), "key_batch": random.choice([2, 1])}
    case = make_case(options, "float64", queries, keys, **shapes)
    how = {"implementation": random.choice(["auto", "tiled", "dense"]), "small_tiles": seed % 2}
    assert_matches(train(world(size), case, order, **how), case)


@every_order
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (13, None)}])
@pytest.mark.parametrize("kernel", ["auto", "tiled"])
def test_functions_see_the_whole_sequence_and_learn(world, order, options, kernel):
    def train(qkv, tables):
        more = options | {"implementation": kernel}
        parts = world(3).run(ranks.train_with_functions, qkv, tables, order, **more)
        *sharded, shares = zip(*parts, strict=True)
        return [*(xattn.ring_unshard(list(x), axis=-2, order=order) for x in sharded), sum(shares)]

    assert_functions_match(train, **options)


@pytest.mark.parametrize(
    ("order", "options"),
    [("zigzag", EVERYTHING), ("contiguous", SINGLE["causal"])],
    ids=ORDERS[::-1],
)
def test_the_interpreted_triton_kernels_match_one_device(world, order, options):
    need("triton")
    case = make_case(options, "float32")
    assert_matches(train(world(2), case, order, implementation="triton"), case)


def test_a_group_within_the_world(world):
    case = make_case(EVERYTHING)
    assert_matches(train(world(4), case, "zigzag", members=[0, 2, 3]), case)


def test_fused_and_unchecked(world):
    case = make_case({"causal": True, "segment_ids": DOCUMENTS})
    assert_matches(train(world(2), case, "zigzag", implementation="fused", check_ranks=False), case)


@pytest.mark.parametrize("learnt", ["q", "k", "v", *LEARNT])
def test_one_gradient_alone(world, learnt):
    case = make_case(EVERYTHING)
    found = train(world(3), case, "zigzag", frozen={*"qkv", *LEARNT} - {learnt})
    assert_close(found[learnt], on_one_device(case)[learnt], "float32")


@pytest.mark.parametrize(("size", "order"), [(3, "contiguous"), (4, "zigzag")])
@pytest.mark.parametrize("name", ["causal", "two-sided-window", "documents"])
@pytest.mark.parametrize(
    ("how", "fill", "same_bits"),
    [("auto", 1e15, ["out", "q"]), ("auto", np.nan, ["out", "q"]), ("tiled", np.nan, ["out", "q"])],
)
def test_hidden_keys_do_not_leak_across_shard_edges(world, size, order, name, how, fill, same_bits):
    run = functools.partial(train, world(size), order=order, implementation=how)
    assert_no_leak(run, make_case(SINGLE[name], "float32"), [fill], same_bits)


@pytest.mark.parametrize("name", "kv")
def test_nan_reaches_just_the_rows_that_see_it(world, name):
    case = make_case({"window": (20, 0)}, "float32")
    case.arrays[name][..., 11, :] = np.nan
    out, places = train(world(4), case, "zigzag")["out"], np.arange(LENGTH)
    assert (np.isnan(out) == ((places >= 11) & (places <= 31))[:, None]).all()


def totals(world, options, order, kind):
    """For each rank, the sizes of its events of one kind."""
    traces = world.run(ranks.trace, make_case(options, "float32"), order)
    return [[size for name, size in events if name == kind] for events in traces]


@pytest.mark.parametrize("kind", ["attend", "pull_back"])
def test_unseen_shards_cost_no_arithmetic_and_zigzag_evens_out_the_rest(world, kind):
    def pairs(options, order):
        return [sum(sizes) for sizes in totals(world(4), options, order, kind)]

    assert pairs({"causal": True}, "contiguous") == [n * 12**2 for n in (1, 2, 3, 4)]
    assert pairs({"causal": True}, "zigzag") == [9 * 6**2] * 4
    assert pairs({"segment_ids": np.arange(LENGTH) // 24}, "contiguous") == [2 * 12**2] * 4


@pytest.mark.parametrize(
    ("window", "order", "hops"),
    [
        (None, "contiguous", 3),
        ((0, 0), "contiguous", 0),
        ((12, 0), "contiguous", 1),
        ((13, 0), "contiguous", 2),
        ((0, 12), "contiguous", 1),
        ((12, 12), "contiguous", 2),
        ((6, 0), "zigzag", 2),
    ],
)
def test_a_window_ends_the_ring_early(world, window, order, hops):
    shard = 2 * (2 * 2 * 12 * 4) * 4  # bytes of k and v, with no copy for each query head
    sends = hops + (2 * hops + 1 if hops else 0)  # forward, and backward with the gradients
    assert totals(world(4), {"window": window}, order, "send") == [[shard] * sends] * 4


def test_each_transfer_is_under_way_during_the_arithmetic(world):
    for events in world(3).run(ranks.trace, make_case({}), "contiguous"):
        assert " ".join(name for name, _ in events) == (
            "send attend wait send attend wait attend "
            "send pull_back wait send send pull_back wait wait send pull_back wait send wait"
        )


def test_memory_depends_on_the_shard_and_not_on_the_ring(world):
    three, four, longer = (
        max(world(size).run(ranks.peak_bytes, length))
        for size, length in [(3, 512), (4, 512), (4, 1024)]
    )
    assert four < 1.05 * three
    assert 1.5 * four < longer < 2.05 * four


@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("q", {}, {"shape": (2, 8, 4)}),
        ("q", {}, {"dtype": "float64"}),
        ("causal", {}, {"causal": True}),
        ("window", {"window": (3, 0)}, {"window": (4, 0)}),
        ("order", {}, {"order": "zigzag"}),
        ("layout", {}, {"layout": "bshd"}),
        ("scale", {}, {"scale": 1.0}),
        ("softcap", {}, {"softcap": 1.0}),
        ("segment_ids", {}, {"segment_ids": np.zeros(6, int)}),
        ("segment_ids", {"segment_ids": np.zeros(6, int)}, {"segment_ids": np.zeros(6, "i4")}),
        ("alibi", {"alibi": [1.0, 2.0]}, {"alibi": [2.0, 1.0]}),
        ("sinks", {}, {"sinks": [0.0, 0.0]}),
        ("dropout", {"dropout": 0.1, "seed": 0}, {"dropout": 0.2}),
        ("seed", {"dropout": 0.1, "seed": 0}, {"seed": 1}),
        ("requires_grad", {}, {"requires_grad": True}),
    ],
)
def test_ranks_that_disagree_all_get_the_error(world, name, usual, odd):
    for error in world(3).attempt(ranks.call_with_odd_one, usual, odd):
        assert isinstance(error, ValueError)
        assert f" on {name} (ranks 0, 2: " in str(error) and "; rank 1: " in str(error)
    assert world(3).run(ranks.call) == [48] * 3  # and the group is still in step


@pytest.mark.parametrize(
    ("odd", "kind", "words"),
    [
        ({"mask": np.ones((6, 6), bool)}, ValueError, "does not take mask"),
        ({"bias": np.ones((6, 6))}, ValueError, "does not take bias"),
        ({"kv_lengths": 3}, ValueError, "does not take kv_lengths"),
        ({"q_offset": 0}, ValueError, "does not take q_offset"),
        ({"is_causal": True}, TypeError, "unexpected keyword argument 'is_causal'"),
        ({"dropout": 0.1}, ValueError, "needs a seed"),
        ({"window": 128}, TypeError, "(127, 0)"),
        ({"order": "striped"}, ValueError, '"contiguous", "zigzag"'),
        ({"order": "zigzag", "shape": (2, 5, 4)}, ValueError, "even length"),
        ({"implementation": "sdpa", "softcap": 1.0}, ValueError, "cannot take"),
        ({"axis_name": "x"}, TypeError, "axis_name is for JAX"),
        ({"q": [1.0]}, TypeError, "q is list"),
    ],
)
def test_one_ranks_bad_argument_is_an_error_on_all(world, odd, kind, words):
    first, own, last = world(3).attempt(ranks.call_with_odd_one, {}, odd)
    assert type(own) is kind and words in str(own)
    for error in (first, last):
        assert type(error) is ValueError
        assert str(error) == f"ring_attention refused the arguments of rank 1: {own}"
    assert world(3).run(ranks.call, mask=None) == [48] * 3


def test_a_bad_group_is_refused(world):
    member, outsider = world(2).attempt(ranks.call_outside_the_group)
    assert member == 48
    assert "group must include this process" in str(outsider)
    for error in world(2).attempt(ranks.call, group="tokens"):
        assert "group must be a ProcessGroup" in str(error)
    with pytest.raises(ValueError, match="torchrun"):
        ranks.call()


@pytest.mark.parametrize("mode", ["func.grad", "checkpoint", "autocast", "compile"])
def test_gradients_are_the_same_in_other_modes(world, mode):
    found, expected = (world(2).run(ranks.in_mode, name) for name in (mode, "plain"))
    for x, y in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("mode", ["second", "forward", "vmap"])
def test_other_derivatives_raise(world, mode):
    for error in world(2).attempt(ranks.in_mode, mode):
        assert isinstance(error, NotImplementedError) and mode in str(error)


@pytest.mark.parametrize("moment", ["before", "attend", "pull_back", "absent"])
def test_a_lost_rank_is_an_error_on_the_others(tmp_path, moment):
    with World(4, tmp_path) as doomed:
        doomed.run(ranks.join_the_impatient_group)
        outcomes = doomed.attempt(ranks.lose_a_rank, moment)
    assert isinstance(outcomes.pop(1), type(None) if moment == "absent" else EOFError)
    for error in outcomes:
        assert isinstance(error, RuntimeError)
        assert "could not reach another rank" in error.__notes__[0]
