"""Writes LLVM assembly as text. That needs no llvmlite, and the text is the key of the cache."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

_REAL = {"float": 32, "double": 64}  # bits

Operand: TypeAlias = "Value | float"  # a Python number takes the type of the value beside it
Word: TypeAlias = "Value | int"  # an address, or an int64
W = TypeVar("W", bound=Word)  # a routine's arguments: words in a call, and values inside


def vector(element: str, lanes: int) -> str:
    """With no lanes, a scalar."""
    return f"<{lanes} x {element}>" if lanes else element


def _arithmetic(integer: str, real: str = "") -> Callable[["Value", Operand], "Value"]:
    def method(x: "Value", y: Operand) -> "Value":
        return x.function.emit(x.type, f"{real if x.is_real else integer} {x}, {x.like(y).name}")

    return method


def _comparison(integer: str, real: str) -> Callable[["Value", Operand], "Value"]:
    def method(x: "Value", y: Operand) -> "Value":
        test = f"fcmp {real}" if x.is_real else f"icmp {integer}"
        return x.function.emit(x.of("i1"), f"{test} {x}, {x.like(y).name}")

    return method


class Value:
    """A scalar or a vector. Integers are signed and wrap, and floats are never reassociated."""

    def __init__(self, function: "Function", type: str, name: str) -> None:
        self.function, self.type, self.name = function, type, name
        lanes, _, self.element = type.strip("<>").rpartition(" x ")
        self.lanes, self.is_real = int(lanes or 0), self.element in _REAL

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def of(self, element: str) -> str:
        """The type with as many lanes, of another element."""
        return vector(element, self.lanes)

    def like(self, x: Operand) -> "Value":
        return x if isinstance(x, Value) else self.function.constant(self.type, x)

    def cast(self, how: str, element: str) -> "Value":
        return self.function.emit(self.of(element), f"{how} {self} to {self.of(element)}")

    def frozen(self) -> "Value":
        """The same, but LLVM cannot see how it was computed, and an undefined value is fixed."""
        return self.function.emit(self.type, f"freeze {self}")

    def bitcast(self, type: str) -> "Value":
        return self.function.emit(type, f"bitcast {self} to {type}")

    @property
    def bits(self) -> int:
        return (self.lanes or 1) * (_REAL.get(self.element) or int(self.element.removeprefix("i")))

    def select(self, x: Operand, y: Operand) -> "Value":
        like = x if isinstance(x, Value) else y
        assert isinstance(like, Value)
        return self.function.emit(like.type, f"select {self}, {like.like(x)}, {like.like(y)}")

    def max(self, y: Operand) -> "Value":
        """``self`` if either is NaN, as one instruction does it."""
        return (self < y).select(y, self)

    def min(self, y: Operand) -> "Value":
        return (self > y).select(y, self)

    def round_up(self, multiple: Word) -> "Value":
        return self.divide_up(multiple) * multiple

    def divide_up(self, y: Operand) -> "Value":
        return (self + y - 1) // y

    def splat(self, lanes: int) -> "Value":
        kind = vector(self.type, lanes)
        first = self.function.emit(kind, f"insertelement {kind} poison, {self}, i32 0")
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: "Value", order: list[int]) -> "Value":
        indices = f"{vector('i32', len(order))} <{', '.join(f'i32 {n}' for n in order)}>"
        kind = vector(self.element, len(order))
        return self.function.emit(kind, f"shufflevector {self}, {other}, {indices}")

    def join(self, other: "Value") -> "Value":
        """The lanes of both, in one vector."""
        return self.shuffle(other, list(range(2 * self.lanes)))

    def split(self) -> tuple["Value", "Value"]:
        """The first half of the lanes, and the second."""
        lanes, half = list(range(self.lanes)), self.lanes // 2
        return self.shuffle(self, lanes[:half]), self.shuffle(self, lanes[half:])

    def lane(self, n: int) -> "Value":
        return self.function.emit(self.element, f"extractelement {self}, i32 {n}")

    def sum(self) -> "Value":
        """Of the lanes, in a fixed order."""
        x = self
        while x.lanes > 1:
            x = Value.__add__(*x.split())
        return x.lane(0)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        suffix = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        full_name = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}{suffix}"
        result = self.element if name.startswith("vector.reduce") else self.type
        return self.function.call(result, full_name, self, *map(self.like, others))

    # Pointers. Offsets are in bytes, and nothing is assumed to be aligned.

    def at(self, offset: Word) -> "Value":
        return self.function.emit("ptr", f"getelementptr i8, {self}, {self.function.word(offset)}")

    def load(self, type: str) -> "Value":
        return self.function.emit(type, f"load {type}, {self}, align 1")

    def store(self, x: "Value") -> None:
        self.function.write(f"store {x}, {self}, align 1")

    def atomic(self, op: str, x: Word) -> "Value":
        """Change the word at this address, and give what it was."""
        return self.function.emit("i64", f"atomicrmw {op} {self}, {self.function.word(x)} acq_rel")

    def atomic_load(self) -> "Value":
        return self.function.emit("i64", f"load atomic i64, {self} acquire, align 8")

    __add__, __sub__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub")
    __mul__, __truediv__ = _arithmetic("mul", "fmul"), _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of counts, never negative
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __invert__(self) -> "Value":
        return self ^ -1


class Variable:
    """A value that loops and branches may change. LLVM turns it into registers."""

    def __init__(self, first: Value) -> None:
        self.type, self.slot = first.type, first.function.stack(first.type)
        self.set(first)

    def get(self) -> Value:
        return self.slot.load(self.type)

    def set(self, x: Value) -> None:
        self.slot.store(x)


class Function:
    def __init__(self, module: "Module", header: str, types: list[str]) -> None:
        self.module, self.header, self.count = module, header, 0
        self.args = [Value(self, kind, f"%a{n}") for n, kind in enumerate(types)]
        self.block = ["entry:"]
        self.blocks: list[list[str]] = [self.block]

    def _name(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def write(self, line: str) -> None:
        self.block.append(line)

    def emit(self, type: str, text: str) -> Value:
        value = Value(self, type, self._name("%v"))
        self.write(f"{value.name} = {text}")
        return value

    def constant(self, type: str, x: float) -> Value:
        value = Value(self, type, "null" if type == "ptr" else str(int(x) if x is True else x))
        if value.is_real:
            if value.element == "float":
                (x,) = struct.unpack("f", struct.pack("f", x))
            value.name = "0x" + struct.pack(">d", x).hex()
        if value.lanes:
            value.name = f"splat ({value.element} {value.name})"
        return value

    def word(self, x: Word) -> Value:
        return x if isinstance(x, Value) else self.constant("i64", x)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, vector("i32", lanes), f"<{', '.join(f'i32 {n}' for n in range(lanes))}>")

    def stack(self, type: str) -> Value:
        slot = Value(self, "ptr", self._name("%s"))
        self.blocks[0].insert(1, f"{slot.name} = alloca {type}")
        return slot

    def call(self, result: str, callee: str | Value, *args: Word, flags: str = "") -> Value:
        values = [self.word(x) for x in args]
        if isinstance(callee, str):
            self.module.declare(result, callee, [x.type for x in values])
        target = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {flags} {result} {target}({', '.join(map(str, values))})"
        if result == "void":
            self.write(text)
            return self.word(0)
        return self.emit(result, text)

    # Control flow

    def label(self) -> str:
        return self._name("b")

    def _begin(self, label: str) -> None:
        self.block = [f"{label}:"]
        self.blocks.append(self.block)

    def place(self, label: str) -> None:
        self.write(f"br label %{label}")
        self._begin(label)

    def leave(self, flag: Value, label: str) -> None:
        """Go to ``label`` if ``flag`` is set."""
        stay = self.label()
        self.write(f"br {flag}, label %{label}, label %{stay}")
        self._begin(stay)

    @contextmanager
    def when(self, flag: Value) -> Iterator[None]:
        done = self.label()
        self.leave(~flag, done)
        yield
        self.place(done)

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. It gives the label to `leave` by."""
        head, done = self.label(), self.label()
        self.place(head)
        yield done
        self.write(f"br label %{head}")
        self._begin(done)

    @contextmanager
    def loop(self, start: Word, stop: Word, step: Word = 1) -> Iterator[Value]:
        counter = Variable(self.word(start))
        with self.repeat() as done:
            n = counter.get()
            self.leave(n >= stop, done)
            yield n
            counter.set(n + step)

    def return_and_begin(self, result: Value, label: str) -> None:
        self.write(f"ret {result}")
        self._begin(label)

    def finish(self, result: Value | None = None) -> None:
        self.write(f"ret {result or 'void'}")
        body = "\n".join(line for block in self.blocks for line in block)
        self.module.definitions.append(f"{self.header} #0 {{\n{body}\n}}")


class Module:
    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.declared: dict[str, str] = {}  # by name; empty for what this module defines

    def declare(self, result: str, name: str, types: list[str]) -> None:
        self.declared.setdefault(name, f"declare {result} @{name}({', '.join(types)})")

    def function(
        self, result: str, name: str, types: list[str], exported: bool = False
    ) -> Function:
        self.declared[name] = ""
        arguments = ", ".join(f"{kind} %a{n}" for n, kind in enumerate(types))
        linkage = "" if exported else "internal "
        return Function(self, f"define {linkage}{result} @{name}({arguments})", types)

    def text(self) -> str:
        attributes = 'attributes #0 = { noinline nounwind "no-builtins" }'
        return "\n".join([*filter(None, self.declared.values()), *self.definitions, attributes])
