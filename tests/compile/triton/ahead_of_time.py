"""Compiles a call's kernels for a card that is not there, and prints what came out as JSON.

    python tests/compile/triton/ahead_of_time.py 90 bfloat16 128 causal

The dtype `float32-high` stands for float32 with `precision="high"`.

It is a process of its own, since Triton either interprets or compiles from its import on.
Only the driver is replaced: the arguments are bound and specialised as in a real launch.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import xattn
from xattn._api.attention import replays
from xattn._compile.triton import launch, plan, tiles
from xattn._kernels import table
from xattn._kernels import triton as kernel

HEADS, LENGTH = 8, 1024


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def by_score(score, b, h, q_idx, kv_idx, *, table):
    xp = score.__array_namespace__()
    return score + table[xp.astype(score % 9.0, xp.int32)]


def options_of(case, length):
    scored = {"window": (300, 0), "softcap": 30.0, "alibi": meta(HEADS), "dropout": 0.1, "seed": 1}
    documents = {"causal": True, "segment_ids": meta(2, length, dtype=torch.int64)}
    pairs = {"mask": meta(length, length, dtype=torch.bool), "bias": meta(HEADS, length, length)}
    return {
        "causal": {"causal": True},
        "statistics": {"causal": True},
        "decode": {"kv_lengths": meta(2, dtype=torch.int32)},
        "scored": scored,
        "functions": {
            "score_mod": xattn.mods.relative_bias(meta(32, HEADS)),
            "mask_mod": xattn.mods.prefix_lm(meta(2, dtype=torch.int32)),
        },
        "lookup": {"score_mod": partial(by_score, table=meta(9))},
        "padded": {"causal": True, "mask": meta(2, 1, 1, length, dtype=torch.bool)},
        "documents": documents,
        "softcap": {"causal": True, "softcap": 30.0},
        "bias": {"bias": pairs["bias"]},
        "everything": scored | documents | pairs | {"sinks": meta(HEADS), "scale": meta()},
    }[case]


def paged_step(dtype, depth, length, work, stored):
    """Five sequences, which decode or hold `length` tokens of prompts between them."""
    pool = meta(length, 16, 2, depth, dtype=getattr(torch, stored))
    pages, lengths, bounds = (meta(*n, dtype=torch.int32) for n in ((5, length), (5,), (6,)))
    scales = (
        dict.fromkeys(("k_scale", "v_scale"), meta(length, 16, 2)) if pool.itemsize == 1 else {}
    )
    q = meta(5 if work == "decode" else length + 100, HEADS, depth, dtype=dtype)
    with torch.no_grad():
        xattn.paged_attention(
            q, pool, pool, pages, lengths, cu_seqlens_q=bounds, **scales, implementation="triton"
        )


def launches(capability, dtype, depth, case, length=LENGTH, backward=True):
    """What `attention` and its backward pass would launch."""
    found, card = [], tiles.Card(capability, 108, 40 * 2**20)
    kernel._gpu_problem = lambda: None
    plan.card_of = lambda _: card
    launch.Launch.start = lambda start, _: found.append(start)
    for answers in table.answers_by_kind, replays:  # they hold the plans for another card
        answers.clear()
    dtype, _, precision = dtype.partition("-")
    if case.startswith("paged"):
        paged_step(getattr(torch, dtype), depth, length, *case.split("-")[1:])
        return found
    options = options_of(case, length) | {"precision": precision or "highest"}
    q = meta(2, HEADS, 1 if case == "decode" else length, depth, dtype=getattr(torch, dtype))
    k = meta(2, 2, length, depth, dtype=q.dtype)
    if case == "statistics":
        with torch.no_grad():
            xattn.attention_stats(q, k, key_mass=True, implementation="triton", **options)
            xattn.attention_weights(q, k, implementation="triton", **options)
        return found
    with torch.set_grad_enabled(backward and case != "decode"):
        out = xattn.attention(q, k, k, implementation="triton", **options)
    if out.requires_grad:
        out.backward(torch.empty_like(out))
    return found


def compiled(capability, start):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    return start.kernel.function.warmup(*start.arguments, grid=start.grid, **start.kernel.options)


def stored_bytes(modifiers):
    """Summed over the stores to local memory, this is what ptxas calls "spill stores"."""
    return 16 if ".128" in modifiers else 8 if ".64" in modifiers else 4


def describe(capability, start):
    binary, tools = compiled(capability, start), triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [tools.cuobjdump.path, "-sass", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(\w+)(.*?);", text)
    code = [(int(address, 16), name, rest) for address, name, rest in lines]
    loops = [
        (int(target[1], 16), address)
        for address, name, rest in code
        if name == "BRA"
        and (target := re.search(r"0x(\w+)", rest))
        and int(target[1], 16) < address
    ]

    def count(names, first=0, last=code[-1][0]):
        return sum(first <= at <= last and (not names or name in names) for at, name, _ in code)

    products, local = ("HMMA", "HGMMA"), ("LDL", "STL")
    # The loops over tiles: each takes an exponential, and a loop over a head's parts does not.
    loops = [x for x in loops if count((*products, "FFMA"), *x) and count(("MUFU",), *x)]
    inner = [a for a in loops if not any(b != a and a[0] <= b[0] <= b[1] <= a[1] for b in loops)]
    return {
        "name": binary.name.removeprefix("xattn_"),
        "shared_bytes": binary.metadata.shared,
        "spilled_bytes": sum(stored_bytes(rest) for _, name, rest in code if name == "STL"),
        "tensor_core": sorted({name for _, name, _ in code if name in products}),
        "atomics": count(("RED", "REDG", "ATOM", "ATOMG")),
        "loops": [{"instructions": count((), *x), "spills": count(local, *x)} for x in inner],
        # Hopper's products are asynchronous, unless the assembler makes each wait for the last.
        "serialized": sum("DEPBAR" in rest for _, name, rest in code if name == "WARPGROUP")
        >= count(("HGMMA",))
        > 0,
    }


@triton.jit
def _sweep(acc, m, total, q, K, V, stride, rows, start, stop, S, c, N, D, EDGE: tl.constexpr):
    j, d = tl.arange(0, N), tl.arange(0, D)
    for n in range(start, stop, N):
        at = tl.cast(n, tl.int64) * stride + (j[:, None] * stride + d[None, :])
        if EDGE:
            k, v = tl.load(K + at, j[:, None] < S - n, 0), tl.load(V + at, j[:, None] < S - n, 0)
        else:
            k, v = tl.load(K + at), tl.load(V + at)
        s = tl.dot(q, tl.trans(k))
        if EDGE:
            s = tl.where(n + j[None, :] <= rows[:, None], s, float("-inf"))
        top = tl.maximum(m, tl.max(s, 1) * c)
        weights, rescale = tl.exp2(s * c - top[:, None]), tl.exp2(m - top)
        total, m = total * rescale + tl.sum(weights, 1), top
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None])
    return acc, m, total


@triton.jit(do_not_specialize=["S"])
def by_hand(Q, K, V, Out, Lse, stride, S, c, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    """Causal FlashAttention as one writes it in Triton, with no guard of any kind."""
    head, first = tl.program_id(1).to(tl.int64) * S, tl.program_id(0) * M
    rows = first + tl.arange(0, M)
    at = (head + rows[:, None]) * stride + tl.arange(0, D)[None, :]
    q, K, V = tl.load(Q + at, rows[:, None] < S, 0), K + head * stride, V + head * stride
    acc, total = tl.zeros((M, D), tl.float32), tl.zeros((M,), tl.float32)
    m, stop = tl.full((M,), -1e30, tl.float32), tl.minimum(S, first + M)
    acc, m, total = _sweep(acc, m, total, q, K, V, stride, rows, 0, first, S, c, N, D, False)
    acc, m, total = _sweep(acc, m, total, q, K, V, stride, rows, first, stop, S, c, N, D, True)
    tl.store(Out + at, acc / total[:, None], rows[:, None] < S)
    tl.store(Lse + head + rows, m + tl.log2(total), rows < S)


def launch_by_hand(capability, dtype, depth):
    config = tiles.choose_config("merge", capability, dtype, depth, tiles.Work.PLAIN)
    x = meta(LENGTH, depth, dtype=getattr(torch, dtype))
    arguments = [x, x, x, x, meta(LENGTH), depth, LENGTH, 0.1, config.rows, config.keys, depth]
    options = config.options() | {"enable_fp_fusion": True}
    return launch.Launch(launch.DeviceKernel(by_hand, options), (1, 1, 1), arguments)


def report(capability, dtype, depth, case):
    if case == "by-hand":
        return [describe(capability, launch_by_hand(capability, dtype, depth))]
    first = launches(capability, dtype, depth, case)
    found = [describe(capability, start) for start in first]
    known = {id(compiled(capability, start)) for start in first}
    for length in (65, 1001, 4096):
        again = launches(capability, dtype, depth, case, length)
        for described, start in zip(found, again, strict=True):
            is_new = id(compiled(capability, start)) not in known
            described["recompiled"] = described.get("recompiled", False) or is_new
    return found


if __name__ == "__main__":
    words = sys.argv[1:]
    for capability, dtype, depth, case in zip(*[iter(words)] * 4, strict=True):
        print(json.dumps(report(int(capability), dtype, int(depth), case)), flush=True)
