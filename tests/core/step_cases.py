import functools

import torch

from gdn_ops.core.step.layout import Sizes
from gdn_ops.core.step.opaque_ops import pack_views
from tests.core.step_support import make_step
from tests.every_op.case import Case

POOLS = ("conv_pool", "pool", "ring", "indices")
_OPTIONS = {"scale": None, "beta_scale": 1.0, "norm_eps": 1e-6, "gate_activation": "silu"}


def _step(device, seeded=False, **options):
    seed = {"seed": torch.tensor([7]).to(device)} if seeded else {}
    return make_step(device, dims=(32, 32), **options) | seed | {"backend": "auto"}


def _flush(device):
    arguments = _step(device, ring={"pending": 1, "drafted": 2})
    return {name: arguments[name] for name in (*POOLS, "backend")}


def _accept(device):
    return _flush(device) | {"accepted": torch.tensor([0, 2, 1]).to(device)}


def _packed(arguments, *written):
    buffers, geometry = pack_views(*(arguments.pop(name) for name in written))
    return {"buffers": buffers, "geometry": geometry}


def _step_reference(device):
    arguments = make_step(device, rows=(3, 2), ring={})
    buffers = _packed(arguments, "pool", "ring")
    return arguments | buffers | _OPTIONS | {"conv_bias": None, "seed": None, "drafts": True}


def _step_hopper(device):
    arguments = make_step(device, (3, 1), dims=(128, 128), ring={"pending": 4})
    buffers = _packed(arguments, "conv_pool", "pool", "ring")
    return arguments | buffers | _OPTIONS | {"conv_bias": None, "drafts_conv_pool": None}


def _ring_reference(device, written):
    arguments = _accept(device)
    sizes = list(Sizes.of(arguments["conv_pool"], arguments["pool"]))
    rest = {"seed": None} if written == "pool" else {"accepted": arguments["accepted"]}
    buffers = _packed(arguments, written, "ring")
    return buffers | {"indices": arguments["indices"], **rest, "sizes": sizes}


def _reference_case(op, make):
    return Case(op, "ring", make, devices=("cpu",), launches=0)


CASES = [
    Case(
        "decode_step",
        "stochastic-bf16-pool",
        functools.partial(_step, seeded=True, pool_dtype=torch.bfloat16),
        launches=2,
    ),
    Case(
        "deferred_decode_step",
        "full-ring",
        functools.partial(_step, ring={"pending": 4}, layout="K"),
        launches=2,
    ),
    Case("verify_drafts", "two", functools.partial(_step, rows=(3, 2), ring={}), launches=3),
    Case("accept_drafts", "some", _accept),
    Case("flush_ring", "some", _flush),
    Case("_decode_step_hopper", "full-ring", _step_hopper, ("cuda",), launches=0),
    _reference_case("_decode_step_reference", _step_reference),
    _reference_case(
        "_accept_drafts_reference", functools.partial(_ring_reference, written="conv_pool")
    ),
    _reference_case("_flush_ring_reference", functools.partial(_ring_reference, written="pool")),
]
