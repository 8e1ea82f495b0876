"""The rows of the GPU's speed table, with their peers and targets. `gpu.py` runs them.

A title's part before the comma names the group in whose process the case runs.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from contenders import Work, flex, jax_nn, on_torch, sdpa, xattn_torch
from harness import Run
from speed import Case, Contender

import xattn

PAGE_SIZE = 16


def cuda_cases(device: str) -> list[Case]:
    lengths = (4096, 16384) if device == "cuda" else (128,)
    return [
        *training_cases(device, lengths),
        *precision_cases(device, lengths[0]),
        *paged_cases(device, lengths),
        stats_case(device, lengths[0]),  # the peer's scores are quadratic
    ]


def group_of(case: Case) -> str:
    return f"{case.backend} {case.title.partition(',')[0]}"


def sdpa_kernel(name: str, device: str) -> Contender:
    return partial(sdpa, kernel=name if device == "cuda" else None)


def training_cases(device: str, lengths: tuple[int, ...]) -> list[Case]:
    flash, cudnn = (sdpa_kernel(name, device) for name in ("FLASH_ATTENTION", "CUDNN_ATTENTION"))
    compiled_flex = {"compiled FlexAttention": (flex, 1.0)}
    groups = [
        ("PyTorch", "causal", {}, {"SDPA, flash": (flash, 0.95), "SDPA, cuDNN": (cudnn, 0.95)}),
        ("PyTorch", "softcap", {"softcap": 50.0}, compiled_flex),
        ("PyTorch", "ALiBi", {"alibi": True}, compiled_flex),
        ("PyTorch", "window of 1024", {"window": 1024}, compiled_flex),
        ("PyTorch", "7 documents", {"documents": 7}, compiled_flex),
        ("PyTorch", "dropout", {"dropout": 0.1}, {"SDPA, flash": (flash, 0.8)}),
        ("JAX", "causal", {}, {"jax.nn, cuDNN": (jax_nn, 0.95)}),
    ]
    cases = []
    for backend, name, options, peers in groups:
        # FlexAttention has no backward pass on a CPU.
        passes = (False, True) if device == "cuda" or peers is not compiled_flex else (False,)
        for length, backward in product(lengths, passes):
            work = Work((1, 16, length, 128), device=device, dtype="bfloat16", backward=backward)
            title = f"{name}, {length} tokens" + ", with backward" * backward
            cases.append(Case(backend, title, replace(work, **options), peers))
    return cases


def precision_cases(device: str, length: int) -> list[Case]:
    kernel = "triton" if device == "cuda" else "auto"  # on a GPU, "auto" gives this call to SDPA

    def at(precision: str, work: Work) -> Run:
        options = {"causal": True, "precision": precision, "implementation": kernel}
        return on_torch(work, partial(xattn.attention, **options))

    peers = {
        'xattn, precision="highest"': (partial(at, "highest"), None),
        "SDPA, efficient": (sdpa_kernel("EFFICIENT_ATTENTION", device), None),
    }
    cases = []
    for depth, backward in product((64, 128), (False, True)):
        work = Work((1, 16, length, depth), device=device, backward=backward)
        title = f'precision="high", float32, D = {depth}, {length} tokens'
        title += ", with backward" * backward
        cases.append(Case("PyTorch", title, work, peers, partial(at, "high")))
    return cases


def paged_cases(device: str, lengths: tuple[int, ...]) -> list[Case]:
    peers = {"xattn, contiguous": (xattn_torch, None), "SDPA, contiguous": (sdpa, None)}
    cases = []
    for length in lengths:
        work = Work((8, 32, length, 128), kv_heads=8, decode=True, device=device, dtype="bfloat16")
        title = f"paged decoding, 8 x {length} keys in pages of {PAGE_SIZE}"
        cases.append(Case("PyTorch", title, work, peers, xattn_paged))
    return cases


def xattn_paged(work: Work) -> Run:
    """The keys and values of the work, in pages that are shuffled over the pool."""
    import torch

    batch, _, length, depth = work.shape
    order = torch.randperm(batch * length // PAGE_SIZE, generator=torch.Generator().manual_seed(0))
    k_pages, v_pages = (
        torch.from_numpy(x.swapaxes(1, 2).reshape(len(order), PAGE_SIZE, -1, depth))[order]
        for x in work.arrays()[1:3]
    )
    pools = [x.to(work.device, getattr(torch, work.dtype)) for x in (k_pages, v_pages)]
    table = order.argsort().reshape(batch, -1).to(work.device, torch.int32)
    lengths = torch.full((batch,), length, dtype=torch.int32, device=work.device)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return xattn.paged_attention(q[:, :, 0], *pools, table, lengths)[:, :, None]

    return on_torch(work, attend)


class ScoresOnly(Work):
    def flops(self) -> float:
        return super().flops() / 2  # there is no product with v


def stats_case(device: str, length: int) -> Case:
    work = ScoresOnly((1, 16, length, 128), device=device, dtype="bfloat16")
    peers = {"naive PyTorch": (naive_stats, None)}
    return Case("PyTorch", f"statistics, {length} tokens", work, peers, xattn_stats)


def xattn_stats(work: Work) -> Run:
    """lse, the largest score and the entropy."""
    return on_torch(work, lambda q, k, v: xattn.attention_stats(q, k, causal=True)[:3])


def naive_stats(work: Work) -> Run:
    import torch

    length, depth = work.shape[2:]
    hidden = torch.ones(length, length, dtype=torch.bool, device=work.device).triu(1)

    def stats(q: Any, k: Any, v: Any) -> Any:
        scores = (q @ k.mT).float().mul_(depth**-0.5).masked_fill_(hidden, -torch.inf)
        return scores.logsumexp(-1), scores.amax(-1), torch.special.entr(scores.softmax(-1)).sum(-1)

    return on_torch(work, stats)
