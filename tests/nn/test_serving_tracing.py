"""The layer's methods on a `RingPool`, under torch.compile and torch.export."""

import copy
import io

import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._pytree import tree_leaves

from gdn_ops.nn import RingPool
from tests.every_op.calls import inductor_copies
from tests.harness.compare import assert_same_bits
from tests.nn.support import export_routed_prefill, make_layer, routed_prefill, tokens_for


def every_action(layer, prompts, drafts):
    pool, slots = prompts["pool"], prompts["slots"]
    outputs = [layer.prefill(**prompts), layer.verify(drafts, pool, slots)]
    outputs += [layer.accept(pool, slots, slots % 3), layer.decode(drafts[:, 0], pool, slots)]
    layer.flush(pool, slots)
    return outputs


def test_one_graph_holds_every_action_at_every_size_on_the_kernel_path():
    layer, counter = make_layer("meta"), CompileCounter()
    compiled = torch.compile(every_action, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(17, 5, 13), (64, 2, 4), (65537, 2050, 4097)]:
        compiled(layer, routed_prefill(layer, *sizes), tokens_for(layer, sizes[1], 3))
    assert counter.frame_count == 1


def test_inductor_copies_no_pool_that_is_a_view():
    layer = make_layer()
    prompts = routed_prefill(layer, 17, 5, 13)
    buffers = [torch.stack([x] * 3) for x in tree_leaves(prompts.pop("pool"))]

    def serve():
        return layer.prefill(pool=RingPool(*(buffer[1] for buffer in buffers)), **prompts)

    assert inductor_copies(serve) == []


def test_an_exported_prefill_is_saved_loaded_and_run_at_other_sizes():
    layer, file = make_layer(), io.BytesIO()
    torch.export.save(export_routed_prefill(layer), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    given = routed_prefill(layer, 130, 2, 4)
    copies = copy.deepcopy(given)
    assert_same_bits(program(**given), layer.prefill(**copies))
    assert_same_bits(vars(given["pool"]), vars(copies["pool"]))
    assert given["pool"].recurrent[3].any()
