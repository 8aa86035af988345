"""Runs a parallel layer on one rank, and holds it to the fp64 layer on all the tokens."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness.compare import assert_within
from tests.nn.support import expected_layer, integers, make_layer, tokens_for

# hidden size, key heads, value heads, K, V
SIZES = (24, 4, 8, 16, 32)


def long_memory_layer(device="cpu", dtype=torch.float32, sizes=SIZES, **options):
    """What the first rank wrote must still matter on the last."""
    layer = make_layer(device, dtype, sizes, **options)
    with torch.no_grad():
        layer.A_log.copy_(torch.linspace(-3, 1, sizes[2]))
    return layer


def parallel_copy(layer, *plans):
    layer = copy.deepcopy(layer)
    for plan, mesh in plans:
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    return layer


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def summed(x, mesh):
    total = x.to("cpu", torch.float64, copy=True)
    dist.all_reduce(total, group=mesh.get_group())
    return total


def piece_of(x, lengths, mesh):
    return x.split(lengths, 1)[mesh.get_local_rank()]


def expected_step(layer, x, edges, dy):
    """The output, and the gradients of x and the parameters by name, in fp64."""
    leaves = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    leaves["x"] = x.detach().double().requires_grad_()
    y = expected_layer(layer, leaves["x"], edges, leaves)[0]
    gradients = torch.autograd.grad(y, list(leaves.values()), dy.double())
    return y, dict(zip(leaves, gradients, strict=True))


def assert_step_matches(layer, parallel, lengths, edges, context=None, call=None, limit=2e-5):
    """`lengths` are those of the pieces, or without a `context` mesh the one of all the tokens."""
    x, dy = (tokens_for(layer, 2 if edges is None else 1, sum(lengths)) for _ in range(2))
    want, gradients = expected_step(layer, x, edges, dy)

    def mine(tensor):
        return tensor if context is None else piece_of(tensor, lengths, context)

    leaf = mine(x).clone().requires_grad_()
    parallel.zero_grad()
    y = (parallel if call is None else call)(
        leaf, None if edges is None else integers(edges, x.device)
    )
    y.backward(mine(dy).to(y.dtype))
    assert_within(y, mine(want), limit, name="y")
    assert_within(leaf.grad, mine(gradients["x"]), limit, name="dx")
    for name, parameter in parallel.named_parameters():
        got = whole(parameter.grad)
        got = got if context is None else summed(got, context)
        assert_within(got, gradients[name], 2 * limit, name=name)


class Traffic(TorchDispatchMode):
    """Records each collective with the bytes given to it, and refuses to read a tensor's value."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        assert torch.Tag.data_dependent_output not in op.tags, op
        if op.namespace == "_c10d_functional" and op._opname.startswith(("all_", "reduce_")):
            self.sent.append((op._opname, arguments[0].nbytes))
        return op(*arguments, **options or {})
