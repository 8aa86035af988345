"""A seeded continuous-batching engine around one layer, which judges every request against fp64.

Requests arrive, are prefilled in pieces, share cached prefixes, decode, speculate, finish and hand
their slots on. Every call has a fixed shape, as CUDA graphs need. Free slots and padding hold NaN,
so an output that depends on either shows at once.
"""

import collections
import dataclasses
import itertools
import random

import torch

from gdn_ops.nn import RingPool
from tests.harness.compare import assert_within
from tests.harness.cuda import capture
from tests.nn.support import expected_layer


@dataclasses.dataclass(frozen=True)
class Load:
    batch: int = 6  # requests in flight
    tokens: int = 160  # of one prefill call
    block: int = 64  # between checkpoints
    cached: int = 4  # prefixes
    longest_prompt: int = 200
    longest_reply: int = 24
    drafts: int = 4


@dataclasses.dataclass(eq=False)
class Request:
    x: torch.Tensor  # every token that it will ever have, its cached prefix included
    prompt: int
    slot: int
    source: int  # where its state is now; -1 before its first token
    position: int
    outputs: list = dataclasses.field(default_factory=list)


class Graphed:
    """Replays a function of tensors, captured on inputs whose slots are all padding."""

    def __init__(self, function):
        self.function, self.inputs = function, None

    def __call__(self, **tensors):
        if self.inputs is None:
            self.inputs = {name: torch.full_like(x, -1) for name, x in tensors.items()}
            self.graph, self.result = capture(lambda: self.function(**self.inputs), warm_ups=0)
        for name, x in tensors.items():
            self.inputs[name].copy_(x)
        self.graph.replay()
        return self.result.clone()


class Engine:
    def __init__(self, layer, load, limit, graphs=False, seed=0, **pool_options):
        """`limit` bounds the relative error of every run of about 8 tokens."""
        self.layer, self.load, self.limit, self.draw = layer, load, limit, random.Random(seed)
        self.free = list(range(load.batch + load.cached))
        self.pool = layer.new_pool(len(self.free), **pool_options)
        self.spoil(self.free)
        self.running, self.prefixes, self.seen = [], {}, collections.Counter()
        for name in ("prefill", "decode", "verify", "accept"):
            call = self._bind(getattr(layer, name))
            setattr(self, f"run_{name}", Graphed(call) if graphs else call)

    def _bind(self, method):
        return lambda **tensors: method(pool=self.pool, **tensors)

    def spoil(self, slots):
        self.pool.conv[slots] = self.pool.recurrent[slots] = torch.nan

    def new_tokens(self, *shape):
        return self.pool.conv.new_empty(*shape, self.layer.hidden_size).normal_()

    def padded(self, values, size, padding=-1, dtype=torch.int32):
        values = [*values, *[padding] * (size - len(values))]
        return torch.tensor(values, dtype=dtype, device=self.pool.conv.device)

    def padded_rows(self, pieces, *shape):
        rows = self.new_tokens(*shape).fill_(torch.nan)
        if pieces:
            rows[: sum(map(len, pieces))] = torch.cat(pieces)
        return rows

    def admit(self, reply=None):
        shared = self.prefixes and self.draw.random() < 0.6
        source = self.draw.choice(list(self.prefixes)[-2:]) if shared else -1
        prefix = self.prefixes.get(source, self.new_tokens(0))
        own = self.draw.randint(1, max(1, self.load.longest_prompt - len(prefix)))
        reply = reply or self.draw.randint(1, self.load.longest_reply)
        x, slot = torch.cat([prefix, self.new_tokens(own + reply)]), self.free.pop()
        self.running.append(Request(x, len(prefix) + own, slot, source, len(prefix)))

    def slot_for_a_prefix(self, planned):
        """A free one, or the oldest prefix's unless a request is about to read it."""
        if len(self.prefixes) + planned < self.load.cached:
            return self.free.pop()
        unread = [slot for slot in self.prefixes if all(r.source != slot for r in self.running)]
        if unread:
            del self.prefixes[unread[0]]
        return unread[0] if unread else None

    def advance(self, request, outputs):
        request.outputs.append(outputs)
        request.position += len(outputs)
        request.source = request.slot

    def prefill(self, requests):
        load, pieces, rows, made = self.load, [], [], {}
        for n, request in enumerate(requests):
            room = load.tokens - sum(map(len, pieces)) - (len(requests) - n - 1)
            size = min(max(1, request.prompt - request.position), self.draw.randint(1, room))
            pieces.append(request.x[request.position :][:size])
            for position in range(request.position + 1, request.position + size + 1):
                if position % load.block == 0 and position < load.longest_prompt:
                    if (slot := self.slot_for_a_prefix(len(made))) is not None:
                        rows.append([n, position, slot])
                        made[slot] = request.x[:position]
        self.draw.shuffle(rows)
        edges = [0, *itertools.accumulate(map(len, pieces))]
        y = self.run_prefill(
            x=self.padded_rows(pieces, load.tokens)[None],
            slots=self.padded([r.slot for r in requests], load.batch),
            cu_seqlens=self.padded(edges, load.batch + 1, edges[-1]),
            fresh=self.padded([r.source < 0 for r in requests], load.batch, False, torch.bool),
            sources=self.padded(
                [r.slot if r.source < 0 else r.source for r in requests], load.batch
            ),
            start_positions=self.padded([r.position for r in requests], load.batch, 0),
            checkpoints=self.padded(rows, load.cached, [-1] * 3),
        )
        hits = [r.source for r in requests if r.source in self.prefixes]
        self.seen["prefix hits"] += len(hits)
        self.seen["sources shared in one call"] += len(hits) - len(set(hits))
        self.seen["mixed batches"] += min(map(len, pieces)) == 1 and max(map(len, pieces)) > 8
        self.prefixes |= made
        for request, (start, end) in zip(requests, itertools.pairwise(edges), strict=True):
            self.advance(request, y[0, start:end])

    def decode(self, requests):
        x = self.padded_rows([r.x[r.position, None] for r in requests], self.load.batch)
        y = self.run_decode(x=x, slots=self.padded([r.slot for r in requests], self.load.batch))
        self.seen["decoded"] += len(requests)
        for request, output in zip(requests, y, strict=False):
            self.advance(request, output[None])

    def speculate(self, requests):
        batch, drafts = self.load.batch, self.load.drafts
        counts = [self.draw.randint(0, min(drafts, len(r.x) - r.position)) for r in requests]
        guesses = [
            torch.cat([r.x[r.position :][:count], self.new_tokens(drafts - count)])[None]
            for r, count in zip(requests, counts, strict=True)
        ]
        slots = self.padded([r.slot for r in requests], batch)
        y = self.run_verify(x=self.padded_rows(guesses, batch, drafts), slots=slots)
        self.run_accept(slots=slots, accepted=self.padded(counts, batch, 0))
        self.seen["drafts accepted"] += sum(counts)
        self.seen["drafts rejected"] += drafts * len(counts) - sum(counts)
        for request, count, outputs in zip(requests, counts, y, strict=False):
            self.advance(request, outputs[:count])

    def retire(self, request):
        if request.outputs:
            got = torch.cat(request.outputs)
            want = expected_layer(self.layer, request.x[None, : request.position])[0][0]
            runs = (y.tensor_split(max(1, len(got) // 8)) for y in (got, want[-len(got) :]))
            for n, (run, wanted) in enumerate(zip(*runs, strict=True)):
                assert_within(run, wanted, self.limit, name=f"slot {request.slot}, run {n}")
        self.running.remove(request)
        self.spoil([request.slot])
        self.free.append(request.slot)

    def step(self):
        while len(self.running) < self.load.batch and self.draw.random() < 0.6:
            self.admit()
        self.draw.shuffle(self.running)
        actions = [self.prefill, self.decode, self.decode]
        actions += [self.speculate] * 2 if isinstance(self.pool, RingPool) else []
        batches = collections.defaultdict(list)
        for r in self.running:
            batches[self.prefill if r.position < r.prompt else self.draw.choice(actions)].append(r)
        for action, requests in batches.items():
            action(requests)
        for request in [r for r in self.running if r.position == len(r.x)]:
            self.seen["finished"] += 1
            self.retire(request)

    def serve(self, steps):
        """Return how often each thing happened. One request lasts the run, so that drift shows."""
        self.admit(reply=steps * self.load.drafts)
        for _ in range(steps):
            self.step()
        for request in list(self.running):
            self.retire(request)
        return self.seen
