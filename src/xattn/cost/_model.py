"""What a reader of configs is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xattn.cost._api import Window
from xattn.cost._count import Stack
from xattn.cost._files import Config

MAX_LAYERS, MAX_SIZE = 10_000, 2**40


@dataclass(frozen=True)
class Model:
    """A model's layers, under its own mask.

    `defaults` are the sizes that its file left out. `causal` is None if nothing says whether it is
    a decoder; its layers then see both sides. `built` names the class of transformers that the
    layers were read from, and `not_counted` the parts of the model that they leave out.
    """

    stack: Stack
    model_type: str | None = None
    max_length: int | None = None
    defaults: Mapping[str, int] = field(default_factory=dict)
    causal: bool | None = True
    built: str | None = None
    not_counted: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the flags say about a config.

    Attributes:
        sizes: by the names of `SPELLINGS`. These and `gated` override the file.
        causal: this and `mask`, a `(left, right)` for every layer, fill in what it leaves open.
        part: "vision" or "encoder", to count that and not the language model.
        source_len: the tokens that cross-attention reads, if not as many as the queries.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    gated: bool | None = None
    causal: bool = False
    mask: Window | None = None
    part: str | None = None
    source_len: int | None = None

    @property
    def tower(self) -> str:
        return "vision" if self.part == "vision" else "text"


def towers(config: Config, counted: str = "text") -> list[str]:
    """The parts of a multimodal model other than the counted one."""
    if isinstance(thinker := config.get("thinker_config"), Mapping):
        config = {**config, **thinker}
    parts = {
        "talker": "speech model",
        "text": "language model",
        "vision": "vision tower",
        "audio": "audio tower",
    }
    del parts[counted]
    return [f"the {words}" for part, words in parts.items() if config.get(f"{part}_config")]
