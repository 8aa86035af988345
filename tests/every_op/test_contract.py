"""What torch.library asks of every op, checked on its cases."""

import inspect
import re
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import gdn_ops
from gdn_ops._runtime.schema import Schema
from tests.every_op.calls import (
    arguments_of,
    as_function,
    for_cases,
    layouts,
    op_of,
    registered_ops,
    tensors_in,
)
from tests.every_op.case import all_cases

for_public_cases = for_cases("cpu", lambda case: not case.op.startswith("_"))


def function_of(name):
    return getattr(gdn_ops, name.removesuffix("_into"))


def test_every_op_has_a_case():
    assert sorted({case.op for case in all_cases()}) == registered_ops()


def test_every_public_op_has_a_documented_function_and_a_backend_argument():
    for name in (name for name in registered_ops() if not name.startswith("_")):
        assert function_of(name).__doc__, name
        arguments = getattr(torch.ops.gdn, name).default._schema.arguments
        assert ("backend", "auto") in [(x.name, x.default_value) for x in arguments], name


@for_cases("cpu")
def test_opcheck(case):
    torch.library.opcheck(op_of(case), (), arguments_of(case, "cpu", gradients=True))


@for_cases("cpu")
def test_fakes_have_the_real_strides(case):
    """opcheck does not compare them, and Inductor relies on them."""
    real = layouts(op_of(case)(**arguments_of(case, "cpu")))
    for device in case.devices:
        with FakeTensorMode():
            assert layouts(op_of(case)(**case.make(device))) == real, device


@for_cases("cpu", lambda case: not case.op.startswith("_") and not case.op.endswith("_into"))
def test_results_are_fresh_and_dense(case):
    arguments = arguments_of(case, "cpu")
    results = [x for x in tensors_in(op_of(case)(**arguments)) if x.numel()]
    assert results and all(x.is_contiguous() and x.storage_offset() == 0 for x in results)
    taken = {x.untyped_storage().data_ptr() for x in tensors_in(arguments)}
    assert not taken & {x.data_ptr() for x in results}


@for_public_cases
def test_forward_mode_ad_is_refused(case):
    call, tensors = as_function(case, arguments_of(case, "cpu"))
    name, first = next(iter(tensors.items()))
    with pytest.raises(NotImplementedError, match="forward.mode AD"):
        torch.func.jvp(lambda x: call(**tensors | {name: x}), (first,), (torch.ones_like(first),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward.mode AD"):
        call(**tensors | {name: forward_ad.make_dual(first, torch.ones_like(first))})


@for_public_cases
def test_errors_say_the_same_when_traced(case):
    call, tensors = as_function(case, arguments_of(case, "cpu"))
    names = list(tensors)
    faults = [(names[0], tensors[names[0]].to(torch.int16), TypeError)]
    if len(names) > 1:
        faults.append((names[1], tensors[names[1]][None, None], ValueError))
    for name, tensor, error in faults:
        with pytest.raises(error, match=rf"\b{name}\b") as eager:
            call(**tensors | {name: tensor})
        compiled = torch.compile(call, backend="eager", fullgraph=True, dynamic=True)
        with pytest.raises(Exception, match=re.escape(str(eager.value))):
            compiled(**tensors | {name: tensor})


@pytest.mark.parametrize("name", [name for name in registered_ops() if not name.startswith("_")])
def test_a_function_hands_each_argument_to_the_field_of_its_name(name):
    """Functions build their NamedTuple by position, which is several times as fast."""
    function, schema = function_of(name), getattr(torch.ops.gdn, name).default._schema
    names = set(inspect.signature(function).parameters) - {"stochastic_rounding"}
    names -= {"out"} if f"{name}_into" in registered_ops() else set()
    assert names == {x.name for x in schema.arguments} - {"seed"}
    marks = {name: -1.0 - n for n, name in enumerate(names)}
    with (
        mock.patch.object(
            Schema, "check_types", side_effect=InterruptedError, autospec=True
        ) as check,
        pytest.raises(InterruptedError),
    ):
        function(**marks)
    checked, values = check.call_args.args
    assert {name: values[checked.all_names.index(name)] for name in names} == marks
