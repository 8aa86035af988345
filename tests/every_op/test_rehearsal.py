"""A first call is rehearsed, which finds its kernels and has no other effect."""

import contextlib
import functools
import gc
import sys
import threading
from unittest import mock

import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint
from triton.runtime.jit import JITFunction

from gdn_ops._runtime import cute_cache, rehearsal, replay
from gdn_ops.nn import GatedDeltaNet, KimiDeltaAttention
from tests.every_op.calls import arguments_of, for_cases, op_of, tensors_in
from tests.every_op.launches import logged_launches
from tests.harness.compare import assert_same_bits
from tests.harness.cuda import capture
from tests.harness.offline import wanted_kernels


@for_cases("cuda")
def test_a_rehearsal_launches_and_writes_nothing(case):
    arguments = arguments_of(case, "cpu") | {"backend": "cute" if case.launches == 0 else "triton"}
    tensors = [x for x in arguments.values() if torch.is_tensor(x)]
    with logged_launches() as log:
        op_of(case)(**arguments)  # which leaves a recording
        log.entries.clear()
        before = [x.clone() for x in tensors]
        leaves = [arguments[name].requires_grad_() for name in case.differentiable]
        with rehearsal.finding_cute_kernels():
            results = tensors_in(op_of(case)(**arguments))
            if outputs := [x for x in results if x.requires_grad]:
                torch.autograd.grad(outputs, leaves, outputs, allow_unused=True)
    assert not log.entries
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def cold_caches():
    """Yields what is compiled, and where: ("thread" or "process" or "caller", its name or key)."""
    events, caller = [], threading.current_thread()

    def compile_triton(kernel, key, *_):
        place = "caller" if threading.current_thread() is caller else "thread"
        events.append((place, (kernel.fn.__name__, key)))

    def compile_cute(entry):
        if ("process", entry) not in events:
            events.append(("caller", entry))
        return lambda *_: None

    with (
        wanted_kernels(),
        mock.patch.object(JITFunction, "_do_compile", compile_triton),
        mock.patch.multiple(rehearsal, DEVICE_TYPES=("cpu",), _rehearsed=set()),
        mock.patch.multiple(
            cute_cache,
            _kernels={},
            _load_or_compile=compile_cute,
            is_at_hand=lambda entry: ("process", entry) in events,
            compile_elsewhere=lambda entry: events.append(("process", entry)),
        ),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
    ):
        yield events


def small_layer():
    pytest.importorskip("cutlass")
    layer = GatedDeltaNet(16, 1, 2, dtype=torch.bfloat16)
    return layer, torch.zeros(1, 70, 16, dtype=torch.bfloat16), torch.tensor([0, 3, 70])


def compiled_by(events, place, kind):
    return {x for where, x in events if where == place and isinstance(x[0], str) == (kind is str)}


def cute_names(events, place):
    return [x[0].__name__ for x in compiled_by(events, place, object)]


def test_a_first_prefill_compiles_side_by_side_just_what_it_launches():
    layer, x, cu_seqlens = small_layer()
    before = threading.active_count(), sys.getswitchinterval(), gc.isenabled()
    with cold_caches() as events:
        layer.prefill(x, layer.new_pool(2), torch.arange(2), cu_seqlens)
    assert compiled_by(events, "thread", str) == compiled_by(events, "caller", str) != set()
    assert cute_names(events, "caller") == ["compile_forward"]
    assert not cute_names(events, "process")
    assert (threading.active_count(), sys.getswitchinterval(), gc.isenabled()) == before


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_first_forward_compiles_its_backward_too(is_checkpointed):
    layer, x, cu_seqlens = small_layer()
    with cold_caches() as events:
        run = (
            functools.partial(checkpoint, layer, use_reentrant=False) if is_checkpointed else layer
        )
        y = run(x.requires_grad_(), cu_seqlens)
        ahead = list(events)
        assert x.grad is None and all(p.grad is None for p in layer.parameters())
        y.backward(x.detach())
    assert compiled_by(ahead, "thread", str) == compiled_by(events, "caller", str)
    assert cute_names(events, "caller") == ["compile_forward"]
    assert sorted(cute_names(ahead, "process")) == ["compile_backward", "compile_prepare"]


def test_so_does_one_with_per_channel_gates():
    _, x, cu_seqlens = small_layer()
    layer = KimiDeltaAttention(16, 1, 2, dtype=torch.bfloat16)
    with cold_caches() as events:
        y = layer(x.requires_grad_(), cu_seqlens)
        ahead = list(events)
        y.backward(x.detach())
    assert compiled_by(ahead, "thread", str) == compiled_by(events, "caller", str)
    assert cute_names(events, "caller") == ["compile_channels"]
    assert sorted(cute_names(ahead, "process")) == ["compile_gradients", "compile_scans"]


def test_without_gradients_no_backward_is_compiled():
    layer, x, cu_seqlens = small_layer()
    with cold_caches() as events, torch.no_grad():
        layer(x, cu_seqlens)
    assert compiled_by(events, "thread", str) == compiled_by(events, "caller", str)
    assert not cute_names(events, "process")


def test_other_token_counts_are_not_rehearsed():
    layer, x, _ = small_layer()
    with cold_caches(), mock.patch.object(replay, "DEVICE_TYPES", ()):
        layer(x)
        with mock.patch.object(rehearsal, "rehearse") as rehearse:
            layer(x[:, :9])
    assert not rehearse.called


def serve(layer, x, cu_seqlens):
    pool, slots = layer.new_pool(2, ring_size=4), torch.arange(2, device=x.device)
    outputs = [layer.prefill(x, pool, slots, cu_seqlens), layer.decode(x[:, :2], pool, slots)]
    return [*outputs, pool.conv, pool.recurrent]


def train(layer, x, cu_seqlens, run=None):
    leaves = [x.detach().requires_grad_(), *layer.parameters()]
    layer.zero_grad()
    (run or layer)(leaves[0], cu_seqlens).backward(x)
    return [leaf.grad for leaf in leaves]


class Noting(torch.nn.Identity):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def forward(self, x):
        self.note("parametrization")
        return x


@pytest.mark.parametrize("watcher", ["hooks", "parametrization", "checkpoint"])
def test_first_calls_launch_and_call_back_as_later_ones_do(watcher):
    layer, x, cu_seqlens = small_layer()
    notes, run = [], layer
    if watcher == "hooks":
        layer.norm.register_forward_hook(lambda *_: notes.append("norm"))
    elif watcher == "parametrization":
        register_parametrization(layer.conv1d, "weight", Noting(notes.append))
    elif watcher == "checkpoint":  # whose forward with gradients runs inside a backward
        run = functools.partial(checkpoint, layer, use_reentrant=True)
    layer.A_log.register_hook(lambda _: notes.append("A_log"))

    def observe(device_types):
        notes.clear()
        log.entries.clear()
        with mock.patch.multiple(rehearsal, DEVICE_TYPES=device_types, _rehearsed=set()):
            serve(layer, x, cu_seqlens)
            train(layer, x, cu_seqlens, run)
        return [launch.kernel for launch in log.entries], list(notes)

    generator = torch.get_rng_state()
    with logged_launches() as log, mock.patch.object(rehearsal, "_load_triton") as load:
        assert observe(("cpu",)) == observe(())
    assert load.called and torch.equal(generator, torch.get_rng_state())


def test_dynamo_compiles_nothing_of_a_rehearsal():
    """As where it has given up on a frame, but still compiles those that the frame calls."""
    seen, x = [], torch.ones(1)

    def run(x):
        seen.append((torch.compiler.is_compiling(), x + 1))

    @torch.compiler.disable(recursive=False)
    def skipped():
        rehearsal._rehearse_on_new_leaves([x], run)

    torch.compile(lambda: skipped(), backend="eager")()
    assert seen == [(False, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("use", [serve, train])
def test_first_calls_have_the_bits_of_later_ones_and_can_be_captured_next(use):
    layer, x, cu_seqlens = (part.cuda() for part in small_layer())
    x.normal_()
    generator = torch.cuda.get_rng_state()
    with mock.patch.object(rehearsal, "_rehearsed", set()) as rehearsed:
        first = use(layer, x, cu_seqlens)
    assert rehearsed and torch.equal(generator, torch.cuda.get_rng_state())
    replay.forget()
    with mock.patch.object(rehearsal, "DEVICE_TYPES", ()):
        assert_same_bits(use(layer, x, cu_seqlens), first)
    with mock.patch.object(rehearsal, "_rehearsed", set()):
        graph, captured = capture(lambda: use(layer, x, cu_seqlens))
    graph.replay()
    assert_same_bits(captured, first)


def test_a_compiler_s_error_reaches_the_caller():
    layer, x, _ = small_layer()
    broken = mock.patch.object(cute_cache, "_load_or_compile", side_effect=OSError("no compiler"))
    with cold_caches(), broken, pytest.raises(OSError, match="no compiler"):
        layer(x)
