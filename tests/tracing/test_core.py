"""The core is one op to export, and its stages to Inductor."""

from unittest import mock

import pytest
import torch
from torch._inductor import compile_fx

from tests.support.calls import launches_in
from tests.support.layer import export_method, make_layer
from tests.support.offline import compile_only


def our_ops(graph):
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("gdn.")]


def test_aot_inductor_is_given_the_kernels_and_no_op_that_needs_python():
    with compile_only(90):
        program = export_method(make_layer(), "forward")
        assert our_ops(program.graph) == ["gdn.gated_delta_core.default"]
        with (
            mock.patch.object(
                compile_fx, "_recursive_post_grad_passes", side_effect=InterruptedError("lowering")
            ) as passes,
            pytest.raises(Exception, match="lowering"),  # what follows needs a GPU
        ):
            torch._inductor.aot_compile(program.module(), *program.example_inputs)
    graph = passes.call_args.args[0].graph
    assert len(launches_in(graph)) == 4 and our_ops(graph) == []
