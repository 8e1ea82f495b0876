"""NumPy, PyTorch and JAX behind one small interface, loaded by name."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import platform
import re
from collections.abc import Iterator
from types import ModuleType

import numpy as np
from threadpoolctl import threadpool_limits

from xattn._backends.pullbacks import Differentiable, JaxPullback, Native, Pullback, TorchPullback
from xattn._text import describe_error

BACKENDS = ("numpy", "torch", "jax")
DTYPES = ("float64", "float32", "float16", "bfloat16")


class UnavailableError(RuntimeError):
    """A backend, device or dtype that was asked for is not on this machine."""


def installed() -> tuple[str, ...]:
    """The backends that are installed, found without importing them."""
    return tuple(name for name in BACKENDS if importlib.util.find_spec(name) is not None)


def load(backend: str, device: object = None) -> LoadedFramework:
    """`load("torch", "cuda:1")` is that backend on that device, or an error that says why not."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be 'numpy', 'torch' or 'jax', got {backend!r}")
    match = re.fullmatch(r"(cpu|cuda|gpu)(?::(\d+))?", "cpu" if device is None else str(device))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    try:
        module = importlib.import_module(backend)
    except ImportError as error:
        raise UnavailableError(
            f"the {backend} backend is missing ({describe_error(error)}): "
            f"install it with pip install 'xattn[{backend}]'"
        ) from error
    kind = {"numpy": LoadedFramework, "torch": _Torch, "jax": _Jax}[backend]
    return kind(module, gpu=match[1] != "cpu", index=int(match[2] or 0))


def _numpy_dtype(name: str) -> np.dtype:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


class LoadedFramework:
    """NumPy on the CPU. The subclasses override what their framework does differently."""

    name = "numpy"
    differentiable = False
    has_views = True  # Whether arrays have strides, and can be written to
    compiles = False  # Whether each new shape and pass costs a compilation, so that few are wanted

    def __init__(self, module: ModuleType, *, gpu: bool = False, index: int = 0) -> None:
        self.module = module
        self.version = str(module.__version__)
        self.gpu = gpu
        self.device = f"cuda:{index}" if gpu else "cpu"
        self.hardware = self._find_gpu(index) if gpu else platform.machine() + " CPU"

    def _find_gpu(self, index: int) -> str:
        raise UnavailableError("NumPy runs on the CPU only: choose the torch or jax backend")

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtypes that this backend has. NumPy gets bfloat16 from `ml_dtypes`."""
        has_bfloat16 = self.name != "numpy" or importlib.util.find_spec("ml_dtypes") is not None
        return DTYPES if has_bfloat16 else DTYPES[:-1]

    def require(self, dtype: str) -> None:
        """Raise unless arrays of this dtype can be made."""
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
        if dtype == "bfloat16" and dtype not in self.dtypes:
            raise UnavailableError("NumPy has no bfloat16: add it with pip install ml_dtypes")

    def context(self, dtype: str) -> contextlib.AbstractContextManager[object]:
        """The settings under which arrays of this dtype are made and used."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def compiling_quickly(self) -> Iterator[None]:
        """A context for many shapes that each run only a few times."""
        yield

    def array(self, values: np.ndarray, dtype: str) -> Native:
        """A fresh, contiguous copy of `values` on the device."""
        self.require(dtype)
        return np.array(values, dtype=_numpy_dtype(dtype), order="C")

    def empty(self, size: int, dtype: str) -> Native:
        """A vector that nothing has written to, or `MemoryError`."""
        return np.empty(size, _numpy_dtype(dtype))

    def from_numpy(self, values: np.ndarray) -> Native:
        """Like `array`, in the dtype that `values` has: booleans and integers too."""
        return np.array(values, order="C")

    def no_grad(self) -> contextlib.AbstractContextManager[object]:
        """A context in which calls record nothing for a backward pass."""
        return contextlib.nullcontext()

    def is_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def dtype_of(self, array: Native) -> str:
        return str(array.dtype).rpartition(".")[2]

    def device_of(self, array: Native) -> str:
        return "cpu"

    def to_numpy(self, array: Native) -> np.ndarray:
        """A float64 copy on the host."""
        return np.asarray(array).astype(np.float64)

    def synchronize(self, result: Native = None) -> None:
        """Wait until the device has computed `result`."""

    def differentiate(self, fn: Differentiable) -> Pullback:
        raise NotImplementedError(f"{self.name} has no automatic differentiation")


class _Torch(LoadedFramework):
    name = "torch"
    differentiable = True

    def _find_gpu(self, index: int) -> str:
        cuda = self.module.cuda
        count = cuda.device_count() if cuda.is_available() else 0
        if index >= count:
            raise UnavailableError(
                f"{self.device} is missing: PyTorch {self.version} sees {count} CUDA devices. "
                "It needs an NVIDIA GPU, its driver and a CUDA build of PyTorch"
            )
        return str(cuda.get_device_name(index))

    def array(self, values: np.ndarray, dtype: str) -> Native:
        self.require(dtype)
        # The copy has PyTorch's alignment: BLAS may round differently at another.
        host = self.module.from_numpy(np.require(values, requirements=["C", "W"]))
        contiguous = self.module.contiguous_format
        copy = host.to(getattr(self.module, dtype), copy=True, memory_format=contiguous)
        return copy.to(self.device)

    def empty(self, size: int, dtype: str) -> Native:
        try:
            return self.module.empty(size, dtype=getattr(self.module, dtype), device=self.device)
        except RuntimeError as error:
            raise MemoryError(str(error)) from error

    def from_numpy(self, values: np.ndarray) -> Native:
        if values.dtype.name in DTYPES:
            return self.array(values.astype(np.float64), values.dtype.name)
        return self.module.from_numpy(np.array(values, order="C")).to(self.device)

    def no_grad(self) -> contextlib.AbstractContextManager[object]:
        context: contextlib.AbstractContextManager[object] = self.module.no_grad()
        return context

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.module.Tensor)

    def device_of(self, array: Native) -> str:
        return str(array.device)

    def to_numpy(self, array: Native) -> np.ndarray:
        return np.asarray(array.detach().cpu().to(self.module.float64, copy=True).numpy())

    def synchronize(self, result: Native = None) -> None:
        if self.gpu:
            self.module.cuda.synchronize(self.device)

    def differentiate(self, fn: Differentiable) -> Pullback:
        return TorchPullback(self.module, fn)


class _Jax(LoadedFramework):
    name = "jax"
    has_views = False
    compiles = True
    differentiable = True

    def __init__(self, module: ModuleType, *, gpu: bool = False, index: int = 0) -> None:
        super().__init__(module, gpu=gpu, index=index)
        self._device = module.devices("cuda")[index] if gpu else module.devices("cpu")[0]

    def _find_gpu(self, index: int) -> str:
        try:
            devices = self.module.devices("cuda")
        except RuntimeError:
            devices = []
        if index >= len(devices):
            raise UnavailableError(
                f"{self.device} is missing: JAX {self.version} sees {len(devices)} CUDA devices. "
                "It needs an NVIDIA GPU, its driver and pip install 'jax[cuda13]'"
            )
        return str(devices[index].device_kind)

    def context(self, dtype: str) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        stack.enter_context(self.module.default_device(self._device))
        if dtype == "float64":
            stack.enter_context(self.module.enable_x64(True))
        return stack

    @contextlib.contextmanager
    def compiling_quickly(self) -> Iterator[None]:
        config, flag = self.module.config, "jax_disable_most_optimizations"
        before = config.values[flag]
        config.update(flag, before or not self.gpu)
        try:
            with threadpool_limits(1, "blas"):  # NumPy's idle threads would spin beside XLA's
                yield
        finally:
            config.update(flag, before)

    def array(self, values: np.ndarray, dtype: str) -> Native:
        return self.module.device_put(super().array(values, dtype), self._device)

    def from_numpy(self, values: np.ndarray) -> Native:
        return self.module.device_put(super().from_numpy(values), self._device)

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.module.Array)

    def device_of(self, array: Native) -> str:
        (device, *_) = array.devices()
        if device.platform == "cpu":
            return "cpu"
        return f"cuda:{self.module.devices('cuda').index(device)}"

    def synchronize(self, result: Native = None) -> None:
        self.module.block_until_ready(result)

    def differentiate(self, fn: Differentiable) -> Pullback:
        return JaxPullback(self.module, fn)
