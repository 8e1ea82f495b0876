"""Bugs in the backward pass alone, on PyTorch."""

from conformance.functions import (
    ALL,
    LISTED,
    correct,
    formula,
    hide,
    times,
)
from conformance.planted.base import Bug, chunk, only, shares_heads


def backward(step, position, when=lambda q, k, v: True):
    """Right in value. `step` changes the gradient of q, k or v, or with position 3, d_out."""

    def attention(*inputs):
        if not (inputs[position % 3].requires_grad and when(*inputs)):
            return correct(*inputs)
        inputs = [x.view_as(x) for x in inputs]
        out = correct(*inputs)
        [*inputs, out][position].register_hook(step)
        return out.view_as(out)

    return attention


def misspelt(gradient):
    return gradeint  # noqa: F821


def checkpointed(q, k, v):
    """Reentrant checkpointing passes no gradient to a tensor that comes in by closure."""
    from torch.utils.checkpoint import checkpoint

    if not q.requires_grad:
        return correct(q, k, v)
    keys = k.detach()
    return checkpoint(lambda q, v: correct(q, keys, v), q, v, use_reentrant=True)


def saved_in_place(q, k, v):
    def weigh(s, visible):
        weights = hide(s, visible).softmax(-1)
        return weights.mul_(1)

    return formula(weigh=weigh)(q, k, v)


def in_memory_order(d_out):
    if 0 in d_out.stride():
        return d_out
    return d_out.as_strided(d_out.shape, d_out.new_empty(d_out.shape).stride())


def with_unit_last_stride(d_out):
    """Steps along a row by 1, and finds nothing beside the one number of a broadcast."""
    return times(0, ALL, ALL, ALL, slice(1, None))(d_out) if d_out.stride(-1) == 0 else d_out


def with_one_workspace(workspace={}):  # noqa: B006
    """The backward pass rescales its weights by the lse that the last forward call has left."""

    def attention(q, k, v):
        out = correct(q, k, v)
        own = workspace["lse"] = (q[..., :1] * k[:, :1, :1, :1]).detach()
        if out.requires_grad:
            out.register_hook(lambda d_out: d_out * (own - workspace["lse"]).exp())
        return out.view_as(out)

    return attention


def dk_adds_up(q, k, v):
    """The accumulator of dk is zeroed in the forward pass."""
    gradients = []
    return backward(lambda dk: sum(gradients.append(dk) or gradients), 1)(q, k, v)


def masked_after_exp(s, visible):
    """The backward pass computes the weights again from lse, and then multiplies by the mask."""
    hidden = hide(s, visible)
    again = (s - hidden.logsumexp(-1, keepdim=True)).exp() * visible
    if s.requires_grad:
        s.register_hook(lambda d_scores: d_scores + 0 * again.detach())
    return hidden.softmax(-1)


def backward_bug(fn, evidence, cause="gradient", **witness):
    return Bug(fn, cause, evidence, witness | {"backward": True}, "torch")


def gradient_of(other):
    """The value of `correct`, with the gradients of `other`."""
    return lambda *qkv: correct(*qkv).detach() + ((x := other(*qkv)) - x.detach())


BACKWARD = {
    "detached k": backward_bug(lambda q, k, v: correct(q, k.detach(), v), "k is zero everywhere"),
    "detached output": backward_bug(lambda q, k, v: correct(q, k, v).detach(), "detached"),
    "dq without the scale": backward_bug(backward(lambda g: 8 * g, 0), "a common factor of 8"),
    "one head of dv, 2%": backward_bug(backward(times(1.02, ALL, 1), 2), "only at head 1"),
    "one row of a long dk": backward_bug(
        backward(times(1.03, ALL, ALL, 256), 1), "key 256", keys=260
    ),
    "unmasked backward pass": backward_bug(
        gradient_of(LISTED["no mask"][0]), "the backward pass leaks", "gradient-leak"
    ),
    "the backward pass has a NameError": backward_bug(
        backward(misspelt, 0), "NameError", "backward-raises"
    ),
    "the backward pass raises for grouped heads": backward_bug(
        backward(lambda g: g[0], 1, shares_heads), "grouped heads", "backward-raises", kv_heads=2
    ),
    "a saved tensor is written to": backward_bug(saved_in_place, "inplace", "backward-raises"),
    "no dk under reentrant checkpointing": backward_bug(checkpointed, "k is zero everywhere"),
    "dq at D = 128": backward_bug(
        backward(times(0, ALL, ALL, ALL, slice(64, None)), 0, lambda q, k, v: q.shape[3] == 128),
        "with D = 128",
        head_dim=128,
    ),
    "dk with Dv != D": backward_bug(
        backward(lambda g: 1.1 * g, 1, lambda q, k, v: v.shape[3] != q.shape[3]),
        "Dv",
        value_dim=8,
    ),
    "a strided d_out": backward_bug(
        backward(in_memory_order, 3), "heads and length are transposed", "gradient-leak", views=True
    ),
    "a d_out of stride 0": backward_bug(
        backward(with_unit_last_stride, 3), "strides are 0", loss="sum"
    ),
    "a second forward call overwrites lse": backward_bug(
        with_one_workspace(), "another forward call", "backward-state", loss="two layers"
    ),
    "a second backward pass adds to the first": backward_bug(
        dk_adds_up, "second backward pass", "backward-state", loss="twice"
    ),
    "no dk unless q has a gradient": backward_bug(
        lambda q, k, v: correct(q, k if q.requires_grad else 0 * k + k.detach(), v),
        "when only k asks",
        "backward-state",
        loss="frozen q",
    ),
    "the backward pass masks after exp": backward_bug(
        formula(weigh=masked_after_exp), "when scores are large", gain=64
    ),
    "dk is averaged over a group": backward_bug(
        backward(lambda g: g / 2, 1, shares_heads), "a common factor of 0.5", kv_heads=2
    ),
    "the backward pass of chunks is top-left": backward_bug(
        only(chunk, gradient_of(formula(top_left=True))), "L < S", queries=5
    ),
    "dv past 4096 keys": backward_bug(
        backward(times(0, ALL, ALL, slice(4096, None)), 2), "key 4096", queries=2, keys=4100
    ),
    "the backward pass scales d_out in place": backward_bug(
        backward(lambda g: g.mul_(2) / 2, 3), "d_out is changed", "writes-input"
    ),
}
