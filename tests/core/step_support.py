"""Inputs for the step ops, and an fp64 model of what their pools stand for."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

import gdn_ops
from gdn_ops.core.step import (
    accept_triton,
    advance_triton,
    conv_triton,
    finish_triton,
    verify_triton,
)
from gdn_ops.core.step.layout import Sizes
from tests.conv import oracle as conv_oracle
from tests.delta_rule import oracle
from tests.delta_rule.recurrent_support import ROUNDING, make_pool
from tests.harness.compare import assert_same_bits, assert_within

# Verify splits fp32 operands into two bf16 parts, each pair within 2 ** -17 of its value.
SPLIT_ERROR = 4e-5


@contextlib.contextmanager
def launching_with_pdl():
    """CPU tensors get the launches of a Hopper card, which overlap the one before them."""
    pdl = {"PDL": True, "launch_pdl": True}
    with contextlib.ExitStack() as stack:
        for module in (accept_triton, advance_triton, finish_triton, conv_triton, verify_triton):
            stack.enter_context(mock.patch.object(module, "pdl_options", return_value=pdl))
        yield


def make_conv_pool(shape, layout, dtype, device):
    P, C, S = shape
    if layout == "dense":
        return torch.randn(shape, dtype=dtype, device=device)
    assert layout == "channels last"
    return torch.randn(P, S, C + 5, dtype=dtype, device=device).narrow(2, 0, C).mT


def make_layer_state(
    device,
    heads=(1, 2),
    dims=(32, 48),
    slots=5,
    layout="V",
    conv_layout="dense",
    width=4,
    columns=None,
    dtype=torch.bfloat16,
    pool_dtype=torch.float32,
    conv_dtype=None,
    bias=False,
):
    """The weights and the pools by name. The log decay runs from about 0 to -30 across heads."""
    (H, HV), (K, V) = heads, dims
    C, like = 2 * H * K + HV * V, {"dtype": dtype, "device": device}
    weights = {
        "conv_weight": torch.randn(C, width, **like),
        "A_log": torch.linspace(-4.0, 3.4, HV, device=device),
        "dt_bias": torch.randn(HV, **like),
        "norm_weight": torch.randn(V, **like),
    }
    if bias:
        weights["conv_bias"] = torch.randn(C, **like)
    windows = (slots, C, columns or width - 1)
    return weights, {
        "conv_pool": make_conv_pool(windows, conv_layout, conv_dtype or dtype, device),
        "pool": make_pool((slots, HV, K, V), layout, pool_dtype, device),
    }


def make_tokens(rows, pools, dtype=torch.bfloat16):
    """Slices of one projection, with a and b as its even and odd columns."""
    C, (_, HV, _, V) = pools["conv_pool"].shape[1], pools["pool"].shape
    projected = torch.randn(*rows, C + HV * V + 2 * HV, dtype=dtype, device=pools["pool"].device)
    qkv, z, gates = projected.split([C, HV * V, 2 * HV], -1)
    a, b = gates.unflatten(-1, (HV, 2)).unbind(-1)
    return {"qkv": qkv, "z": z, "a": a, "b": b}


def make_busy_ring(pools, size=4, pending=3, drafted=0):
    """Random entries under the given cursors. Also for tensors without memory."""
    sizes, pool = Sizes.of(**pools), pools["pool"]
    shape = (len(pool), size)

    def columns(count, value):
        return torch.full((*shape, count), float(value), device=pool.device)

    front = -0.1 * torch.rand(*shape, sizes.pending_at, device=pool.device)
    rest = sizes.entry_width - sizes.drafted_at - sizes.HV
    cursors = [columns(sizes.HV, pending), columns(sizes.HV, drafted)]
    return torch.cat([front, *cursors, columns(rest, 0.5)], -1)


def make_step(device, rows=(3,), indices=(2, 0, 3), ring=None, index_dtype=torch.int32, **options):
    """A step op's tensors by name. `ring` is the options of `make_busy_ring`."""
    weights, pools = make_layer_state(device, **options)
    tokens = make_tokens(rows, pools, weights["conv_weight"].dtype)
    tokens = {name: x.contiguous() for name, x in tokens.items()}
    if ring is not None:
        pools["ring"] = make_busy_ring(pools, **ring)
    indices = torch.tensor(indices, dtype=index_dtype).to(device)
    return tokens | weights | pools | {"indices": indices}


def make_decaying_step(device, rate, **options):
    """A step with beta 0, which only multiplies a bf16 state of ones by exp(-rate)."""
    arguments = make_step(device, (1,), (0,), slots=1, pool_dtype=torch.bfloat16, **options)
    for name, value in {"pool": 1, "a": 32, "dt_bias": 0, "b": -torch.inf}.items():
        arguments[name].fill_(value)
    arguments["A_log"].fill_(rate / 32).log_()
    return arguments


def make_round(device, batch=3, slots=5, drafts=4, **options):
    arguments = make_step(
        device, (batch, drafts), range(batch), {"size": 8}, slots=slots, **options
    )
    return arguments | {"accepted": (torch.arange(batch) % (drafts + 1)).to(device)}


def run_round(qkv, z, a, b, conv_pool, pool, ring, indices, accepted, backend="auto", **weights):
    """Every step op once, in an order that an engine might use."""
    tokens = {"qkv": qkv, "z": z, "a": a, "b": b}
    first = {name: x[:, 0] for name, x in tokens.items()}
    pools = {"conv_pool": conv_pool, "pool": pool, "indices": indices, "backend": backend}
    return (
        gdn_ops.verify_drafts(**tokens, **weights, **pools, ring=ring),
        gdn_ops.accept_drafts(**pools, ring=ring, accepted=accepted),
        gdn_ops.deferred_decode_step(**first, **weights, **pools, ring=ring),
        gdn_ops.flush_ring(**pools, ring=ring),
        gdn_ops.decode_step(**first, **weights, **pools),
    )


def _expected(
    window, state, qkv, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_bias=None,
    scale=None, beta_scale=1.0, norm_eps=1e-6, gate_activation="silu",
):  # fmt: skip
    """One sequence's outputs `[T, HV, V]`, its window and state after them, and `[T, HV]`: how
    many times less than a random query each query recalls. The norm magnifies errors by as much.
    """
    HV, K, V = state.shape
    mixed, (last,) = conv_oracle.convolve(qkv[None], conv_weight, conv_bias, window[None])
    q, k = oracle.unit_rows(mixed[..., : -HV * V].unflatten(-1, (2, -1, K))).unbind(2)
    v = mixed[..., -HV * V :].unflatten(-1, (HV, V))
    gates = oracle.log_decay(a[None], A_log, dt_bias), beta_scale * b[None].double().sigmoid()
    outputs, typical = [], []
    for token in zip(*(x.split(1, 1) for x in (q, k, v, *gates)), strict=True):
        (o,), (state,) = oracle.delta_rule(*token, scale, state[None])
        outputs.append(o)
        typical.append(state.norm(dim=(1, 2)) * (scale or K**-0.5) / K**0.5)
    o = torch.cat(outputs)
    gate = getattr(F, gate_activation)(z.double().unflatten(-1, (HV, V)))
    y = F.rms_norm(o, (V,), norm_weight.double(), norm_eps) * gate
    return y, last[:, -window.shape[1] :], state, torch.stack(typical) / o.norm(dim=-1)


class Engine:
    """Calls the step functions and judges each result against states that it keeps in fp64."""

    def __init__(self, target, ring_size=4, options=None, index_dtype=torch.int32, **sizes):
        self.weights, self.pools = make_layer_state(target.device, **sizes)
        self.options, self.step_backend = options or {}, {"backend": target.backend}
        self.backend = {"backend": "triton" if target.backend == "cute" else target.backend}
        self.ring, self.index_dtype = gdn_ops.new_ring(**self.pools, size=ring_size), index_dtype
        self.dtype, self.drafts = self.weights["conv_weight"].dtype, {}
        self.state_error = ROUNDING[torch.float32]
        self.reload()

    def reload(self):
        self.windows, self.states = (list(x.double()) for x in self.pools.values())

    def integers(self, values):
        return torch.tensor(values, dtype=self.index_dtype, device=self.ring.device)

    def expected(self, slot, tokens):
        arguments = tokens | self.weights | self.options
        return _expected(self.windows[slot], self.states[slot], **arguments)

    def advance(self, slot, tokens):
        _, window, self.states[slot], _ = self.expected(slot, tokens)
        self.windows[slot] = window.to(self.pools["conv_pool"].dtype).double()

    def run(self, function, slots, drafts=None, edit=None, **extra):
        """`edit` may change the drawn tokens. Padding rows hold NaN."""
        tokens = make_tokens(
            (len(slots), drafts) if drafts else (len(slots),), self.pools, self.dtype
        )
        live = {row: slot for row, slot in enumerate(slots) if 0 <= slot < len(self.ring)}
        for x in tokens.values():
            x[[row for row in range(len(slots)) if row not in live]] = torch.nan
        if edit:
            edit(**tokens)
        arguments = tokens | self.weights | self.pools | self.options | self.step_backend | extra
        others = self.snapshot(set(range(len(self.ring))) - set(slots))
        y = function(**arguments, indices=self.integers(slots))
        assert_same_bits(self.snapshot(others), others)
        assert y.dtype == self.dtype and y.shape == tokens["z"].shape
        for row in range(len(slots)):
            if row not in live:
                assert not y[row].any()
                continue
            own = {name: x[row].reshape(drafts or 1, -1) for name, x in tokens.items()}
            want, _, _, cancellation = self.expected(live[row], own)
            errors = (y[row].view(want.shape) - want).norm(dim=-1) / want.norm(dim=-1)
            limits = ROUNDING[self.dtype] + 2 * self.state_error * cancellation.clamp(min=1)
            assert (errors <= limits).all(), f"row {row}: {errors} exceeds {limits}"
            self.drafts[live[row]] = own if drafts else None
            if not drafts:
                self.advance(live[row], own)
        self.assert_windows()
        return y

    def snapshot(self, slots):
        tensors = (*self.pools.values(), self.ring.view(torch.int32))
        return {slot: [x[slot].clone() for x in tensors] for slot in slots}

    def step(self, slots, **options):
        return self.run(gdn_ops.decode_step, slots, **options)

    def defer(self, slots, **options):
        return self.run(gdn_ops.deferred_decode_step, slots, ring=self.ring, **options)

    def verify(self, slots, drafts, **options):
        if self.step_backend["backend"] != "cute":
            self.state_error = max(self.state_error, SPLIT_ERROR)
        return self.run(gdn_ops.verify_drafts, slots, drafts, ring=self.ring, **options)

    def accept(self, slots, counts):
        indices, accepted = self.integers(slots), self.integers(counts)
        taken = gdn_ops.accept_drafts(
            **self.pools, ring=self.ring, indices=indices, accepted=accepted, **self.backend
        )
        for slot, wanted, count in zip(slots, counts, taken.tolist(), strict=True):
            drafts = self.drafts.pop(slot, None)
            assert count == (min(max(wanted, 0), len(drafts["a"])) if drafts else 0)
            if count:
                self.advance(slot, {name: x[:count] for name, x in drafts.items()})
        self.assert_windows()
        return taken.tolist()

    def flush(self, slots=None, **options):
        indices = None if slots is None else self.integers(slots)
        folded = gdn_ops.flush_ring(
            **self.pools, ring=self.ring, indices=indices, **self.backend, **options
        )
        for slot in range(len(self.ring)) if slots is None else slots:
            self.drafts.pop(slot, None)
        self.assert_states(slots)
        return folded.tolist()

    def assert_windows(self):
        assert_same_bits(self.pools["conv_pool"].double(), torch.stack(self.windows))

    def assert_states(self, slots=None):
        pool = self.pools["pool"]
        limit = max(ROUNDING[pool.dtype], self.state_error)
        for slot in range(len(pool)):
            if slots is None or slot in slots:
                assert_within(pool[slot], self.states[slot], limit, per=0, name=f"slot {slot}")
