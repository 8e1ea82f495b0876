"""Train a one-layer causal character model on each backend, from the same weights and seeds.

    python examples/train.py

PyTorch and JAX differentiate the model themselves. NumPy has no autodiff, so its backward pass is
written out around `xattn.attention_vjp`. Dropout is seeded, so the three losses stay together.
"""

import argparse
import importlib.util

import numpy as np
from array_api_compat import array_namespace

import xattn

TEXT = (
    "a query looks back along the keys and takes from each value what the match is worth. "
    "no query looks ahead, so the model must guess each letter from the letters before it."
)
ALPHABET = sorted(set(TEXT))
BATCH, LENGTH, WIDTH, HEADS = 5, 32, 32, 4
LEARNING_RATE = 0.5
ATTENTION = {"causal": True, "dropout": 0.1, "alibi": [1.0, 0.5, 0.25, 0.125], "layout": "bshd"}


def make_data():
    """Return one-hot inputs and the letters that follow them, each (BATCH, LENGTH, letters)."""
    letters = np.eye(len(ALPHABET), dtype=np.float32)[[ALPHABET.index(c) for c in TEXT]]
    return [letters[n : n + BATCH * LENGTH].reshape(BATCH, LENGTH, -1) for n in (0, 1)]


def make_weights():
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(("q", "k", "v"), (WIDTH, WIDTH))
    shapes |= {"embed": (len(ALPHABET), WIDTH), "read": (WIDTH, len(ALPHABET))}
    return {name: 0.2 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def embed(weights, inputs):
    """Return x, (BATCH, LENGTH, WIDTH), and its q, k and v in heads."""
    x = inputs @ weights["embed"]
    return x, [(x @ weights[name]).reshape(BATCH, LENGTH, HEADS, -1) for name in "qkv"]


def log_softmax(logits):
    xp = array_namespace(logits)
    logits = logits - xp.max(logits, axis=-1, keepdims=True)
    return logits - xp.log(xp.sum(xp.exp(logits), axis=-1, keepdims=True))


def loss_of(weights, inputs, targets, seed):
    x, qkv = embed(weights, inputs)
    hidden = x + xattn.attention(*qkv, seed=seed, **ATTENTION).reshape(x.shape)
    return -(targets * log_softmax(hidden @ weights["read"])).sum() / (BATCH * LENGTH)


def numpy_loss_and_gradients(weights, inputs, targets, seed):
    x, qkv = embed(weights, inputs)
    out, pullback = xattn.attention_vjp(*qkv, seed=seed, **ATTENTION)
    hidden = x + out.reshape(x.shape)
    log_p = log_softmax(hidden @ weights["read"])

    def over_tokens(a, b):
        return np.einsum("bti,btj->ij", a, b)

    d_logits = (np.exp(log_p) - targets) / (BATCH * LENGTH)
    gradients = {"read": over_tokens(hidden, d_logits)}
    d_x = d_logits @ weights["read"].T
    for name, d in zip("qkv", pullback(d_x.reshape(out.shape)), strict=True):
        gradients[name] = over_tokens(x, d.reshape(x.shape))
        d_x = d_x + d.reshape(x.shape) @ weights[name].T
    gradients["embed"] = over_tokens(inputs, d_x)
    return -(targets * log_p).sum() / (BATCH * LENGTH), gradients


def load(backend):
    """Return how this backend makes an array, and how it gets `(loss, gradients)`."""
    if backend == "torch":
        import torch

        return torch.asarray, lambda *args: torch.func.grad_and_value(loss_of)(*args)[::-1]
    if backend == "jax":
        import jax

        # The seed is traced, so one compilation serves every step.
        return jax.numpy.asarray, jax.jit(jax.value_and_grad(loss_of))
    return np.asarray, numpy_loss_and_gradients


def train(backend, steps, seed=0):
    """Return the loss at each step of gradient descent."""
    asarray, loss_and_gradients = load(backend)
    weights = {name: asarray(w) for name, w in make_weights().items()}
    inputs, targets = map(asarray, make_data())
    losses = []
    for step in range(steps):
        loss, gradients = loss_and_gradients(weights, inputs, targets, seed + step)
        weights = {name: w - LEARNING_RATE * gradients[name] for name, w in weights.items()}
        losses.append(float(loss))
    return losses


def main(argv=None):
    installed = [name for name in ("numpy", "torch", "jax") if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description="Train a tiny causal model on each backend.")
    parser.add_argument("--backend", choices=installed, help="default: all that are installed")
    parser.add_argument("--steps", type=int, default=30, help="default: 30")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be 1 or more, got {args.steps}")

    backends = [args.backend] if args.backend else installed
    curves = [train(backend, args.steps) for backend in backends]
    print("step" + "".join(f"{backend:>10}" for backend in backends))
    for step, losses in enumerate(zip(*curves, strict=True), start=1):
        print(f"{step:4}" + "".join(f"{loss:10.5f}" for loss in losses))


if __name__ == "__main__":
    main()
