"""FlexAttention's functions on real tensors, which is the reference: nothing here is traced."""

from functools import partial

from backends import need

torch = need("torch")


class IndexByTensors(torch.overrides.TorchFunctionMode):
    """`x[i]` takes the value of a 0-d `i`, which under vmap it cannot have."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return torch.ops.aten.index(args[0], [torch.as_tensor(n) for n in indices])
        return function(*args, **(kwargs or {}))


def normal(*shapes, seed=0, learnt=False):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).requires_grad_(learnt) for shape in shapes]


def on_pairs(function, shape, *scores):
    """`function` at every `(b, h, q_idx, kv_idx)` of `shape`, as PyTorch's eager mode calls it."""
    for axis in reversed(range(4)):
        mapped = [0 if n == axis else None for n in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *mapped))
    with IndexByTensors():
        return function(*scores, *map(torch.arange, shape))


def dense(q, k, v, score_mod=None, mask=None, scale=None):
    """`(out, lse, max_scores)`. `mask` is a function or booleans."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        s = on_pairs(score_mod, s.shape, s).to(s.dtype)
    if mask is not None:
        s = s.masked_fill(~(on_pairs(mask, s.shape) if callable(mask) else mask), -torch.inf)
    is_empty = (s == -torch.inf).all(-1, keepdim=True)
    safe = s.masked_fill(is_empty, 0)
    lse = safe.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)
    return (safe.softmax(-1) * ~is_empty) @ v, lse, s.amax(-1)


def with_gradients(function, leaves):
    """The output of `function(*leaves)`, and then a gradient for each leaf."""
    out = function(*leaves)
    (d_out,) = normal(out.shape, seed=9)
    return out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype), materialize_grads=True)


def assert_same_gradients(ours, reference, leaves):
    """`ours` on float32 leaves against `reference` on the same in float64."""
    wide = [x.detach().double().requires_grad_() for x in leaves]
    for x, y in zip(with_gradients(ours, leaves), with_gradients(reference, wide), strict=True):
        assert_close(x.double(), y, atol=1e-5 * max(1, y.abs().max().item()))


assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)
