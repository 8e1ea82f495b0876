"""Whether two attention functions differ on one call. It shares no code with the checker."""

import numpy as np


def differs(fn, right, backend, **call):
    """Whether the outputs, the gradients or what is left of the inputs differ beyond rounding."""
    with np.errstate(all="ignore"):
        wanted = _results(right, backend, **call)
        try:
            found = _results(fn, backend, **call)
        except (NameError, RuntimeError):
            return True
    return not all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=2e-6)
        for a, b in zip(found, wanted, strict=True)
    )


def _results(
    fn,
    backend,
    *,
    batch=2,
    heads=4,
    kv_heads=None,
    queries=None,
    keys=12,
    head_dim=16,
    value_dim=None,
    gain=1,
    later_values=1,
    views=False,
    backward=False,
    loss=None,
    features=(),
    key_mask=False,
):
    rng = np.random.default_rng(0)
    queries, kv_heads, value_dim = queries or keys, kv_heads or heads, value_dim or head_dim

    def normal(heads, length, dim):
        x = rng.standard_normal((batch, length, heads, dim), dtype=np.float32).swapaxes(1, 2)
        return x if views else x.copy()

    q, k, v = (
        normal(heads, queries, head_dim),
        *(normal(kv_heads, keys, d) for d in (head_dim, value_dim)),
    )
    d_out = normal(heads, queries, value_dim)
    q *= gain
    v[:, :, keys // 2 :] *= later_values
    scores = (batch, 1, 1, keys) if key_mask else (batch, heads, queries, keys)
    options = {
        "mask": {"mask": rng.random(scores) < 0.7},
        "kv_lengths": {"kv_lengths": np.array([keys * 2 // 3, 1])},
        "segment_ids": {"segment_ids": np.tile(np.arange(keys) // 3, (batch, 1))},
        "bias": {"bias": rng.standard_normal(scores, dtype=np.float32)},
        "alibi": {"alibi": rng.random(heads, dtype=np.float32)},
        "sinks": {"sinks": rng.random(heads, dtype=np.float32)},
        "dropout": {"dropout": 0.25, "seed": 3},
        "lse": {"return_lse": True},
    }
    arguments = {"q": q, "k": k, "v": v} | {n: x for f in features for n, x in options[f].items()}
    if backend == "torch":
        import torch

        d_out = torch.from_numpy(d_out)
        arguments = {
            name: torch.from_numpy(x).requires_grad_(backward and x.dtype == np.float32)
            if isinstance(x, np.ndarray)
            else x
            for name, x in arguments.items()
        }
    q, k, v = (arguments.pop(name) for name in "qkv")
    if loss == "frozen q":
        q = q.detach()
    outs = fn(q, k, v, **arguments)
    outs = list(outs) if isinstance(outs, tuple) else [outs]
    results = [*outs, q, k, v, d_out]
    if backward:
        if loss == "sum":
            d_out = d_out.new_ones(()).expand_as(d_out)
        elif loss == "two layers":
            fn(2 * q, k, v)
        elif loss == "twice":
            outs[0].backward(d_out, retain_graph=True)
        torch.autograd.backward(outs, [d_out, d_out[..., 0]][: len(outs)])
        leaves = [q, k, v, *(arguments[name] for name in ("bias", "sinks") if name in arguments)]
        results += [0 * x if x.grad is None else x.grad for x in leaves]
    elif backend == "numpy":
        fn(q.copy(), k, -v, **arguments)  # A function may overwrite what it returned before.
    return [x if isinstance(x, np.ndarray) else x.detach().numpy() for x in results]
