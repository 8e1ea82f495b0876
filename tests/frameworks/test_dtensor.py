"""DTensors on a mesh of two by two Gloo ranks. Each pair of axes says what the mesh divides."""

import pytest
from backends import need
from ring.worlds import World
from scripts import implementations

need("torch")

from frameworks.dtensor_ranks import compare, compare_projected, compare_statistics  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(4, tmp_path_factory.mktemp("dtensor")) as world:
        yield world


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("plain", (0, 0)),
        ("plain", (1, 1)),
        ("drop_in", (1, None)),
        ("by_pullback", (0, 1)),
    ],
)
def test_ranks_exchange_nothing(world, name, axes):
    assert world.run(compare, name, axes, axes) == [0] * 4


@pytest.mark.parametrize("kernel", implementations("DTensors sharded by batch or heads"))
def test_each_kernel(world, kernel):
    assert world.run(compare, "plain", (0, 1), (0, 1), implementation=kernel) == [0] * 4


def test_options_follow_their_items_and_heads(world):
    world.run(compare, "with_options", (0, 1), (0, 1))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_more_ranks_than_key_heads(world, kv_heads):
    world.run(compare, "plain", (1, 1), (None, None), kv_heads)


def test_shards_of_unequal_size(world):
    assert world.run(compare, "plain", (0, None), (0, None), batch=3) == [0] * 4


def test_a_sharded_length_is_gathered(world):
    assert min(world.run(compare, "plain", (0, 2), (0, 2))) > 0


def test_gradients_of_the_weights(world):
    assert world.run(compare, "weights", (0, 1), (0, 1)) == [0] * 4


def test_weights_of_one_key_head_exchange_only_its_gradient(world):
    assert world.run(compare, "weights", (1, None), (None, None), 1) == [1] * 4


@pytest.mark.parametrize(("x_axes", "w_axes"), [((0, 0), (None, None)), ((None, None), (1, None))])
def test_self_attention_by_batch_or_by_heads(world, x_axes, w_axes):
    assert world.run(compare_projected, x_axes, w_axes) == [0] * 4


def test_statistics_and_weights(world):
    assert world.run(compare_statistics, (0, 1)) == [0] * 4
