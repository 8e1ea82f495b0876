"""Compiled kernels put the query heads of a group in one block, so that they share their keys.

A sum over the block's rows would then mix those heads. For such a pass each head becomes an item.
"""

from xattn._core.array import Arrays
from xattn._core.call import Call
from xattn._core.fields import KEYS
from xattn._core.passes import Pass, field_of
from xattn._kernels.base import Runner


def heads_apart_if_needed(pass_: Pass, runner: Runner) -> Runner:
    if all(field_of(name).axes != (None, KEYS) for name in pass_.outputs):
        return runner

    def run(call: Call, given: Arrays) -> Arrays:
        outputs = runner(call.with_arrays(_groups_of_one(call.arrays())), _groups_of_one(given))
        return {name: x[..., 0, :, :] for name, x in outputs.items()}

    return run


def _groups_of_one(arrays: Arrays) -> Arrays:
    return {name: x[..., None, :, :] for name, x in arrays.items()}
