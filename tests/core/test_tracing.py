"""The core is one op to export, and its stages to Inductor."""

from unittest import mock

import pytest
import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx
from torch.multiprocessing.reductions import StorageWeakRef

from gdn_ops import gated_delta_core
from tests.core.support import floats_of, make_core
from tests.every_op.calls import launches_in
from tests.harness.offline import compile_only
from tests.nn.support import export_method, make_layer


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


def storages(nodes):
    values = (node.meta["val"] for node in nodes)
    return {StorageWeakRef(x.untyped_storage()): x for x in values if torch.is_tensor(x)}


@pytest.mark.parametrize("backend", ["cute", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_compiled_forward_does_not_save_the_output_of_the_conv(backend):
    """The partitioner would, if it took the backward's conv for the same as the forward's."""
    sizes = ((1, 9), (0, 3, 3, 8), (2, 4), (128, 128), torch.bfloat16)
    arguments = make_core("cpu", *sizes) | {"output_final_state": False}
    arguments |= {name: x.clone().requires_grad_() for name, x in floats_of(arguments).items()}
    forwards = []

    def record_partition(*joint, **options):
        forwards.append(min_cut_rematerialization_partition(*joint, **options)[0])
        raise InterruptedError("partitioned")  # what follows needs a GPU

    compiled = torch.compile(gated_delta_core, fullgraph=True, dynamic=True)
    with (
        compile_only(90),
        mock.patch.object(compile_fx, "min_cut_rematerialization_partition", record_partition),
        pytest.raises(Exception, match="partitioned"),
    ):
        compiled(**arguments, backend=backend)
    graph = forwards[0].graph
    given = storages(graph.find_nodes(op="placeholder"))
    saved = storages(graph.output_node().args[0][1:])  # after y
    made = [x for key, x in saved.items() if key not in given and x.is_floating_point()]
    assert [tuple(map(int, x.shape)) for x in made if x.numel()] == [(1, 9, 4, 128)]
