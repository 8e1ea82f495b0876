"""A program that the release saved with `torch.export` loads, runs and can be differentiated."""

import pytest
from backends import assert_close
from mixes import keep_pattern
from release.cases import PROGRAMS, QKV, cotangents, program_inputs
from release.surface import RECORDED
from scripts import run_python

import xattn
from xattn.conformance._reference import reference_attention

pytestmark = pytest.mark.only(backend="torch")


def load(backend, name, which):
    x = backend.module.ones(1, 1)
    xattn.attention(x, x, x)  # registers the operators
    program = backend.module.export.load(RECORDED / f"{name}-{which}.pt2")
    assert f"xattn.{which}.default" in {str(node.target) for node in program.graph.nodes}
    return program.module()


def results_and_gradients(backend, function, name, dtype):
    """Run on other numbers than the program was traced with, and differentiate all floats."""
    inputs, d_results = backend.arrays((program_inputs(name, seed=1), cotangents(name)), dtype)
    leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
    results = function(inputs, [])[: len(d_results)]
    return results, backend.module.autograd.grad(results, leaves, d_results)


def expected(backend, name):
    def reference(inputs, _):
        options = PROGRAMS[name] | inputs
        q, k, v = (options.pop(key) for key in "qkv")
        keep = keep_pattern((*QKV[0][:-1], QKV[1][-2]), **options)
        return reference_attention(q, k, v, keep=keep, **options)

    return results_and_gradients(backend, reference, name, "float64")


def assert_all_close(backend, actual, wanted):
    for a, b in zip(actual, wanted, strict=True):
        assert_close(backend.read(a, "float32"), backend.numpy(b), "float32")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_forward_program_and_its_gradients(backend, name):
    actual = results_and_gradients(backend, load(backend, name, "forward"), name, "float32")
    for found, wanted in zip(actual, expected(backend, name), strict=True):
        assert_all_close(backend, found, wanted)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_backward_program(backend, name):
    arguments = backend.arrays((program_inputs(name, seed=1), cotangents(name)))
    gradients = load(backend, name, "backward")(*arguments)
    assert_all_close(backend, gradients, expected(backend, name)[1][:3])


@pytest.mark.slow
def test_one_call_on_a_tensor_lets_a_new_process_load_a_program(backend):
    printed = run_python(f"""
        import torch, xattn
        q, k, v = map(torch.ones, {QKV})
        xattn.attention(q, k, v)
        program = torch.export.load({str(RECORDED / "causal-backward.pt2")!r}).module()
        dq, dk, dv = program(dict(q=q, k=k, v=v), [q])
        print(round(dv.mean().item(), 4))
    """)
    assert printed == "2.0"  # each row's weights sum to 1, and two heads share each value
