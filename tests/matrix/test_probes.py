"""Distribution, leak and scale in every cell of the matrix, by the probes of `xattn check`."""

import functools
import math

import numpy as np
import pytest

import xattn
from xattn._backends.loading import LoadedFramework
from xattn.conformance._probes.distribution import distribution, entropy
from xattn.conformance._probes.leaks import leak
from xattn.conformance._probes.masks import mask
from xattn.conformance._probes.scale import scale
from xattn.conformance._runner.forms import base_shape
from xattn.conformance._runner.plan import ENTROPY_DEPTHS
from xattn.conformance._runner.session import Session
from xattn.conformance._runner.shape import SHORT
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.steps import Step
from xattn.conformance._runner.target import Target

CAUSAL = Spec()
# With tiles of 4 by 8, a cut at every position falls inside tiles, on edges and in a ragged end.
SEVERAL_TILES = CAUSAL.shape(2, 3, 19, 32)


class CellArrays(LoadedFramework):
    """Hands the probes' inputs to a cell, which makes its own arrays and checks the result's."""

    def __init__(self):
        super().__init__(np)

    def array(self, values, dtype):
        return values


def probe(cell, *steps, **options):
    """Run these probes on the cell, and return what they learnt."""
    fn = functools.partial(cell.attention, causal=True, **options)
    session = Session(Target(fn, CellArrays(), cell.dtype, Spec(**options)))
    with np.errstate(divide="ignore", invalid="ignore"):
        session.run(steps)
    results = session.results()
    assert [(r.check, r.status) for r in results] == [
        (name, "pass") for name in dict.fromkeys(step.probe.__name__ for step in steps)
    ], "\n".join(result.explain() for result in results)
    return session.notes


def test_weights_are_a_distribution_over_the_visible_keys(cell, small_tiles):
    probe(cell, Step(mask, SEVERAL_TILES), Step(distribution, SEVERAL_TILES))


def test_later_inputs_change_later_rows_and_no_bit_of_earlier_ones(cell, small_tiles):
    probe(cell, Step(leak, SEVERAL_TILES))


@pytest.mark.only(dtype="float32")
@pytest.mark.uses("window")
def test_a_window_leaks_on_neither_side(cell, small_tiles):
    probe(cell, *(Step(p, SEVERAL_TILES) for p in (mask, distribution, leak)), window=(5, 0))


@pytest.mark.uses("D>128")
def test_entropy_stays_level_when_scaled_and_collapses_when_not(cell):
    shapes = [base_shape(CAUSAL, depth) for depth in ENTROPY_DEPTHS]
    found = probe(cell, *(Step(p, shape) for shape in shapes for p in (scale, entropy))).entropy
    scaled, unscaled = np.transpose([found[depth] for depth in (16, 64, 256)])
    ceiling = np.mean([math.log(i + 1) for i in range(SHORT)])

    assert scaled == pytest.approx([1.4] * 3, abs=0.06)
    assert np.ptp(scaled) < 0.05 and scaled.max() < ceiling
    assert unscaled == pytest.approx([0.54, 0.23, 0.12], abs=0.05)


@pytest.mark.only(dtype="float32")
def test_a_scale_of_one_is_used_as_given(cell):
    shape = base_shape(CAUSAL)
    found = probe(cell, Step(scale, shape), Step(entropy, shape), scale=1.0).entropy
    assert found[64][0] == pytest.approx(0.23, abs=0.05)


def test_the_probes_would_notice_a_fault_in_a_cell():
    ahead = functools.partial(xattn.attention, window=(None, 1))
    for fault in (mask, leak):
        session = Session(Target(ahead, LoadedFramework(np), "float32"))
        with np.errstate(all="ignore"):
            session.run([Step(fault, SEVERAL_TILES)])
        (result,) = session.results()
        assert result.status == "fail"
