"""`check_decoding` and `compare` on GPT-2: each passes right code, and locates a planted bug.

    python examples/check_gpt2.py

It needs `pip install "xattn[examples,transformers]"`, and downloads 550 MB on its first run.
"""

import gpt2
import numpy as np
import torch
import transformers

from xattn.conformance import check_decoding, compare

TEXT = "The keeper climbed the stairs every evening and trimmed the wick."


def transformers_step(model, skip_at=None):
    """A step with transformers' cache. With `skip_at`, the loop skips that position."""

    def step(tokens, cache):
        cache = transformers.DynamicCache(config=model.config) if cache is None else cache
        start = cache.get_seq_length()
        positions = start + torch.arange(tokens.shape[1])[None]
        if skip_at is not None and start >= skip_at:
            positions += 1
        return model(tokens, cache, position_ids=positions, use_cache=True), cache

    return step


def kv_cache_step(weights, capacity, restart_at=None):
    """A step with `xattn.KVCache`. With `restart_at`, a cache that long is dropped, not grown."""

    def step(tokens, caches):
        if caches is None or int(caches[0].lengths) == restart_at:
            caches = gpt2.empty_caches(weights, capacity)
        return gpt2.forward(weights, tokens, caches), caches

    return step


class Tap:
    """A cache that also keeps what attention gives."""

    def __init__(self, cache):
        self.cache, self.lengths = cache, cache.lengths

    def append(self, k, v):
        return Tap(self.cache.append(k, v))

    def attend(self, q):
        self.output = self.cache.attend(q)
        return self.output


def every_layer(weights, tokens):
    """The output of each layer's attention, and the final hidden states."""
    taps = [Tap(cache) for cache in gpt2.empty_caches(weights, len(tokens))]
    hidden = gpt2.forward(weights, tokens, taps)
    return {"attention": [tap.output for tap in taps], "hidden": hidden}


def faulty_port(weights, tokens):
    """A port that reads one weight of layer 7 from the wrong norm."""
    return every_layer(weights | {"h.7.ln_1.weight": weights["h.7.ln_2.weight"]}, tokens)


def reports():
    """Yield a title and a report for each of the six runs."""
    tokens = np.array(gpt2.load_tokenizer().encode(TEXT).ids)
    model, ids = transformers.GPT2Model.from_pretrained(gpt2.MODEL).eval(), torch.tensor(tokens)
    for title, skip_at in (("transformers' cache", None), ("it skips position 9", 9)):
        yield title, check_decoding(model, transformers_step(model, skip_at), ids[None])

    weights = gpt2.load_weights("numpy")

    def full(tokens):
        return gpt2.forward(weights, tokens, gpt2.empty_caches(weights, len(tokens)))

    for title, restart_at in (("KVCache", None), ("it restarts at 8 tokens", 8)):
        yield title, check_decoding(full, kv_cache_step(weights, len(tokens), restart_at), tokens)

    for title, port in (("NumPy and PyTorch", every_layer), ("a faulty port", faulty_port)):
        yield title, compare(every_layer, port, weights, tokens, backends=("numpy", "torch"))


if __name__ == "__main__":
    for title, report in reports():
        print(f"== {title}\n{report}\n")
