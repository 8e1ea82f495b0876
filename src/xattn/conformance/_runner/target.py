"""The function under test, in one dtype: it takes a `Call`, and gives float64 NumPy arrays."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from xattn._backends.loading import LoadedFramework, Native
from xattn._backends.pullbacks import Arrays, Constants, Pullback
from xattn._text import describe_error
from xattn.conformance._report import Keyword, Report
from xattn.conformance._runner.arrays import as_view
from xattn.conformance._runner.call import (
    Backward,
    Call,
    CallError,
    Failure,
    NoRoom,
    OutputError,
    Outputs,
)
from xattn.conformance._runner.offsets import move_far
from xattn.conformance._runner.spec import Spec
from xattn.conformance._runner.tags import FAR_OFFSETS, HIGH_PAGES, SLICED

Function: TypeAlias = Callable[..., Native]
Arguments: TypeAlias = dict[str, Native]

GRADIENT_RECIPE = "standard-normal q, k, v and output gradient"
# How PyTorch and JAX say that no derivative is defined. Any other error is a fault.
_NO_DERIVATIVE = re.compile(
    r"^NotImplementedError|^TracerArrayConversionError|derivative for .* not implemented"
    r"|no autograd formula|must implement .*backward|numpy\(\) on Tensor that requires grad"
    r"|(do|does) ?(not|n't) (support|work for) .*(differentiation|JVP|autograd|backward|while_loop)"
    r"|cannot be differentiated|Linearization failed|Inference tensors cannot be saved",
    re.IGNORECASE,
)


class Watcher:
    """Is told how a run goes on. The command's own shows progress, and can name a crash."""

    def so_far(self, report: Report) -> None:
        """A run starts, with a report that has no results, or has finished a dtype."""

    def starts(self, dtype: str, check: str) -> None:
        """A probe starts."""

    @contextlib.contextmanager
    def during(self, call: Call) -> Iterator[None]:
        """The function runs."""
        yield


@dataclass(frozen=True, eq=False)
class Target:
    fn: Function
    framework: LoadedFramework
    dtype: str
    spec: Spec = field(default_factory=Spec)
    # If given, only an error that holds this text is a refusal. Any other is a fault.
    refusal: str | None = None
    watcher: Watcher = field(default_factory=Watcher)
    # Float64 results that several functions are judged against; None keeps nothing.
    references: dict[object, object] | None = None
    # JAX compiles a pullback, so each set of keywords keeps its own.
    pullbacks: dict[object, Pullback] = field(default_factory=dict)
    # The calls of the current probe, so that a finding can be replayed; None keeps nothing.
    journal: list[tuple[Call, Outputs]] | None = field(default_factory=list)

    def run(self, call: Call) -> Outputs:
        """The outputs of a call, or its gradients if it has a backward pass."""
        found = self._backward(call, call.backward) if call.backward else self._forward(call)
        if self.journal is not None:
            self.journal.append((call, found))
        return found

    def arguments(self, call: Call) -> Arguments:
        """The framework's arrays for the positional arguments, as the call's kind of view."""
        view, arrays, floats = call.storage.shape.view, {}, itertools.count()
        for name, x in call.arguments().items():
            if x.dtype.kind == "f":
                arrays[name] = as_view(self._array, x, view, next(floats))
            elif name == "block_table" and view == SLICED:
                arrays[name] = self._array(np.pad(x, [(0, 0), (0, 3)]))[:, :-3]
            else:
                arrays[name] = self._array(x)
        if view not in (FAR_OFFSETS, HIGH_PAGES):
            return arrays
        try:
            return move_far(self.framework, self.dtype, view, arrays)
        except MemoryError as error:
            raise NoRoom(f"there is no room: {describe_error(error)}", call) from error

    def keywords(self, call: Call) -> Arguments:
        """The keywords of the call's features, with the framework's arrays."""

        def convert(x: Keyword) -> Native:
            if isinstance(x, tuple):
                return tuple(map(convert, x))
            return self._array(x) if isinstance(x, np.ndarray) else x

        return {name: convert(x) for name, x in call.keywords().items()}

    def _array(self, x: np.ndarray) -> Native:
        if x.dtype.kind == "f":
            return self.framework.array(x, self.dtype)
        return self.framework.from_numpy(x)

    def apply(self, call: Call, arguments: Arguments, keywords: Arguments) -> Arrays:
        """`[out]` or `[out, lse]` as the framework's own arrays, checked for type and shape."""
        q, k, v = (tuple(x.shape) for x in list(arguments.values())[:3])
        try:
            with self.watcher.during(call):
                result = self.fn(*arguments.values(), **keywords)
                self.framework.synchronize(result)
        except (Exception, SystemExit) as error:
            raise CallError(describe_error(error), call) from error
        advice = f"the output in q's layout, {call.storage.layout!r}, with the heads not yet joined"
        if self.spec.storage == "dense":
            advice += ", or declare another layout"
        expected = [((*q[:-1], v[-1]), advice)]
        if "return_lse" not in keywords:
            result = [result]
        elif isinstance(result, tuple | list) and len(result) == 2:
            lse_shape = call.storage.lse_shape(q[:-1])
            expected.append((lse_shape, "lse with the heads before the queries"))
        else:
            message = "the function did not return a pair (out, lse) for return_lse=True"
            raise OutputError(message, call)
        for out, (shape, advice) in zip(result, expected, strict=True):
            if not self.framework.is_array(out):
                raise OutputError(self._not_an_array(out), call)
            if tuple(out.shape) != shape:
                message = (
                    f"the function returned shape {tuple(out.shape)} for q, k, v of shapes "
                    f"{q}, {k}, {v}, expected {shape}: return {advice}"
                )
                raise OutputError(message, call)
        return list(result)

    def _not_an_array(self, out: object) -> str:
        kind = f"{type(out).__module__}.{type(out).__name__}".removeprefix("builtins.")
        fix = "return the output, and name the backend that the function is written in"
        if type(out) in (tuple, list):
            fix = "use lambda q, k, v: fn(q, k, v)[0]"
        return f"the function returned {kind}, expected one {self.framework.name} array: {fix}"

    def _forward(self, call: Call) -> Outputs:
        arguments, read = self.arguments(call), self.framework.to_numpy
        if call.after:
            earlier = self.arguments(call.after)
            self.apply(call.after, earlier, self.keywords(call.after))
            if self.framework.has_views:
                for name, x in arguments.items():
                    earlier[name][...] = x
                arguments = earlier
        out, *lse = self.apply(call, arguments, self.keywords(call))
        found = {"out": call.storage.load_rows(read(out))}
        return found | {"lse": call.storage.load_lse(read(lse[0]))} if lse else found

    def prepare(self, call: Call) -> None:
        """Let the backward pass of this call compile while other calls run."""
        assert call.backward
        pullback, leaves, constants, cotangents = self._bind(call, call.backward)
        with self.watcher.during(call):
            pullback.prepare(list(leaves.values()), constants, cotangents)

    def _bind(
        self, call: Call, backward: Backward
    ) -> tuple[Pullback, Arguments, Constants, Arrays]:
        """The pullback, the arrays that get a gradient, the other arrays, and the cotangents."""
        arguments, keywords = self.arguments(call), self.keywords(call)
        cotangents = [arguments.pop("d_out")]
        if "return_lse" in keywords:
            cotangents.append(self._array(call.storage.store_lse(backward.d_lse)))
        numbers = call.options.numbers if call.options else {}
        arrays = {name: x for name, x in (arguments | keywords).items() if name not in numbers}
        learnt = [backward.only] if backward.only else [*"qkv", "bias", "sinks"]
        leaves = {name: arrays.pop(name) for name in learnt if name in arrays}
        names, positional = list(leaves), list(arguments)

        def forward(inputs: Arrays, constants: Constants) -> Arrays:
            given = constants | dict(zip(names, inputs, strict=True))
            outs = self.apply(call, {name: given.pop(name) for name in positional}, given | numbers)
            if other := backward.between:
                others = self.arguments(other)
                others |= {name: others[name].requires_grad_() for name in "qkv"}
                self.apply(other, others, self.keywords(other))
            return outs

        pullback = self.framework.differentiate(forward)
        if self.framework.compiles:
            key = (*names, *numbers.items(), call.storage.shape)
            pullback = self.pullbacks.setdefault(key, pullback)
        return pullback, leaves, arrays, cotangents

    def _backward(self, call: Call, backward: Backward) -> Outputs:
        pullback, leaves, constants, cotangents = self._bind(call, backward)
        try:
            with self.watcher.during(call):
                differentiate = pullback.again if backward.twice else pullback
                found = differentiate(list(leaves.values()), constants, cotangents)
                self.framework.synchronize(found)
        except OutputError:
            raise
        except Exception as error:
            text = str(error) if isinstance(error, CallError) else describe_error(error)
            if _NO_DERIVATIVE.search(text) or (self.refusal and self.refusal in text):
                raise CallError(text, call) from error
            message = f"the backward pass raises {text}"
            raise Failure("backward-raises", message, GRADIENT_RECIPE, call) from error
        if all(gradient is None for gradient in found):
            detached = backward.only or "q, k and v"
            hint = "declare gradients=False if it is meant"
            message = f"the output is detached from {detached} ({hint})"
            raise Failure("gradient", message, GRADIENT_RECIPE, call)
        if self.framework.has_views:
            self._require_unchanged(call, leaves | constants | {"d_out": cotangents[0]})
        return {n: self._gradient(call, n, x) for n, x in zip(leaves, found, strict=True)}

    def _require_unchanged(self, call: Call, arrays: Arguments) -> None:
        for name, x in call.arguments().items():
            if not np.array_equal(self.framework.to_numpy(arrays[name]), x):
                message = f"the backward pass writes to its input: {name} is changed"
                raise Failure("writes-input", message, GRADIENT_RECIPE, call)

    def _gradient(self, call: Call, name: str, gradient: Native | None) -> np.ndarray:
        """A gradient with its heads first."""
        if gradient is None:
            return np.zeros((1, 1, 1, 1))
        x, storage = self.framework.to_numpy(gradient), call.storage
        if name == "sinks":
            return x.reshape(1, -1, 1, 1)
        return {"q": storage.load_rows, "bias": storage.load_lse}.get(name, storage.load_keys)(x)
