"""Saved programs, `torch.jit.trace`, and dropout in a compiled backward pass."""

import pytest
from backends import need, need_jit_trace
from scripts import implementations, run_python

import xattn

torch = need("torch")

tracing = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace.*` is deprecated"
)


class Causal(torch.nn.Module):
    implementation = "auto"

    def forward(self, x):
        return xattn.attention(x, x, x, causal=True, implementation=self.implementation)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", implementations("`torch.export` with dynamic sizes"))
def test_a_program_runs_at_other_sizes(implementation):
    module, x = Causal(), torch.randn(3, 2, 50, 8)
    module.implementation, sizes = implementation, dict.fromkeys([0, 2], torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, (torch.randn(2, 2, 9, 8),), dynamic_shapes=[sizes])
    torch.testing.assert_close(program.module()(x), Causal()(x))


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch, xattn", "xattn, torch"])
def test_a_saved_program_loads_in_a_fresh_process(tmp_path, imports):
    x, sizes = torch.randn(3, 2, 50, 8), dict.fromkeys([0, 2], torch.export.Dim.DYNAMIC)
    program = torch.export.export(Causal(), (torch.randn(2, 2, 9, 8),), dynamic_shapes=[sizes])
    torch.export.save(program, tmp_path / "causal.pt2")
    torch.save((x, Causal()(x)), tmp_path / "case.pt")
    run_python(f"""
        import {imports}
        x, expected = torch.load({str(tmp_path / "case.pt")!r})
        program = torch.export.load({str(tmp_path / "causal.pt2")!r})
        torch.testing.assert_close(program.module()(x), expected)
    """)


@tracing
@pytest.mark.parametrize("implementation", implementations("`torch.jit.trace`"))
def test_a_trace_keeps_no_values_of_its_mask(implementation):
    def function(mask):
        q, v = torch.zeros(8, 4), torch.arange(8.0)[:, None].expand(8, 4)
        return xattn.attention(q, q, v, mask=mask, implementation=implementation)

    traced = need_jit_trace()(function, torch.arange(8) < 8)
    torch.testing.assert_close(traced(torch.arange(8) < 3), torch.ones(8, 4))


@tracing
@pytest.mark.parametrize("implementation", implementations("`torch.jit.trace`"))
@pytest.mark.parametrize(
    "options",
    [
        {"window": (5, 0)},
        {"causal": True},
        {"kv_lengths": 24},
        {"causal": True, "alibi": [0.1, 0.2], "dropout": 0.2, "seed": 1},
    ],
    ids=["window", "causal", "length", "dropout"],
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_trace_runs_at_other_sizes(implementation, options, batch):
    def function(q, k):
        return xattn.attention(q, k, k, implementation=implementation, **options)

    traced = need_jit_trace()(function, tuple(torch.randn(2, batch, 2, 24, 8)))
    for queries, depth in (50, 8), (3, 16):
        q, k = torch.randn(3, 2, queries, depth), torch.randn(3, 2, 50, depth)
        torch.testing.assert_close(traced(q, k), function(q, k))


@tracing
def test_a_trace_refuses_sizes_that_do_not_fit_its_mask():
    mask = torch.ones(24, 24, dtype=torch.bool).tril()
    traced = need_jit_trace()(lambda x: xattn.attention(x, x, x, mask=mask), torch.ones(24, 8))
    with pytest.raises(RuntimeError, match="mask do not fit together"):
        traced(torch.ones(50, 8))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")  # on importing Inductor
@pytest.mark.parametrize(
    ("compiler", "budget"), [("inductor", 0.0), ("aot_eager", 0.0), ("aot_eager", 1.0)]
)
def test_a_compiled_backward_pass_drops_what_the_forward_pass_dropped(compiler, budget):
    def function(q, v):
        return [xattn.attention(q, q, v, dropout=0.5) for _ in range(2)]

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    q, v = torch.zeros(16, 16), torch.eye(16, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        (weights, twin), (again, _) = compiled(q, v), compiled(q, v)
        (dv,) = torch.autograd.grad(weights, v, torch.eye(16))
    torch.testing.assert_close(dv, weights.T)
    assert not torch.equal(weights, again) and not torch.equal(weights, twin)
