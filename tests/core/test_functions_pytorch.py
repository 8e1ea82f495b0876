"""Functions that are spelled as for PyTorch, against the same functions on real tensors."""

import math
from functools import partial

import pytest
from backends import tiles
from flex import assert_close, assert_same_gradients, dense, normal, torch

import xattn
from xattn._compile.llvm import jit
from xattn._compile.user import pytorch
from xattn._ring.request import check_request

F = torch.nn.functional
attention = partial(xattn.attention, implementation="dense")
HALF = torch.tensor(0.5, dtype=torch.float64)
# Kinks, ties and tails are among them.
POINTS = torch.tensor([-30, -6, -2.5, -1, -0.5, -1e-3, 0, 0.3, 0.5, 1, 1.5, 3, 6, 30]).double()

ON_FLOATS = {
    **{name: getattr(torch, name) for name in (
        "abs", "absolute", "arctan", "arcsinh", "ceil", "clone", "detach", "erf", "erfc", "exp2",
        "fix", "floor", "frac", "neg", "relu", "round", "sgn", "sigmoid", "sign", "square", "tanh",
    )},
    **{name: getattr(F, name) for name in (
        "elu", "gelu", "hardtanh", "leaky_relu", "logsigmoid", "mish", "relu6", "silu", "softplus",
    )},
    "modules": torch.nn.Sequential(torch.nn.LeakyReLU(0.2), torch.nn.GELU("tanh"), torch.nn.ELU(2)),
    "special": lambda x: torch.special.expit(x) + torch.special.erf(x),
    "operators": lambda x: torch.ops.aten.tanh(x) + torch.ops.aten.sin.default(x),
    "softplus-options": lambda x: F.softplus(x, beta=2, threshold=5),
    "rsqrt": lambda x: (x * x + 1).rsqrt(),
    "clamp": lambda x: x.clamp(-1.1, 1.6) + torch.clip(x, max=HALF + 0.1) + x.clamp_min(0.1),
    "clamp_max": lambda x: x.clamp_max(3.1),
    "clamp-crossed": lambda x: x.clamp(1, -1),
    "extremes": lambda x: torch.max(x, HALF) + 2 * HALF.minimum(x) + x.min(-x),
    "alpha": lambda x: torch.add(x, x * x, alpha=2).sub(other=x, alpha=0.5) + torch.rsub(x, 2),
    "keywords": lambda x: torch.where(x > 0, input=x, other=HALF) + torch.pow(input=x, exponent=2),
    "tensor-first": lambda x: (HALF - x) * (HALF / (x - 9)) + HALF**x + (x > HALF) + (x < HALF),
    "tensor-second": lambda x: (x - HALF) * (x / HALF) + (x * x + 1) ** HALF + x % HALF,
    "where": lambda x: x.where(x > 0, -2.0) + HALF.where(x > 1, x) + torch.where(x < 0, 1, 0.5),
    "masked_fill": lambda x: x.masked_fill(x > 1, 7),
    "fmod": lambda x: torch.fmod(x, 0.7) + x.div(0.7, rounding_mode="trunc"),
    "fused": lambda x: x.addcmul(x, x, value=2) + x.addcdiv(x, HALF) + x.lerp(x * x, 0.25),
    "nan_to_num": lambda x: torch.where(x > 2, math.nan, x).nan_to_num(4.0),
    "infinities": lambda x: x + (y := (x.detach() / 0)).isposinf() + 2 * y.isneginf().int(),
    "casts": lambda x: x.long() + x.bool().to(x.dtype) + x.to(torch.int32).type_as(x) * x.to("cpu"),
    "constants": lambda x: x.new_ones(()) + torch.full_like(x, 2.5) * x + torch.zeros_like(x),
    "finfo": lambda x: x * torch.tensor(torch.finfo(x.dtype).bits, dtype=x.dtype, device=x.device),
}  # fmt: skip


@pytest.mark.parametrize("name", ON_FLOATS)
def test_a_function_of_floats_and_its_derivative(name):
    """With one key that is 1, lse is the modified score, and q is the score."""
    function, one = ON_FLOATS[name], torch.ones(1, 1).double()

    def traced(x):
        options = {"score_mod": lambda score, *_: function(score), "return_lse": True}
        return attention(x[:, None], one, one, **options)[1]

    def with_slope(run):
        x = POINTS.clone().requires_grad_()
        y = run(x) + 0 * x
        return y, *torch.autograd.grad(y.sum(), x)

    expected = with_slope(torch.vmap(function))
    torch.testing.assert_close(with_slope(traced), expected, rtol=1e-11, atol=1e-11)


def test_clamp_has_the_slope_one_on_its_bounds():
    """So it has in PyTorch 2.13. In 2.16 it has 0 on a number, and a half on a tensor."""

    def clamps(x, *_):
        return x.clamp(-1, 1.5) + torch.clip(x, max=HALF) + x.clamp_min(0).clamp_max(3)

    x, one = torch.tensor([-1, 0, 0.5, 1.5, 3]).double().requires_grad_(), torch.ones(1, 1).double()
    _, lse = attention(x[:, None], one, one, score_mod=clamps, return_lse=True)
    torch.testing.assert_close(lse, clamps(x))
    (slopes,) = torch.autograd.grad(lse.sum(), x)
    torch.testing.assert_close(slopes, torch.tensor([2, 3, 3, 2, 1]).double())


IDS = torch.tensor([3, -7, 0, 12, 5, -1, 3, 9, -4])
GRID = (torch.arange(2 * 9 * 3) * 7 % 9).reshape(2, 9, 3)
ON_INTEGERS = {
    "divisions": lambda i, j: IDS[i].div(j - 20, rounding_mode="trunc") + torch.fmod(IDS[j], -4),
    "floors": lambda i, j: torch.div(IDS[i], j + 1, rounding_mode="floor") + IDS[j].remainder(-4),
    "bits": lambda i, j: (IDS[0] << i) ^ (IDS[3] >> j) | (IDS[1] & i.bitwise_not()),
    "logic": lambda i, j: torch.logical_and(i.ge(2), j.ne(3)) * 2 + i.lt(j).logical_xor(IDS[j]),
    "exp2": lambda i, j: torch.exp2(i + j).long() + (torch.exp2(-i) * 256).long() + 2**j,
    "python-types": lambda i, j: (i / 4).to(int) + (j - 3).to(bool) + (j.to(float) ** -1 > 0.3),
    "named-types": lambda i, j: (i / 4).type("torch.LongTensor") + (j / 2).type(torch.IntTensor),
    "chained": lambda i, j: GRID[1][i][j % 3] + GRID[i % 2][j, -1] + GRID[0, j][1],
    "slices": lambda i, j: GRID[:, i][1, j % 3] + GRID[..., j % 3][0, i] + GRID[1, i, ::2][j % 2],
    "nested": lambda i, j: IDS[GRID[0, i]].sum() + IDS[GRID[1, GRID[0, j, 0], 2]],
    "any": lambda i, j: (GRID[0, i] == j).any().long() + (GRID[:, j] > i[None]).all(-1).sum(),
    "extremes": lambda i, j: (GRID[0, i] - j).abs().amin(0) + GRID[:, j].max() + GRID[1, j].prod(),
    "keepdim": lambda i, j: (GRID[:, i] - GRID[:, j].sum(1, keepdim=True)).amax((0, 1)),
    "stack": lambda i, j: torch.stack([i, j, IDS[0]]).dot(GRID[0, i]) + torch.stack([i, j])[j % 2],
    "mean": lambda i, j: (GRID[:, i, :2].float().mean() * 4).long() + GRID[0, i] @ GRID[1, j],
    "isin": lambda i, j: torch.isin(i + j, IDS).long() + i.unsqueeze(-1).squeeze(0) + j.numel(),
}


def pair_by_pair(function):
    """Tensors are indexed one pair at a time, where PyTorch itself has every form."""
    return torch.tensor([[function(i, j) for j in torch.arange(9)] for i in torch.arange(9)])


# PyTorch takes a short traced array for a list of indices, and then hands it over all the same.
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_a_function_of_integers(name):
    function, x = ON_INTEGERS[name], torch.zeros(9, 1)
    expected = pair_by_pair(function)
    assert expected.unique().numel() > 2

    def agrees(b, h, i, j):
        return function(i, j) == expected[i, j]

    assert xattn.attention_weights(x, x, mask_mod=agrees).all()


def test_every_synonym_names_a_function():
    assert set(pytorch._SYNONYMS.values()) <= set(pytorch.TORCH_ELEMENTWISE)


class Relative(torch.nn.Module):
    def __init__(self, table, gain):
        super().__init__()
        self.table, self.gain = table, gain

    def forward(self, score, b, h, q_idx, kv_idx):
        distance = (q_idx - kv_idx).clamp(-3, 3) + 3
        return score * self.gain.exp() + self.table.T[distance, h] + self.table[h].sum().detach()


@pytest.mark.uses("score_mod")
@pytest.mark.only(backend="torch", dtype="float32", implementation=("dense", "tiled", "llvm"))
def test_gradients_reach_what_a_module_holds(cell):
    def ours(q, k, v, *held):
        return xattn.attention(
            q, k, v, score_mod=Relative(*held), implementation=cell.implementation
        )

    leaves = normal(*[(2, 3, 9, 4)] * 3, (3, 7), (), learnt=True)
    assert_same_gradients(ours, lambda q, k, v, *held: dense(q, k, v, Relative(*held))[0], leaves)


def test_a_tensor_in_a_partial_keeps_the_methods_of_a_tensor():
    def score_mod(score, b, h, i, j, *, table):
        return score + table.T.flip(0)[j, h] + torch.cumsum(table, 1)[h, i] / table.size(1)

    *qkv, table = normal(*[(1, 2, 5, 4)] * 3, (2, 5))
    score_mod = partial(score_mod, table=table)
    assert_close(attention(*qkv, score_mod=score_mod), dense(*qkv, score_mod)[0])


def test_a_broadcast_tensor_is_read_as_it_is_and_stored_once():
    x, (bias,) = torch.zeros(3, 2, 5, 4), normal((3, 1, 5, 5))
    wide = bias.expand(3, 2, 5, 5)
    options = {"score_mod": lambda s, b, h, i, j: s + wide[b, h, i, j]}
    assert_close(xattn.attention_weights(x, x, **options), wide.softmax(-1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_captured_matrix_is_copied_once(dtype):
    length = 512
    x, matrix, small = torch.ones(1, 2, length, 4), torch.ones(length, length).to(dtype).T, HALF
    spread = matrix.expand(2, length, length)
    options = {
        "score_mod": lambda s, b, h, i, j: s + spread[h, i, j] * small + spread[h, j, i] * IDS[h],
        "mask_mod": lambda b, h, i, j: spread[h, i, j] != 0,
        "implementation": "tiled",
    }
    with tiles(64, 64), torch.autograd.profiler.profile(profile_memory=True) as run:
        xattn.attention(x, x, x, **options)
    sizes = [e.nbytes() for e in run.kineto_results.events() if e.name() == "[memory]"]
    (copy,) = [size for size in sizes if size >= length**2]
    assert copy < 5 * length**2


@pytest.mark.slow
@pytest.mark.sampled
def test_new_tensors_and_numbers_are_seen_and_compile_nothing(monkeypatch):
    qkv, state = normal(*[(1, 2, 20, 4)] * 3), {}

    def score_mod(score, b, h, i, j):
        return score * state["gain"] + state["table"][(i - j) // state["step"]] * 2

    def mask_mod(b, h, i, j):
        return (i - j).abs() <= state["window"]

    def check(**changes):
        state.update(changes)
        out = xattn.attention(*qkv, score_mod=score_mod, mask_mod=mask_mod, implementation="llvm")
        assert_close(out, dense(*qkv, score_mod, mask_mod)[0])

    check(gain=0.5, step=3, window=5, table=normal((20,))[0])
    monkeypatch.setattr(jit, "_compile", lambda *_: pytest.fail("a kernel was compiled"))
    state["table"][2] = 3.0
    check()
    check(table=normal((31,), seed=1)[0].double())
    for n in range(4):  # these meet 0, 1, the function's own 2, and each other
        check(gain=n, step=n + 1, window=n)
    check(gain=-1e-3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.library.custom_op("xattn_tests::sigmoid", mutates_args=())
def not_a_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x + 1


LONG = torch.ones(5, 300)
UNTRACEABLE = {
    "function": (lambda s, j: torch.lgamma(s), "calls lgamma.*elementwise functions and indexing"),
    "method": (lambda s, j: s.digamma(), "calls digamma"),
    "softmax": (lambda s, j: F.softmax(s, -1), "calls softmax.*beforehand"),
    "linear": (lambda s, j: F.linear(s[None], LONG[:1, :1]), "calls linear"),
    "random": (lambda s, j: s + torch.rand_like(s), "calls rand_like"),
    "custom": (lambda s, j: torch.ops.xattn_tests.sigmoid(s), "calls xattn_tests.sigmoid"),
    "in-place": (lambda s, j: s.add_(1), "add_, which writes in place.*new tensor"),
    "inplace": (lambda s, j: F.relu(s, inplace=True), "relu, which writes in place"),
    "out": (lambda s, j: torch.tanh(s, out=HALF), "tanh, which writes in place"),
    "assignment": (lambda s, j: LONG.clone().__setitem__(j, 0), "writes in place"),
    "item": (lambda s, j: s + j.item(), "item, which makes Python numbers"),
    "equal": (lambda s, j: s * torch.equal(j, j), "equal, which gives a Python bool. Use =="),
    "if": (lambda s, j: s if j < HALF else -s, "branches.*where"),
    "option": (lambda s, j: s.round(decimals=2), "round with decimals.*steps"),
    "long-axis": (lambda s, j: s + LONG[j].sum(), "sum.*300 numbers.*256.*beforehand"),
    "row": (lambda s, j: s - s.max(), "max, which is a reduction, on a single number"),
    "indices": (lambda s, j: s + GRID[j].max(0), "max along an axis.*amax"),
    "matrices": (lambda s, j: s + (GRID[j] @ GRID[j, 0])[0], r"matmul on the shapes \(9, 3\)"),
    "narrow": (lambda s, j: s + j.to(torch.uint8), "casts to torch.uint8"),
    "gradient": (lambda s, j: Reversed.apply(s), "autograd.Function.*detach"),
    "no_grad": (lambda s, j: s + torch.no_grad()(torch.exp)(s), "no_grad.*detach"),
}


@pytest.mark.parametrize("case", UNTRACEABLE)
def test_what_cannot_be_traced(case):
    (function, cause), x = UNTRACEABLE[case], torch.ones(5, 4)
    with pytest.raises(TypeError, match=f"score_mod .*{cause}"):
        attention(x, x, x, score_mod=lambda s, b, h, i, j: function(s, j))


def test_a_learnt_tensor_that_is_read_under_no_grad_gets_no_gradient_by_mistake():
    def attend(table):
        look_up = torch.no_grad()(lambda j: table[j])
        return attention(x, x, x, score_mod=lambda s, b, h, i, j: s + look_up(j))

    x = torch.ones(5, 4)
    assert_close(attend(torch.zeros(5)), x)
    with pytest.raises(TypeError, match=r"no_grad.*detach"):
        attend(torch.zeros(5, requires_grad=True))


def test_a_mask_may_compute_with_floats_under_no_grad():
    x, mask_mod = torch.ones(5, 4), torch.no_grad()(lambda b, h, i, j: j <= i / 2)
    seen = xattn.attention_weights(x, x, mask_mod=mask_mod, implementation="dense") > 0
    assert torch.equal(seen, mask_mod(0, 0, torch.arange(5)[:, None], torch.arange(5)))


def test_pytorch_is_refused_beside_other_arrays():
    x = torch.ones(5, 4).numpy()
    with pytest.raises(TypeError, match="calls PyTorch, and q is not a tensor"):
        attention(x, x, x, score_mod=lambda s, *_: torch.tanh(s))


@pytest.mark.slow
def test_torch_compile_follows_a_module():
    def run(q, k, v, *held):
        return xattn.attention(q, k, v, score_mod=Relative(*held))

    leaves = normal(*[(2, 3, 9, 4)] * 3, (3, 7), (), learnt=True)
    assert_same_gradients(
        torch.compile(run, fullgraph=True, backend="aot_eager"),
        lambda q, k, v, *held: dense(q, k, v, Relative(*held))[0],
        leaves,
    )


def test_a_ring_tells_functions_apart_by_their_numbers():
    def facts(window, gain):
        options = {
            "score_mod": lambda s, *_: s * gain,
            "mask_mod": lambda b, h, i, j: i - j < window,
        }
        return check_request(dict.fromkeys("qkv", torch.ones(4, 2)), "contiguous", options)[-1]

    assert facts(3, 0.5) == facts(3, 0.5) != facts(4, 0.5)
    assert facts(3, 0.5) != facts(3, 0.25)
