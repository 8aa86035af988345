"""The benchmark builds the engines' objects without their constructors, so it can fall behind."""

from unittest import mock

from benchmarks.engines import inputs
from tests.adapters.transformers_models import ops_called

KINDS = {
    "update": inputs.Batch(decodes=2),
    "prefill": inputs.Batch(decodes=1, prompt=9),
    "verify": inputs.Batch(verified=1),
}


def assert_times_our_ops_without_index_work(build):
    for kind, batch in KINDS.items():
        with mock.patch.object(inputs, "DEVICE", "cpu"):
            run = build(batch, uses_plugin=True).run
        assert run().isfinite().all()
        with mock.patch("torch.threshold", side_effect=AssertionError("index work")):
            ops = {name.removesuffix("_into") for name in ops_called(run)}
        assert ops == {f"causal_conv1d_{kind}", f"gated_delta_rule_{kind}"}
