"""A warp: its registers, its divergence and what it waits for."""

import numpy as np

from tests.harness.emulator.errors import Deadlock, KernelError, Race
from tests.harness.emulator.formats import LANES, U32
from tests.harness.emulator.memory import Region
from tests.harness.emulator.program import SPECIAL_REGISTERS
from tests.harness.emulator.races import TICK, join, learn, new_clock

LANE_IDS = np.arange(LANES)
_LOOP_LIMIT = 200_000


class Pending:
    """What a register holds between a wgmma and its wait. Only `mov` and wgmma may touch it."""

    __slots__ = ("bits", "number")

    def __init__(self, bits, number):
        self.bits, self.number = bits, number

    def _refuse(self, *args, **kwargs):
        raise Race("this uses a wgmma's result before a wgmma.wait_group has covered it")

    __getattr__ = __array__ = __getitem__ = _refuse


class Groups:
    """Asynchronous operations, numbered from 1 and committed in groups."""

    def __init__(self):
        self.issued, self.ends = 0, []

    def issue(self):
        self.issued += 1
        return self.issued

    def commit(self):
        self.ends.append(self.issued)

    def covered(self, groups_left):
        """The last operation that is complete once only so many groups are pending."""
        return self.ends[-1 - groups_left] if groups_left < len(self.ends) else 0


class Warp:
    def __init__(self, block, index):
        self.block, self.index, self.program = block, index, block.program
        self.alive = index * LANES + LANE_IDS < block.threads
        self.pc, self.loops, self.done = 0, 0, False
        self.stack, self.rejoin = [], None  # (pc, lanes, rejoin) of the paths set aside
        self._activate(self.alive)
        self.registers = self._special_registers()
        self.local_bytes = -(-self.program.sizes["local"] // 16) * 16
        self.local = Region.uninitialised("local memory", 0, LANES * self.local_bytes)
        self.waiting = self.last_poll = None
        self.repeated_polls, self.register_limit = 0, block.registers_at_launch

        self.actor, self.time, self.clock = block.races.actor(f"warp {index}"), 0, new_clock()
        self.tick()
        self.wgmmas, self.copies = Groups(), Groups()
        self.bulk_stores = [Groups() for _ in range(LANES)]
        self.wgmma_fenced, self.pending_slots, self.wgmma_inputs = False, set(), []

    def _special_registers(self):
        block, launch = self.block, self.block.launch
        thread = self.index * LANES + LANE_IDS
        x, y, _ = launch.block
        vectors = {
            "tid": (thread % x, thread // x % y, thread // (x * y)),
            "ntid": launch.block,
            "cluster_ctaid": (0, 0, 0),
            "cluster_nctaid": (1, 1, 1),
        }
        vectors |= dict.fromkeys(("ctaid", "clusterid"), block.index)
        vectors |= dict.fromkeys(("nctaid", "nclusterid"), launch.grid)
        values = {f"{name}.{'xyz'[i]}": v[i] for name, v in vectors.items() for i in range(3)}
        own = 1 << LANE_IDS
        masks = {"eq": own, "lt": own - 1, "le": 2 * own - 1, "gt": -2 * own, "ge": -own}
        values |= {f"lanemask_{name}": mask for name, mask in masks.items()}
        values |= {"laneid": LANE_IDS, "warpid": self.index, "cluster_ctarank": 0}
        values |= {"cluster_nctarank": 1, "dynamic_smem_size": launch.shared_bytes}
        return [np.full(LANES, values[name[1:]]).astype(U32) for name in SPECIAL_REGISTERS]

    # Execution. `active` is the current path's lanes; `mask` and `lanes` also heed the guard.

    def run(self):
        """Go on until an instruction gives way to other warps."""
        program, r = self.program, self.registers
        steps, initial = program.steps, program.initial_registers
        r += initial[len(r) :]
        while not self.done:
            pc = self.current = self.pc
            if pc == self.rejoin:
                self._next_path()
                continue
            if (step := steps[pc]) is None:
                step = program.translate(pc)
                r += initial[len(r) :]
            run, guard, written = step
            self.pc = pc + 1
            if guard is None and self.whole:
                if run(self, r):
                    return
            elif self._run_masked(run, self.active & guard(r) if guard else self.active, written):
                return

    def _run_masked(self, run, mask, written):
        r, lanes = self.registers, mask.nonzero()[0]
        if len(lanes) == LANES:
            return run(self, r)
        if len(lanes) == 0:
            return False
        before = [r[slot] for slot in written]
        self.mask, self.lanes = mask, lanes
        gives_way = run(self, r)
        for slot, old in zip(written, before, strict=True):
            r[slot] = np.where(mask, r[slot], old)
        self._activate(self.active)
        return gives_way

    def _activate(self, active):
        self.active = self.mask = active
        self.lanes = active.nonzero()[0]
        self.whole = len(self.lanes) == LANES

    def _next_path(self):
        while self.stack:
            self.pc, lanes, self.rejoin = self.stack.pop()
            if (lanes := lanes & self.alive).any():
                return self._activate(lanes)
        self.done = True

    def branch(self, target):
        if target <= self.current:
            self.loops += 1
            if self.loops > _LOOP_LIMIT:
                raise Deadlock(f"the warp has looped {_LOOP_LIMIT} times, and may never stop")
        taken, others = self.mask, self.active & ~self.mask
        if not others.any():
            self.pc = target
        elif self._is_exit(target):
            self.exit(taken)
        elif self._is_exit(self.pc):
            self.pc = target
            self.exit(others)
        else:
            rejoin = self.program.reconvergence[self.current]
            if rejoin != self.rejoin:
                self.stack.append((rejoin, self.active, self.rejoin))
            self.stack.append((target, taken, rejoin))
            self.rejoin = rejoin
            self._activate(others)

    def _is_exit(self, pc):
        instruction = self.program.instructions[pc]
        return instruction.name in ("ret", "exit") and not instruction.guard

    def exit(self, lanes):
        self.alive = self.alive & ~lanes
        self._activate(self.active & ~lanes)
        if not len(self.lanes):
            self._next_path()

    def require_converged(self, members=None):
        """All living lanes, or those in the bit masks `members`, must be executing this."""
        if len(self.lanes) < LANES:
            wanted = self.alive
            if members is not None:
                named = int(np.bitwise_or.reduce(members[self.lanes]))
                wanted = wanted & (named >> LANE_IDS & 1).astype(bool)
            if (absent := wanted & ~self.mask).any():
                raise KernelError(f"lanes {absent.nonzero()[0].tolist()} do not take part")

    def uniform(self, values):
        values = values[self.lanes]
        if (values != values[0]).any():
            raise KernelError("the lanes disagree on an operand that must be uniform")
        return int(values[0])

    # Synchronisation.

    def wait(self, ready, describe, then=None):
        """Sleep until `ready()`. Without `then`, the instruction is run again."""
        self.waiting = ready, describe, then
        if then is None:
            self.pc = self.current
        return True

    def count_poll(self, *outcome):
        """How often in a row this instruction has seen the same thing."""
        poll = (self.current, *outcome)
        self.repeated_polls = self.repeated_polls + 1 if poll == self.last_poll else 0
        self.last_poll = poll
        return self.repeated_polls

    def stamp(self, time=None):
        return (self.time if time is None else time) * TICK + self.current

    def tick(self):
        """Call after publishing the clock, so that later accesses are not covered by it."""
        self.time += 1
        learn(self.clock, self.actor, self.time, rows=0)

    def fence(self, *rows):
        for row in rows:
            join(self.clock[row], self.clock[0])
        self.tick()

    def acquire(self, clock):
        join(self.clock, clock)
