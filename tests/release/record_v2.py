"""Write `recorded/v2/` with the released code, commit e7f6e1f. The tests never run this.

    git worktree add ../released e7f6e1f
    PYTHONPATH=../released/src:tests python tests/release/record_v2.py

What is recorded stays as it is: when a test of this folder fails, the code has broken a promise.
"""

import pickle

import torch
from backends import Backend
from release import cases_v2, surface
from release.cases import laid_out
from release.record import record_surface, save_program

import xattn

FOLDER = surface.RELEASES["v2"]


def record_caches(backend):
    caches = {}
    for case in cases_v2.CACHES:
        dtype, layout, rolling, lengths = case
        _, k, v = cases_v2.cache_tokens(dtype)
        cache = None
        for start in range(0, max(lengths), cases_v2.CHUNK):
            stop = min(start + cases_v2.CHUNK, max(lengths))
            chunk = [backend.array(laid_out(x[:, :, start:stop], layout), dtype) for x in (k, v)]
            cache = cache or xattn.KVCache.empty(
                *chunk, capacity=cases_v2.CAPACITY, layout=layout, rolling=rolling
            )
            counts = [max(0, min(length, stop) - start) for length in lengths]
            cache = cache.append(*chunk, counts=None if min(lengths) >= stop else counts)
        caches[case] = cache
    (FOLDER / f"caches-{backend.name}.pickle").write_bytes(pickle.dumps(caches))


class Program(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, inputs, cotangents):
        if self.name == "seed-operator":
            inputs = inputs | {"seed": torch.ops.xattn.draw_seed(torch.empty(0))}
        return cases_v2.run(self.name, inputs, cotangents)


def record_programs():
    backend = Backend("torch")
    for name in cases_v2.PROGRAMS:
        inputs = backend.arrays(cases_v2.program_inputs(name, seed=0))
        if name in cases_v2.WITH_BACKWARD:
            arguments = inputs, backend.arrays(cases_v2.cotangents(name))
            save_program(Program(name), arguments, FOLDER / f"{name}-backward.pt2")
        if name in cases_v2.NEW_PROGRAMS:
            for x in inputs.values():
                x.requires_grad_(x.is_floating_point())
        save_program(Program(name), (inputs, []), FOLDER / f"{name}-forward.pt2")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    record_surface(FOLDER, surface.MODULES)
    for framework in ("numpy", "torch", "jax"):
        record_caches(Backend(framework))
    record_programs()
