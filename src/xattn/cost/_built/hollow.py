"""Run a model on hollow tensors, which have a shape but only one number, and note its products.

The meta device cannot do this: routing tokens to experts reads values. Here only floats are
hollow. Positions, indices and counts are real, so a router's loop runs as it would with weights.

Each tensor also has origins: what it was computed from, back to the last matrix product. They tell
a feed-forward from a projection without a look at any module's name.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

Origins = frozenset[Hashable]
_Tree = TypeVar("_Tree")

# For each product, the place of its left factor among the arguments. The right one follows.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_ACTIVATIONS = {
    "elu", "erf", "expm1", "gelu", "glu", "hardswish", "hardtanh", "leaky_relu", "mish", "relu",
    "sigmoid", "silu", "softplus", "tanh",
}  # fmt: skip
_CHOICES = {"topk", "max", "argmax", "sort"}


class Mark(enum.Enum):
    """The origins that are not a `Product`."""

    WEIGHT = enum.auto()  # Weights and constants alone.
    INPUT = enum.auto()  # The model's input, so also the residual stream.
    ACTIVATED = enum.auto()  # An activation function.
    MIXED = enum.auto()  # Attention or a convolution.
    SCORES = enum.auto()  # A product of two activations.


_WEIGHT: Origins = frozenset([Mark.WEIGHT])


@dataclass(eq=False)
class Product:
    """Activations `(rows, inputs)` times weights `(inputs, outputs)`.

    Attributes:
        origins: those of the activations.
        routes: the result chose among experts.
        top_k: how many it chose, where one `topk` did that.
    """

    rows: int
    inputs: int
    outputs: int
    origins: Origins
    routes: bool = False
    top_k: int | None = None

    @property
    def multiply_adds(self) -> int:
        return self.rows * self.inputs * self.outputs


@dataclass(frozen=True)
class Mixing:
    """A convolution, or a product of two activations, with the shape of its result."""

    shape: tuple[int, ...]
    convolution: bool = False


@dataclass(frozen=True)
class Softmax:
    """A softmax of scores that the model computed by itself."""


class Hollow(TorchDispatchMode):
    """Inside it, PyTorch computes only shapes from hollow tensors, and tells `note` the events."""

    def __init__(self, note: Callable[[Product | Mixing | Softmax], None]) -> None:
        super().__init__()
        self._note = note
        # Both are keyed by storage, which views share.
        self._origins: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._hollow: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._meta_results: dict[str, object] = {}

    def tensor(
        self, shape: Sequence[int], origins: Iterable[Hashable], dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """A hollow tensor. It reads as zeros."""
        tensor = torch.zeros(1, dtype=dtype, device="cpu").as_strided(shape, [0] * len(shape))
        self._hollow[tensor.untyped_storage()] = True
        self._origins[tensor.untyped_storage()] = frozenset(origins)
        return tensor

    def origins(self, tensor: torch.Tensor) -> Origins:
        origins: Origins = self._origins.get(tensor.untyped_storage(), frozenset())
        return origins

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        shares_memory = func.is_view and name != "view_as_complex"  # That one checks the strides.
        if shares_memory or name.startswith("new_") or name.endswith("_like"):
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        hollow = any(self._is_hollow(tensor) for tensor in inputs)
        if func._schema.is_mutable and inputs and self._is_hollow(inputs[0]):
            result = inputs[0]
        elif hollow and name == "topk":
            result = self._first_k(self._on_meta(func, args, kwargs), *args[2:3])
        elif hollow and not func._schema.is_mutable:
            result = self._without_arithmetic(func, args, kwargs)
        else:
            result = func(*args, **kwargs)

        outputs = _tensors(result)
        origins = self._follow(name, args, inputs, outputs)
        for output in outputs:
            self._origins[output.untyped_storage()] = origins
        return result

    def _is_hollow(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._hollow

    def _on_meta(
        self, func: torch._ops.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """The result on the meta device. It is kept, because layers repeat and meta is slow."""
        described = _map(lambda x: (x.shape, x.dtype), (args, kwargs))
        key = f"{func}{described}"
        if key not in self._meta_results:
            args, kwargs = _map(
                lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs)
            )
            device = {"device": "meta"} if "device" in kwargs else {}
            self._meta_results[key] = func(*args, **{**kwargs, **device})
        return self._meta_results[key]

    def _without_arithmetic(
        self, func: torch._ops.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Hollow results if they are all floats. Anything else is computed, from the zeros."""
        try:
            result = self._on_meta(func, args, kwargs)
        except (NotImplementedError, RuntimeError):  # The result, or its shape, needs values.
            return func(*args, **kwargs)
        outputs = _tensors(result)
        if not outputs or not all(x.is_floating_point() or x.is_complex() for x in outputs):
            return func(*args, **kwargs)
        return _map(lambda x: self.tensor(x.shape, (), x.dtype), result)

    def _first_k(self, on_meta: object, dim: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
        """`topk` among equal scores. Every token gets the same experts, and those are the first."""
        values, _ = _tensors(on_meta)
        last = values.movedim(dim, -1).shape
        indices = torch.arange(last[-1]).expand(last).movedim(-1, dim).contiguous()
        return self.tensor(values.shape, (), values.dtype), indices

    def _follow(
        self,
        name: str,
        args: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> Origins:
        """The origins of an operation's results."""
        origins = frozenset().union(*map(self.origins, inputs))
        if name == "embedding":
            return frozenset([Mark.INPUT])
        picks = name in ("index", "index_select") and self.origins(args[0]) == _WEIGHT
        if origins <= _WEIGHT or picks:
            return origins & _WEIGHT
        origins -= _WEIGHT
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            return frozenset([self._product(left, right, outputs[0])])
        if name == "convolution":
            self._note(Mixing(tuple(outputs[0].shape), convolution=True))
            return frozenset([Mark.MIXED])
        if "attention" in name or ("softmax" in name and Mark.SCORES in origins):
            self._note(Softmax())
        if name in _CHOICES and not outputs[-1].is_floating_point():
            _mark_router(origins, outputs[0].shape[-1] if name == "topk" else None)
        return origins | {Mark.ACTIVATED} if name.rstrip("_") in _ACTIVATIONS else origins

    def _product(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> Hashable:
        if _WEIGHT not in (self.origins(left), self.origins(right)):
            self._note(Mixing(tuple(out.shape)))
            return Mark.SCORES
        activations = left if self.origins(right) == _WEIGHT else right
        inputs = left.shape[-1]
        rows = activations.numel() // inputs
        product = Product(rows, inputs, out.numel() // max(rows, 1), self.origins(activations))
        if rows:  # Some models also run the experts that got no token.
            self._note(product)
        return product


def _mark_router(origins: Origins, top_k: int | None) -> None:
    """A choice by the result of one product alone makes that product a router."""
    sources = list(origins - {Mark.ACTIVATED})
    if len(sources) == 1 and isinstance(router := sources[0], Product):
        router.routes = True
        router.top_k = top_k or router.top_k


def _map(function: Callable[[torch.Tensor], object], tree: _Tree) -> _Tree:
    """Apply `function` to the tensors among arguments or results. PyTorch's pytrees are slower."""
    if isinstance(tree, torch.Tensor):
        return cast(_Tree, function(tree))
    if isinstance(tree, dict):
        return cast(_Tree, {name: _map(function, value) for name, value in tree.items()})
    if isinstance(tree, list | tuple):
        items = [_map(function, item) for item in tree]
        return cast(_Tree, items if isinstance(tree, list) else tuple(items))
    return tree


def _tensors(tree: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(found.append, tree)
    return found
