"""Inputs for the pooled update, and what it must make of them."""

import torch

from gdn_ops._runtime.device import KNOWN_GPUS
from gdn_ops.delta_rule.pool_arguments import Update
from gdn_ops.delta_rule.recurrent.launch_cute import variant_for
from tests.delta_rule import oracle
from tests.harness.compare import assert_same_bits, assert_within

# Rounding to nearest is off by at most half a unit in the last place.
ROUNDING = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5}
POOL_LAYOUTS = ("V", "K", "V padded", "K padded")
STRIDED_LAYOUTS = ("odd slots", "wide rows", "slots last")


def make_pool(shape, layout="V", dtype=torch.float32, device="cpu"):
    P, HV, K, V = shape
    head = K * V
    strides = {
        "V": (HV * head, head, V, 1),
        "K": (HV * head, head, 1, K),
        "V padded": (HV * head + 16 // dtype.itemsize, head, V, 1),
        "K padded": (HV * (head + 64) + 256, head + 64, 1, K),
        "odd slots": (HV * head + 3, head, 1, K),
        "wide rows": (2 * HV * head, 2 * head, 2 * V, 1),
        "slots last": (1, head * P, V * P, P),
    }[layout]
    memory = torch.randn(max(P * strides[0], HV * strides[1]), dtype=dtype, device=device)
    return memory.as_strided(shape, strides)


def make_update(
    device,
    rows=(3, 1),
    indices=(2, 0, 3),
    heads=(1, 2),
    dims=(32, 48),
    slots=5,
    layout="V",
    dtype=torch.bfloat16,
    pool_dtype=torch.float32,
    index_dtype=torch.int32,
    edges=None,
):
    """The op's tensors by name. The log decay runs from about 0 to -30 across the heads."""
    (H, HV), (K, V) = heads, dims

    def draw(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    def integers(values):
        return torch.tensor(values, dtype=index_dtype).to(device)

    arguments = {
        "q": draw(*rows, H, K),
        "k": draw(*rows, H, K),
        "v": draw(*rows, HV, V),
        "a": draw(*rows, HV),
        "b": draw(*rows, HV),
        "A_log": torch.linspace(-4.0, 3.4, HV, device=device),
        "dt_bias": draw(HV),
        "pool": make_pool((slots, HV, K, V), layout, pool_dtype, device),
        "indices": integers(indices),
    }
    if edges is not None:
        arguments["cu_seqlens"] = integers(edges)
    return arguments


def gates(a, b, A_log, dt_bias, beta_scale=1.0, lower_bound=None, softplus=()):
    """g and beta in fp64."""
    if A_log is None:
        return a.double(), beta_scale * b.double()
    A_log, dt_bias = A_log.to(a.device), dt_bias.to(a.device)
    if lower_bound is not None:
        g = oracle.channel_log_decay(a, A_log, dt_bias, lower_bound)
    elif a.dim() > b.dim():
        g = oracle.log_decay(a, A_log[:, None], dt_bias.view(a.shape[-2:]), *softplus)
    else:
        g = oracle.log_decay(a, A_log, dt_bias, *softplus)
    return g, beta_scale * b.double().sigmoid()


def finished(arguments):
    """The same call with finished fp32 gates."""
    g, beta = gates(*(arguments[name] for name in ("a", "b", "A_log", "dt_bias")))
    return arguments | {"a": g.float(), "b": beta.float(), "A_log": None, "dt_bias": None}


CHANNEL_GATES = ("softplus", "bounded", "finished")


def with_channel_gates(arguments, gate):
    """Every fourth channel hardly decays, and one forgets everything at the second token."""
    *outer, HV, K = (*arguments["a"].shape, arguments["k"].shape[-1])
    a = torch.randn_like(arguments["a"].new_empty(*outer, HV, K))
    a.flatten(0, 1)[1:2, :, 1] = 1e4
    dt_bias = torch.randn_like(arguments["dt_bias"].new_empty(HV * K))
    dt_bias[::4] -= 9
    arguments = arguments | {"a": a, "dt_bias": dt_bias}
    if gate == "bounded":
        return arguments | {"lower_bound": -5.0}
    return finished(arguments) if gate == "finished" else arguments


def expected_update(
    q, k, v, a, b, A_log, dt_bias, pool, indices, cu_seqlens=None, scale=None, l2norm_qk=True,
    beta_scale=1.0, softplus_beta=1.0, softplus_threshold=20.0, lower_bound=None,
):  # fmt: skip
    """The output, and the new state of each slot that changes."""
    shape, tokens, slots = v.shape, v.shape[0] * v.shape[1], indices.tolist()
    if cu_seqlens is None:
        edges = [n * tokens // len(slots) for n in range(len(slots) + 1)]
    else:
        edges = cu_seqlens.tolist()
    q, k, v = (x.cpu().flatten(0, 1)[None] for x in (q, k, v))
    a, b = (x.cpu().reshape(1, tokens, shape[2], *x.shape[3:]) for x in (a, b))
    if l2norm_qk:
        q, k = oracle.unit_rows(q), oracle.unit_rows(k)
    softplus = (softplus_beta, softplus_threshold)
    inputs = (q, k, v, *gates(a, b, A_log, dt_bias, beta_scale, lower_bound, softplus))
    o, states = torch.zeros(v.shape, dtype=torch.float64), {}
    for slot, start, end in zip(slots, edges, edges[1:], strict=False):
        if 0 <= slot < len(pool) and start < end:
            own = (x[:, start:end] for x in inputs)
            o[:, start:end], (states[slot],) = oracle.delta_rule(
                *own, scale, pool[slot][None].cpu()
            )
    return o.view(shape), states


def whole_memory(tensor):
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((count,), (1,), 0)


def assert_update_is_right(update, arguments):
    """Run `update(**arguments)`; judge its output, its slots and all memory around them."""
    pool = arguments["pool"]
    want_o, want_states = expected_update(**arguments)
    want_memory = whole_memory(pool).clone()
    want_pool = want_memory.as_strided(pool.shape, pool.stride(), pool.storage_offset())

    o = update(**arguments)

    assert o.dtype == arguments["v"].dtype and o.is_contiguous()
    assert_within(o.flatten(0, 2), want_o.flatten(0, 2), ROUNDING[o.dtype], per=0, name="o")
    for slot, state in want_states.items():
        assert_within(pool[slot], state, ROUNDING[pool.dtype], per=0, name=f"slot {slot}")
        want_pool[slot] = pool[slot]
    assert_same_bits(whole_memory(pool), want_memory)
    return o


def make_recurrent(
    device, rows=(2, 5), heads=(1, 2), dims=(32, 48), layout="V", edges=None, **options
):
    """The arguments of the functional op, with raw gates and an initial state."""
    count = rows[0] if edges is None else len(edges) - 1
    arguments = make_update(device, rows, (), heads, dims, count, layout, edges=edges, **options)
    del arguments["indices"]
    names = {"a": "g", "b": "beta", "pool": "initial_state"}
    flags = {"output_final_state": True, "l2norm_qk": True, "sigmoid_beta": True}
    return {names.get(name, name): tensor for name, tensor in arguments.items()} | flags


def cute_variant(arch, **options):
    """What the CuTe DSL kernel would be compiled for, given `make_update(**options)`."""
    call = Update(**make_update("meta", **options))
    return variant_for(call.steps(), call.pool, call.indices, call.options(), KNOWN_GPUS[arch])
