"""The layer under HeadParallel and FSDP2, alone and with each other plan."""

import re
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

import gdn_ops
from gdn_ops.distributed import ContextParallel, HeadParallel
from gdn_ops.nn import GatedDeltaNet
from tests.distributed.ranks import grid, line, on_ranks
from tests.distributed.support import (
    SIZES,
    Traffic,
    assert_step_matches,
    expected_step,
    long_memory_layer,
    parallel_copy,
    piece_of,
    whole,
)
from tests.harness.compare import assert_within
from tests.nn.support import expected_layer, integers, tokens_for


def head_layers(mesh, **options):
    layer = long_memory_layer(**options)
    return layer, parallel_copy(layer, (HeadParallel(), mesh))


@pytest.mark.parametrize(("size", "sizes"), [(2, SIZES), (4, SIZES), (4, (24, 4, 4, 32, 16))])
@on_ranks
def test_heads(size, sizes):
    layer, parallel = head_layers(line(size), sizes=sizes, gate_activation="sigmoid")
    # With more tokens than the hidden size the weight is regrouped, and with fewer the result.
    assert_step_matches(layer, parallel, [30], [0, 4, 4, 28])
    assert_step_matches(layer, parallel, [5], None)
    assert all(p.grad.placements == p.placements for p in parallel.parameters())


@pytest.mark.parametrize("plan", [HeadParallel, ContextParallel])
@on_ranks
def test_warmup_makes_every_call_in_the_callers_thread(plan):
    layer, threads = parallel_copy(long_memory_layer(), (plan(), line(2))), []
    layer.out_proj.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
    gdn_ops.warmup(layer, progress=False)
    assert len(threads) == 6 and all(x.grad is None for x in layer.parameters())
    if plan is HeadParallel:
        gdn_ops.warmup(layer, layer.new_pool(2, ring_size=4), progress=False)
        assert len(threads) > 6
    assert set(threads) == {threading.current_thread()}
    with pytest.raises(ValueError, match="workers must be 1 or None for a parallel layer, got 2"):
        gdn_ops.warmup(layer, workers=2)
    with pytest.raises(ValueError, match="layer must be warmed up before fully_shard"):
        gdn_ops.warmup(fully_shard(layer, mesh=grid()["outer"]))


@pytest.mark.parametrize(("plan", "pieces"), [(HeadParallel, [9]), (ContextParallel, [2, 7])])
@on_ranks
def test_a_conv_bias_is_used_and_a_hook_that_cannot_run_is_refused(plan, pieces):
    layer, mesh = long_memory_layer(), line(2)
    layer.conv1d.bias = torch.nn.Parameter(torch.randn(layer.conv_channels))
    parallel = parallel_copy(layer, (plan(), mesh))
    assert_step_matches(layer, parallel, pieces, None, mesh if plan is ContextParallel else None)
    parallel.conv1d.register_forward_hook(lambda *x: None)
    with pytest.raises(ValueError, match=f"conv1d must have no hook.* under {plan.__name__}"):
        parallel(tokens_for(layer, 1, 3))


@on_ranks
def test_heads_under_autocast():
    layer, parallel = head_layers(line(2))
    assert_step_matches(layer, parallel, [30], [0, 30], None, torch.autocast("cpu")(parallel), 2e-2)


@on_ranks
def test_tokens_are_summed_once_in_each_direction():
    _, parallel = head_layers(line(4))
    x = tokens_for(parallel, 1, 50).requires_grad_()
    with Traffic() as traffic:
        parallel(x).sum().backward()
    shared = [parallel.norm.weight, parallel.conv1d.weight]
    assert sorted(traffic.sent) == sorted(
        [("all_reduce", tensor.numel() * 4) for tensor in (x, x, *shared)]
        + [("all_to_all_single", parallel.in_proj_qkv.weight.to_local().nbytes)] * 2
    )


@on_ranks
def test_sequence_parallel_input_gives_sequence_parallel_output():
    mesh = line(4)
    layer, parallel = head_layers(mesh)

    def call(x, cu_seqlens):
        pieces = DTensor.from_local(x, mesh).redistribute(placements=[Shard(1)])
        y = parallel(pieces, cu_seqlens)
        assert y.placements == (Shard(1),)
        return y.full_tensor()

    assert_step_matches(layer, parallel, [30], [0, 4, 30], call=call)


@pytest.mark.parametrize("ring_size", [None, 4])
@on_ranks
def test_serving_by_head(ring_size):
    mesh = line(4)
    layer, parallel = head_layers(mesh)
    x, slots = tokens_for(layer, 2, 12), integers([2, 0])
    want, _, state = expected_layer(layer, x)
    pool = parallel.new_pool(3, ring_size=ring_size)
    with torch.inference_mode(ring_size is None):
        outputs = [parallel.prefill(x[:, :8], pool, slots), parallel.decode(x[:, 8:9], pool, slots)]
    if ring_size:
        outputs.append(parallel.verify(x[:, 9:], pool, slots))
        parallel.accept(pool, slots, integers([3, 3]))
        parallel.flush(pool)
    else:
        outputs += [parallel.decode(x[:, t], pool, slots)[:, None] for t in range(9, 12)]
    assert_within(torch.cat(outputs, 1), want, 2e-5)
    assert_within(pool.recurrent[slots], state.chunk(4, 1)[mesh.get_local_rank()], 2e-5)


@on_ranks
def test_parameters_keep_the_names_and_values_of_rank_0():
    layer = long_memory_layer()
    layer.in_proj_z.requires_grad_(False)
    other = parallel_copy(layer)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter += dist.get_rank()
    parallelize_module(torch.nn.Sequential(other), line(4), {"0": HeadParallel()})
    assert isinstance(other, GatedDeltaNet) and list(other.state_dict()) == list(layer.state_dict())
    for got, want in zip(other.parameters(), layer.parameters(), strict=True):
        assert torch.equal(whole(got), want) and got.requires_grad == want.requires_grad


@on_ranks
def test_a_checkpoint_loads_on_another_mesh():
    layer, saved = head_layers(line(4))
    with torch.device("meta"):
        loaded = GatedDeltaNet(*SIZES)
    parallelize_module(loaded, grid()["inner"], HeadParallel())
    fully_shard(loaded, mesh=grid()["outer"]).to_empty(device="cpu")
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    dcp.save(saved.state_dict(), checkpoint_id=folder[0])
    dcp.load(loaded.state_dict(), checkpoint_id=folder[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])
    assert_step_matches(layer, loaded, [6], None)


@pytest.mark.parametrize("order", [1, -1])
@on_ranks
def test_heads_and_context(order):
    layer, context = long_memory_layer(), grid()["outer"]
    plans = [(HeadParallel(), grid()["inner"]), (ContextParallel(), context)][::order]
    assert_step_matches(layer, parallel_copy(layer, *plans), [26, 5], [0, 4, 31], context)


class Scaled(GatedDeltaNet):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain = torch.nn.Parameter(torch.rand(self.hidden_size))

    def forward(self, x, cu_seqlens=None):
        return super().forward(x, cu_seqlens) * self.gain


@on_ranks
def test_a_subclass_wraps_the_parallel_layer():
    layer, context = Scaled(*SIZES), grid()["outer"]
    layer.load_state_dict(long_memory_layer().state_dict(), strict=False)
    plans = [(HeadParallel(), grid()["inner"]), (ContextParallel(), context)]
    parallel, x = parallel_copy(layer, *plans), tokens_for(layer, 2, 8)
    inner = piece_of(expected_layer(layer, x)[0], 4, context)
    y = parallel(piece_of(x, 4, context))
    y.sum().backward()
    assert isinstance(parallel, Scaled)
    assert_within(y, inner * layer.gain.detach(), 2e-5)
    assert_within(parallel.gain.grad, inner.sum((0, 1)), 2e-5)


@on_ranks
def test_a_subclass_that_goes_round_the_plan_is_refused():
    class Direct(Scaled):
        def forward(self, x):
            return GatedDeltaNet.forward(self, x)

    class Staged(GatedDeltaNet):
        def _gate_and_project(self, o, z):
            return o

    with pytest.raises(TypeError, match=r"must call super\(\).forward.*Direct.forward"):
        parallelize_module(Direct(*SIZES), line(2), ContextParallel())
    with pytest.raises(TypeError, match="must keep the layer's _gate_and_project"):
        parallelize_module(Staged(*SIZES), line(2), HeadParallel())
    with pytest.raises(TypeError, match="not yet given to fully_shard"):
        parallelize_module(fully_shard(Scaled(*SIZES), mesh=line(2)), line(2), HeadParallel())


@pytest.mark.parametrize("plan", ["two-ranks", "four-ranks", "bf16", "heads", "context"])
@on_ranks
def test_fsdp2_takes_the_step_of_the_whole_batch(plan):
    layer, mesh, plans = long_memory_layer(), line(2 if plan == "two-ranks" else 4), []
    if plan == "heads":
        mesh, plans = grid()["outer"], [(HeadParallel(), grid()["inner"])]
    elif plan == "context":
        plans = [(ContextParallel(), mesh)]
    dtype, limit = (torch.bfloat16, 3e-2) if plan == "bf16" else (None, 4e-5)
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    sharded = fully_shard(parallel_copy(layer, *plans), mesh=mesh, mp_policy=policy)
    x, dy = (tokens_for(layer, 4, 8) for _ in range(2))
    want, gradients = expected_step(layer, x, None, dy)

    def mine(tensor):
        if plan == "context":
            return piece_of(tensor, 2, mesh)
        return tensor.chunk(mesh.size())[mesh.get_local_rank()]

    y = sharded(mine(x))
    (y * mine(dy)).sum().backward()
    assert_within(y, mine(want), limit)
    torch.optim.SGD(sharded.parameters(), lr=mesh.size(), foreach=True).step()  # FSDP2 averages
    for name, parameter in sharded.named_parameters():
        change = layer.get_parameter(name) - whole(parameter)
        assert_within(change, gradients[name], limit, name=name)


@on_ranks
def test_heads_and_context_compile_with_inductor():
    layer, context = long_memory_layer(), grid()["outer"]
    plans = [(HeadParallel(), grid()["inner"]), (ContextParallel(), context)]
    parallel = parallel_copy(layer, *plans)
    torch.compiler.reset()
    compiled = torch.compile(parallel, fullgraph=True)
    assert_step_matches(layer, parallel, [26, 26], [0, 4, 52], context, compiled)


@on_ranks
def test_heads_compile_whole():
    layer, parallel = head_layers(line(4))
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True}
    compiled = torch.compile(parallel, dynamic=True, **options)
    assert_step_matches(layer, parallel, [30], [0, 9, 30], call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_step_matches(layer, parallel, [41], [0, 2, 5, 41], call=compiled)
    x, pool, slots = tokens_for(layer, 2, 6), parallel.new_pool(2), integers([1, 0])
    first = torch.compile(parallel.prefill, **options)(x[:, :5], pool, slots)
    last = torch.compile(parallel.decode, **options)(x[:, 5:], pool, slots)
    assert_within(torch.cat([first, last], 1), expected_layer(layer, x)[0], 2e-5)


@on_ranks
def test_a_plan_that_does_not_fit_leaves_the_layer_alone():
    mesh, layer = line(4), long_memory_layer(sizes=(24, 2, 4, 16, 16))
    with pytest.raises(ValueError, match="divides the 2 key heads, got 4"):
        parallelize_module(layer, mesh, HeadParallel())
    with pytest.raises(ValueError, match="must have one dimension"):
        parallelize_module(layer, grid(), ContextParallel())
    with pytest.raises(TypeError, match="must be a GatedDeltaNet.*got Linear"):
        parallelize_module(layer.out_proj, mesh, HeadParallel())
    layer.out_proj = torch.nn.Sequential(layer.out_proj)
    with pytest.raises(TypeError, match="out_proj must be an nn.Linear"):
        parallelize_module(layer, line(2), HeadParallel())
    assert type(layer) is GatedDeltaNet
    assert {type(p) for p in layer.parameters()} == {torch.nn.Parameter}

    _, parallel = head_layers(mesh)
    with pytest.raises(ValueError, match="already HeadParallel"):
        parallelize_module(parallel, mesh, HeadParallel())
    with pytest.raises(ValueError, match="different dimensions"):
        parallelize_module(parallel, mesh, ContextParallel())
    with pytest.raises(ValueError, match="x must have shape"):
        parallel(torch.randn(1, 4, 25))
    with pytest.raises(ValueError, match="pool.recurrent must have shape"):
        parallel.decode(tokens_for(parallel, 1), long_memory_layer().new_pool(1), integers([0]))


@on_ranks
def test_the_examples_of_the_manual_run():
    text = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    examples = re.findall(r"^```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
