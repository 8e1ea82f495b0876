"""examples/train.py learns, and learns the same on every backend."""

import numpy as np
import pytest
from backends import need
from scripts import load_example

example = load_example("train")
STEPS = 30

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def numpy_curve():
    return example.train("numpy", STEPS)


def test_the_loss_falls(numpy_curve):
    assert numpy_curve[-1] < 0.8 * numpy_curve[0]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_curves_agree(numpy_curve, framework):
    need(framework)
    np.testing.assert_allclose(example.train(framework, STEPS), numpy_curve, rtol=0, atol=1e-4)


def test_another_dropout_seed_gives_another_curve(numpy_curve):
    """So the agreement above is also an agreement of dropout patterns."""
    assert np.abs(np.subtract(example.train("numpy", STEPS, seed=100), numpy_curve)).max() > 1e-3


def test_command_prints_the_curve(numpy_curve, capsys):
    example.main(["--backend", "numpy", "--steps", "1"])
    assert capsys.readouterr().out.split() == ["step", "numpy", "1", f"{numpy_curve[0]:.5f}"]
