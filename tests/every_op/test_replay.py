"""Which calls may reuse a remembered launch. The launch is a recorder, so no GPU is needed."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gdn_ops
from gdn_ops.delta_rule.pool_arguments import Update
from gdn_ops.delta_rule.recurrent import repeat

DEFAULTS = (None, True, 1.0, 1.0, 20.0)


def draw(packed=True):
    shapes = [(1, 2, 1, 16)] * 3 + [(1, 2, 1)] * 2 + [(1,), (1,), (3, 1, 16, 16)]
    edges = torch.arange(3) if packed else None
    return Update(*map(torch.randn, shapes), torch.arange(2), edges)


def call(update, **keywords):
    return gdn_ops.gated_delta_rule_update(**update._asdict(), **keywords)


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(repeat, "_relaunches", {})
    monkeypatch.setattr(repeat, "_guarded", {})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    seen = []
    for update in (draw(), draw(packed=False)):
        repeat.remember(update, DEFAULTS, "auto", lambda addresses, _: seen.append(addresses))
        call(update)
    seen.clear()
    return seen


@pytest.mark.parametrize("packed", [False, True])
def test_a_guarded_call_passes_its_own_addresses(launches, monkeypatch, packed):
    monkeypatch.setattr(repeat, "_relaunches", {})
    update = draw(packed)
    o = call(update)
    assert launches == [[0 if x is None else x.data_ptr() for x in (*update, o)]]
    assert update.pool._version == 1


@pytest.mark.parametrize("name", Update._fields)
def test_any_other_tensor_is_not_repeated(launches, name):
    update = draw()
    x = getattr(update, name)
    others = [x.double(), x[None], torch.cat([x, x]), torch.stack([x, x], -1)[..., 0], 1.0]
    if name != "cu_seqlens":
        others.append(None)
    if name in ("q", "k", "v", "pool"):
        others.append(torch.zeros(x.numel() + 1)[1:].view(x.shape))
    for other in others:
        with contextlib.suppress(TypeError, ValueError):
            call(update._replace(**{name: other}))
    assert not launches


def test_other_keywords_are_not_repeated(launches):
    call(draw(), scale=2.0)
    call(draw(), backend="reference")
    assert not launches


def test_gradients_are_refused_after_repeats_without_them(launches):
    update = draw()
    update.A_log.requires_grad_()
    with torch.no_grad():
        call(update)
        call(update)
    with pytest.raises(ValueError, match="A_log requires grad"):
        call(update)
    assert len(launches) == 2


def test_a_mode_sees_the_op(launches):
    update = draw()
    with FlopCounterMode(display=False):
        assert repeat.repeat_guarded(update[:9], update.cu_seqlens, DEFAULTS, "auto") is None


def test_a_tensor_given_twice_is_repeated(launches):
    update = draw()
    for _ in range(2):
        call(update._replace(k=update.q))
    assert [addresses[1] for addresses in launches] == [update.q.data_ptr()] * 2
