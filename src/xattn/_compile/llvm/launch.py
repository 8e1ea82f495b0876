"""Writes the words that tell a kernel of a call and its tasks: see `job`."""

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from xattn._compile.ir import Node
from xattn._compile.llvm.elementwise import SIZES, STORED_AS
from xattn._compile.llvm.jit import Compiled
from xattn._compile.llvm.job import Header, first_address
from xattn._compile.llvm.tasks import Tasks, choose_tiling
from xattn._core.array import Array, Shape
from xattn._core.call import MAX_INDEX, Geometry, Growing, Spec
from xattn._core.passes import Schedule
from xattn._memo import Memo

Geometries: TypeAlias = tuple[Geometry | None, ...]  # of the inputs, then the outputs
_KEYS_AT = Header._fields.index("keys")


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
    capacity: int  # see `Call.capacity`
    inputs: list[Array | None]
    outputs: list[Output | None]

    @property
    def adds(self) -> bool:
        """Whether the outputs must start at zero."""
        return self.kernel.program.schedule is Schedule.ADD


# From a launch's inputs, `Spec` and `Growing` to its outputs. Absent arrays are left out.
Relaunch: TypeAlias = Callable[[Sequence[Array], Spec, Growing], list[Array]]


class Job(NamedTuple):
    """A job but for its addresses, offset and length. The ints say at which words those go."""

    header: Header[int]  # as it was planned, for at least as many keys as there are
    cost: int  # at most so many multiply-adds
    template: array
    addresses_at: list[int]  # of the arrays that are not absent
    offset_at: int | None
    length_at: list[int]
    described_at: dict[str, int]  # where each array's ``(fill, unit, *shape, *strides)`` starts

    def words(self, addresses: Iterable[int], spec: Spec) -> array:
        _, _, template, addresses_at, offset_at, length_at, _ = self
        words = template[:]
        for at, address in zip(addresses_at, addresses):  # noqa: B905, since a keyword is slow
            words[at] = address
        if offset_at is not None:
            words[offset_at] = spec.offset
        if spec.length is not None:
            for at in length_at:
                words[at] = spec.length
        return words

    def grown(self, keys: int, growing: Growing) -> "Job":
        template, described_at = self.template[:], self.described_at
        template[_KEYS_AT] = template[described_at["lengths"]] = keys
        for name, (shape, strides) in growing:
            at = described_at[name] + 2
            template[at : at + 2 * len(shape)] = array("q", (*shape, *strides))
        return self._replace(template=template)


jobs: Memo[Job] = Memo()


class JobWriter:
    """Writes the jobs of launches that differ only in their addresses, offset and length."""

    def __init__(
        self, launch: Launch, geometries: Geometries, grain: int, *, strides_in_bytes: bool
    ) -> None:
        """``grain`` is a thread's least work."""
        self.kernel, self.spec, self.capacity = launch.kernel, launch.spec, launch.capacity
        self.geometries, self.grain, self.strides_in_bytes = geometries, grain, strides_in_bytes
        self.tiling = choose_tiling(self.kernel.target.unit, self.kernel.program.schedule)
        settings = self.spec.settings()
        self._key = self.kernel, settings, geometries, grain, strides_in_bytes, self.tiling
        self._latest: tuple[object, Job] | None = None  # a model's layers all ask for the same

    def job(self, length: int | None, growing: Growing, threads: int) -> Job:
        asked = length and _rounded(length), growing, threads
        latest = self._latest
        if latest is None or latest[0] != asked:
            latest = self._latest = asked, self._find(*asked)
        return latest[1]

    def _find(self, length: int | None, growing: Growing, threads: int) -> Job:
        keys = dict(growing)["k"][0][-2] if growing else None
        capacity = self.capacity if keys is None else _rounded(keys)
        key = self._key, length, capacity, threads
        job = jobs.get(key) or jobs.keep(key, self._write(length, growing, capacity, threads))
        return job if keys is None else job.grown(keys, growing)

    def _write(self, length: int | None, growing: Growing, capacity: int, threads: int) -> Job:
        program, spec = self.kernel.program, self.spec.at(0, length)
        arrays = list(zip(program.refs, self.geometries, strict=True))
        present = {ref.name: geometry for ref, geometry in arrays if geometry}
        present.update(growing)
        tasks = Tasks(program, spec, capacity, present, self.tiling)
        header, cost = tasks.divide(threads, self.grain)

        parameters = {x.detail: len(header) + n for n, x in enumerate(program.parameters)}
        words = [*header, *[_word(x, spec) for x in program.parameters], *[0] * len(arrays)]
        described_at, absent = {}, ((0,) * header.rank, (0,) * header.rank)
        for ref, geometry in arrays:
            described_at[ref.name] = len(words)
            fill = header.keys if ref.name == "lengths" else 0
            unit = 1 if self.strides_in_bytes else SIZES[STORED_AS[ref.dtype]]
            shape, strides = geometry or absent
            words += (fill, unit, *shape, *strides)
        length_at = [at for at in (parameters.get("length"), described_at.get("lengths")) if at]
        addresses_at = [at for at, x in enumerate(self.geometries, first_address(program)) if x]
        places = addresses_at, parameters.get("offset"), length_at, described_at
        return Job(header, cost, array("q", words), *places)


def _rounded(keys: int) -> int:
    """Up, by at most a quarter or 8, so that the steps of decoding share a job."""
    step = 8 if keys < 64 else 2 ** (keys.bit_length() - 3)
    return keys + -keys % step


def _word(parameter: Node, spec: Spec) -> int:
    value = spec.number(parameter.detail)
    if parameter.dtype == "int32":
        return MAX_INDEX if value is None else int(value)  # an open side, or no limit
    return struct.unpack("q", struct.pack("d", value))[0]
