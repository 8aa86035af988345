"""A random run of a continuous-batching scheduler, for any engine to play.

Prompts share prefixes, are cut into pieces by a token budget, and are pre-empted and computed
again. Drafts are accepted at random. Slot 0 is never given out, and a slot that falls free is
filled with NaN.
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

DRAFTS = 5  # the most tokens that a request verifies in a step, its last accepted one included
# By the kind of speculation. vLLM's is ragged and shares its steps, and SGLang's does neither.
VERDICTS = {"all accepted", "all rejected", "drafts alone"}
DRAFT_EVENTS = {
    None: set(),
    "ragged": VERDICTS
    | {"no drafts", "drafts first", "drafts later", "beside a decode", "beside a checkpoint"},
    "chains": VERDICTS | {"drafts tracked"},
    "trees": VERDICTS | {"drafts tracked"},
}
DRAFT_SEED = 1  # it has all the events of each kind


class Drafts(NamedTuple):
    """A tree of tokens, of which the branch that ends in `last` is accepted."""

    tokens: list[int]
    parents: list[int]
    last: int
    resumes: int = 1  # how many tokens the request's previous step accepted

    def branch(self, node):
        return [*self.branch(self.parents[node]), node] if node >= 0 else []


class Piece(NamedTuple):
    """One request's tokens in one batch."""

    request: int
    start: int
    end: int
    slot: int
    is_prompt: bool
    checkpoint: tuple[int, int] | None = None  # tokens into the piece, and a slot
    drafts: Drafts | None = None

    @property
    def length(self):
        return self.end - self.start

    @property
    def continues_by_one(self):
        return self.length == 1 and self.start > 0

    @property
    def kept(self):
        """The rows of the piece that the request goes on from."""
        return self.drafts.branch(self.drafts.last) if self.drafts else range(self.length)


class Batch(NamedTuple):
    copies: list[tuple[int, int]]  # (from, to), before the step
    pieces: list[Piece]  # without drafts, single tokens that continue a state come first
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
    accepted: int = 1


class _Scheduler:
    def __init__(self, seed, count, checkpoints, drafts):
        self.random, self.checkpoints, self.drafts = random.Random(seed), checkpoints, drafts
        shared = [self._draw(2 * GRID + 10) for _ in range(2)]
        self.requests = [self._new_request(n, self.random.choice(shared)) for n in range(count)]
        self.waiting, self.running = list(self.requests), []
        self.free, self.cache, self.events = list(range(1, SLOTS)), {}, set()

    def _draw(self, count):
        return [self.random.randrange(VOCABULARY) for _ in range(count)]

    def _new_request(self, index, shared):
        prefix = self.random.choice([0, GRID, GRID + 6, len(shared)])
        prompt = shared[:prefix] + self._draw(self.random.choice([1, 1, 2, 9, 40]))
        answer = self._draw(self.random.randint(2, 14 if self.drafts else 7))
        return _Request(index, prompt + answer, len(prompt))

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
        pieces = [self._with_checkpoint(x, kinds == {"decode"}) for x in self._speculate(pieces)]
        pieces.sort(key=lambda piece: (not piece.drafts, not piece.continues_by_one))
        if pieces[0].drafts and not pieces[-1].drafts:
            if self.random.random() < 0.3:
                self.random.shuffle(pieces)
            self._note_company(pieces)
        elif pieces[0].drafts:
            self.events.add("drafts alone")
        return pieces

    def _note_company(self, pieces):
        others = [piece for piece in pieces if not piece.drafts]
        self.events.add("drafts first" if pieces[-len(others) :] == others else "drafts later")
        self.events |= {"beside a decode" for piece in others if not piece.is_prompt}
        self.events |= {"beside a checkpoint" for piece in others if piece.checkpoint}

    def _speculate(self, pieces):
        if self.drafts is None:
            return pieces
        if self.drafts != "ragged":
            verifies = not any(x.is_prompt for x in pieces) and self.random.random() < 0.8
            return [self._with_drafts(x, DRAFTS) for x in pieces] if verifies else pieces
        # Only a verification can resume from a draft, so one follows even if nothing is drafted.
        most, chance = self.random.choice([1, DRAFTS, DRAFTS, DRAFTS]), self.random.random
        pieces = [
            self._with_drafts(x, min(most, self.random.randint(1, DRAFTS + 2)))
            if not x.is_prompt and (self.requests[x.request].accepted > 1 or chance() < 0.7)
            else x
            for x in pieces
        ]
        if all(x.drafts and x.length == 1 for x in pieces) and any(
            x.drafts.resumes > 1 for x in pieces
        ):
            self.events.add("no drafts")
        return pieces

    def _with_drafts(self, piece, count):
        request, is_tree = self.requests[piece.request], self.drafts == "trees"
        parents = [self.random.randrange(t) if is_tree and t else t - 1 for t in range(count)]
        drafts = Drafts(self._draw(count), parents, 0, request.accepted)
        right = request.tokens[piece.start :]
        last = self.random.choice([t for t in range(count) if len(drafts.branch(t)) <= len(right)])
        for node, token in zip(drafts.branch(last), right, strict=False):
            drafts.tokens[node] = token
        if count > 1 and last in (0, count - 1):
            self.events.add("all accepted" if last else "all rejected")
        return piece._replace(end=piece.start + count, drafts=drafts._replace(last=last))

    def _with_checkpoint(self, piece, all_decode):
        if "prefill" in self.checkpoints and piece.length >= GRID:
            offset = GRID * self.random.randint(1, piece.length // GRID)
        elif "decode" in self.checkpoints and all_decode and self.random.random() < 0.3:
            offset = self.random.randint(1, len(piece.kept)) if piece.drafts else 1
        else:
            return piece
        prefix = tuple(self.requests[piece.request].tokens[: piece.start + offset])
        if prefix in self.cache or len(self.cache) == SLOTS - 1 - MOST_RUNNING:
            return piece
        self.cache[prefix] = self._take_slot()
        self.events |= {"drafts tracked"} if piece.drafts else set()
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
                request = self.requests[piece.request]
                request.done += len(piece.kept)
                request.accepted = len(piece.kept) if piece.drafts else 1
            yield Batch(copies, pieces, self._release())


def draw_schedule(seed, requests=14, checkpoints=("prefill",), drafts=None):
    """`checkpoints` names the kinds of step that store states for the prefix cache."""
    scheduler = _Scheduler(seed, requests, checkpoints, drafts)
    batches = list(scheduler.batches())
    return Schedule([x.tokens for x in scheduler.requests], batches, scheduler.events)


def _of_every_draft(piece, before, oracle):
    """Each branch is a request of its own, after the tokens `before`."""
    drafts, rows = piece.drafts, {}
    for leaf in set(range(piece.length)) - set(drafts.parents):
        branch = drafts.branch(leaf)
        outputs = oracle(before + [drafts.tokens[node] for node in branch])
        rows.update(zip(branch, outputs[:, piece.start :].unbind(1), strict=True))
    return torch.stack([rows[node] for node in range(piece.length)], 1)


def play(schedule, engine, embeddings, oracle, limit):
    """Hold each piece's output to that of `oracle` on the whole request.

    `engine.step(pieces, x)` and `oracle(x)` return `[layers, T, ...]`, and `engine.pools` lists
    every layer's states, with the slots first. A request also owns any further slots that lie a
    multiple of SLOTS after its own.
    """
    wanted = [oracle(embeddings[tokens]) for tokens in schedule.tokens]
    for pool in engine.pools:
        pool.fill_(torch.nan)
    for n, (copies, pieces, freed) in enumerate(schedule.batches):
        for pool in engine.pools:
            for source, slot in copies:
                pool[slot] = pool[source]
        tokens = [
            p.drafts.tokens if p.drafts else schedule.tokens[p.request][p.start : p.end]
            for p in pieces
        ]
        y = engine.step(pieces, embeddings[sum(tokens, [])])
        for piece, got in zip(pieces, y.split([p.length for p in pieces], 1), strict=True):
            if piece.drafts:
                before = schedule.tokens[piece.request][: piece.start]
                want = _of_every_draft(piece, before, lambda tokens: oracle(embeddings[tokens]))
            else:
                want = wanted[piece.request][:, piece.start : piece.end]
            assert_within(got, want, limit, per=0, name=f"step {n}, {piece}")
        for pool in engine.pools:
            for slot in freed:
                pool[slot::SLOTS] = torch.nan
            assert pool[0].isnan().all(), f"step {n} wrote the null slot"
