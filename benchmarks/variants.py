"""Score and mask functions beside their peers, on PyTorch: 12 heads of 64, float32.

    python benchmarks/variants.py [--length N] [--only TEXT] [--seconds N]

It checks that the results agree, then times them in turn, and prints two Markdown tables: xattn's
own functions, and attention-gym's through the drop-in `flex_attention`. A ratio is the peer's time
over xattn's, so above 1 xattn is faster. FlexAttention's block mask is built untimed.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import harness
import torch
from attn_gym import masks as gym_masks
from attn_gym import mods as gym_mods
from harness import Run, duration, mebibytes
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import xattn
from xattn import mods
from xattn._api.checks.call import check_call
from xattn.integrations.torch import _flex
from xattn.integrations.torch import flex_attention as drop_in

HEADS, DEPTH = 12, 64
RADIUS, BLOCK, DENSITY, WINDOW = 3, 128, 0.12, 256
BUCKETS, MAX_DISTANCE, DOCUMENTS = 32, 128, 8

Inputs = list[torch.Tensor]


def against_flex(qkv: Inputs, ours: Any, theirs: Any) -> tuple[Run, Run]:
    length = qkv[0].shape[-2]
    blocks = create_block_mask(theirs, None, None, length, length, "cpu")
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(xattn.attention, *qkv, mask_mod=ours), partial(compiled, *qkv, block_mask=blocks)


def neighborhood(qkv: Inputs) -> tuple[Run, Run]:
    side = math.isqrt(qkv[0].shape[-2])

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (abs(i // side - j // side) <= RADIUS) & (abs(i % side - j % side) <= RADIUS)

    return against_flex(qkv, mods.neighborhood((side, side), RADIUS), near)


def prefix_lm(qkv: Inputs) -> tuple[Run, Run]:
    prefix = qkv[0].shape[-2] // 4
    return against_flex(qkv, mods.prefix_lm(prefix), lambda b, h, i, j: (j <= i) | (j < prefix))


def block_sparse(qkv: Inputs) -> tuple[Run, Run]:
    count = math.ceil(qkv[0].shape[-2] / BLOCK)
    ranks = (torch.rand(count, count) - torch.eye(count)).flatten().argsort().argsort()
    blocks = ranks.reshape(count, count) < max(count, round(DENSITY * count**2))  # diagonal first
    return against_flex(
        qkv, mods.block_sparse(blocks, BLOCK), lambda b, h, i, j: blocks[i // BLOCK, j // BLOCK]
    )


def window(qkv: Inputs) -> tuple[Run, Run]:
    attend = partial(xattn.attention, *qkv)
    return (
        partial(attend, mask_mod=lambda b, h, i, j: (j <= i) & (i - j < WINDOW)),
        partial(attend, window=(WINDOW - 1, 0)),
    )


def t5_buckets(length: int) -> torch.Tensor:
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    distance, half, exact = ahead.abs(), BUCKETS // 2, BUCKETS // 4
    share = torch.log(distance.clamp(min=exact) / exact) / math.log(MAX_DISTANCE / exact)
    grown = (exact + (share * (half - exact)).long()).clamp(max=half - 1)
    return torch.where(distance < exact, distance, grown) + half * (ahead > 0)


def t5_bias(qkv: Inputs) -> tuple[Run, Run]:
    """The peer's buckets are found untimed. Its bias is not, since the table is learnt."""
    *qkv, table = (x.clone().requires_grad_() for x in (*qkv, torch.randn(BUCKETS, HEADS)))
    buckets, d_out = t5_buckets(qkv[0].shape[-2]), torch.randn_like(qkv[0])

    def ours() -> torch.Tensor:
        return xattn.attention(*qkv, score_mod=mods.relative_bias(table, MAX_DISTANCE))

    def theirs() -> torch.Tensor:
        bias = torch.nn.functional.embedding(buckets, table).permute(2, 0, 1)[None]
        return torch.nn.functional.scaled_dot_product_attention(*qkv, attn_mask=bias)

    def train(forward: Run) -> Inputs:
        out = forward()
        return [out.detach(), *torch.autograd.grad(out, (*qkv, table), d_out)]

    return partial(train, ours), partial(train, theirs)


FLEX = "compiled FlexAttention"
# Each case's two runs, its peer and the ratio aimed for.
CASES: dict[str, tuple[Callable[[Inputs], tuple[Run, Run]], str, float]] = {
    f"2-D neighbourhood, radius {RADIUS}": (neighborhood, FLEX, 3),
    "prefix-LM, a quarter prefix": (prefix_lm, FLEX, 2),
    f"{BLOCK}-token blocks, {DENSITY:.0%} dense": (block_sparse, FLEX, 2),
    f"window of {WINDOW} as a `mask_mod`": (window, "xattn's `window=`", 0.8),
    "learnt T5 bias, forward and backward": (t5_bias, "SDPA with the dense bias", 4),
}


class Ported(NamedTuple):
    """A variant as attention-gym writes it, and as options of `xattn.attention`."""

    score_mod: Any
    mask_mod: Any
    options: dict[str, Any]


def gym_window(length: int) -> Ported:
    own = {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j <= WINDOW)}
    return Ported(None, gym_masks.generate_sliding_window(WINDOW), own)


def gym_documents(length: int) -> Ported:
    def causal_within(b: Any, h: Any, i: Any, j: Any, *, ids: Any) -> Any:
        return (ids[i] == ids[j]) & (j <= i)

    cuts = (torch.randperm(length - 1)[: DOCUMENTS - 1] + 1).sort().values
    offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([length])])
    ids = torch.repeat_interleave(offsets.diff())
    mask_mod = gym_masks.generate_doc_mask_mod(gym_masks.causal_mask, offsets)
    return Ported(None, mask_mod, {"mask_mod": partial(causal_within, ids=ids)})


def gym_natten(length: int) -> Ported:
    """Unlike `mods.neighborhood`, it moves the neighbourhood inwards at the border."""
    side, size = math.isqrt(length), 2 * RADIUS + 1

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        xp = i.__array_namespace__()
        row, column = (xp.clip(x, RADIUS, side - 1 - RADIUS) for x in (i // side, i % side))
        return (abs(row - j // side) <= RADIUS) & (abs(column - j % side) <= RADIUS)

    return Ported(None, gym_masks.generate_natten(side, side, size, size), {"mask_mod": near})


def gym_alibi(length: int) -> Ported:
    """Causal, as ALiBi is used: attention-gym's bias grows without bound over later keys."""

    def sloped(score: Any, b: Any, h: Any, i: Any, j: Any, *, slopes: Any) -> Any:
        return score + (j - i) * slopes[h]

    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1) / HEADS)
    own = {"score_mod": partial(sloped, slopes=slopes), "causal": True}
    return Ported(gym_mods.generate_alibi_bias(HEADS), gym_masks.causal_mask, own)


PORTED: dict[str, Callable[[int], Ported]] = {
    f"gym: sliding window of {WINDOW}": gym_window,
    f"gym: {DOCUMENTS} causal documents": gym_documents,
    f"gym: NATTEN, {2 * RADIUS + 1} x {2 * RADIUS + 1}": gym_natten,
    "gym: causal ALiBi": gym_alibi,
}


def overheads(qkv: Inputs, **functions: Any) -> list[str]:
    """What each call spends on checks and tracing, and on the lists of the block mask."""
    read_lists = partial(_flex.as_options, *qkv[:2], scale=None, **functions)
    trace = partial(check_call, dict(zip("qkv", qkv, strict=True)), **read_lists())
    timings = harness.interleave({"trace": trace, "lists": read_lists}, 0)
    return [duration(x.median) for x in timings.values()]


def time_ported(title: str, variant: Ported, qkv: Inputs, seconds: float) -> None:
    length = qkv[0].shape[-2]
    blocks = create_block_mask(variant.mask_mod, None, None, length, length, "cpu")
    functions = {"score_mod": variant.score_mod, "block_mask": blocks}
    leaves, d_out = [x.clone().requires_grad_() for x in qkv], torch.randn_like(qkv[0])

    def train(attend: Callable[..., torch.Tensor], **options: Any) -> Inputs:
        return list(torch.autograd.grad(attend(*leaves, **options), leaves, d_out))

    runs: dict[str, Run] = {
        "ported": partial(drop_in, *qkv, **functions),
        "own": partial(xattn.attention, *qkv, **variant.options),
        "theirs": partial(torch.compile(flex_attention, dynamic=False), *qkv, **functions),
    }
    training: dict[str, Run] = {
        "ported": partial(train, drop_in, **functions),
        "own": partial(train, xattn.attention, **variant.options),
    }
    check_agreement(runs["ported"](), runs["theirs"]())
    check_agreement(runs["own"](), runs["theirs"]())
    check_agreement(training["ported"](), training["own"]())
    ported, own, theirs = (x.median for x in harness.interleave(runs, seconds).values())
    trained, trained_own = (x.median for x in harness.interleave(training, seconds).values())
    forward = duration(ported), duration(theirs), f"{theirs / ported:.2f}x", f"{own / ported:.2f}x"
    both_passes = duration(trained), f"{trained_own / trained:.2f}x"
    harness.print_row(title, *forward, *both_passes, *overheads(qkv, **functions))


def check_agreement(*results: Any) -> None:
    for ours, theirs in zip(*(x if isinstance(x, list) else [x] for x in results), strict=True):
        # The table's gradient sums millions of terms, which the peer adds one by one in float32.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--length", type=int, default=4096, help="tokens; a square number")
    parser.add_argument("--only", default="", help="run the cases whose title holds this text")
    parser.add_argument("--seconds", type=float, default=5, help="the least time for each case")
    parser.add_argument("--targets", action="store_true", help="also print the ratios aimed for")
    args = parser.parse_args()
    if args.length < 1 or math.isqrt(args.length) ** 2 != args.length:
        parser.error(f"--length must be a square number, to fill an image; got {args.length}")

    print(f"{harness.hardware(('torch', 'llvmlite'))}; {args.length} tokens\n")
    columns = "Variant", "xattn", "Added MiB", "Peer", "Its time", "Its added MiB", "Ratio"
    harness.print_header(*columns, *(["Target"] if args.targets else []))
    for title, (make, peer, aim) in CASES.items():
        if args.only not in title:
            continue
        torch.manual_seed(0)
        ours, theirs = make([torch.randn(1, HEADS, args.length, DEPTH) for _ in "qkv"])
        check_agreement(ours(), theirs())
        own, other = harness.interleave({"xattn": ours, peer: theirs}, args.seconds).values()
        own_size, other_size = (mebibytes(harness.added_memory(run)) for run in (ours, theirs))
        times, ratio = [duration(x.median) for x in (own, other)], other.median / own.median
        cells = title, times[0], own_size, peer, times[1], other_size, f"{ratio:.2f}x"
        harness.print_row(*cells, *([f"{aim}x"] if args.targets else []))

    print()
    harness.print_header(
        "Variant", "Drop-in", "Compiled FlexAttention", "Ratio", "Against xattn's spelling",
        "Forward and backward", "Against xattn's spelling", "Tracing",
        "Reading the lists",
    )  # fmt: skip
    for title, port in PORTED.items():
        if args.only in title:
            torch.manual_seed(0)
            qkv = [torch.randn(1, HEADS, args.length, DEPTH) for _ in "qkv"]
            time_ported(title, port(args.length), qkv, args.seconds)


if __name__ == "__main__":
    main()
