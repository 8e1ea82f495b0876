"""Continuous batching of GPT-2 on a paged cache. A pass mixes prompts' chunks with single steps.

    python examples/serve.py "The cat sat on" "One, two, three," "In the beginning"
    python examples/serve.py --int8 --shared "$(cat story.txt)" " At last" " But then"

It needs `pip install "xattn[examples]"`, and downloads 550 MB of weights on its first run.
"""

import argparse
import time
from collections import deque
from dataclasses import dataclass, field

import gpt2
import numpy as np

import xattn

PAGE_SIZE, HEAD_SIZE = 16, 64


class Pool:
    """The keys and values of every layer, and which pages are free."""

    def __init__(self, pages, int8=False):
        slots = gpt2.LAYERS, 2, pages, PAGE_SIZE, gpt2.HEADS
        self.numbers = np.zeros((*slots, HEAD_SIZE), np.int8 if int8 else np.float32)
        self.scales = np.zeros(slots, np.float32) if int8 else None
        self.free = list(range(pages))

    def allocate(self, count):
        return [self.free.pop() for _ in range(count)]

    def write(self, layer, pages, slots, k, v):
        for which, x in enumerate((k, v)):
            if self.scales is not None:  # each token and head has its own
                scale = np.abs(x).max(-1) / 127 + 1e-30
                self.scales[layer, which][pages, slots] = scale
                x = np.rint(x / scale[..., None])
            self.numbers[layer, which][pages, slots] = x

    def attend(self, layer, q, table, lengths, bounds):
        k_scale, v_scale = (None, None) if self.scales is None else self.scales[layer]
        k, v = self.numbers[layer]
        return xattn.paged_attention(
            q, k, v, table, lengths, cu_seqlens_q=bounds, k_scale=k_scale, v_scale=v_scale
        )


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens are in the pages


def pages_for(tokens):
    return -(-tokens // PAGE_SIZE)


def step(weights, pool, requests, budget):
    """One pass over up to `budget` tokens. Return `(request, token)` for each new token."""
    batch, tokens, positions, counts = [], [], [], []
    # Those that decode go first, and so never wait for a long prompt.
    for request in sorted(requests, key=lambda request: len(request.tokens) - request.cached):
        if chunk := request.tokens[request.cached :][: budget - len(tokens)]:
            batch.append(request)
            counts.append(len(chunk))
            tokens += chunk
            positions += range(request.cached, request.cached + len(chunk))
            request.cached += len(chunk)

    width = max(len(request.pages) for request in batch)
    table = np.array([request.pages + [-1] * (width - len(request.pages)) for request in batch])
    lengths, bounds = np.array([request.cached for request in batch]), np.cumsum([0, *counts])
    # The page and the slot to which each of this pass's tokens is written
    columns, slots = np.divmod(positions, PAGE_SIZE)
    pages = table[np.repeat(np.arange(len(batch)), counts), columns]

    def attend(layer, q, k, v):
        pool.write(layer, pages, slots, k, v)
        return pool.attend(layer, q, table, lengths, bounds)

    hidden = gpt2.transform(weights, np.array(tokens), np.array(positions), attend)
    ready = [n for n, request in enumerate(batch) if request.cached == len(request.tokens)]
    likeliest = gpt2.logits(weights, hidden[bounds[1:][ready] - 1]).argmax(-1)
    return [(batch[n], int(token)) for n, token in zip(ready, likeliest, strict=True)]


def serve(weights, pool, prompts, count, shared=(), budget=64):
    """Return up to `count` new tokens for each prompt. `shared` stands before every one."""
    # Its whole pages are computed once. Each request repeats the rest, since it writes there too.
    common = Request(list(shared[: len(shared) // PAGE_SIZE * PAGE_SIZE]))
    common.pages = pool.allocate(pages_for(len(common.tokens)))
    while common.cached < len(common.tokens):
        step(weights, pool, [common], budget)

    requests = [Request([*shared, *prompt], cached=common.cached) for prompt in prompts]
    ends = {request: len(request.tokens) + count for request in requests}
    waiting, running = deque(requests if count else []), []
    while waiting or running:
        # A request starts when there are pages for all of it, so none has to be thrown out later.
        while waiting and (own := pages_for(ends[waiting[0]] - common.cached)) <= len(pool.free):
            running.append(waiting.popleft())
            running[-1].pages = common.pages + pool.allocate(own)
        for request, token in step(weights, pool, running, budget):
            if token != gpt2.END_OF_TEXT:
                request.tokens.append(token)
            if token == gpt2.END_OF_TEXT or len(request.tokens) == ends[request]:
                running.remove(request)
                pool.free += request.pages[len(common.pages) :]
    pool.free += common.pages
    return [request.tokens[ends[request] - count :] for request in requests]


def main(argv=None):
    parser = argparse.ArgumentParser(description="Continue several prompts at once with GPT-2.")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--shared", default="", help="text that stands before every prompt")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    parser.add_argument("--pages", type=int, default=128, help="in the pool (default: 128)")
    parser.add_argument("--chunk", type=int, default=64, help="tokens in a pass (default: 64)")
    parser.add_argument("--int8", action="store_true", help="keep keys and values in 8 bits")
    args = parser.parse_args(argv)
    for name, least in ("tokens", 0), ("pages", 1), ("chunk", 1):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be {least} or more, got {getattr(args, name)}")

    tokenizer = gpt2.load_tokenizer()
    shared = tokenizer.encode(args.shared).ids
    prompts = [tokenizer.encode(text).ids or [gpt2.END_OF_TEXT] for text in args.prompts]
    longest = len(shared) + max(map(len, prompts)) + args.tokens
    if longest > gpt2.CONTEXT:
        parser.error(f"GPT-2 holds {gpt2.CONTEXT} tokens, and a request would have {longest}")
    if pages_for(longest) > args.pages:
        parser.error(f"a request of {longest} tokens needs --pages {pages_for(longest)} or more")

    weights, pool = gpt2.load_weights("numpy"), Pool(args.pages, args.int8)
    start = time.perf_counter()
    answers = serve(weights, pool, prompts, args.tokens, shared, args.chunk)
    seconds = time.perf_counter() - start
    for prompt, answer in zip(prompts, answers, strict=True):
        print(gpt2.printable(tokenizer.decode([*prompt, *answer])))
    print(f"{sum(map(len, answers)) / seconds:.1f} tokens a second")


if __name__ == "__main__":
    main()
