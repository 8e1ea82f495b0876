"""Saved programs that hold `attend`, `attend_backward` and `draw_seed` still load and run."""

import itertools

import pytest
from mixes import keep_pattern
from release import cases_v2
from release.cases import QKV
from release.cases_v2 import PROGRAMS, cotangents, program_inputs
from release.surface import RELEASES
from release.test_exported_programs import assert_all_close

import xattn
from xattn.conformance._reference import reference_attention

pytestmark = pytest.mark.only(backend="torch")

OPERATORS = {"forward": "xattn.attend.default", "backward": "xattn.attend_backward.default"}
TORCH_SEED = 5


def load(backend, name, which):
    x = backend.module.ones(1, 1)
    xattn.attention(x, x, x)  # registers the operators
    program = backend.module.export.load(RELEASES["v2"] / f"{name}-{which}.pt2")
    graphs = [part.graph for part in program.graph_module.modules()]
    operators = {str(node.target) for graph in graphs for node in graph.nodes}
    assert OPERATORS[which] in operators
    assert ("xattn.draw_seed.default" in operators) == (name == "seed-operator")
    return program.module()


def results_and_gradients(backend, function, name, dtype):
    """Run on other numbers than the program was traced with, and differentiate all floats."""
    inputs, d_results = backend.arrays((program_inputs(name, seed=1), cotangents(name)), dtype)
    leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
    backend.module.manual_seed(TORCH_SEED)
    results = function(inputs, [])[: len(d_results)]
    return results, backend.module.autograd.grad(results, leaves, d_results)


def with_dense_functions(torch, q, k, v, first_item, *, score_mod, mask_mod, **options):
    """Call the functions on whole grids, and give the reference their results as arrays."""
    items, heads, rows, depth = q.shape
    sizes = items, heads, rows, rows
    b, h, i, j = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    scores = q @ k.repeat_interleave(heads // k.shape[1], dim=1).mT / depth**0.5
    indices = b + first_item, h, i, j
    bias = score_mod(scores, *indices) - scores
    return reference_attention(q, k, v, bias=bias, mask=mask_mod(*indices), **options)


def expected(backend, name):
    torch = backend.module

    def reference(inputs, _):
        options = cases_v2.with_functions(PROGRAMS[name] | inputs)
        q, k, v = (options.pop(key) for key in "qkv")
        if name == "packed":
            outputs, bounds = [], options.pop("cu_seqlens").tolist()
            for item, (start, stop) in enumerate(itertools.pairwise(bounds)):
                own = (x[None, start:stop].transpose(1, 2) for x in (q, k, v))
                out, _ = with_dense_functions(torch, *own, item, **options)
                outputs.append(out[0].transpose(0, 1))
            return [torch.cat(outputs)]
        if name == "functions":
            return with_dense_functions(torch, q, k, v, 0, **options)
        if name in ("drawn-seed", "seed-operator"):
            options["seed"] = int(torch.randint(2**62, ()))
        keep = keep_pattern((*QKV[0][:-1], QKV[1][-2]), **options)
        return reference_attention(q, k, v, keep=keep, **options)

    return results_and_gradients(backend, reference, name, "float64")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_forward_program_and_its_gradients(backend, name):
    actual = results_and_gradients(backend, load(backend, name, "forward"), name, "float32")
    for found, wanted in zip(actual, expected(backend, name), strict=True):
        assert_all_close(backend, found, wanted)


@pytest.mark.parametrize("name", cases_v2.WITH_BACKWARD)
def test_a_backward_program(backend, name):
    program = load(backend, name, "backward")
    arguments = backend.arrays((program_inputs(name, seed=1), cotangents(name)))
    backend.module.manual_seed(TORCH_SEED)
    assert_all_close(backend, program(*arguments), expected(backend, name)[1][:3])
