"""GPT-2 in array-API operations, with xattn's KV cache, on any backend.

    python examples/gpt2.py --backend torch "The cat sat on"
    python examples/gpt2.py --beams 4 "The cat sat on"
    python examples/gpt2.py --draft 4 "One fish, two fish, red fish, blue fish. One fish,"

It needs `pip install "xattn[examples]"`, and downloads 550 MB of weights on its first run.
"""

import argparse
import importlib.util
import math
import time

import numpy as np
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


def empty_caches(weights, capacity, batch=()):
    """Return one cache for each layer. `batch` is () or (1,)."""
    embeddings = weights["wte.weight"]
    like = array_namespace(embeddings).reshape(embeddings[:1, :], (*batch, 1, HEADS, -1))
    return [
        xattn.KVCache.empty(like, like, capacity=capacity, layout="bshd") for _ in range(LAYERS)
    ]


def forward(weights, tokens, caches):
    """Add tokens (..., T) to the caches, and return their final hidden states, (..., T, 768)."""
    embeddings = weights["wte.weight"]
    xp = array_namespace(embeddings)

    def attend(layer, q, k, v):
        caches[layer] = caches[layer].append(k, v)
        return caches[layer].attend(q)

    tokens = xp.asarray(tokens, device=device(embeddings))
    steps = xp.arange(tokens.shape[-1], device=device(embeddings))
    return transform(weights, tokens, caches[0].lengths[..., None] + steps, attend)


def transform(weights, tokens, positions, attend):
    """The model. `attend(layer, q, k, v)` takes arrays (..., T, heads, 64), and keeps k and v."""
    xp = array_namespace(tokens)

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = x - xp.mean(x, axis=-1, keepdims=True)
        x = x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def gelu(x):
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for index in range(LAYERS):
        layer = f"h.{index}"
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = xp.unstack(xp.reshape(qkv, (*x.shape[:-1], 3, HEADS, -1)), axis=-3)
        heads = attend(index, q, k, v)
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


def guess(tokens, count):
    """Return up to `count` tokens that followed the last one when it last occurred."""
    earlier = [at for at, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    return tokens[earlier[-1] + 1 :][:count] if earlier else []


def speculate(weights, prompt, count, draft):
    """Yield the tokens of `generate`, checking up to `draft` guessed ones in each pass."""
    total = len(prompt) + count
    caches, tokens, unread = empty_caches(weights, total), list(prompt), list(prompt)
    while len(tokens) < total:
        guesses = guess(tokens, min(draft, total - len(tokens) - 1))
        hidden = forward(weights, unread + guesses, caches)[len(unread) - 1 :, :]
        likeliest = np.asarray(logits(weights, hidden)).argmax(-1).tolist()
        # The row after a wrong guess continues the wrong text, so it and the later ones are lost.
        for token, guessed in zip(likeliest, [*guesses, None], strict=True):
            if token == END_OF_TEXT:
                return
            tokens.append(token)
            yield token
            if token != guessed:
                break
        caches, unread = [cache.truncate(len(tokens) - 1) for cache in caches], tokens[-1:]


def beam_search(weights, prompt, count, width):
    """Return the likeliest `count` tokens that `width` beams find. None of them ends the text."""
    caches, unread = empty_caches(weights, len(prompt) + count, batch=(1,)), [prompt]
    beams, totals = [[]], np.zeros(1)
    for _ in range(count):
        scores = np.asarray(logits(weights, forward(weights, unread, caches)[:, -1, :]))
        scores = scores - np.logaddexp.reduce(scores, -1, float, keepdims=True) + totals[:, None]
        scores[:, END_OF_TEXT] = -np.inf
        best = np.argsort(-scores, axis=None)[:width]
        parents, tokens = np.unravel_index(best, scores.shape)
        totals, unread = scores[parents, tokens], tokens[:, None].tolist()
        beams = [beams[parent] + new for parent, new in zip(parents, unread, strict=True)]
        caches = [cache.select(parents) for cache in caches]
    return beams[0]


def printable(text):
    """The model can emit any byte, and a terminal would obey control characters."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Continue a prompt with GPT-2.")
    parser.add_argument("prompt")
    parser.add_argument("--backend", choices=BACKENDS, default="numpy")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    method = parser.add_mutually_exclusive_group()
    method.add_argument("--beams", type=int, metavar="N", help="search with N beams")
    method.add_argument("--draft", type=int, metavar="N", help="check N guessed tokens a pass")
    args = parser.parse_args(argv)
    for name in ("beams", "draft"):
        if (number := getattr(args, name)) is not None and not 1 <= number <= 64:
            parser.error(f"--{name} must lie between 1 and 64, got {number}")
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
    task, new, times = (load_weights(args.backend), prompt, args.tokens), [], []
    if args.beams:
        tokens = beam_search(*task, args.beams)
    else:
        tokens = speculate(*task, args.draft) if args.draft else generate(*task)
    for token in tokens:
        new.append(token)
        times.append(time.perf_counter())
    print(printable(tokenizer.decode([*prompt, *new])))
    # The first token pays for the prompt, and on JAX the second pays for compiling a step.
    # The other two methods give their tokens in bursts.
    if len(new) > 2 and not (args.beams or args.draft):
        print(f"{(len(new) - 2) / (times[-1] - times[1]):.1f} tokens a second")


if __name__ == "__main__":
    main()
