"""Context parallelism against fp64 results on all the tokens."""

import random

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from gdn_ops.distributed import (
    ContextParallel,
    context_parallel_conv1d,
    context_parallel_delta_rule,
)
from tests.conv.oracle import convolve
from tests.delta_rule import oracle
from tests.distributed.ranks import grid, line, on_ranks
from tests.distributed.support import (
    Traffic,
    assert_step_matches,
    long_memory_layer,
    parallel_copy,
    piece_of,
    summed,
)
from tests.harness.compare import assert_within
from tests.nn.support import TINY, integers, tokens_for

# Each rank's tokens, and cu_seqlens.
CUTS = {
    "dense": ([9, 9, 9, 9], None),
    "dense-uneven": ([0, 7, 1, 5], None),
    "one-sequence": ([9, 9, 9, 9], [0, 36]),
    "edges-on-cuts": ([8, 8, 8, 8], [0, 8, 8, 24, 32]),
    "edges-beside-cuts": ([8, 8, 8, 8], [0, 7, 17, 22, 32]),
    "shorter-than-the-halo": ([4, 1, 1, 3], [0, 3, 9]),
    "empty-piece": ([5, 0, 4, 3], [0, 2, 12]),
    "unowned-rows": ([6, 6, 6, 6], [7, 10, 16]),
    "two-ranks": ([70, 66], [0, 3, 130, 136]),
    "two-ranks-dense": ([6, 7], None),
}


def context_layers(mesh, sizes=TINY, **options):
    layer = long_memory_layer(sizes=sizes, **options)
    return layer, parallel_copy(layer, (ContextParallel(), mesh))


def assert_pieces_match(function, expected, tokens, parameters, lengths, edges, limit):
    """`tokens` are cut into pieces, and the gradients of `parameters` are summed."""
    mesh = line(len(lengths))
    exact = [x.double().requires_grad_() for x in (*tokens, *parameters)]
    want = expected(*exact)
    dy = torch.randn(want.shape).to(tokens[0].dtype)
    gradients = torch.autograd.grad(want, exact, dy.double())
    leaves = [piece_of(x, lengths, mesh) for x in tokens] + list(parameters)
    leaves = [x.detach().requires_grad_() for x in leaves]
    got = function(*leaves, mesh=mesh, cu_seqlens=None if edges is None else torch.tensor(edges))
    got.backward(piece_of(dy, lengths, mesh))
    assert got.dtype == tokens[0].dtype
    assert_within(got, piece_of(want, lengths, mesh), limit)
    for n, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
        if n < len(tokens):
            assert_within(leaf.grad, piece_of(gradient, lengths, mesh), limit, name=f"input {n}")
        else:
            assert_within(summed(leaf.grad, mesh), gradient, limit, name=f"input {n}")


def assert_conv_matches(lengths, edges, width):
    x = torch.randn(2 if edges is None else 1, sum(lengths), 6)
    parameters = (torch.randn(6, width), torch.randn(6))

    def expected(*inputs):
        return convolve(*inputs, edges=edges)[0]

    assert_pieces_match(context_parallel_conv1d, expected, [x], parameters, lengths, edges, 1e-5)


def assert_delta_rule_matches(lengths, edges, dtype=torch.float32, limit=2e-5, change=None):
    rows = (2 if edges is None else 1, sum(lengths))
    q, k = oracle.unit_rows(torch.randn(2, *rows, 1, 32)).to(dtype)
    v = torch.randn(*rows, 2, 16).to(dtype)
    tokens = (q, k, v, -0.05 * torch.rand(*rows, 2), 2 * torch.rand(*rows, 2))
    if change:
        change(*tokens)

    def expected(*inputs):
        return oracle.delta_rule(*inputs, scale=0.5, edges=edges)[0]

    def function(*inputs, **options):
        return context_parallel_delta_rule(*inputs, scale=0.5, **options)

    assert_pieces_match(function, expected, tokens, (), lengths, edges, limit)


@pytest.mark.parametrize("lower_bound", [None, -0.5])
@on_ranks
def test_per_channel_gates(lower_bound):
    lengths, edges = CUTS["edges-beside-cuts"]
    q, k = oracle.unit_rows(torch.randn(2, 1, 32, 1, 16)).float()
    tokens = (q, k, *torch.randn(2, 1, 32, 2, 16), torch.rand(1, 32, 2))

    def expected(q, k, v, a, beta, A_log, dt_bias):
        g = oracle.channel_log_decay(a, A_log, dt_bias, lower_bound)
        return oracle.delta_rule(q, k, v, g, beta, edges=edges)[0]

    def function(*inputs, **options):
        gate = {"A_log": inputs[5], "dt_bias": inputs[6], "lower_bound": lower_bound}
        return context_parallel_delta_rule(*inputs[:5], **gate, **options)

    parameters = (torch.tensor([-2.0, 0.0]), torch.randn(32) - 1)
    assert_pieces_match(function, expected, tokens, parameters, lengths, edges, 2e-5)


@pytest.mark.parametrize("cut", CUTS)
@on_ranks
def test_layer(cut):
    lengths, edges = CUTS[cut]
    mesh = line(len(lengths))
    assert_step_matches(*context_layers(mesh, beta_scale=2.0), lengths, edges, mesh)


def share_a_direction(q, k, *others):
    """A piece of one token is judged by a few dot products, which random rows let cancel."""
    for x in (q, k):
        x.copy_(oracle.unit_rows(x + 0.1))


@pytest.mark.parametrize("draws", [8, 200])
@on_ranks
def test_random_cuts(draws):
    draw = random.Random(draws)
    for _ in range(draws):
        lengths = [draw.choice([0, 1, 2, 3, 6]) for _ in range(draw.choice([2, 4, 4]))]
        lengths[draw.randrange(len(lengths))] += 2
        edges = sorted(draw.choices(range(sum(lengths) + 1), k=draw.randrange(4)))
        edges = [0, *edges, sum(lengths)]
        assert_conv_matches(lengths, edges, draw.choice([2, 3, 4]))
        if any(end - start > 1 for start, end in zip(edges, edges[1:], strict=False)):
            assert_delta_rule_matches(lengths, edges, change=share_a_direction)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@on_ranks
def test_16_bits_keep_the_limits_of_one_rank(dtype, limit):
    assert_delta_rule_matches([12] * 4, [0, 5, 48], dtype, limit)


@on_ranks
def test_hostile_gates_and_keys():
    def reset(q, k, v, g, beta):
        g[:, 9] = -torch.inf
        g[:, 12, 0] = -1e4

    def repeat_one_key(q, k, v, g, beta):
        k.copy_(k[:, :1].clone())
        g.zero_()
        beta.fill_(2.0)

    assert_delta_rule_matches([6] * 4, [0, 24], change=reset)
    assert_delta_rule_matches([12] * 4, [0, 48], torch.bfloat16, 6e-2, repeat_one_key)


@on_ranks
def test_a_nan_stays_in_its_sequence():
    mesh, lengths, edges = line(4), [6] * 4, [0, 7, 12, 20, 24]
    _, parallel = context_layers(mesh)
    clean = tokens_for(parallel, 1, 24)

    def step(x):
        leaf = piece_of(x, lengths, mesh).clone().requires_grad_()
        y = parallel(leaf, integers(edges))
        y.sum().backward()
        return torch.cat([y, leaf.grad])

    want = step(clean)
    for start, end in zip(edges, edges[1:], strict=False):
        x = clean.clone()
        x[:, start:end] = torch.nan
        spared = piece_of(x, lengths, mesh)[0, :, 0].isfinite()
        assert torch.equal(step(x)[:, spared], want[:, spared])


@on_ranks
def test_no_sequences_give_zeros():
    _, parallel = context_layers(line(4))
    x = tokens_for(parallel, 1, 3).requires_grad_()
    y = parallel(x, integers([0]))
    y.sum().backward()
    assert not y.any() and not x.grad.any()


@on_ranks
def test_traffic_is_the_halo_and_one_map_whatever_the_tokens_and_sequences():
    _, parallel = context_layers(line(4))
    _, _, HV, K, V = TINY
    halo, state_map = 3 * parallel.conv_channels * 4, HV * K * (K + V) * 4
    for tokens, edges in [(4, [0, 16]), (130, [0, 1, 2, 3, 200, 520])]:
        x, cu_seqlens = tokens_for(parallel, 1, tokens), integers(edges)
        with Traffic() as traffic:
            parallel(x, cu_seqlens).sum().backward()
        gathered = [("all_gather_into_tensor", size) for size in (8, halo, state_map)]
        scattered = [("reduce_scatter_tensor", 4 * size) for size in (state_map, halo)]
        assert traffic.sent == gathered + scattered


@on_ranks
def test_autocast_and_checkpointing():
    mesh = line(4)
    layer, parallel = context_layers(mesh)

    def call(*inputs):
        with torch.autocast("cpu"):
            return checkpoint(parallel, *inputs, use_reentrant=False)

    assert_step_matches(layer, parallel, [8] * 4, [0, 3, 32], mesh, call, limit=2e-2)


@on_ranks
def test_one_graph_serves_every_length():
    """Ranks 1 and 2 run eagerly, which saves time and shows that the collectives are the same."""
    mesh = line(4)
    layer, parallel = context_layers(mesh)
    torch.compiler.reset()
    compiled = torch.compile(parallel, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled = compiled if mesh.get_local_rank() in (0, 3) else parallel
    assert_step_matches(layer, parallel, [9] * 4, [0, 5, 30, 36], mesh, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_step_matches(layer, parallel, [7, 5, 11, 6], [0, 1, 2, 4, 29], mesh, compiled)


@on_ranks
def test_bad_input_is_refused_before_any_collective():
    mesh, x, weight = line(4), torch.randn(1, 8, 6), torch.randn(6, 4)
    q, g = torch.randn(1, 8, 1, 16), torch.zeros(1, 8, 1)
    sharded = distribute_tensor(x, mesh, [Shard(1)], src_data_rank=None)
    _, parallel = context_layers(mesh)
    _, invariant = context_layers(mesh, batch_invariant=True)
    tokens, conv, square = tokens_for(parallel, 1, 4), context_parallel_conv1d, grid()
    with Traffic() as traffic:
        with pytest.raises(TypeError, match="mesh must be a DeviceMesh, got ProcessGroup"):
            conv(x, weight, mesh=mesh.get_group())
        with pytest.raises(ValueError, match="mesh must have one dimension.*got 2"):
            conv(x, weight, mesh=square)
        with pytest.raises(TypeError, match="x must be a plain tensor"):
            conv(sharded, weight, mesh=mesh)
        with pytest.raises(ValueError, match="weight must have shape"):
            conv(x, weight[1:], mesh=mesh)
        with pytest.raises(ValueError, match="beta must have shape"):
            context_parallel_delta_rule(q, q, q, g, g[0], mesh=mesh)
        with pytest.raises(ValueError, match="backend must be one of"):
            context_parallel_delta_rule(q, q, q, g, g, mesh=mesh, backend="fast")
        with pytest.raises(ValueError, match="batch_invariant must be False"):
            invariant(tokens)
        with pytest.raises(ValueError, match="prefill takes whole sequences"):
            parallel.prefill(tokens, parallel.new_pool(1), integers([0]))
    assert traffic.sent == []
