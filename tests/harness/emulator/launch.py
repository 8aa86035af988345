"""Runs a grid, block after block, with the warps of each in an order that a seed chooses."""

import dataclasses
import itertools
import math
import random

import numpy as np

import tests.harness.emulator.instructions  # noqa: F401 (registers the translators)
from gdn_ops._runtime.device import KNOWN_GPUS
from tests.harness.emulator.errors import Deadlock, KernelError, Race
from tests.harness.emulator.formats import LANES, WARPGROUP
from tests.harness.emulator.global_races import GlobalRaceDetector, History
from tests.harness.emulator.memory import GlobalMemory, Region
from tests.harness.emulator.program import SHARED_START, Program
from tests.harness.emulator.races import TICK, RaceDetector
from tests.harness.emulator.warp import Warp

REGISTER_FILE = 1 << 16
ORDERS = ("first ahead", "last ahead", "random", "shuffled")
LANDINGS = ("late", "early", "random")


@dataclasses.dataclass
class Launch:
    program: Program
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # the dynamic ones
    parameters: list[bytes]
    overlaps: bool = False  # with the launch before it, until griddepcontrol.wait


class Schedule:
    """Twelve seeds in a row give every pair of a warp order and a timing of bulk copies.

    In all orders but "random", a warp runs only while every warp that outranks it is stuck.
    """

    def __init__(self, seed):
        self.order, self.landing = ORDERS[seed % len(ORDERS)], LANDINGS[seed % len(LANDINGS)]
        self.seed, self.random = seed, random.Random(seed)

    def __str__(self):
        return f"seed {self.seed} (order: {self.order}; copies land: {self.landing})"

    def rank(self, warps):
        if self.order == "shuffled":
            groups = [warps[i : i + WARPGROUP] for i in range(0, len(warps), WARPGROUP)]
            groups = self.random.sample(groups, len(groups))
            return [warp for group in groups for warp in self.random.sample(group, len(group))]
        return warps[::-1] if self.order == "last ahead" else warps[:]

    def choose(self, ranked):
        if self.order == "random":
            ranked = self.random.sample(ranked, len(ranked))
        return next((warp for warp in ranked if not warp.waiting or warp.waiting[0]()), None)

    def lands_now(self):
        return self.landing == "early" or (self.landing == "random" and self.random.random() < 0.2)


class Block:
    def __init__(self, grid, index):
        launch = self.launch = grid.launch
        self.index, self.program, self.schedule = index, launch.program, grid.schedule
        self.memory, self.parameters = grid.memory, grid.parameters
        self.threads = math.prod(launch.block)
        count, end = -(-self.threads // LANES), self.program.sizes["shared"] + launch.shared_bytes
        self.shared = Region.uninitialised("shared memory", SHARED_START, end)
        self.races = RaceDetector(end, count, self.program)
        name = f"block {index} of {self.program.kernel.name[:40]}"
        self.global_races = GlobalRaceDetector(
            grid.history, grid.ended, grid.first_block, name, self.races
        )
        self.barriers, self.mbarriers, self.flag_clocks = {}, {}, {}
        self.loads_in_flight = []  # functions that complete them
        self.stores_in_flight = []  # (actor, number, function that writes global memory)
        self.registers_at_launch, self.spare_registers = self._registers_at_launch(), 0
        self.warps = [Warp(self, i) for i in range(count)]
        self.living = self.schedule.rank(self.warps)

    def _registers_at_launch(self):
        """What ptxas gives each thread of a kernel that uses setmaxnreg: all that it may."""
        directives = self.program.kernel.directives
        resident = self.threads * directives.get("minnctapersm", (1,))[0]
        return directives.get("maxnreg", (min(REGISTER_FILE // resident // 8 * 8, 256),))[0]

    def run(self):
        loads, schedule = self.loads_in_flight, self.schedule
        while self.living:
            warp = schedule.choose(self.living)
            if loads and (warp is None or schedule.lands_now()):
                loads.pop(schedule.random.randrange(len(loads)))()
            elif warp is None:
                raise Deadlock(self._describe_waits())
            else:
                self._resume(warp)
        self._finish_copies()
        for first in range(0, len(self.warps), WARPGROUP):
            if len({warp.register_limit for warp in self.warps[first : first + WARPGROUP]}) > 1:
                raise KernelError(f"warpgroup {first // WARPGROUP} disagrees on setmaxnreg")

    def _resume(self, warp):
        try:
            if warp.waiting:
                then, warp.waiting = warp.waiting[2], None
                if then:
                    then()
            warp.run()
        except Exception as error:
            error.add_note(f"warp {warp.index} at {self.program.instructions[warp.current]}")
            raise
        if warp.done:
            self.living.remove(warp)
            self.open_full_barriers()

    def open_full_barriers(self):
        for name, barrier in list(self.barriers.items()):
            if barrier.is_full(len(self.living)):
                barrier.complete = True
                del self.barriers[name]

    def _finish_copies(self):
        """The next block gets this shared memory, so no copy may still be using it."""
        if self.loads_in_flight:
            raise Race("the block ends without having waited for a bulk load")
        known = np.max([warp.clock[0] for warp in self.warps], axis=0)
        for actor, number, write in self.stores_in_flight:
            if known[actor] < number * TICK:
                raise Race(f"the block ends without having waited for {self.races.names[actor]}")
            write()

    def _describe_waits(self):
        places = {}
        for warp in sorted(self.living, key=lambda warp: warp.index):
            place = f"{warp.waiting[1]()}\n    at {self.program.instructions[warp.current]}"
            places.setdefault(place, []).append(warp.index)
        lines = [f"  warps {warps} wait for {place}" for place, warps in places.items()]
        if exited := [warp.index for warp in self.warps if warp.done]:
            lines.append(f"  warps {exited} have exited")
        return "\n".join(["no warp can go on", *lines])


def _check_shape(launch):
    directives, threads = launch.program.kernel.directives, math.prod(launch.block)
    required = (*directives.get("reqntid", launch.block), 1, 1)[:3]
    most = min(math.prod(directives.get("maxntid", (1024,))), 1024)
    if launch.block != required or not 0 < threads <= most:
        raise KernelError(f"the kernel cannot run in blocks of {launch.block}")
    if min(launch.grid) < 1 or launch.grid[0] >= 2**31 or max(launch.grid[1:]) >= 2**16:
        raise KernelError(f"{launch.grid} is not a valid grid")
    shared = launch.program.sizes["shared"] - SHARED_START + launch.shared_bytes
    if shared > KNOWN_GPUS[90].shared_memory:
        raise KernelError(f"{shared} bytes of shared memory are more than a block can have")


class Grid:
    def __init__(self, launch, storages, history, seed):
        _check_shape(launch)
        self.launch, self.schedule, program = launch, Schedule(seed), launch.program
        self.history, self.ended, self.first_block = history, history.ended, len(history.blocks)
        self.parameters = Region.uninitialised("the parameters", 0, program.sizes["param"])
        for variable, value in zip(program.kernel.parameters, launch.parameters, strict=True):
            span = self.parameters.span(program.addresses[variable.name], variable.size, 1)
            span[:] = np.frombuffer(value, np.uint8)
        constants = {array.ctypes.data: array.size for array in program.constants}
        pointers = [*self.parameters.views[8].tolist(), *constants]
        self.memory = GlobalMemory(storages | constants, pointers)

    def run(self):
        kernel = self.launch.program.kernel
        for z, y, x in itertools.product(*map(range, self.launch.grid[::-1])):
            try:
                (block := Block(self, (x, y, z))).run()
            except Exception as error:
                place = f"block {x, y, z} of {kernel.name[:60]} in {kernel.origin}"
                error.add_note(f"{place}, with {self.schedule}")
                raise
            # Its cycles hold megabytes in few objects, which the collector would let pile up.
            vars(block).clear()


def run_launches(launches, storages, seed, history=None):
    """`storages` gives the size of each live allocation, by address.

    `history` is that of earlier calls, whose launches these may overlap.
    """
    history = history or History()
    with np.errstate(all="ignore"):
        for launch in launches:
            if not launch.overlaps:
                history.clear()
            Grid(launch, storages, history, seed).run()
