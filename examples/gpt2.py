"""GPT-2 in array-API operations, with xattn's KV cache, on any backend.

    python examples/gpt2.py --backend torch "The cat sat on"

It needs `pip install "xattn[examples]"`, and downloads 550 MB of weights on its first run.
"""

import argparse
import importlib.util
import math
import time

from array_api_compat import array_namespace, device
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import xattn

MODEL = "openai-community/gpt2"
LAYERS, HEADS, CONTEXT, END_OF_TEXT = 12, 12, 1024, 50256
BACKENDS = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy"}


def load_tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def load_weights(backend):
    asarray = importlib.import_module(BACKENDS[backend]).asarray
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    # The checkpoint also stores each layer's causal mask, which xattn has no use for.
    return {name: asarray(w) for name, w in weights.items() if not name.endswith(".attn.bias")}


def empty_caches(weights, capacity):
    """Return one cache for each layer."""
    embeddings = weights["wte.weight"]
    like = array_namespace(embeddings).reshape(embeddings[:1, :], (1, HEADS, -1))
    return [
        xattn.KVCache.empty(like, like, capacity=capacity, layout="bshd") for _ in range(LAYERS)
    ]


def forward(weights, tokens, caches):
    """Add a list of T tokens to the caches, and return their final hidden states, (T, 768)."""
    embeddings = weights["wte.weight"]
    xp = array_namespace(embeddings)

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = x - xp.mean(x, axis=-1, keepdims=True)
        x = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def gelu(x):
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    tokens = xp.asarray(tokens, device=device(embeddings))
    positions = caches[0].lengths + xp.arange(tokens.shape[0], device=device(embeddings))
    x = xp.take(embeddings, tokens, axis=0) + xp.take(weights["wpe.weight"], positions, axis=0)
    for index in range(LAYERS):
        layer = f"h.{index}"
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = xp.unstack(xp.reshape(qkv, (x.shape[0], 3, HEADS, -1)), axis=1)
        caches[index] = caches[index].append(k, v)
        heads = caches[index].attend(q)
        x = x + linear(xp.reshape(heads, x.shape), f"{layer}.attn.c_proj")
        hidden = gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x = x + linear(hidden, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f")


def logits(weights, hidden):
    """Return each row's scores for the next token, (T, 50257)."""
    return (weights["wte.weight"] @ hidden.T).T


def generate(weights, prompt, count):
    """Yield up to `count` tokens, each the likeliest after those before it."""
    caches, unread = empty_caches(weights, len(prompt) + count), prompt
    for _ in range(count):
        scores = logits(weights, forward(weights, unread, caches)[-1:, :])
        token = int(array_namespace(scores).argmax(scores))
        if token == END_OF_TEXT:
            return
        unread = [token]
        yield token


def main(argv=None):
    parser = argparse.ArgumentParser(description="Continue a prompt with GPT-2.")
    parser.add_argument("prompt")
    parser.add_argument("--backend", choices=BACKENDS, default="numpy")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    args = parser.parse_args(argv)
    if importlib.util.find_spec(args.backend) is None:
        parser.error(f'{args.backend} is not installed: pip install "xattn[{args.backend}]"')
    if args.tokens < 0:
        parser.error(f"--tokens must be 0 or more, got {args.tokens}")

    tokenizer = load_tokenizer()
    prompt = tokenizer.encode(args.prompt).ids or [END_OF_TEXT]
    if len(prompt) + args.tokens > CONTEXT:
        parser.error(
            f"GPT-2 holds {CONTEXT} tokens, and the prompt's {len(prompt)} with {args.tokens} "
            "more do not fit: shorten the prompt or lower --tokens"
        )
    new, times = [], []
    for token in generate(load_weights(args.backend), prompt, args.tokens):
        new.append(token)
        times.append(time.perf_counter())
    text = tokenizer.decode([*prompt, *new])
    # The model can emit any byte, and a terminal would obey control characters.
    print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text))
    # The first token pays for the prompt, and on JAX the second pays for compiling a step.
    if len(new) > 2:
        print(f"{(len(new) - 2) / (times[-1] - times[1]):.1f} tokens a second")


if __name__ == "__main__":
    main()
