"""Write `recorded/` with the released code, commit 7cdcdb3. The tests never run this.

    git worktree add ../released 7cdcdb3
    PYTHONPATH=../released/src:tests python tests/release/record.py

What is recorded stays as it is: when a test of this folder fails, the code has broken a promise.
"""

import json
import pickle
import re

import numpy as np
import torch
from backends import Backend
from release import cases, surface
from release.surface import RECORDED

import xattn


def describe_flag(action):
    # A flag that takes a list with commas names its choices only in its help.
    listed = re.match(r"one or more of (\S+)", action.help or "")
    choices = listed[1].split(",") if listed else list(action.choices or ())
    return {"nargs": action.nargs, "choices": choices}


def record_surface(folder, modules):
    outputs = {command: surface.json_output(command) for command in surface.COMMANDS}
    outputs |= {name: make().to_dict() for name, make in surface.REPORTS.items()}
    files = {
        "names": {module: surface.public_names(module) for module in modules},
        "flags": {
            command: {flag: describe_flag(action) for flag, action in surface.flags(parser).items()}
            for command, parser in surface.parsers().items()
        },
        "keys": {name: sorted(surface.key_paths(data)) for name, data in outputs.items()},
    }
    for name, data in files.items():
        (folder / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")


def record_dropout():
    batch, heads, queries, keys = cases.SCORES
    q, k = np.zeros((batch, heads, queries, 1)), np.zeros((batch, 2, keys, 1))
    kept = {n: xattn.attention_weights(q, k, **opts) != 0 for n, opts in cases.DROPOUT.items()}
    np.savez_compressed(RECORDED / "dropout.npz", **kept)


def record_caches(backend):
    caches = {}
    for dtype, layout, lengths in cases.CACHES:
        _, k, v = (
            backend.array(cases.laid_out(x[:, :, : cases.PREFILL], layout), dtype)
            for x in cases.cache_tokens(dtype)
        )
        counts = None if len(set(lengths)) == 1 else list(lengths)
        cache = xattn.KVCache.empty(k, v, capacity=7, layout=layout)
        caches[dtype, layout, lengths] = cache.append(k, v, counts=counts)
    (RECORDED / f"caches-{backend.name}.pickle").write_bytes(pickle.dumps(caches))


class Attention(torch.nn.Module):
    """Returns attention's results, or, given their cotangents, `(dq, dk, dv)`."""

    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, inputs, cotangents):
        options = self.options | inputs
        q, k, v = (options.pop(name) for name in "qkv")
        with_lse = "return_lse" in options
        if not cotangents:
            results = xattn.attention(q, k, v, **options)
            return results if with_lse else (results,)
        _, pullback = xattn.attention_vjp(q, k, v, **options)
        return pullback(cotangents if with_lse else cotangents[0])


def save_program(module, arguments, path):
    program = torch.export.export(module, arguments)
    program.example_inputs = None
    for part in program.graph_module.modules():
        for node in part.graph.nodes:  # these hold the paths of the recording machine
            node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def record_programs():
    backend = Backend("torch")
    for name, options in cases.PROGRAMS.items():
        for which, cotangents in (("forward", []), ("backward", cases.cotangents(name))):
            arguments = backend.arrays((cases.program_inputs(name, seed=0), cotangents))
            save_program(Attention(options), arguments, RECORDED / f"{name}-{which}.pt2")


if __name__ == "__main__":
    record_surface(RECORDED, surface.FIRST_MODULES)
    record_dropout()
    for framework in ("numpy", "torch", "jax"):
        record_caches(Backend(framework))
    record_programs()
