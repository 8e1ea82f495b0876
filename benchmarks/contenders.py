"""xattn and its peers, each set up to do one piece of work and wait for the result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from harness import Run, cores

import xattn


@lru_cache(maxsize=1)
def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


@dataclass(frozen=True)
class Work:
    shape: tuple[int, int, int, int] = (1, 12, 4096, 64)  # batch, heads, length, D
    kv_heads: int | None = None
    causal: bool = True
    decode: bool = False  # one query
    padded: bool = False  # on the left, by a mask, so that the items have different lengths
    after_matmul: bool = False  # as in a model, where the framework's threads are still spinning
    window: int | None = None  # in tokens, the query's own included
    documents: int | None = None
    softcap: float | None = None
    alibi: bool = False
    dropout: float = 0.0
    backward: bool = False
    device: str = "cpu"
    dtype: str = "float32"

    def arrays(self) -> list[np.ndarray]:
        """q, k, v and the output's gradient."""
        batch, heads, length, depth = self.shape
        q = batch, heads, 1 if self.decode else length, depth
        k = batch, self.kv_heads or heads, length, depth
        return [x.copy() for x in _normal(q, k, k, q)]

    def segment_ids(self) -> np.ndarray:
        """Documents of uneven lengths."""
        assert self.documents
        shares = np.random.default_rng(0).uniform(0.5, 1.5, self.documents).cumsum()
        return np.searchsorted(shares / shares[-1] * self.shape[2], np.arange(self.shape[2]))

    def slopes(self) -> np.ndarray:
        return np.exp2(-8 * np.arange(1, self.shape[1] + 1, dtype=np.float32) / self.shape[1])

    def padding_mask(self) -> np.ndarray:
        batch, _, length, _ = self.shape
        return (np.arange(length) >= np.arange(batch)[:, None] * length // (2 * batch))[
            :, None, None
        ]

    def options(self) -> dict[str, Any]:
        return {
            "causal": self.causal,
            **({"dropout": self.dropout, "seed": 0} if self.dropout else {}),
            "window": self.window and (self.window - 1, 0),
            "segment_ids": self.documents and self.segment_ids(),
            "softcap": self.softcap,
            **({"alibi": self.slopes()} if self.alibi else {}),
        }

    def first_keys(self) -> np.ndarray:
        """The first key that each query sees."""
        rows = np.arange(self.shape[2])
        if self.documents:
            return np.searchsorted(self.segment_ids(), self.segment_ids())
        return np.maximum(rows - (self.window or len(rows)) + 1, 0)

    def flops(self) -> float:
        """Of the visible pairs alone: two matmuls forward, and five more backward."""
        batch, heads, length, depth = self.shape
        pairs = length if self.decode else (np.arange(length) + 1 - self.first_keys()).sum()
        pairs = pairs if self.causal else length**2
        return float(batch * heads * pairs * 2 * depth * (7 if self.backward else 2))


# NumPy


def xattn_numpy(work: Work) -> Run:
    (q, k, v, d_out), options = work.arrays(), work.options()
    if work.backward:
        return lambda: xattn.attention_vjp(q, k, v, **options)[1](d_out)
    return lambda: xattn.attention(q, k, v, **options)


def dense_numpy(work: Work) -> Run:
    q, k, v, _ = work.arrays()
    visible = np.tri(work.shape[2], dtype=bool)

    def run() -> np.ndarray:
        scores = np.where(visible, q @ k.mT * q.shape[-1] ** -0.5, np.float32(-np.inf))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v

    return run


# PyTorch


def on_torch(work: Work, attend: Callable[..., Any]) -> Run:
    import torch

    dtype = getattr(torch, work.dtype)
    *inputs, d_out = (torch.from_numpy(x).to(work.device, dtype) for x in work.arrays())
    for x in inputs:
        x.requires_grad_(work.backward)

    def queue() -> Any:
        result = attend(*inputs)
        return torch.autograd.grad(result, inputs, d_out) if work.backward else result

    def run() -> Any:
        result = queue()
        if work.device != "cpu":
            torch.cuda.synchronize()
        return result

    run.queue = queue
    if work.after_matmul:
        width = work.shape[1] * work.shape[3]
        run.before = partial(
            torch.matmul, torch.ones(work.shape[2], width), torch.ones(width, width)
        )
    return run


def xattn_torch(work: Work, implementation: str = "auto", precision: str = "highest") -> Run:
    import torch

    options = work.options() | {"precision": precision}
    if work.device != "cpu":
        arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        options |= {name: torch.from_numpy(x).to(work.device) for name, x in arrays.items()}
    if work.padded:
        options["mask"] = torch.from_numpy(work.padding_mask()).to(work.device)
    return on_torch(work, partial(xattn.attention, implementation=implementation, **options))


def _rule(work: Work) -> Callable[[Any, Any], Any]:
    import torch

    if work.documents:
        ids = torch.from_numpy(work.segment_ids()).to(work.device)
        return lambda i, j: (j <= i) & (ids[i] == ids[j])
    window = work.window
    return (lambda i, j: (j <= i) & (i - j < window)) if window else (lambda i, j: j <= i)


def sdpa(work: Work, kernel: str | None = None) -> Run:
    """With a mask, made beforehand, wherever ``is_causal`` cannot say it."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    options: dict[str, Any] = {
        "is_causal": work.causal and not work.decode,
        "enable_gqa": bool(work.kv_heads),
        "dropout_p": work.dropout,
    }
    if work.padded:
        options["attn_mask"] = torch.from_numpy(work.padding_mask()).to(work.device)
    if work.window or work.documents:
        index = torch.arange(work.shape[2], device=work.device)
        options = {"attn_mask": _rule(work)(index[:, None], index)}
    attend = partial(torch.nn.functional.scaled_dot_product_attention, **options)
    return on_torch(work, sdpa_kernel(getattr(SDPBackend, kernel))(attend) if kernel else attend)


def flex(work: Work) -> Run:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, rule, cap = work.shape[2], _rule(work), work.softcap
    mask = create_block_mask(lambda b, h, i, j: rule(i, j), None, None, length, length, work.device)
    squash = (lambda s, b, h, i, j: cap * torch.tanh(s / cap)) if cap else None
    slopes = torch.from_numpy(work.slopes()).to(work.device)
    modify = (lambda s, b, h, i, j: s - slopes[h] * (i - j)) if work.alibi else squash
    compiled = torch.compile(flex_attention, dynamic=False)
    return on_torch(work, partial(compiled, score_mod=modify, block_mask=mask))


# onnxruntime


def onnxruntime_gqa(work: Work) -> Run:
    """Its fused causal kernel, which takes and gives ``(batch, length, heads * D)``."""
    import onnxruntime
    from onnx import TensorProto, helper

    batch, heads, length, depth = work.shape
    joined = (
        np.ascontiguousarray(x.swapaxes(1, 2)).reshape(batch, length, -1) for x in work.arrays()
    )
    feeds = dict(zip("qkv", joined, strict=False))
    feeds |= {"last": np.full(batch, length - 1, np.int32), "length": np.array(length, np.int32)}
    outputs = ["out", "present_k", "present_v"]
    node = helper.make_node(
        "GroupQueryAttention", ["q", "k", "v", "", "", "last", "length"], outputs,
        domain="com.microsoft", num_heads=heads, kv_num_heads=work.kv_heads or heads,
    )  # fmt: skip
    graph = helper.make_graph(
        [node],
        "attention",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=sets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)

    def run() -> np.ndarray:
        return session.run(["out"], feeds)[0].reshape(batch, length, heads, depth)

    run.layout = "bshd"
    return run


# JAX. Each function gets its own layout, so that neither pays for a transpose.


def _on_jax(work: Work, attend: Callable[..., Any], layout: str) -> Run:
    import jax

    device = jax.devices(work.device)[0]
    arrays = [x if layout == "bhsd" else x.swapaxes(1, 2) for x in work.arrays()]
    *inputs, d_out = (jax.device_put(x, device).astype(work.dtype) for x in arrays)

    @jax.jit
    def step(inputs: list[Any], d_out: Any) -> Any:
        return jax.vjp(attend, *inputs)[1](d_out) if work.backward else attend(*inputs)

    def run() -> Any:
        return jax.block_until_ready(step(inputs, d_out))

    def planned_memory() -> float:
        """XLA's threads keep freed memory, so a second run adds none that the process can see."""
        plan = step.lower(inputs, d_out).compile().memory_analysis()
        return (plan.temp_size_in_bytes + plan.output_size_in_bytes) / 2**20

    run.layout, run.planned_memory = layout, planned_memory
    return run


def xattn_jax(work: Work) -> Run:
    return _on_jax(work, partial(xattn.attention, **work.options()), "bhsd")


def jax_nn(work: Work) -> Run:
    import jax

    attend = partial(
        jax.nn.dot_product_attention,
        is_causal=True,
        local_window_size=work.options()["window"],
        implementation="xla" if work.device == "cpu" else "cudnn",
    )
    return _on_jax(work, attend, "bshd")


XATTN = {"NumPy": xattn_numpy, "PyTorch": xattn_torch, "JAX": xattn_jax}


def results(run: Run) -> list[np.ndarray]:
    """What a run computes, as float32 NumPy arrays in one layout."""
    found = run()
    arrays = found if isinstance(found, tuple) else [found]
    arrays = [x.detach().float().cpu() if hasattr(x, "detach") else x for x in arrays]
    arrays = [np.asarray(x).astype(np.float32) for x in arrays]
    return [x.swapaxes(1, 2) if getattr(run, "layout", None) == "bshd" else x for x in arrays]
