"""A `Program` as text, for people to read. Nothing parses it."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from xattn._compile.ir import Node, Program, Ref, Step, Write

_Result: TypeAlias = tuple[str, list[Node]]  # a line with a {} for each node's name


class Listing:
    """Its ``text`` has a section for each part of the program. Values are numbered as they come."""

    def __init__(self, program: Program) -> None:
        self._numbers: dict[Node, int] = {}
        self._program = program
        self.text = self._write()

    @staticmethod
    def is_numbered(node: Node) -> bool:
        """The others go by their own names, and need no definition."""
        return node.op not in ("constant", "parameter", "state", "probe")

    def name(self, node: Node) -> str:
        if node.op == "state":
            owner, state = node.detail
            return state if owner == "own" else f"{owner}.{state}"
        if node.op == "probe":
            return f"probe.{node.detail}"
        if not self.is_numbered(node):
            return str(node.detail)
        return f"%{self._numbers.setdefault(node, len(self._numbers))}"

    def definition(self, node: Node) -> str:
        """Such as ``%4 = exp(%3)``."""
        arguments = [self.name(x) for x in node.args]
        if isinstance(node.detail, Ref):
            arguments.insert(0, node.detail.name)
        elif node.op == "index":
            arguments += node.axes
        elif node.detail is not None:
            arguments.append(f"over={node.detail}")
        return f"{self.name(node)} = {node.op}({', '.join(arguments)})"

    def _write(self) -> str:
        program = self._program
        results = {
            "full tile": self._step(program.full),
            "edge tile": self._step(program.edge),
            "walk": self._walk(),
            "first states": self._step(program.initial),
            "merge": self._step(program.merge.step) if program.merge else [],
            "after the last tile": [_written(x) for x in program.writes],
        }
        # What no tile changes is listed once, ahead of the sections that share it.
        nodes = [x for section in results.values() for _, roots in section for x in roots]
        sections = {
            "arrays": [_array(ref) for ref in program.refs],
            "parameters": [_typed(self.name(x), x) for x in program.parameters],
            "states": [_typed(self.name(x), x) for x in program.states],
            "once for a block": self._definitions(nodes, varying=False),
        }
        for title, section in results.items():
            lines = self._definitions([x for _, roots in section for x in roots], varying=True)
            lines += [form.format(*map(self.name, roots)) for form, roots in section]
            sections[title] = lines
        return f"schedule: {program.schedule}\n\n{join_sections(sections)}"

    def _step(self, step: Step) -> list[_Result]:
        moves = zip(self._program.states, step.updates, strict=True)
        updates = [(f"{self.name(old)} <- {{}}", [new]) for old, new in moves if new is not old]
        return [_written(x) for x in step.writes] + updates

    def _walk(self) -> list[_Result]:
        results = []
        for field, value in self._program.walk._asdict().items():
            nodes = [value] if isinstance(value, Node) else list(value or ())
            if nodes:
                results.append((f"{field}: {', '.join(['{}'] * len(nodes))}", nodes))
        return results

    def _definitions(self, roots: Iterable[Node], *, varying: bool) -> list[str]:
        nodes = [x for x in _in_order(roots) if x.varies == varying]
        return [_typed(self.definition(x), x) for x in nodes if self.is_numbered(x)]


def _written(write: Write) -> _Result:
    sign = "+=" if write.adds else "="
    if write.places is None:
        return f"{write.ref.name} {sign} {{}}", [write.value]
    return f"{write.ref.name}[{{}}] {sign} {{}}", [write.places, write.value]


def _in_order(roots: Iterable[Node]) -> Iterator[Node]:
    """The roots and all that they are computed from, each after its arguments."""
    seen: set[Node] = set()
    pending = [(x, False) for x in reversed(list(roots))]
    while pending:
        node, has_arguments = pending.pop()
        if has_arguments:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *[(x, False) for x in reversed(node.args)]]


def _typed(text: str, node: Node) -> str:
    return f"{text:<40} {node.dtype}[{', '.join(node.axes)}]"


def _array(ref: Ref) -> str:
    axes = ", ".join(axis for axis in ref.axes if axis)
    return f"{ref.name:<40} {ref.dtype}[{axes}]{' in pages' if ref.paged else ''}"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def join_sections(sections: dict[str, list[str]]) -> str:
    """Those that are empty are left out."""
    parts = [[f"{title}:", *indented(lines), ""] for title, lines in sections.items() if lines]
    return "\n".join("\n".join(part) for part in parts)
