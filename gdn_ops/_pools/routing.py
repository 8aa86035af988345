"""Where each sequence of a prefill takes its state from and leaves it. Both ops share this."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gdn_ops._device.triton.sequences import Sequences
from gdn_ops._pools.indices import (
    PADDING,
    Access,
    check_accesses,
    check_counts,
    check_cu_seqlens_values,
)
from gdn_ops._pools.rounding import dither
from gdn_ops._runtime.checks import (
    INDEX_DTYPES,
    check_cu_seqlens,
    check_dtype,
    check_optional_tensors,
    check_rank,
    check_same_device,
    check_shape,
    check_tensors,
)

# (the state `[1, ...]`, some of the B * T tokens) -> their outputs `[1, T, ...]`, the next state
Advance = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


class Stop(NamedTuple):
    """A place where a sequence's state is stored."""

    end: int  # the token before which, among the B * T
    slot: int
    label: str  # where the caller gave the slot


class Route(NamedTuple):
    """One sequence's course, on the host. Its slots are as given, and may lie outside the pool."""

    start: int
    source: int
    stops: list[Stop]  # its checkpoints in order, and then its end


class Routing(NamedTuple):
    indices: Tensor
    cu_seqlens: Tensor | None
    sources: Tensor | None
    fresh: Tensor | None
    start_positions: Tensor | None
    checkpoints: Tensor | None

    @classmethod
    def of(cls, call: Any) -> "Routing":
        """The fields of these names among a prefill op's arguments."""
        return cls(*[getattr(call, name) for name in cls._fields])

    def named(self) -> dict[str, Tensor | None]:
        return dict(zip(Routing._fields, self, strict=True))

    def check_types(self) -> None:
        check_tensors(indices=self.indices)
        check_optional_tensors(**self.named())

    def check(self, name: str, batch: Tensor) -> None:
        """`batch` is the op's first `[B, T, ...]` argument, and `name` its name."""
        sequences = check_cu_seqlens(self.cu_seqlens, batch.shape[0])
        for label, vector in self.named().items():
            if vector is not None and label not in ("cu_seqlens", "checkpoints"):
                check_shape(label, vector, "N", (sequences,))
                check_dtype(label, vector, (torch.bool,) if label == "fresh" else INDEX_DTYPES)
        if self.checkpoints is None and self.start_positions is not None:
            raise ValueError("start_positions only places checkpoints, got None for checkpoints")
        if self.checkpoints is not None:
            check_rank("checkpoints", self.checkpoints, "M, 3")
            check_shape("checkpoints", self.checkpoints, "M, 3", (self.checkpoints.shape[0], 3))
            check_dtype("checkpoints", self.checkpoints, INDEX_DTYPES)
        check_same_device(name, batch, **self.named())

    def with_sources(self) -> "Routing":
        return self._replace(sources=self.indices) if self.sources is None else self

    def origins(self) -> Tensor:
        """The slot that each sequence starts from, or padding for a zero state."""
        sources = self.indices if self.sources is None else self.sources
        return sources if self.fresh is None else sources.masked_fill(self.fresh, PADDING)

    def slots(self) -> Tensor:
        """Every slot that the call may read or write, with repeats."""
        named = [self.indices] if self.sources is None else [self.indices, self.origins()]
        if self.checkpoints is not None:
            named += [self.checkpoints.select(1, 2)]
        return torch.cat(named) if len(named) > 1 else self.indices

    def routes(self, batch: Tensor, name: str = "indices") -> list[Route]:
        """It reads the tensors on the host: for references and checks only."""
        spans, indices = Sequences.of(batch, self.cu_seqlens).spans(), self.indices.tolist()
        sources = indices if self.sources is None else self.sources.tolist()
        fresh = [False] * len(spans) if self.fresh is None else self.fresh.tolist()
        routes = [
            Route(start, PADDING if is_fresh else source, [])
            for (start, _), source, is_fresh in zip(spans, sources, fresh, strict=True)
        ]
        if self.checkpoints is not None:
            given = self.start_positions
            before = [0] * len(spans) if given is None else given.tolist()
            for m, (n, position, slot) in enumerate(self.checkpoints.tolist()):
                if 0 <= n < len(spans) and 0 < position - before[n] <= spans[n][1] - spans[n][0]:
                    end = spans[n][0] + position - before[n]
                    routes[n].stops.append(Stop(end, slot, f"checkpoints[{m}, 2]"))
        for n, (route, (start, end)) in enumerate(zip(routes, spans, strict=True)):
            route.stops.sort()
            if start < end or route.source != indices[n]:  # or else it leaves its slot alone
                route.stops.append(Stop(end, indices[n], f"{name}[{n}]"))
        return routes

    def follow(self, advance: Advance, like: Tensor, pool: Tensor, decays: bool = False) -> Tensor:
        """The loop of the references. Return the output, which is shaped and typed as `like`."""
        output = like.new_zeros(like.shape)
        for start, source, stops in self.routes(like):
            if 0 <= source < len(pool):
                state = pool[source, None].float()
            else:
                state = pool.new_zeros(1, *pool.shape[1:]).float()
            for end, slot, _ in stops:
                rows, state = advance(state, slice(start, end))
                output.flatten(0, 1)[start:end] = rows[0]
                if 0 <= slot < len(pool):
                    pool[slot] = dither(state[0], pool.dtype) if decays else state[0]
                start = end
        return output

    def check_values(self, batch: Tensor, pool_size: int, name: str = "indices") -> None:
        """On the host. `name` is the caller's for `indices`."""
        if self.cu_seqlens is not None:
            check_cu_seqlens_values(self.cu_seqlens, batch.shape[1])
        if self.start_positions is not None:
            check_counts("start_positions", self.start_positions, 0, 2**63 - 1)
        if self.checkpoints is not None:
            for m, n in enumerate(self.checkpoints[:, 0].tolist()):
                if n >= len(self.indices):
                    raise ValueError(
                        f"checkpoints[{m}, 0] must be one of the {len(self.indices)} sequences, "
                        f"or negative for none, got {n}"
                    )
        routes = [(n, route) for n, route in enumerate(self.routes(batch, name)) if route.stops]
        read = name if self.sources is None else "sources"
        check_accesses(
            pool_size,
            [Access(stop.label, n, stop.slot) for n, route in routes for stop in route.stops],
            [Access(f"{read}[{n}]", n, route.source) for n, route in routes],
        )
