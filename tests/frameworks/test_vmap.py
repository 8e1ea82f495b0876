"""vmap over any of the array arguments equals a loop."""

import numpy as np
import pytest
from backends import TORCH, assert_close
from mixes import every_option

import xattn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.only(
        backend=(*TORCH, "jax", "jax-gpu"),
        dtype="float32",
        implementation=("tiled", "dense", "auto"),
    ),
]


def assert_vmap_is_a_loop(cell, function, mapped):
    backend = cell.backend
    stage = backend.jit if backend.framework == "jax" else lambda function: function
    single = stage(function)
    expected = [single(*(x[n] for x in mapped)) for n in range(len(mapped[0]))]
    actual = stage(backend.module.vmap(function))(*mapped)
    assert_close(backend.numpy(actual), [backend.numpy(x) for x in expected], "float32")


def check(cell, names, gradient=False):
    """Map over two versions of each named argument, and hold the others fixed."""
    q, k, v = cell.normal((2, 4, 11, 4), (2, 2, 11, 4), (2, 2, 11, 4))
    fixed = {"q": q, "k": k, "v": v, "dropout": 0.2, "seed": np.array(1)}
    fixed |= every_option("float32", length=11)
    mapped = [np.stack([fixed[n], np.flip(fixed[n]) + (n == "seed")]) for n in names]
    mapped = [x.astype(fixed[n].dtype) for n, x in zip(names, mapped, strict=True)]
    fixed = cell.backend.arrays(fixed) | {"implementation": cell.implementation}
    grad = getattr(cell.backend.module, "func", cell.backend.module).grad

    def function(*values):
        options = fixed | dict(zip(names, values, strict=True))
        q, k, v = (options.pop(name) for name in "qkv")

        def attend(k):
            return xattn.attention(q, k, v, **options)

        return grad(lambda k: attend(k).sum())(k) if gradient else attend(k)

    assert_vmap_is_a_loop(cell, function, cell.backend.arrays(mapped))


OPTIONS = ("q_offset", "kv_lengths", "segment_ids", "mask", "bias", "alibi", "sinks", "seed")


@pytest.mark.only(backend=TORCH, implementation=("tiled", "dense"))
@pytest.mark.parametrize("gradient", [False, True], ids=["value", "gradient"])
@pytest.mark.parametrize("name", ["q", "k", "v", *OPTIONS])
def test_one_argument(cell, small_tiles, name, gradient):
    check(cell, [name], gradient)


@pytest.mark.only(implementation="tiled")
@pytest.mark.parametrize("gradient", [False, True], ids=["value", "gradient"])
@pytest.mark.parametrize("names", [("v",), OPTIONS], ids=["values", "options"])
def test_several_arguments(cell, small_tiles, quick_compiler, names, gradient):
    check(cell, names, gradient)
