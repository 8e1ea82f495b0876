"""The gradients of any function, by its framework's automatic differentiation."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any, TypeAlias

Native: TypeAlias = Any  # An array of the framework that was loaded, with its own methods
Arrays: TypeAlias = list[Native]
Constants: TypeAlias = dict[str, Native]
Differentiable: TypeAlias = Callable[[Arrays, Constants], Arrays]
Program: TypeAlias = Callable[[Arrays, Constants, Arrays], Arrays]


class Pullback:
    """`pullback(inputs, constants, cotangents)`, for `fn(inputs, constants) -> outputs`.

    It gives a gradient for each input, or None where there is none.
    """

    def __init__(self, module: ModuleType, fn: Differentiable) -> None:
        self.module, self.fn = module, fn

    def __call__(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> Arrays:
        raise NotImplementedError

    def again(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> Arrays:
        """The gradients from the second of two backward passes after one forward pass."""
        raise NotImplementedError

    def prepare(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> None:
        """Start to compile for arrays like these, and do not wait."""


class TorchPullback(Pullback):
    def __call__(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> Arrays:
        autograd, leaves = self.module.autograd, [x.detach().requires_grad_() for x in inputs]

        def forward() -> tuple[Arrays, Arrays]:
            pairs = zip(self.fn(leaves, constants), cotangents, strict=True)
            live = [(out, d_out.to(out.dtype)) for out, d_out in pairs if out.requires_grad]
            return [out for out, _ in live], [d_out for _, d_out in live]

        with self.module.enable_grad():
            outs, d_outs = forward()
            if not outs:
                return [None] * len(leaves)
            try:
                return list(autograd.grad(outs, leaves, d_outs, allow_unused=True))
            except RuntimeError as error:
                if "use_reentrant" not in str(error):
                    raise
            # Reentrant checkpointing takes only `backward`. That is the second choice, because it
            # also adds to the `.grad` of any parameter that `fn` holds.
            autograd.backward(*forward())
        return [x.grad for x in leaves]

    def again(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> Arrays:
        autograd, leaves = self.module.autograd, [x.detach().requires_grad_() for x in inputs]
        with self.module.enable_grad():
            out = self.fn(leaves, constants)[0]
            d_out = cotangents[0].to(out.dtype)
            autograd.grad(out, leaves, d_out, allow_unused=True, retain_graph=True)
            return list(autograd.grad(out, leaves, d_out, allow_unused=True))


class JaxPullback(Pullback):
    """One compilation is several times quicker than one for each operation.

    A function need not be traceable, though, so only what it does eagerly counts against it.
    """

    def __init__(self, module: ModuleType, fn: Differentiable) -> None:
        super().__init__(module, fn)
        self._programs: dict[object, Future[Program]] = {}

    def __call__(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> Arrays:
        with contextlib.suppress(Exception):
            program = self._program(inputs, constants, cotangents).result()
            return list(program(inputs, constants, cotangents))
        return self._eager(inputs, constants, cotangents)

    def prepare(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> None:
        with contextlib.suppress(Exception):
            self._program(inputs, constants, cotangents)

    def _eager(self, inputs: Arrays, constants: Constants, cotangents: Arrays) -> Arrays:
        outs, vjp = self.module.vjp(lambda *arrays: self.fn(list(arrays), constants), *inputs)
        return list(vjp([d.astype(out.dtype) for out, d in zip(outs, cotangents, strict=True)]))

    def _program(self, *arguments: Arrays | Constants) -> Future[Program]:
        """The function is traced on the caller's thread. Only XLA works on the other."""
        arrays, nest = self.module.tree.flatten(arguments)
        key = nest, *((x.shape, x.dtype) for x in arrays)
        if key not in self._programs:
            lowered, pool = self.module.jit(self._eager).lower(*arguments), ThreadPoolExecutor(1)
            self._programs[key] = pool.submit(lowered.compile)
            pool.shutdown(wait=False)
        return self._programs[key]
