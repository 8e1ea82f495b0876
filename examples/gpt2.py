"""GPT-2 in array-API operations and xattn, on any backend.

    python examples/gpt2.py --backend torch "The cat sat on"

It needs `pip install "xattn[examples]"`, and downloads 550 MB of weights on its first run.
"""

import argparse
import importlib.util
import math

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


def forward(weights, tokens):
    """Return the final hidden states, (T, 768), of a list of T tokens."""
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
    x = xp.take(embeddings, tokens, axis=0) + weights["wpe.weight"][: tokens.shape[0], :]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        q, k, v = xp.unstack(xp.reshape(qkv, (x.shape[0], 3, HEADS, -1)), axis=1)
        heads = xattn.attention(q, k, v, causal=True, layout="bshd")
        x = x + linear(xp.reshape(heads, x.shape), f"{layer}.attn.c_proj")
        hidden = gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
        x = x + linear(hidden, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f")


def logits(weights, hidden):
    """Return each row's scores for the next token, (T, 50257)."""
    return (weights["wte.weight"] @ hidden.T).T


def generate(weights, prompt, count):
    """Yield up to `count` tokens, each the likeliest after those before it."""
    tokens = list(prompt)
    for _ in range(count):
        # JAX compiles anew for each shape, so pad to a round length: no token sees later ones.
        hidden = forward(weights, tokens + [END_OF_TEXT] * (-len(tokens) % 32))
        scores = logits(weights, hidden[len(tokens) - 1, :][None, :])
        token = int(array_namespace(scores).argmax(scores))
        if token == END_OF_TEXT:
            return
        tokens.append(token)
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
    new = generate(load_weights(args.backend), prompt, args.tokens)
    text = tokenizer.decode([*prompt, *new])
    # The model can emit any byte, and a terminal would obey control characters.
    print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text))


if __name__ == "__main__":
    main()
