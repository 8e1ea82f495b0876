"""Times the Triton kernels with other tiles, to choose those of `_compile/triton/tiles.py`.

    python benchmarks/gpu_tiles.py [--only TEXT]

All cores compile the candidates, and then each is checked and timed alone.
"""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import harness
import torch

import xattn
from xattn._api.attention import replays
from xattn._compile.triton import launch, tiles
from xattn._compile.triton.tiles import Config, Loop
from xattn._kernels import table

HEADS, LENGTH = 16, 8192
SHORT = 1024  # no kernel depends on the length, so a short call compiles it
KERNELS = {
    "merge": ("by_rows",),
    "split": ("split_keys", "merge_splits"),
    "add by rows": ("by_rows",),
    "add by keys": ("prepare_rows", "by_keys"),
}


class Case(NamedTuple):
    options: str
    dtype: str  # or "high", for float32 with precision="high"
    depth: int
    loop: Loop

    def __str__(self) -> str:
        return f"{self.options}, {self.dtype}, D = {self.depth}, {self.loop}"


def cases() -> Iterator[Case]:
    calls = [("causal", "bfloat16", depth) for depth in (64, 128, 256)]
    calls += [(x, "bfloat16", 128) for x in ("softcap", "alibi", "documents", "dropout", "bias")]
    calls += [("softcap", "bfloat16", 64), ("softcap", "bfloat16", 256)]
    calls += product(["causal"], ("float32", "high"), (64, 128))
    for call, loop in product(calls, ("merge", "add by rows", "add by keys")):
        yield Case(*call, loop)
    for options, depth in product(("decoding", "paged"), (64, 128)):
        yield Case(options, "bfloat16", depth, "split")


def candidates(case: Case) -> list[Config]:
    """A shape is the side that stays put, the side that the loop moves along, warps and stages."""
    if case.loop == "split":
        shapes = [(16, 32, 2, 4), (16, 64, 2, 3), (16, 64, 4, 2), (16, 64, 4, 4), (16, 128, 4, 2)]
        shapes += [(16, 128, 4, 3), (16, 128, 8, 3)]
    elif case.dtype == "float32":
        shapes = [(32, 32, 4, 2), (64, 32, 4, 2), (64, 32, 8, 2), (64, 64, 8, 2), (128, 32, 8, 2)]
    elif case.dtype == "high":
        shapes = [(64, 32, 4, 2), (64, 64, 4, 2), (128, 32, 8, 2), (128, 64, 8, 2), (128, 16, 8, 2)]
    elif case.depth > 128:
        shapes = [(64, 32, 4, 2), (64, 64, 4, 2), (64, 64, 8, 2), (128, 32, 8, 2), (128, 64, 8, 2)]
    else:
        shapes = [(64, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3)]
        shapes += [(64, 128, 4, 2), (128, 128, 8, 2), (128, 128, 8, 3)]
    if case.loop == "add by keys":
        shapes = [(inner, outer, *rest) for outer, inner, *rest in shapes]
    extra = {"float32": {"part": 32, "registers": 255}, "high": {"registers": 255}}
    return [Config(*shape, **extra.get(case.dtype, {})) for shape in shapes]


def make_call(case: Case, length: int) -> Callable[[], Any]:
    torch.manual_seed(0)
    dtype = torch.float32 if case.dtype == "high" else getattr(torch, case.dtype)
    normal, places = partial(torch.randn, device="cuda", dtype=dtype), torch.arange(length).cuda()
    options = {
        "implementation": "triton",
        "precision": "high" if case.dtype == "high" else "highest",
    }
    if case.options == "paged":
        pools = normal(2, 8 * length // 16, 16, 8, case.depth)
        pages = torch.randperm(pools.shape[1]).reshape(8, -1).int().cuda()
        lengths = torch.full((8,), length).int().cuda()
        q = normal(8, 32, case.depth)
        return lambda: [xattn.paged_attention(q, *pools, pages, lengths, **options)]
    if case.options == "decoding":
        q, (k, v) = normal(8, 32, 1, case.depth), normal(2, 8, 8, length, case.depth)
        return lambda: [xattn.attention(q, k, v, **options)]
    options |= {
        "causal": dict,
        "softcap": lambda: {"softcap": 50.0},
        "alibi": lambda: {"alibi": torch.rand(HEADS).cuda() / 100},
        "documents": lambda: {"segment_ids": places * 7 // length},
        "dropout": lambda: {"dropout": 0.1, "seed": 0},
        "bias": lambda: {"bias": normal(length, length)},
    }[case.options]()
    q, k, v, d_out = normal(4, 1, HEADS, length, case.depth)
    if case.loop == "merge":
        return lambda: [xattn.attention(q, k, v, causal=True, **options)]
    return lambda: xattn.attention_vjp(q, k, v, causal=True, **options)[1](d_out)


def run(case: Case, config: Config | None, call: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """The call's results with this config, or with the table's, and the launches of its loop."""
    launches, choose = [], tiles.choose_config

    def choose_config(loop: Loop, *others: Any) -> Config:
        return config if config and loop == case.loop else choose(loop, *others)

    def start(self: launch.Launch, on: torch.device, start: Callable = launch.Launch.start) -> None:
        launches.append(self)
        start(self, on)

    forget_plans()
    recording = patch.object(launch.Launch, "start", start)
    with patch.object(tiles, "choose_config", choose_config), recording:
        results = call()
    last = {x.kernel.function.__name__.removeprefix("xattn_"): x for x in launches}
    return results, [last[name] for name in KERNELS[case.loop] if name in last]


def forget_plans() -> None:
    table.answers_by_kind.clear()
    replays.clear()


def compile_one(job: tuple[Case, Config | None]) -> str | None:
    """Why it cannot run, if it cannot."""
    case, config = job
    try:
        run(case, config, make_call(case, SHORT))
    except Exception as error:
        return repr(error)[:100]
    return None


def measure(case: Case, problems: dict[tuple[Case, Config | None], str | None]) -> None:
    call = make_call(case, LENGTH // 2 if case.dtype == "float32" else LENGTH)
    expected, _ = run(case, None, call)
    for config in [None, *candidates(case)]:
        name = "the table's" if config is None else "{} x {}, {} warps, {} stages".format(*config)
        if problem := problems[case, config]:
            harness.print_row(case, name, problem)
            continue
        results, launches = run(case, config, call)
        tolerance = 4e-2 if case.dtype == "bfloat16" else 2e-4
        pairs = zip(results, expected, strict=True)
        agrees = all(torch.allclose(x, y, tolerance, tolerance) for x, y in pairs)
        seconds = harness.device_seconds(partial(start_all, launches))
        harness.print_row(case, name, f"{seconds * 1e6:.0f} µs" if agrees else "WRONG")


def start_all(launches: list[launch.Launch]) -> None:
    for x in launches:
        x.start(torch.device("cuda", 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", action="append", help="cases whose title has this text")
    args = parser.parse_args()
    chosen = [case for case in cases() if any(text in str(case) for text in args.only or [""])]
    jobs = [(case, None) for case in chosen]
    jobs += [(case, config) for case in chosen for config in candidates(case)]
    with multiprocessing.get_context("spawn").Pool(harness.cores()) as pool:
        problems = dict(zip(jobs, pool.map(compile_one, jobs, chunksize=1), strict=True))
    harness.print_header("Work", "Tiles", "Time")
    for case in chosen:
        measure(case, problems)


if __name__ == "__main__":
    main()
