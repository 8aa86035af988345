"""Layers for tests, and the layer in fp64, which shares no code with the package."""

import itertools
import re
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.export import Dim

from gdn_ops.nn import GatedDeltaNet, StatePool
from tests.conv.oracle import convolve
from tests.delta_rule import oracle
from tests.harness.compare import assert_within

# hidden size, key heads, value heads, K, V
TINY = (24, 1, 2, 16, 32)
NARROW = (256, 2, 4, 128, 128)  # the kernels of released models, on few heads
QWEN3_NEXT = (2048, 16, 32, 128, 128)


def make_layer(device="cpu", dtype=torch.float32, sizes=TINY, cls=GatedDeltaNet, **options):
    with torch.device(device):
        layer = cls(*sizes, dtype=dtype, **options)
    with torch.no_grad():
        layer.norm.weight.uniform_(0.5, 1.5)
        layer.A_log.copy_(torch.linspace(-2, 3, sizes[2], device=device))
    return layer


def tokens_for(layer, *shape):
    like = layer.A_log
    return torch.randn(*shape, layer.hidden_size, device=like.device, dtype=like.dtype)


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32).to(device)


def expected_layer(layer, x, edges=None, weights=None):
    """The output and the final conv and recurrent states, from zero states."""
    w = weights or {name: p.detach().double() for name, p in layer.named_parameters()}
    H, K, V = layer.num_key_heads, layer.key_head_dim, layer.value_head_dim

    def project(name):
        """By one matrix, or by the two of a low-rank gate."""
        factors = [w[key].T for key in sorted(w) if re.fullmatch(rf"{name}(\.\d)?\.weight", key)]
        return reduce(torch.matmul, factors, x.double())

    qkv, z, a, b = (project(f"in_proj_{name}") for name in ("qkv", "z", "a", "b"))
    qkv, window = convolve(qkv, w["conv1d.weight"][:, 0], w.get("conv1d.bias"), edges=edges)
    q, k = oracle.unit_rows(qkv[..., : 2 * H * K].unflatten(-1, (2, H, K))).unbind(2)
    v = qkv[..., 2 * H * K :].unflatten(-1, (-1, V))
    if a.shape == b.shape:
        g = oracle.log_decay(a, w["A_log"], w["dt_bias"])
    else:
        gate = (w["A_log"], w["dt_bias"], layer.lower_bound)
        g = oracle.channel_log_decay(a.unflatten(-1, (-1, K)), *gate)
    o, state = oracle.delta_rule(q, k, v, g, layer.beta_scale * b.sigmoid(), edges=edges)
    o = o / (o.square().mean(-1, keepdim=True) + layer.norm.variance_epsilon).sqrt()
    gate = {"silu": F.silu, "sigmoid": torch.sigmoid}[layer.norm.activation](z)
    y = ((o * w["norm.weight"]).flatten(-2) * gate) @ w["out_proj.weight"].T
    return y, window[..., 1:], state


def requests(layer, method, tokens, sequences, pool_size):
    """The arguments of one of the layer's methods."""
    device = layer.A_log.device
    cu_seqlens = integers([tokens * n // sequences for n in range(sequences + 1)], device)
    x, pool = tokens_for(layer, 1, tokens), layer.new_pool(pool_size)
    slots = torch.arange(sequences, dtype=torch.int32, device=device)
    return {
        "forward": (x, cu_seqlens),
        "prefill": (x, pool, slots, cu_seqlens, slots > 2),
        "decode": (tokens_for(layer, sequences, 1), pool, slots),
    }[method]


# tokens, sequences, pool size: ones, and multiples of 16 or not, on which Triton would specialise
SIZES = [(1, 1, 1), (17, 3, 16), (64, 16, 17), (1025, 257, 300)]


def every_serving_call(layer, pool_options, sizes=SIZES):
    """With every optional argument or without, and integers of either dtype at odd addresses."""
    device, dtypes = layer.A_log.device, (torch.int32, torch.int64)
    for (tokens, sequences, size), first, other in itertools.product(sizes, dtypes, dtypes):
        x, _, slots, edges, fresh = requests(layer, "prefill", tokens, sequences, 0)
        pool = layer.new_pool(size, **pool_options)
        slots, counts = (torch.cat([slots[:1], slots]).to(dtype)[1:] for dtype in (first, other))
        rows = integers([[0, 64, -1]] * sequences, device).to(other)
        routes = [{}, {"sources": counts}, {"start_positions": counts, "checkpoints": rows}]
        for flags, route in itertools.product((None, fresh), routes):
            yield partial(layer.prefill, x, pool, slots, edges.to(other), flags, **route)
            dense = tokens_for(layer, sequences, 1 + tokens % 5)
            yield partial(layer.prefill, dense, pool, slots, None, flags, **route)
        for rounding in {False, pool.recurrent.dtype == torch.bfloat16}:
            how = {"stochastic_rounding": rounding}
            for shape in [(sequences,), (sequences, 1), (1, sequences)]:
                yield partial(layer.decode, tokens_for(layer, *shape), pool, slots, **how)
            if "ring_size" in pool_options:
                for count in (1, 3, 8):
                    drafts = tokens_for(layer, sequences, count)
                    yield partial(layer.verify, drafts, pool, slots, **how)
                yield partial(layer.accept, pool, slots, counts % 2)
                yield partial(layer.flush, pool, slots, **how)
                yield partial(layer.flush, pool, **how)


def every_training_call(layer, sizes=SIZES):
    def run(x, cu_seqlens, backward):
        with torch.set_grad_enabled(backward):
            y = layer(x, cu_seqlens)
        if backward:
            y.sum().backward()

    for (tokens, sequences, _), backward in itertools.product(sizes, (False, True)):
        x, edges = requests(layer, "forward", tokens, sequences, 0)
        yield partial(run, x, edges, backward)
        yield partial(run, x.clone().requires_grad_(), edges.long(), backward)
        yield partial(run, tokens_for(layer, sequences, 1 + tokens % 5), None, backward)


class Method(torch.nn.Module):
    """Export takes only a module's `forward`."""

    def __init__(self, layer, name):
        super().__init__()
        self.layer, self.name = layer, name

    def forward(self, x, pool, slots, cu_seqlens=None, fresh=None):
        if self.name == "decode":
            return self.layer.decode(x, pool, slots)
        return self.layer.prefill(x, pool, slots, cu_seqlens, fresh)


def export_method(layer, name, strict=False):
    """The program, with dynamic token, sequence and slot counts."""
    tokens, sequences, size = Dim("tokens"), Dim("sequences"), Dim("pool_size")
    x, pool, slots, edges = {1: tokens}, [{0: size}] * 2, {0: sequences}, {0: sequences + 1}
    shapes = {
        "forward": [x, edges],
        "prefill": [x, pool, slots, edges, slots],
        "decode": [slots, pool, slots],
    }[name]
    module = layer if name == "forward" else Method(layer, name)
    inputs = requests(layer, name, 70, 3, 5)
    return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=strict)


def routed_prefill(layer, tokens, sequences, pool_size):
    """Every argument of `prefill` by name, with a `RingPool` and a checkpoint a sequence."""
    x, _, slots, cu_seqlens, fresh = requests(layer, "prefill", tokens, sequences, 0)
    return {
        "x": x,
        "pool": layer.new_pool(pool_size, ring_size=4),
        "slots": slots,
        "cu_seqlens": cu_seqlens,
        "fresh": fresh,
        "sources": slots.clone(),
        "start_positions": torch.full_like(slots, 63),
        "checkpoints": torch.stack([slots, torch.full_like(slots, 64), slots + sequences], 1),
    }


def export_routed_prefill(layer):
    class Prefill(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, pool, slots, cu_seqlens, fresh, sources, start_positions, checkpoints):
            routes = {"start_positions": start_positions, "checkpoints": checkpoints}
            return self.layer.prefill(x, pool, slots, cu_seqlens, fresh, sources=sources, **routes)

    sequences, example = Dim("sequences"), routed_prefill(layer, 70, 5, 11)
    shapes = dict.fromkeys(example, {0: sequences}) | {
        "x": {1: Dim("tokens")},
        "pool": [{0: Dim("pool_size")}] * 3,
        "cu_seqlens": {0: sequences + 1},
        "checkpoints": {0: Dim("requests")},
    }
    return torch.export.export(Prefill(), (), example, dynamic_shapes=shapes)


def assert_views_are_served_in_place(layer, limit=1e-5):
    """Prefill and decode in one Inductor graph, on one layer of a model's buffers."""
    device = layer.A_log.device
    shapes = layer.new_pool(11).state_dict().values()
    want = [torch.randn(3, *x.shape, device=device).to(x.dtype) for x in shapes]
    got = [buffer.clone() for buffer in want]
    x, step = tokens_for(layer, 1, 70), tokens_for(layer, 5, 1)
    slots, cu_seqlens = integers([9, -1, 0, 10, 3], device), integers([0, 3, 4, 4, 9, 70], device)

    def serve(conv, recurrent, x, step, slots, cu_seqlens):
        pool = StatePool(conv[1], recurrent[1])
        return layer.prefill(x, pool, slots, cu_seqlens), layer.decode(step, pool, slots)

    inputs = (x, step, slots, cu_seqlens)
    compiled = torch.compile(serve, fullgraph=True, dynamic=True)
    results, (code,) = run_and_get_code(compiled, *got, *inputs)
    for result, eager in zip(results, serve(*want, *inputs), strict=True):
        assert_within(result, eager, limit)
    for buffer, eager in zip(got, want, strict=True):
        assert_within(buffer[1], eager[1], limit, per=0)
        assert torch.equal(buffer[::2], eager[::2])
    # The pool's size is the second size of the only input of five dimensions.
    (size,) = set(re.findall(r"assert_size_stride.*?\(3, (\w+), \w+, \w+, \w+\)", code))
    assert not re.search(rf"empty_strided.*\b{size}\b", code), "a pool is copied"
