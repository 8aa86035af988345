"""A small language model, and batches to train it on."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gdn_ops.nn import GatedDeltaNet
from tests.nn.support import TINY, integers

VOCABULARY = 16


class LanguageModel(torch.nn.Module):
    """Two residual layers between an embedding and a classifier. Returns the mean loss."""

    def __init__(self, sizes=TINY, checkpointed=False, **options):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, sizes[0])
        self.layers = torch.nn.ModuleList(GatedDeltaNet(*sizes, **options) for _ in range(2))
        self.head = torch.nn.Linear(sizes[0], VOCABULARY)
        self.checkpointed = checkpointed

    def forward(self, ids, labels, cu_seqlens=None):
        return F.cross_entropy(self.logits(ids, cu_seqlens).flatten(0, 1), labels.flatten())

    def logits(self, ids, cu_seqlens):
        x = self.embedding(ids)
        for layer in self.layers:
            inputs = (F.rms_norm(x, x.shape[-1:]), cu_seqlens)
            if self.checkpointed:
                x = x + checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                x = x + layer(*inputs)
        return self.head(x)


def packed_batch(edges, device="cpu"):
    ids, labels = (torch.randint(VOCABULARY, (1, edges[-1]), device=device) for _ in range(2))
    return ids, labels, integers(edges, device)


def loss_and_gradients(model, forward, batch):
    with torch.autocast(batch[0].device.type, torch.bfloat16):
        loss = forward(*batch)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters)
    return {"loss": loss.detach(), **dict(zip(names, gradients, strict=True))}


def recall_batch(size, pairs, queries, device="cpu"):
    """Key, value, key, value, ... and then keys alone, each labelled with its value."""
    half = VOCABULARY // 2
    keys = torch.rand(size, half).argsort()[:, :pairs]
    values = torch.randint(half, VOCABULARY, keys.shape)
    asked = torch.randint(pairs, (size, queries))
    told = torch.stack([keys, values], -1).flatten(1)
    ids = torch.cat([told, keys.gather(1, asked)], 1)
    labels = torch.cat([torch.full_like(told, -100), values.gather(1, asked)], 1)
    return ids.to(device), labels.to(device)
