"""What a kernel is, and what it is told about a call beyond the arrays."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from xattn._core.array import Arrays, Shape
from xattn._core.call import Call, Growing, Result
from xattn._core.fields import Kind
from xattn._core.passes import Pass, field_of
from xattn._kernels.host import Host


class Request(NamedTuple):
    framework: Host
    implementation: str  # as the user gave it
    platform: str | None  # "cpu", "cuda" and so on; None until JAX's compiler knows
    need_lse: bool = False
    # xattn's backward pass will read the result, so `out` stays in the working precision.
    for_backward: bool = False
    exporting: bool = False  # the program must run without xattn
    # Each gradient will be rounded to its array's dtype, so a kernel may do that as it stores them.
    rounds_gradients: bool = False

    def needs(self, output: str) -> bool:
        """Whether anybody will read this output of a pass."""
        return self.need_lse or self.for_backward or output not in Result._field_defaults

    def dtype_of(self, output: str) -> Kind:
        return "work" if self.for_backward else field_of(output).dtype


# From a call and a pass's other inputs to its outputs. Those that nobody needs may be left out.
Runner: TypeAlias = Callable[[Call, Arrays], Arrays]

# The forward pass of calls that differ only in their values, offset, length and number of keys. The
# `Growing` arrays may have other strides too, in the same order. It reads only the addresses of the
# call's arrays, which may still be in the user's layout.
Replay: TypeAlias = Callable[[Call, Growing], Result]

# It stands for tiles whose shape follows the card or the lengths.
TYPICAL_TILE = 128, 128


class Kernel:
    """`unsupported_reason` and `prepare` are asked once for each kind of call.

    So they may read the dtypes, the head sizes and the options, but no length, offset or other
    size. No method reads an array's values.
    """

    name: str
    # The framework differentiates its forward pass by itself. Otherwise it runs the backward pass.
    is_differentiable = False
    gives_lse = True  # otherwise `Result.row_max` and `Result.log_sum` mean nothing

    def unsupported_reason(self, pass_: Pass, call: Call, request: Request) -> str | None:
        """Why the kernel can take no call of this kind."""
        return None

    def misfit_reason(self, call: Call, request: Request) -> str | None:
        """Why it cannot take this one, with these lengths and the framework's present settings."""
        return None

    def avoid_reason(self, call: Call, request: Request) -> str | None:
        """Why a later kernel of the table should have a call that this one can take.

        A replay keeps this answer. So it may depend on the shape of q, on whether there is a
        length and on what `describe_memory` tells, but on no offset, length or number of keys.
        """
        return None

    def unit(self, call: Call, request: Request) -> str | None:
        """The part of the CPU that would multiply, if the kernel chooses one."""
        return None

    def tile_shape(self, call: Call, request: Request) -> tuple[int, int] | None:
        """The queries and keys of the tiles that `explain` counts, if the core's loops run."""
        return None

    def prepare(self, pass_: Pass, call: Call, given: Arrays, request: Request) -> Runner:
        """A function that runs the pass on any call of this kind. It holds no array."""
        raise NotImplementedError

    def replay(self, runner: Runner, call: Call, out_shape: Shape) -> Replay | None:
        """For a kernel that takes any offset, length and keys, and gains by knowing the strides.

        Its ``out`` has q's dtype, and is contiguous in ``out_shape``, which is the user's. That is
        the memory of an array with the call's axes and `result_strides`. It holds no array.
        """
        return None
