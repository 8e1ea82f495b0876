"""`plot_weights`: its pixels against the pooled weights, and what is drawn of them."""

import sys
import tracemalloc

import numpy as np
import pytest
from backends import need, normal
from mixes import every_option
from variants import FUNCTIONS, bind, make_tables

import xattn

need("matplotlib")

from matplotlib import pyplot  # noqa: E402
from matplotlib.backends.backend_agg import FigureCanvasAgg  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

SHAPES = (2, 4, 19, 8), (2, 2, 19, 8)


def draw(q, k, **options):
    return xattn.plot_weights(q, k, ax=Figure().add_subplot(), **options)


def pixels(q, k, **options):
    """NaN where they are blank."""
    return draw(q, k, **options).images[0].get_array().astype(float).filled(np.nan)


def pooled(weights, seen, height, width):
    rows, keys = (range(0, n, step) for n, step in zip(weights.shape, (height, width), strict=True))
    boxes = [[np.s_[i : i + height, j : j + width] for j in keys] for i in rows]
    return [[weights[x][seen[x]].mean() if seen[x].any() else np.nan for x in y] for y in boxes]


def colours(ax, places):
    """What is on the canvas at each (query, key)."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    image = np.asarray(canvas.buffer_rgba())[::-1]
    points = [ax.transData.transform((key, query)).astype(int) for query, key in places]
    return [tuple(image[y, x, :3]) for x, y in points]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.only(backend=("numpy", "strict", "torch", "torch-cuda", "jax", "jax-gpu"))
@pytest.mark.only(dtype="float32", implementation=("tiled", "llvm", "triton"))
@pytest.mark.on_jax(implementation="llvm")
def test_pixels_are_means_of_the_visible_weights(cell, small_tiles):
    q, k = cell.normal(*SHAPES)

    def options(convert):
        functions = {name: bind(x, convert(make_tables())) for name, x in FUNCTIONS.items()}
        return convert(every_option("float32")) | functions

    plain = options(lambda x: x) | {"implementation": "dense"}
    seen = xattn.attention_weights(q, k, **plain)[1, 2] > 0
    weights = xattn.attention_weights(q, k, dropout=0.3, seed=1, **plain)[1, 2]
    chosen = {"item": 1, "head": 2, "size": 4, "implementation": cell.implementation}
    arrays = cell.backend.arrays((q, k))
    found = pixels(*arrays, dropout=0.3, seed=1, **chosen, **options(cell.backend.arrays))
    assert 0 < np.isnan(found).sum() < 16
    np.testing.assert_allclose(found, pooled(weights, seen, 5, 5), atol=1e-6)


def test_a_short_call_shows_each_weight():
    q, k = normal((3, 2, 5, 4, 8), (2, 9, 2, 8))
    options = {"causal": True, "layout": "bshd", "implementation": "tiled"}
    weights = xattn.attention_weights(q, k, **options)
    expected = np.where(weights == 0, np.nan, weights)
    for item, place in (0, (0, 0)), (3, (1, 1)), (-2, (2, 0)), ((1, -1), (1, 1)):
        np.testing.assert_allclose(pixels(q, k, item=item, head=-1, **options), expected[place][3])


@pytest.mark.parametrize(
    ("queries", "keys", "shape"), [(1, 1, (1, 1)), (1, 70, (1, 8)), (9, 3, (5, 3))]
)
def test_the_axes_count_tokens_whatever_the_pooling(queries, keys, shape):
    ax = draw(*normal((queries, 4), (keys, 4)), size=8, implementation="tiled")
    assert ax.images[0].get_array().shape == shape
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, keys - 0.5), (queries - 0.5, -0.5))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("key", "query")


def test_hidden_pairs_are_blank_but_tiny_weights_and_nan_are_not():
    q, k = np.array([[1.0], [1.0], [np.nan]]), np.array([[0.0], [-1e4], [0.0]])
    ax = draw(q, k, causal=True, implementation="tiled")
    hidden, underflown, heavy, bad = colours(ax, [(0, 1), (1, 1), (1, 0), (2, 1)])
    assert hidden == (255, 255, 255) and bad == (255, 0, 0)
    assert len({hidden, underflown, heavy, bad}) == 4


def test_a_call_that_hides_everything_is_all_blank():
    ax = draw(*normal((3, 4), (3, 4)), kv_lengths=0, implementation="tiled")
    assert colours(ax, [(1, 1)]) == [(255, 255, 255)]


def test_each_call_without_axes_gets_a_figure_and_a_colour_bar():
    pyplot.switch_backend("agg")
    x = np.ones((6, 4))
    first, second = (xattn.plot_weights(x, x, size=n, implementation="tiled") for n in (6, 3))
    assert first.figure is not second.figure
    labels = [ax.figure.axes[1].get_ylabel() for ax in (first, second)]
    assert labels == ["weight", "mean weight over 2 x 2"]
    pyplot.close(first.figure), pyplot.close(second.figure)


@pytest.mark.slow
def test_100_000_tokens_take_little_memory():
    x = np.zeros((100_000, 64), np.float32)
    draw(x[:600], x[:600], window=(1000, 0))
    tracemalloc.start()
    found = pixels(x, x, window=(1000, 0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 * 2**20 and found.shape == (511, 511)
    assert found[400, 394:401] == pytest.approx([1 / 1001] * 7, rel=1e-5)
    assert np.isnan(np.delete(found[400], np.s_[394:401])).all()


@pytest.mark.slow
@pytest.mark.only(backend="torch")
def test_tensors_may_be_bfloat16_and_need_a_gradient(backend):
    q, k = normal((5, 8), (5, 8), dtype="bfloat16")
    found = pixels(*(x.requires_grad_() for x in backend.arrays((q, k), "bfloat16")))
    np.testing.assert_allclose(found, xattn.attention_weights(q, k), atol=1e-5)


@pytest.mark.slow
def test_lazy_arrays_are_computed():
    q, k = normal((5, 8), (5, 8))
    found = pixels(*map(need("dask.array").from_array, (q, k)))
    np.testing.assert_allclose(found, xattn.attention_weights(q, k))


@pytest.mark.slow
@pytest.mark.only(backend=("torch", "jax"))
def test_it_needs_values(backend):
    x = backend.array(np.ones((2, 3, 4)))
    with pytest.raises(ValueError, match="needs the values of q and k"):
        backend.module.vmap(lambda x: draw(x, x))(x)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"head": 4}, ValueError, r"head must lie in \[-4, 3\]; got 4"),
        ({"head": 1.0}, TypeError, "head must be an int"),
        ({"item": -3}, ValueError, r"item must lie in \[-2, 1\]; got -3"),
        ({"item": (0, 0)}, ValueError, r"each batch axis of \(2,\)"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": (4, 4)}, TypeError, "size must be an int"),
        ({"ax": "left"}, TypeError, "ax must be one of Matplotlib's Axes"),
        ({"window": 5}, TypeError, "window must be a pair"),
        ({"cmap": "gray"}, TypeError, "unexpected keyword argument 'cmap'"),
    ],
    ids=str,
)
def test_bad_input_leaves_no_figure(options, error, words):
    before = pyplot.get_fignums()
    with pytest.raises(error, match=words):
        xattn.plot_weights(*normal(*SHAPES), **options)
    assert pyplot.get_fignums() == before


def test_no_tokens():
    with pytest.raises(ValueError, match="nothing to draw"):
        draw(np.ones((0, 4)), np.ones((3, 4)))


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r'pip install "xattn\[plot\]"'):
        xattn.plot_weights(*normal(*SHAPES))
