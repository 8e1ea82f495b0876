"""The mask that travels from transformers' mask function to its attention function.

Some models slice that mask, add to it or join it to another on the way. So it is a tensor that acts
exactly as eager attention's mask does, but holds only rules until something asks for its values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as hf
from transformers.utils.import_utils import is_tracing

from xattn._call import Array
from xattn.integrations.transformers._rules import read_rules

_T = torch.Tensor
_METADATA = {
    *(getattr(_T, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")),
    *(getattr(_T, name).__get__ for name in ("is_cuda", "is_cpu", "is_meta", "layout", "grad_fn")),
    *(_T.size, _T.dim, _T.numel, _T.__len__, _T.is_floating_point, torch.is_floating_point),
}


class LazyMask(torch.Tensor):
    """``(B, 1, L, S)``: 0 where a query sees a key, and the dtype's least number elsewhere."""

    request: dict[str, Any]  # the arguments of the mask function
    _options: dict[str, Any] | None
    _values: Array

    @staticmethod
    def of(request: dict[str, Any]) -> "LazyMask":
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        # NaN, so that code which reaches the memory without `__torch_function__` cannot go unseen.
        blank = torch.full((), torch.nan, dtype=request["dtype"], device=request["device"])
        mask = blank.expand(shape).as_subclass(LazyMask)
        mask.request, mask._options, mask._values = request, None, None
        return mask

    def dense(self) -> Array:
        if self._values is None:
            self._values = hf.eager_mask(**self.request)
        return self._values

    def options(self) -> dict[str, Any] | None:
        """The keywords for xattn; None once the values are out, where they may have been changed."""
        if self._values is not None:
            return None
        if self._options is None:
            self._options = _as_options(**self.request)
        return self._options

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0]._values is None:
            kept = args[0]._keep_rules(func, args[1:], kwargs)
            if kept is not None:
                return kept
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)

    def _keep_rules(self, func: Callable[..., Any], args: tuple, kwargs: Any) -> "LazyMask | None":
        """The result of what generation, checkpointing and device maps do to every mask."""
        if func in (_T.contiguous, _T.detach):
            return self
        if func is _T.to and not any(isinstance(x, LazyMask) for x in args):
            moved = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
            if (moved.dtype, moved.device) == (self.dtype, self.device) and not kwargs.get("copy"):
                return self
        return None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Array = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = hf.causal_mask_function,
    attention_mask: Array | None = None,
    dtype: Any = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **unused: Any,
) -> Array | None:
    """The function that is registered with ``AttentionMaskInterface``."""
    padding = hf.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if allow_is_bidirectional_skip and hf._ignore_bidirectional_mask_sdpa(
        padding, kv_length, local_size
    ):
        return None
    if isinstance(q_offset, torch.Tensor):
        # A static cache counts in place, and the mask is read after it has.
        q_offset = q_offset.clone() if q_length == 1 or is_tracing(q_offset) else int(q_offset)
    request = {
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
    # One row is small, and a static cache's row is about to enter a compiled graph.
    if q_length == 1 and not allow_is_causal_skip:
        return hf.eager_mask(**request)
    return LazyMask.of(request)


def _as_options(**request: Any) -> dict[str, Any]:
    queries, keys = request["q_length"], request["kv_length"]
    q_offset, kv_offset, device = request["q_offset"], request["kv_offset"], request["device"]

    def places() -> tuple[Array, Array]:
        rows, columns = torch.arange(queries, device=device), torch.arange(keys, device=device)
        return rows + q_offset, columns + kv_offset

    rules = read_rules(request["mask_function"], places)
    if rules is None:
        return {"mask": hf.sdpa_mask(**request, allow_is_causal_skip=False)}
    # A sliding cache drops its oldest keys, so key 0 stands at `kv_offset`.
    offset = q_offset - kv_offset
    options = {"window": (rules.left, rules.right), "q_offset": offset, "segment_ids": rules.ids}
    if request["attention_mask"] is not None:
        padding = request["attention_mask"][:, kv_offset : kv_offset + keys].bool()
        # The unwritten slots of a static cache count as padding, but no causal query reaches them.
        reach = keys
        if rules.right is not None and isinstance(offset, int):
            reach = max(0, offset + queries + rules.right)
        if is_tracing(padding) or not padding[:, :reach].all():
            options["mask"] = padding[:, None, None, :]
    return options
