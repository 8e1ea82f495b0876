"""Measuring: the sweep runs on a made-up clock, and no test depends on a real time."""

import json

import numpy as np
import pytest
from backends import need

import xattn
from xattn._backends.loading import UnavailableError, load
from xattn.cli import main
from xattn.cost._api import make_layer
from xattn.cost._bench import Bench, feed_forward
from xattn.cost._measure import Sample, Sweep, sweep

STACK = {make_layer(12, 64): 12}
TINY = ["--heads", "2", "--head-dim", "8", "--lengths", "16", "32"]


class Machine:
    """Attention takes as long as the feed-forward at 1500 tokens, plus a fixed cost per call."""

    def __init__(self, overhead=0.0, longest=None):
        self.now, self.overhead, self.longest = 0.0, overhead, longest

    def measure(self, length):
        if self.longest is not None and length > self.longest:
            raise MemoryError
        sample = Sample(length, self.overhead + length**2 / 1500e3, length / 1e3)
        self.now += 2 * (sample.quadratic + sample.ffn)
        return sample

    def sweep(self, budget=1e6, **options):
        return sweep(STACK, self.measure, budget=budget, clock=lambda: self.now, **options)


def test_the_sweep_stops_one_length_after_the_crossing_and_interpolates():
    result = Machine().sweep()
    assert [sample.length for sample in result.samples] == [128, 256, 512, 1024, 2048, 4096]
    assert (result.crossover, result.stopped) == (1500, "crossed")


def test_a_fixed_cost_on_few_tokens_is_not_the_crossover():
    result = Machine(overhead=0.25).sweep()
    assert [sample.reached for sample in result.samples[:3]] == [True, True, False]
    assert [sample.length for sample in result.bracket] == [1024, 2048]


def test_a_crossing_that_does_not_last_is_none():
    samples = [Sample(1, 1, 2), Sample(2, 3, 2), Sample(4, 3, 4)]
    assert Sweep(samples, "budget").crossover is None


@pytest.mark.parametrize(("budget", "longest"), [(0.5, 128), (3, 512), (10, 1024), (20, 2048)])
def test_the_budget_is_kept_and_used(budget, longest):
    machine = Machine()
    result = machine.sweep(budget)
    assert (result.stopped, result.samples[-1].length) == ("budget", longest)
    assert machine.now <= budget


def test_running_out_of_memory_keeps_the_samples():
    result = Machine(longest=512).sweep()
    assert (result.stopped, len(result.samples), result.crossover) == ("memory", 3, None)


def test_given_lengths_are_all_measured():
    result = Machine().sweep(lengths=[1000, 2000, 3000, 4000])
    assert (result.stopped, len(result.samples), result.crossover) == ("lengths", 4, 1500)


@pytest.mark.parametrize(
    ("machine", "line"),
    [
        (Machine(), "about 1500 tokens (between 1024 and 2048)"),
        (Machine(longest=512), "not reached by 512 tokens, and the next length needs more memory"),
        (Machine(overhead=9, longest=512), "attention is already the slower at 128 tokens"),
    ],
)
def test_both_crossovers_are_reported(machine, line, monkeypatch, capsys):
    monkeypatch.setattr(Bench, "__call__", staticmethod(machine.measure))
    assert main(["cost", "--measure", "--causal", "--budget", "1000"]) == 0
    out = capsys.readouterr().out
    assert f"Measured crossover: {line}" in out
    assert "Counted crossover, same mask: 6143 tokens" in out


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_json_stays_clean(monkeypatch, capsys, tmp_path):
    need("matplotlib")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Bench, "__call__", staticmethod(Machine().measure))
    picture = tmp_path / "cost.png"
    assert main(["cost", "--measure", "--json", "--budget", "1000", "--plot", str(picture)]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["measured"]["between"] == [1024, 2048]
    assert "Timing 4,096 tokens" in err
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options", [{}, {"gated": True, "active_experts": 3, "ffn_dim": 10, "shared_ffn_dim": 7}]
)
def test_the_timed_feed_forward_does_the_counted_work(options):
    need("torch")
    from torch.utils.flop_counter import FlopCounterMode

    layer = make_layer(2, 8, **options)
    call = Bench({layer: 1}, load("torch"), "float32", 1e9).ffn(layer, 9)
    with FlopCounterMode(display=False) as counter:
        assert call().shape == (9, 16)
    assert counter.get_total_flops() == layer.cost(9).ffn


@pytest.mark.parametrize("matrices", [2, 3])
def test_numpy_and_jax_run_the_same_feed_forward(matrices):
    need("jax")
    arrays = np.random.default_rng(0).standard_normal((1 + matrices, 4, 4), dtype=np.float32)
    jax = load("jax")
    expected = feed_forward(jax)(*(jax.array(x, "float32") for x in arrays))
    np.testing.assert_allclose(feed_forward(load("numpy"))(*arrays), expected, atol=1e-5)


@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, {"causal": True, "window": (3, 0)}, {"window": (2, 2)}]
)
def test_the_timed_attention_has_the_counted_mask(mask):
    layer = make_layer(4, 8, kv_heads=2, **mask)
    call = Bench({layer: 1}, load("numpy"), "float32", 1e9).attention(layer, 9)
    q, k, v = call.args
    assert (q.shape, k.shape) == ((1, 4, 9, 8), (1, 2, 9, 8))
    np.testing.assert_array_equal(call(), xattn.attention(q, k, v, **mask))


def test_a_frameworks_out_of_memory_error_ends_the_sweep(monkeypatch):
    def attention(*args, **options):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(xattn, "attention", attention)
    bench = Bench({make_layer(2, 8): 1}, load("numpy"), "float32", 1e9)
    assert sweep(STACK, bench, budget=1) == Sweep([], "memory")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
def test_a_real_measurement(name, device, capsys):
    need(name)
    try:
        load(name, device)
    except UnavailableError as error:
        pytest.skip(str(error))
    args = ["--measure", "--backend", name, "--device", device, "--budget", "1e6", "--json"]
    assert main(["cost", *TINY, *args]) == 0
    measured = json.loads(capsys.readouterr().out)["measured"]
    assert (measured["backend"], measured["stopped"]) == (name, "lengths")
    assert measured["dtype"] == ("float32" if device == "cpu" else "bfloat16")
    assert [row["seq_len"] for row in measured["rows"]] == [16, 32]
    assert all(row["quadratic_seconds"] > 0 and row["ffn_seconds"] > 0 for row in measured["rows"])
