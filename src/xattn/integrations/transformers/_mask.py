"""The mask that travels from transformers' mask function to its attention function.

Some models slice that mask, add to it or join it to another on the way. So it is a tensor that acts
exactly as eager attention's mask does, but holds only rules until something asks for its values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as hf
from transformers.utils.import_utils import is_tracing

from xattn._api.keywords import Options
from xattn._frameworks.torch.modes import exporting
from xattn.integrations.transformers._closures import MaskFunction
from xattn.integrations.transformers._rules import Pair, read_rules

_T = torch.Tensor
# Models and torch.compile use these without reading the values, so they build no dense mask.
_PROPERTIES = (
    "shape ndim dtype device layout names requires_grad grad grad_fn is_leaf _base _version "
    "is_cpu is_cuda is_meta is_mkldnn is_nested is_quantized is_sparse"
)
_METHODS = (
    "size dim numel __len__ is_floating_point is_complex element_size stride storage_offset "
    "untyped_storage is_conj is_neg is_inference _is_view"
)
_METADATA = (
    *(getattr(_T, name).__get__ for name in _PROPERTIES.split() if hasattr(_T, name)),
    *(getattr(_T, name) for name in _METHODS.split()),
    torch.is_floating_point,
)
_SET_REQUIRES_GRAD = _T.requires_grad.__set__


class _Request(TypedDict):
    """The keywords from which transformers' `eager_mask` builds the values."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | torch.Tensor
    kv_offset: int
    mask_function: MaskFunction
    attention_mask: torch.Tensor | None
    dtype: torch.dtype
    device: torch.device | str
    use_vmap: bool


class LazyMask(torch.Tensor):
    """``(B, 1, L, S)``: 0 where a query sees a key, and the dtype's least number elsewhere."""

    request: _Request
    options: Options  # The same mask, as keywords of `xattn.attention`.
    built: torch.Tensor | None  # The values, or None until something reads them.

    def dense(self) -> torch.Tensor:
        if self.built is None:
            self.built = hf.eager_mask(**self.request)
        return self.built

    def is_unmodified(self) -> bool:
        """Whether ``options`` still describes the values, which a model may change in place."""
        if self.built is None:
            return True
        tracks_writes = not (torch.compiler.is_compiling() or self.built.is_inference())
        return tracks_writes and self.built._version == 0

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        mask = args[0] if args else None
        if isinstance(mask, cls) and mask.built is None and mask._is_no_op(func, args[1:], kwargs):
            return mask
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)

    def _is_no_op(self, func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """Generation, checkpointing and device maps make such calls on every mask."""
        if func in (_T.contiguous, _T.detach) or (func == _SET_REQUIRES_GRAD and not args[0]):
            return True
        if func is not _T.to or any(isinstance(x, LazyMask) for x in args):
            return False
        moved = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return (moved.dtype, moved.device) == (self.dtype, self.device) and not kwargs.get("copy")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = hf.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **unused: object,
) -> torch.Tensor | None:
    """The function that is registered with ``AttentionMaskInterface``."""
    padding = hf.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if allow_is_bidirectional_skip and hf._ignore_bidirectional_mask_sdpa(
        padding, kv_length, local_size
    ):
        return None
    if isinstance(q_offset, torch.Tensor):
        # A static cache advances this tensor in place before attention reads the mask.
        q_offset = q_offset.clone() if q_length == 1 or is_tracing(q_offset) else int(q_offset)
    request: _Request = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": padding,
        "dtype": dtype,
        "device": device,
        "use_vmap": use_vmap,
    }
    # A decoding step with a static cache is often compiled, and its one row is cheap to build.
    # torch.export traces with a tensor subclass of its own, which cannot be made a LazyMask.
    if exporting() or (q_length == 1 and not allow_is_causal_skip):
        return hf.eager_mask(**request)
    # Code that bypasses `__torch_function__` reads NaN, and not a mask that hides nothing.
    blank = torch.full((), torch.nan, dtype=dtype, device=device)
    mask = blank.expand(batch_size, 1, q_length, kv_length).as_subclass(LazyMask)
    mask.request, mask.options, mask.built = request, _as_options(request), None
    return mask


def _as_options(request: _Request) -> Options:
    queries, keys, kv_offset = request["q_length"], request["kv_length"], request["kv_offset"]

    def indices() -> Pair:
        q_idx = torch.arange(queries, device=request["device"]) + request["q_offset"]
        return q_idx, torch.arange(keys, device=request["device"]) + kv_offset

    rules = read_rules(request["mask_function"], indices)
    if rules is None:
        return {"mask": hf.sdpa_mask(**request, allow_is_causal_skip=False)}
    # A sliding cache drops its oldest keys, so key 0 stands at `kv_offset`.
    offset = request["q_offset"] - kv_offset
    window = rules.left, rules.right
    options: Options = {"window": window, "q_offset": offset, "segment_ids": rules.segment_ids}
    if request["attention_mask"] is not None:
        padding = request["attention_mask"][:, kv_offset : kv_offset + keys].bool()
        # The unwritten slots of a static cache count as padding, but no causal query reaches them.
        visible = keys
        if rules.right is not None and isinstance(offset, int):
            visible = max(0, offset + queries + rules.right)
        if is_tracing(padding) or not padding[:, :visible].all():
            options["mask"] = padding[:, None, None, :]
    return options
