"""Whole training steps of a two-layer model."""

import copy

import pytest
import torch

from tests.harness.compare import assert_within
from tests.harness.cuda import capture, no_host_sync
from tests.nn.model import LanguageModel, loss_and_gradients, packed_batch, recall_batch
from tests.nn.support import NARROW

pytestmark = pytest.mark.gpu

BATCHES = [[0, 3, 140, 200], [0, 200, 200, 200], [0, 1, 65, 200]]


def with_reference_backend(model):
    model = copy.deepcopy(model)
    for layer in model.layers:
        layer.backend = "reference"
    return model


def test_compiled_with_autocast_and_checkpointing_needs_one_graph_and_no_sync():
    model = LanguageModel(NARROW, checkpointed=True).cuda()
    reference, compiled = with_reference_backend(model), torch.compile(model, fullgraph=True)
    batches = [packed_batch(edges, "cuda") for edges in BATCHES]
    loss_and_gradients(model, compiled, batches[0])
    for batch in batches:
        with torch.compiler.set_stance("fail_on_recompile"), no_host_sync():
            got = loss_and_gradients(model, compiled, batch)
        # Both sides round every activation and gradient of two layers to bf16.
        for name, want in loss_and_gradients(reference, reference, batch).items():
            assert_within(got[name], want, 4e-2, name=name)


def test_a_whole_step_replays_from_a_cuda_graph():
    def stepper(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, capturable=True)

        def step(*batch):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = model(*batch)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model = LanguageModel(NARROW).cuda()
    twin = copy.deepcopy(model)
    step, eager_step, static = stepper(model), stepper(twin), packed_batch(BATCHES[0], "cuda")
    graph, loss = capture(lambda: step(*static))
    eager_step(*static)  # as the capture's warm-up
    for edges in BATCHES:
        batch = packed_batch(edges, "cuda")
        torch._foreach_copy_(static, batch)
        graph.replay()
        assert_within(loss, eager_step(*batch), 1e-5)
    for got, want in zip(model.parameters(), twin.parameters(), strict=True):
        assert_within(got, want, 1e-5)


def test_recall_is_learnt_along_the_reference_s_loss_curve():
    model = LanguageModel((64, 2, 4, 16, 16)).cuda()
    batches = [recall_batch(8, 4, 24, "cuda") for _ in range(160)]
    for layer in model.layers:
        layer.A_log.data -= 3  # with long memories from the start it learns in fewer steps
    curves = []
    for learner in (with_reference_backend(model), model):
        optimizer, losses = torch.optim.AdamW(learner.parameters(), 3e-3), []
        for batch in batches:
            optimizer.zero_grad()
            losses.append(learner(*batch))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach().view(-1, 10).mean(1))
    want, got = curves
    # Perturbing the reference's own weights by 1e-4 moves its curve by 0.01.
    torch.testing.assert_close(got, want, rtol=0, atol=0.04)
    assert got[-1] < 0.2  # guessing among the four values seen gives more than 1
