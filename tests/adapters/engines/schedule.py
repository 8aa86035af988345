"""A random run of a continuous-batching scheduler, for any engine to play.

Prompts share prefixes, are cut into pieces by a token budget, and are pre-empted and computed
again. Slot 0 is never given out, and a slot that falls free is filled with NaN.
"""

import dataclasses
import random
from typing import NamedTuple

import torch

from tests.harness.compare import assert_within

VOCABULARY = 64
SLOTS = 12
MOST_RUNNING = 4
GRID = 64  # a prefill's checkpoints lie a multiple of this many tokens into a piece
EVENTS = {"decode", "prefill", "mixed", "chunked", "pre-emption", "prefix hit", "one-token prompt"}
SEEDS = (0, 4, 6)  # each has all the events


class Piece(NamedTuple):
    """One request's tokens in one batch."""

    request: int
    start: int
    end: int
    slot: int
    is_prompt: bool
    checkpoint: tuple[int, int] | None = None  # tokens into the piece, and a slot

    @property
    def length(self):
        return self.end - self.start

    @property
    def continues_by_one(self):
        return self.length == 1 and self.start > 0


class Batch(NamedTuple):
    copies: list[tuple[int, int]]  # (from, to), before the step
    pieces: list[Piece]  # single tokens that continue a state come first
    freed: list[int]  # after the step


class Schedule(NamedTuple):
    tokens: list[list[int]]  # of each request
    batches: list[Batch]
    events: set[str]


@dataclasses.dataclass
class _Request:
    index: int
    tokens: list[int]
    prompt: int
    done: int = 0
    slot: int = 0


class _Scheduler:
    def __init__(self, seed, count, checkpoints):
        self.random, self.checkpoints = random.Random(seed), checkpoints
        shared = [self._draw(2 * GRID + 10) for _ in range(2)]
        self.requests = [self._new_request(n, self.random.choice(shared)) for n in range(count)]
        self.waiting, self.running = list(self.requests), []
        self.free, self.cache, self.events = list(range(1, SLOTS)), {}, set()

    def _draw(self, count):
        return [self.random.randrange(VOCABULARY) for _ in range(count)]

    def _new_request(self, index, shared):
        prefix = self.random.choice([0, GRID, GRID + 6, len(shared)])
        prompt = shared[:prefix] + self._draw(self.random.choice([1, 1, 2, 9, 40]))
        return _Request(index, prompt + self._draw(self.random.randint(2, 7)), len(prompt))

    def _take_slot(self):
        return self.free.pop(self.random.randrange(len(self.free)))

    def _admit(self):
        copies = []
        while self.waiting and len(self.running) < MOST_RUNNING:
            if self.running and self.random.random() < 0.6:
                break
            self.running.append(request := self.waiting.pop(0))
            request.slot, prompt = self._take_slot(), tuple(request.tokens[: request.prompt - 1])
            if hits := [prefix for prefix in self.cache if prompt[: len(prefix)] == prefix]:
                request.done = len(longest := max(hits, key=len))
                copies.append((self.cache[longest], request.slot))
                self.events.add("prefix hit")
        return copies

    def _pieces(self):
        budget, pieces = self.random.choice([GRID // 2, GRID, GRID + 20, 3 * GRID]), []
        for r in self.running:
            is_prompt = r.done < r.prompt
            length = min(r.prompt - r.done, budget) if is_prompt else 1
            budget -= length * is_prompt
            if length:
                pieces.append(Piece(r.index, r.done, r.done + length, r.slot, is_prompt))
                self.events |= {"chunked"} if r.done + length < r.prompt else set()
                self.events |= {"one-token prompt"} if r.prompt == 1 else set()
        kinds = {"prefill" if piece.is_prompt else "decode" for piece in pieces}
        self.events |= kinds if len(kinds) == 1 else {"mixed"}
        pieces = [self._with_checkpoint(piece, kinds == {"decode"}) for piece in pieces]
        return sorted(pieces, key=lambda piece: not piece.continues_by_one)

    def _with_checkpoint(self, piece, all_decode):
        if "prefill" in self.checkpoints and piece.length >= GRID:
            offset = GRID * self.random.randint(1, piece.length // GRID)
        elif "decode" in self.checkpoints and all_decode and self.random.random() < 0.3:
            offset = 1
        else:
            return piece
        prefix = tuple(self.requests[piece.request].tokens[: piece.start + offset])
        if prefix in self.cache or len(self.cache) == SLOTS - 1 - MOST_RUNNING:
            return piece
        self.cache[prefix] = self._take_slot()
        return piece._replace(checkpoint=(offset, self.cache[prefix]))

    def _release(self):
        freed = []
        for request in list(self.running):
            is_finished = request.done == len(request.tokens)
            if is_finished or self.random.random() < 0.08:
                self.running.remove(request)
                freed.append(request.slot)
                if not is_finished:
                    request.prompt, request.done = max(request.prompt, request.done + 1), 0
                    self.waiting.insert(0, request)
                    self.events.add("pre-emption")
        if len(self.cache) > MOST_RUNNING:
            freed.append(self.cache.pop(next(iter(self.cache))))
        self.free += freed
        return freed

    def batches(self):
        while self.waiting or self.running:
            copies, pieces = self._admit(), self._pieces()
            for piece in pieces:
                self.requests[piece.request].done = piece.end
            yield Batch(copies, pieces, self._release())


def draw_schedule(seed, requests=14, checkpoints=("prefill",)):
    """`checkpoints` names the kinds of step that store states for the prefix cache."""
    scheduler = _Scheduler(seed, requests, checkpoints)
    batches = list(scheduler.batches())
    return Schedule([x.tokens for x in scheduler.requests], batches, scheduler.events)


def play(schedule, engine, embeddings, oracle, limit):
    """Hold each piece's output to that of `oracle` on the whole request.

    `engine.step(pieces, x)` and `oracle(x)` return `[layers, T, ...]`, and `engine.pools` lists
    every layer's states, with the slots first.
    """
    inputs = [embeddings[tokens] for tokens in schedule.tokens]
    wanted = [oracle(x) for x in inputs]
    for pool in engine.pools:
        pool.fill_(torch.nan)
    for n, (copies, pieces, freed) in enumerate(schedule.batches):
        for pool in engine.pools:
            for source, slot in copies:
                pool[slot] = pool[source]
        y = engine.step(pieces, torch.cat([inputs[p.request][p.start : p.end] for p in pieces]))
        for piece, got in zip(pieces, y.split([p.length for p in pieces], 1), strict=True):
            want = wanted[piece.request][:, piece.start : piece.end]
            assert_within(got, want, limit, per=0, name=f"step {n}, {piece}")
        for pool in engine.pools:
            pool[freed] = torch.nan
            assert pool[0].isnan().all(), f"step {n} wrote the null slot"
