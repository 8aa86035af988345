"""The contract in meta/. To accept a change, run these tests with EXPECTTEST_ACCEPT=1."""

from pathlib import Path

import expecttest
import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.every_op.calls import op_of, registered_ops, tensors_in
from tests.every_op.case import all_cases
from tests.nn.support import QWEN3_NEXT, export_method, export_routed_prefill, make_layer

META = Path(__file__).parents[2] / "meta"


def assert_snapshot(name, lines):
    path, text = META / name, "\n".join(lines) + "\n"
    if expecttest.ACCEPT:
        path.write_text(text)
    expected = path.read_text() if path.exists() else ""
    expecttest.assert_eq(expected, text, msg=f"meta/{name} differs; EXPECTTEST_ACCEPT=1 updates it")


def describe(x, strides=True):
    if not isinstance(x, torch.Tensor):
        return repr(x)
    text = f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    return f"{text} strides {list(x.stride())}" if strides else text


def test_every_snapshot_has_its_op():
    assert {path.stem for path in (META / "ops").iterdir()} <= set(registered_ops())


@pytest.mark.parametrize("name", registered_ops())
def test_schema_and_fake_outputs(name):
    lines = [str(getattr(torch.ops.gdn, name).default._schema)]
    for case in (case for case in all_cases() if case.op == name):
        with FakeTensorMode():
            arguments = case.make(case.devices[-1])
            results = tensors_in(op_of(case)(**arguments))
        lines += ["", f"{case.label}, on {case.devices[-1]}:"]
        lines += [f"  {name}: {describe(x)}" for name, x in arguments.items()]
        lines += [f"  -> {describe(x)}" for x in results]
    assert_snapshot(f"ops/{name}.txt", lines)


def test_schemas_of_the_opaque_twins():
    """AOTInductor packages call them by name, so one whose schema changes needs a new name."""
    ops = (getattr(torch.ops.gdn, name).default for name in registered_ops(twins=True))
    assert_snapshot("opaque_ops.txt", [str(op._schema) for op in ops])


@pytest.mark.parametrize("method", ["forward", "prefill", "routed_prefill", "decode"])
def test_exported_layer(method):
    with FakeTensorMode(), torch.no_grad():
        layer = make_layer("cuda", torch.bfloat16, sizes=QWEN3_NEXT)
        routed = method == "routed_prefill"
        program = export_routed_prefill(layer) if routed else export_method(layer, method)
    assert_snapshot(f"layer/{method}.txt", graph_lines(program))


def graph_lines(program):
    """One line a node, in a form that does not depend on how a torch version prints graphs."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    dynamic = {"x": ("tokens", 1), "slots": ("sequences", 0), "pool_conv": ("pool_size", 0)}
    dynamic["checkpoints"] = ("requests", 0)
    if "cu_seqlens" not in values:
        del dynamic["x"]
    symbols = {
        str(values[node].shape[dim]): name
        for node, (name, dim) in dynamic.items()
        if node in values
    }
    if "slots" not in values:
        (symbol,) = values["cu_seqlens"].shape[0].node.expr.free_symbols
        symbols[str(symbol)] = "sequences"
    text = "\n".join(node_lines(program.graph_module))
    for symbol in sorted(symbols, key=len, reverse=True):
        text = text.replace(symbol, symbols[symbol])
    return text.splitlines()


def node_lines(module):
    for node in module.graph.nodes:
        results = ", ".join(describe(x, strides=False) for x in tensors_in(node.meta.get("val")))
        if node.op == "placeholder":
            yield f"input {node.name}: {results}"
        elif node.op == "output":
            yield f"return {', '.join(map(str, node.args[0]))}"
        else:
            target = node.target if hasattr(node.target, "_schema") else node.target.__name__
            call = f"{target}({', '.join(map(str, node.args))})"
            yield f"{node.name}: {results or None} = {call}"
