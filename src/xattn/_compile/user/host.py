"""What the tracer needs to know of the call that a function is traced for."""

from types import ModuleType
from typing import Literal, NamedTuple, Protocol, TypeAlias

from xattn._core.array import Array, Device, Shape

Kind: TypeAlias = Literal["bool", "int", "float"]
Range: TypeAlias = tuple[float, float]  # the least and the greatest value


class Source(NamedTuple):
    """One of the user's arrays."""

    array: Array  # an axis that only repeats its numbers may be cut to size 1
    kind: Kind
    shape: Shape
    range: Range | None  # of integers that can be read


class Limit(NamedTuple):
    """A ready-made function's array covers only so many positions or keys."""

    array: str  # for the message
    argument: Literal["q_idx", "kv_idx"]
    size: int


class Host(Protocol):
    precision: str
    batch_and_heads: Shape
    device: Device
    torch: ModuleType | None  # if the call is on tensors
    in_dynamo: bool  # torch.compile is interpreting this very code
    numbers_compile: bool  # the framework compiles again for each new Python number
    limits: list[Limit]

    def source(self, value: object, function: str) -> Source:
        """``value`` is an array, a list or a number."""

    def index_range(self, name: str) -> Range | None:
        """Of ``b``, ``h``, ``q_idx`` or ``kv_idx``."""

    def is_static(self, number: object) -> bool:
        """False for a size that a compiler keeps open."""
