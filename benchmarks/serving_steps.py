"""The steps that `serving.py` races, each against its peers and the time to read its bytes.

Unless a row says otherwise: 8 sequences of 4,096 keys, 32 heads over 8 of 128, bfloat16 tensors,
and shuffled pages of 16 tokens.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import harness
import torch
from harness import Run, duration, mebibytes, print_header, print_row
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import xattn

SEQUENCES, KEYS, HEADS, KV_HEADS, DEPTH, PAGE_SIZE = 8, 4096, 32, 8, 128, 16


class Race(NamedTuple):
    ours: Run
    peers: dict[str, Run]  # each gives the same numbers in the same order
    read: list[Tensor]  # as many bytes as a step cannot do without
    tolerance: float = 0.02


Races = Iterator[tuple[str, Callable[[], Race]]]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def batch(
    keys: int,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    depth: int = DEPTH,
    **dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """One query for each sequence, and contiguous k and v, all in "bhsd"."""
    k, v = normal(2, SEQUENCES, kv_heads, keys, depth, **dtype)
    return normal(SEQUENCES, heads, 1, depth, **dtype), k, v


def in_pages(k: Tensor, v: Tensor, page_size: int = PAGE_SIZE) -> tuple[Tensor, ...]:
    """The pools, the table and the lengths."""
    sequences, heads, keys, depth = k.shape
    order = torch.randperm(sequences * keys // page_size)
    pools = [x.transpose(1, 2).reshape(-1, page_size, heads, depth)[order] for x in (k, v)]
    return *pools, order.argsort().view(sequences, -1).int(), torch.full((sequences,), keys)


def paged_step(keys: int, **sizes: object) -> Race:
    q, k, v = batch(keys, **sizes)
    by_token = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    peers = {
        "xattn, contiguous": partial(xattn.attention, q, k, v),
        "xattn, contiguous, by token": partial(xattn.attention, *by_token, layout="bshd"),
        "SDPA, contiguous": partial(sdpa, q, k, v, enable_gqa=True),
    }
    return Race(partial(xattn.paged_attention, q[:, :, 0], *in_pages(k, v)), peers, [k, v])


def head_major_step(keys: int) -> Race:
    q, k, v = batch(keys)
    *pools, table, lengths = in_pages(k, v)
    views = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in pools]
    peers = {"xattn, contiguous": partial(xattn.attention, q, k, v)}
    return Race(partial(xattn.paged_attention, q[:, :, 0], *views, table, lengths), peers, [k, v])


def contiguous_step(keys: int, **sizes: object) -> Race:
    _, peers, read, _ = paged_step(keys, **sizes)
    return Race(peers["xattn, contiguous"], {"SDPA": peers["SDPA, contiguous"]}, read)


def eight_bits(keys: int, dtype: torch.dtype) -> Race:
    q, k, v = batch(keys)
    *pools, table, lengths = in_pages(k, v)
    most = 127 if dtype == torch.int8 else 448
    scales = [x.abs().amax(-1).float() / most for x in pools]
    scaled = [x / scale[..., None] for x, scale in zip(pools, scales, strict=True)]
    small = [(x.round() if dtype == torch.int8 else x).to(dtype) for x in scaled]
    step = partial(xattn.paged_attention, q[:, :, 0], block_table=table, kv_lengths=lengths)
    ours = partial(step, *small, k_scale=scales[0], v_scale=scales[1])
    return Race(ours, {"bfloat16 pages": partial(step, *pools)}, small + scales, tolerance=0.05)


def packed_step(keys: int) -> Race:
    q, k, v = (x.transpose(1, 2).contiguous() for x in batch(keys))
    bounds, packed = torch.arange(SEQUENCES + 1), [x.flatten(0, 1) for x in (q, k, v)]
    peers = {"The batched call": partial(xattn.attention, q, k, v, layout="bshd")}
    return Race(partial(xattn.varlen_attention, *packed, bounds, bounds * keys), peers, [k, v])


def mixed_step(keys: int, chunk: int) -> Race:
    _, k, v = batch(keys)
    *pools, table, lengths = in_pages(k, v)
    last = SEQUENCES - 1
    q, bounds = normal(last + chunk, HEADS, DEPTH), torch.tensor([*range(SEQUENCES), last + chunk])

    def apart() -> list[Tensor]:
        rest = table[last:], lengths[last:]
        steps = xattn.paged_attention(q[:last], *pools, table[:last], lengths[:last])
        return [steps, xattn.paged_attention(q[last:], *pools, *rest, cu_seqlens_q=[0, chunk])]

    ours = partial(xattn.paged_attention, q, *pools, table, lengths, cu_seqlens_q=bounds)
    return Race(ours, {"The two calls apart": apart}, [k, v])


def picked_keys(keys: int, picks: int) -> Race:
    q, k, v = batch(keys)
    *pools, table, _ = in_pages(k, v, page_size=1)
    picked = torch.rand(SEQUENCES, keys).topk(picks).indices
    mask = torch.zeros(SEQUENCES, keys, dtype=torch.bool).scatter(1, picked, True)[:, None, None]
    rest = table.gather(1, picked), torch.full((SEQUENCES,), picks)
    peers = {"The same as a mask": partial(xattn.attention, q, k, v, mask=mask)}
    read = [x[: SEQUENCES * picks] for x in pools]
    return Race(partial(xattn.paged_attention, q[:, :, 0], *pools, *rest), peers, read)


def paged(smaller: int) -> Races:
    keys, equal = (
        KEYS // smaller,
        {"heads": 12, "kv_heads": 12, "depth": 64, "dtype": torch.float32},
    )
    yield "A paged step", partial(paged_step, keys)
    yield "Pages held as `(Hkv, 16, D)`", partial(head_major_step, keys)
    yield "int8 pages", partial(eight_bits, keys, torch.int8)
    yield "float8 pages", partial(eight_bits, keys, torch.float8_e4m3fn)
    yield "`varlen_attention`, one query a sequence", partial(packed_step, keys)
    yield "7 steps and a chunk of 512, in one call", partial(mixed_step, keys, 512 // smaller)
    yield "256 of 8,192 keys, as pages of one token", partial(picked_keys, 2 * keys, 256 // smaller)
    yield "float32, 12 equal heads of 64, 1,024 keys", partial(paged_step, keys // 4, **equal)
    yield "The same, contiguous", partial(contiguous_step, keys // 4, **equal)


def cache_slots(keys: int, counts: list[int]) -> Race:
    _, k, v = batch(keys)
    q, new = normal(SEQUENCES, HEADS, max(counts), DEPTH), k[:, :, : max(counts)]
    cache = xattn.KVCache.empty(k, v, capacity=keys + max(counts)).append(k, v)
    cache = cache.append(new, new, counts=counts)
    busy = [(slot, count) for slot, count in enumerate(counts) if count]

    def ours() -> list[Tensor]:
        out = cache.attend(q)
        return [out[slot, :, :count] for slot, count in busy]

    def each(slot: int, count: int) -> Tensor:
        own = (x[slot, :, : keys + count] for x in (cache.keys, cache.values))
        return xattn.attention(q[slot, :, :count], *own, causal=True)

    peers = {"A call for each busy slot": lambda: [each(*x) for x in busy]}
    return Race(ours, peers, [k[: len(busy)], v[: len(busy)]])


def shared_prefix(keys: int) -> Race:
    q, k, v = batch(keys)
    copies = [x[:1].repeat(SEQUENCES, 1, 1, 1) for x in (k, v)]
    peers = {"A copy for each sequence": partial(xattn.attention, q, *copies)}
    return Race(partial(xattn.attention, q, k[:1], v[:1]), peers, [k[:1], v[:1]])


def slots(smaller: int) -> Races:
    keys, chunk = KEYS // smaller, 128 // smaller
    yield "`KVCache`: 2 slots decode, 6 are idle", partial(cache_slots, keys, [1, 1, *[0] * 6])
    yield "`KVCache`: 7 decode, 1 takes 128 tokens", partial(cache_slots, keys, [*[1] * 7, chunk])
    yield "Keys that are broadcast over the batch", partial(shared_prefix, keys)


TABLES = {"paged": paged, "slots": slots}


def numbers(result: Tensor | list[Tensor]) -> Tensor:
    parts = [result] if isinstance(result, Tensor) else result
    return torch.cat([x.flatten() for x in parts]).float()


def read(arrays: list[Tensor]) -> None:
    """PyTorch's sum of int64 runs at the speed of memory."""
    for x in arrays:
        x.view(-1).view(torch.int64).sum()


def report(races: Races, wanted: str, rounds: int) -> None:
    """A ratio is the peer's time over xattn's."""
    print_header("Work", "xattn", "Reading the bytes", "Adds, MiB", "Peer", "Its time", "Ratio")
    for name, make in races:
        if wanted not in name:
            continue
        torch.manual_seed(0)
        race = make()
        found = numbers(race.ours())
        for peer in race.peers.values():
            error = (numbers(peer()) - found).norm() / found.norm()
            assert error < race.tolerance, f"{name}: the results differ by {error:.3g}"
        runs = {"ours": race.ours, "read": partial(read, race.read), **race.peers}
        times = {key: x.median for key, x in harness.interleave(runs, 0, rounds).items()}
        memory = mebibytes(harness.added_memory(race.ours))
        own = [name, duration(times["ours"]), duration(times["read"]), memory]
        for peer in race.peers:
            print_row(*own, peer, duration(times[peer]), f"{times[peer] / times['ours']:.2f}x")
            own = [""] * len(own)
