import functools

import torch

from tests.core.step_support import make_step
from tests.every_op.case import Case, on_hopper

POOLS = ("conv_pool", "pool", "ring", "indices")


def _step(device, seeded=False, **options):
    seed = {"seed": torch.tensor([7]).to(device)} if seeded else {}
    return make_step(device, dims=(32, 32), **options) | seed | {"backend": "auto"}


def _flush(device):
    arguments = _step(device, ring={"pending": 1, "drafted": 2})
    return {name: arguments[name] for name in (*POOLS, "backend")}


def _accept(device):
    return _flush(device) | {"accepted": torch.tensor([0, 2, 1]).to(device)}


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
    on_hopper(
        "deferred_decode_step", functools.partial(make_step, dims=(128, 128), ring={"pending": 4})
    ),
]
