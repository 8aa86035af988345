"""A kernel made ready to run: addresses of variables, slots of registers, reconvergence points."""

import functools
import re

import numpy as np

from tests.harness.emulator import formats
from tests.harness.emulator.errors import Unsupported
from tests.harness.emulator.formats import LANES, U64, UNSIGNED
from tests.harness.emulator.ptx import split_operands

SHARED_START = 1024  # the system reserves what lies below
SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *(f"%{name}.{axis}" for name in ("clusterid", "nclusterid") for axis in "xyz"),
    *(f"%cluster_{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    *("%laneid", "%warpid", "%cluster_ctarank", "%cluster_nctarank", "%dynamic_smem_size"),
]
TRANSLATORS = {}


def translates(*names):
    """Registers a function from an `Operation` to `run(warp, registers)`.

    `run` may write every lane of its results, as the warp restores the inactive ones. It returns
    True to let another warp run.
    """

    def register(translator):
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


def _align(offset, alignment):
    return -(-offset // alignment) * alignment


class Program:
    def __init__(self, kernel):
        self.kernel, self.instructions = kernel, kernel.instructions
        self.addresses, self.constants = {}, []
        self.sizes = {"param": 0, "local": 0, "shared": SHARED_START}
        for variable in sorted(kernel.parameters + kernel.variables, key=lambda v: v.size == 0):
            self._place(variable)
        self.slots = {name: slot for slot, name in enumerate(SPECIAL_REGISTERS)}
        self.initial_registers = [None] * len(self.slots)
        self.steps = [None] * len(self.instructions)
        self.stores_single_bytes = any(
            x.name == "st" and "global" not in x.modifiers and x.modifiers[-1][1:] == "8"
            for x in self.instructions
        )

    def _place(self, variable):
        if variable.space in self.sizes:
            address = _align(self.sizes[variable.space], variable.alignment)
            self.sizes[variable.space] = address + variable.size
        else:
            contents = variable.contents.ljust(variable.size, b"\0")
            self.constants.append(np.frombuffer(contents, np.uint8).copy())
            address = self.constants[-1].ctypes.data
        self.addresses[variable.name] = address

    def slot(self, key, bits, value):
        if key not in self.slots:
            self.slots[key] = len(self.initial_registers)
            self.initial_registers.append(np.full(LANES, value, UNSIGNED[bits]))
        return self.slots[key]

    def translate(self, pc):
        """`(run, guard, written slots)`, made when the instruction is first reached."""
        operation = Operation(self, pc)
        if operation.name not in TRANSLATORS:
            raise Unsupported("the emulator lacks this instruction")
        run = TRANSLATORS[operation.name](operation)
        guard = self.instructions[pc].guard
        self.steps[pc] = run, guard and operation.bits(guard, "pred"), operation.written
        return self.steps[pc]

    def target(self, pc):
        branch = self.instructions[pc]
        return branch.scope.find_label(branch.operands[0])

    @functools.cached_property
    def reconvergence(self):
        """For each branch, the nearest instruction that all its paths to the end pass."""
        code, end = self.instructions, len(self.instructions)
        jumps = {pc for pc, x in enumerate(code) if x.name in ("bra", "ret", "exit", "trap")}
        targets = {pc: self.target(pc) for pc in jumps if code[pc].name == "bra"}
        starts = sorted({0, *targets.values(), *(pc + 1 for pc in jumps)})
        successors = {}
        for start, after in zip(starts, starts[1:], strict=False):
            last = after - 1
            successors[start] = [after] if last not in jumps or code[last].guard else []
            if last in jumps and code[last].name != "trap":
                successors[start].append(targets.get(last, end))
        everything = frozenset(starts)
        dominators = dict.fromkeys(starts, everything) | {end: frozenset([end])}
        changed = True
        while changed:
            changed = False
            for start in reversed(successors):
                common = everything.intersection(*(dominators[x] for x in successors[start]))
                changed |= common | {start} != dominators[start]
                dominators[start] = common | {start}
        return {
            after - 1: max(dominators[start] - {start}, key=lambda x: len(dominators[x]))
            for start, after in zip(starts, starts[1:], strict=False)
            if after - 1 in targets
        }


class Operation:
    """An instruction under translation. It turns operands into functions of the registers."""

    def __init__(self, program, pc):
        self.program, self.pc, self.written = program, pc, []
        _, self.name, self.modifiers, self.operands, self.scope, _ = program.instructions[pc]
        self.types = [x for x in self.modifiers if formats.TYPE.fullmatch(x)]

    def __contains__(self, modifier):
        return modifier in self.modifiers

    def choice(self, options, default=None):
        """The first modifier among `options`, without any `::` suffix."""
        return next((x for m in self.modifiers if (x := m.split("::")[0]) in options), default)

    def allow_only(self, *modifiers):
        if unknown := set(self.modifiers) - {*modifiers, *self.types}:
            raise Unsupported(f"the emulator lacks the modifiers {sorted(unknown)} here")

    @staticmethod
    def elements(operand):
        return split_operands(operand[1:-1]) if operand[0] in "{[(" else (operand,)

    def locate(self, operand, kind):
        """The slot and bits of a register, special register, constant or variable's address."""
        program = self.program
        if found := self.scope.find_register(operand):
            scope, bits = found
            return program.slot((scope, operand), bits, 2**bits - 1), bits  # NaN in every format
        if operand in SPECIAL_REGISTERS:
            return program.slots[operand], 32
        value = program.addresses.get(operand, formats.literal(operand, kind))
        if value is None:
            raise Unsupported(f"the emulator does not know the operand {operand}")
        bits = formats.bits_of(kind)
        return program.slot((bits, value), bits, value), bits

    def bits(self, operand, kind):
        """Reads an operand as unsigned integers of the type's width."""
        if operand[0] == "!":
            positive = self.bits(operand[1:], kind)
            return lambda r: ~positive(r)
        slot, bits = self.locate(operand, kind)
        if bits == formats.bits_of(kind):
            return lambda r: r[slot]
        dtype = UNSIGNED[formats.bits_of(kind)]
        return lambda r: r[slot].astype(dtype)

    def numbers(self, operand, kind):
        read, decode = self.bits(operand, kind), formats.decoder(kind)
        return lambda r: decode(read(r))

    def result(self, operand):
        """The slot that a result goes to."""
        slot = self.program.slot("_", 32, 0) if operand == "_" else self.locate(operand, "b32")[0]
        if operand != "_":
            self.written.append(slot)
        return slot

    def widener(self, operand, kind):
        """Extends bits of this type to the register's width, as `ld` and `cvt` do."""
        bits = formats.bits_of(kind) if operand == "_" else self.locate(operand, kind)[1]
        if bits == formats.bits_of(kind):
            return None
        narrow = formats.dtype_of(kind) if kind[0] == "s" else UNSIGNED[formats.bits_of(kind)]
        return lambda values: values.view(narrow).astype(UNSIGNED[bits])

    def address(self, operand):
        """Reads `[base+offset]` as signed 64-bit integers."""
        base, offset = re.fullmatch(r"\[?([^+\-\]]+)\+?(-?\w+)?\]?", operand).groups()
        (slot, bits), offset = self.locate(base, "b64"), int(offset or "0", 0)
        if bits == 32 or self.choice(("shared", "global")) == "shared" and self.name != "cp":
            return lambda r: (r[slot].astype(np.int64) + offset) & 0xFFFFFFFF
        return lambda r: r[slot].astype(U64, copy=False).view(np.int64) + offset

    def compute(self, function, result_kind, source_kinds):
        """The usual form: operand 0 is `function` of the others, lane by lane."""
        sources = zip(self.operands[1:], source_kinds, strict=False)
        reads = [self.numbers(operand, kind) for operand, kind in sources]
        slot, encode = self.result(self.operands[0]), formats.encoder(result_kind)
        widen = self.widener(self.operands[0], result_kind)

        def run(warp, r):
            bits = encode(function(*[read(r) for read in reads]))
            r[slot] = widen(bits) if widen else bits

        return run
