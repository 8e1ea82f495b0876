"""Writes the words that tell a kernel of a call and its tasks: see `job`."""

import struct
from array import array
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import Node
from xattn._compile.llvm.elementwise import SIZES, STORED_AS
from xattn._compile.llvm.jit import Compiled
from xattn._compile.llvm.job import Header, first_address
from xattn._compile.llvm.tasks import Layout, Tasks, choose_tiling, round_up
from xattn._core.array import Array, Shape
from xattn._core.call import MAX_INDEX, Spec
from xattn._core.passes import Schedule
from xattn._memo import Memo

_LENGTH_STEP = 32  # lengths are rounded up to this, so that steps of decoding share a job
Layouts: TypeAlias = tuple[Layout | None, ...]  # of the inputs, then the outputs


class Output(NamedTuple):
    shape: Shape
    dtype: str
    layout: str  # the order of its axes in memory, as `Spec.layout` names one


class Launch(NamedTuple):
    """One run of a kernel. A framework finds memory and threads for it.

    The arrays are in the order of the program's. An absent input reads as 0, and absent lengths
    as the call's `Call.key_limit`. An absent output is not written.
    """

    kernel: Compiled
    spec: Spec
    inputs: list[Array | None]
    outputs: list[Output | None]
    layouts: Layouts | None = None  # if they are known, only the inputs' addresses are read

    @property
    def adds(self) -> bool:
        """Whether the outputs must start at zero."""
        return self.kernel.program.schedule is Schedule.ADD


class Job(NamedTuple):
    """A job but for its addresses, offset and length. The ints say at which words those go."""

    header: Header[int]
    cost: int  # at most so many multiply-adds
    template: array
    addresses_at: int
    offset_at: int | None
    length_at: list[int]

    def words(self, addresses: list[int], spec: Spec) -> array:
        words = self.template[:]
        words[self.addresses_at : self.addresses_at + len(addresses)] = array("q", addresses)
        if self.offset_at is not None:
            words[self.offset_at] = spec.offset
        if spec.length is not None:
            for at in self.length_at:
                words[at] = spec.length
        return words


jobs: Memo[Job] = Memo()


def make_job(launch: Launch, layouts: Layouts, threads: int, grain: int, *, in_bytes: bool) -> Job:
    """``grain`` is a thread's least work. ``in_bytes`` is said of the strides."""
    kernel, spec = launch.kernel, launch.spec
    length = None if spec.length is None else round_up(spec.length, _LENGTH_STEP)
    tiling = choose_tiling(kernel.target.unit, kernel.program.schedule)
    key = kernel, spec.settings(), length, layouts, threads, grain, in_bytes, tiling
    if job := jobs.get(key):
        return job
    program = kernel.program
    present = {ref.name: x for ref, x in zip(program.refs, layouts, strict=True) if x}
    header, cost = Tasks(program, spec.at(0, length), present, tiling).divide(threads, grain)

    parameters = {x.detail: len(header) + n for n, x in enumerate(program.parameters)}
    length_at = [parameters["length"]] if "length" in parameters else []
    words = [*header, *[_word(x, spec) for x in program.parameters], *[0] * len(layouts)]
    no_layout = (0,) * header.rank, (0,) * header.rank
    for ref, layout in zip(program.refs, layouts, strict=True):
        if ref.name == "lengths":
            length_at.append(len(words))
        fill = header.keys if ref.name == "lengths" else 0
        shape, strides = layout or no_layout
        words += (fill, 1 if in_bytes else SIZES[STORED_AS[ref.dtype]], *shape, *strides)
    places = first_address(program), parameters.get("offset"), length_at
    return jobs.keep(key, Job(header, cost, array("q", words), *places))


def _word(parameter: Node, spec: Spec) -> int:
    value = spec.number(parameter.detail)
    if parameter.dtype == "int32":
        return MAX_INDEX if value is None else int(value)  # an open side, or no limit
    return struct.unpack("q", struct.pack("d", value))[0]
