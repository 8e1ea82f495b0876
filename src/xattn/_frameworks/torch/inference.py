"""Any pass with no gradient as one custom operator, for the compilers and ``torch.func``.

A saved program holds the pass's name, and its inputs and outputs by position.
"""

from typing import Any

import torch

from xattn._core.array import Array, Arrays
from xattn._core.call import Call
from xattn._core.passes import WITHOUT_GRADIENT, Pass
from xattn._frameworks.torch import schema
from xattn._frameworks.torch.operators import as_promised, check_sizes, new_output
from xattn._kernels import table
from xattn._kernels.base import Request

_SCHEMA = schema.Schema(own=("str pass_name", "Tensor[] given"), results="Tensor[]")


def run(pass_: Pass, call: Call, given: Arrays, request: Request) -> Arrays:
    inputs = [given[name] for name in pass_.inputs]
    outputs = _run_pass(*_SCHEMA.pack(call, request, pass_.name, inputs))
    return dict(zip(pass_.outputs, outputs, strict=True))


@torch.library.custom_op("xattn::run_pass", mutates_args=(), schema=_SCHEMA.text())
def _run_pass(*arguments: Any) -> list[Array]:
    call, request, pass_name, inputs = _SCHEMA.unpack(arguments)
    check_sizes(call)
    pass_ = WITHOUT_GRADIENT[pass_name]
    found = table.run(pass_, call, dict(zip(pass_.inputs, inputs, strict=True)), request)
    promised = zip(pass_.outputs, _output_types(*arguments), strict=True)
    return [as_promised(found[name], like) for name, like in promised]


def _output_types(*arguments: Any) -> list[Array]:
    call, request, pass_name, _ = _SCHEMA.unpack(arguments)
    return [new_output(name, call, request) for name in WITHOUT_GRADIENT[pass_name].outputs]


def _mapped(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[list[Array], list[int]]:
    """The mapped axis is one more batch axis, which q and the pass's own inputs span."""

    def leading(x: Any, axis: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x[None] if axis is None else x.movedim(axis, 0)
        return list(map(leading, x, axis or [None] * len(x))) if isinstance(x, list) else x

    def spread(x: torch.Tensor) -> torch.Tensor:
        return x.expand(info.batch_size, *x.shape[1:])

    call, request, pass_name, inputs = _SCHEMA.unpack(list(map(leading, arguments, axes)))
    call, inputs = call.with_arrays({"q": spread(call.q)}), [spread(x) for x in inputs]
    outputs = _run_pass(*_SCHEMA.pack(call, request, pass_name, inputs))
    return outputs, [0] * len(outputs)


_run_pass.register_fake(_output_types)
_run_pass.register_vmap(_mapped)
