"""Parses PTX text into kernels. Operands stay text until an instruction first runs."""

import dataclasses
import re
from typing import NamedTuple

from tests.harness.emulator.errors import Unsupported

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{]*)")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|\.loc\s[^\n]*|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_VARIABLE = re.compile(
    r"\.(param|shared|local|global|const)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+"
    r"(?:\.ptr\s*(?:\.(?:global|shared|const|local)\s*)?(?:\.align\s+\d+)?\s*)?"
    r"([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{([^}]*)\})?"
)


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    size: int  # in bytes; 0 for dynamic shared memory
    contents: bytes


@dataclasses.dataclass(eq=False)
class Scope:
    """A pair of braces. Inline assembly declares its own registers and labels in one."""

    parent: "Scope | None"
    registers: dict[str, int] = dataclasses.field(default_factory=dict)  # their bits
    labels: dict[str, int] = dataclasses.field(default_factory=dict)

    def find_register(self, name):
        """The declaring scope and the register's bits, or None."""
        bits = self.registers.get(name) or self.registers.get(name.rstrip("0123456789") + "<>")
        if bits:
            return self, bits
        return self.parent and self.parent.find_register(name)

    def find_label(self, name):
        return self.labels[name] if name in self.labels else self.parent.find_label(name)


class Instruction(NamedTuple):
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    scope: Scope
    line: int

    def __str__(self):
        operands = ", ".join(
            re.sub(r"(\{[^,}]*),[^}]{40,}\}", r"\1,...}", x) for x in self.operands
        )
        return f"line {self.line}: {'.'.join((self.name, *self.modifiers))} {operands}"[:200]


@dataclasses.dataclass(eq=False)
class Kernel:
    name: str
    origin: str  # the file that line numbers refer to
    parameters: list[Variable]
    variables: list[Variable]
    directives: dict[str, tuple[int, ...]]  # reqntid, maxnreg and the like
    instructions: list[Instruction] = dataclasses.field(default_factory=list)


def split_operands(text):
    return tuple(_OPERAND.findall(re.sub(r"\s+", "", text)))


def parse(text, origin):
    """The kernels of a module, by name."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    kernels, variables, position = {}, [], 0
    while entry := _ENTRY.search(text, position):
        variables += [v for v in _variables(text[position : entry.start()]) if v.space != "param"]
        directives = {
            name: tuple(map(int, values.split(",")))
            for name, values in re.findall(r"\.(\w+)[ \t]+(\d[\d, ]*)", entry[3])
        }
        kernel = Kernel(entry[1], origin, _variables(entry[2] or ""), [*variables], directives)
        position = _parse_body(kernel, text, entry.end())
        kernels[kernel.name] = kernel
    return kernels


def _variables(text):
    found = []
    for match in _VARIABLE.finditer(text):
        space, alignment, bits, name, count, values = match.groups()
        width = int(bits) // 8
        size = width * (1 if count is None else int(count or 0))
        numbers = [int(x, 0) % 256**width for x in values.split(",")] if values else []
        contents = b"".join(x.to_bytes(width, "little") for x in numbers)
        found.append(Variable(space, name, int(alignment or width), size, contents))
    return found


def _parse_body(kernel, text, position):
    scope, line, counted = None, 1, 0
    while True:
        match = _STATEMENT.match(text, position)
        position = match.end()
        brace, label, statement = match.groups()
        if brace == "{":
            scope = Scope(scope)
        elif brace == "}":
            scope = scope.parent
            if scope is None:
                kernel.instructions.append(Instruction(None, "ret", (), (), Scope(None), line))
                return position
        elif label:
            scope.labels[label] = len(kernel.instructions)
        elif statement and statement.startswith("."):
            _declare(kernel, scope, statement)
        elif statement:
            line += text.count("\n", counted, match.start(3))
            counted = match.start(3)
            guard, opcode, operands = _INSTRUCTION.match(statement).groups()
            name, *modifiers = opcode.split(".")
            guard = guard and guard.replace(" ", "")
            kernel.instructions.append(
                Instruction(guard, name, tuple(modifiers), split_operands(operands), scope, line)
            )


def _declare(kernel, scope, statement):
    # The arguments of a call are scalars, and are kept as registers.
    if match := re.match(r"\.(?:reg|param)\s*\.(pred|[a-z]+(\d+)(x2)?)\s+(.*)", statement, re.S):
        bits = int(match[2] or 1) * (2 if match[3] else 1)
        for name in match[4].split(","):
            scope.registers[re.sub(r"<\d+>", "<>", name.strip())] = bits
    elif variables := _variables(statement):
        kernel.variables += variables
    elif not statement.startswith(".pragma"):
        raise Unsupported(f"the directive {statement!r}")
