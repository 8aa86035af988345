"""Greedy speculative decoding: verify several draft tokens in one call, and keep the right ones.

The result must equal ordinary decoding. To stand in for a draft model, the drafts are the right
tokens with random mistakes.
"""

import torch
from torch import Tensor, nn

from gdn_ops.nn import GatedDeltaNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, WIDTH, DRAFTS, NEW_TOKENS = 50, 64, 3, 24


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = GatedDeltaNet(WIDTH, 2, 4, key_head_dim=32, value_head_dim=32)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def pick(self, y: Tensor) -> Tensor:
        return self.head(y).argmax(-1)


def generate(model: Model, prompt: Tensor, count: int) -> Tensor:
    pool, slots = model.layer.new_pool(1), torch.tensor([0], device=DEVICE)
    tokens = [model.pick(model.layer.prefill(model.embedding(prompt), pool, slots)[:, -1])]
    while len(tokens) < count:
        tokens.append(model.pick(model.layer.decode(model.embedding(tokens[-1]), pool, slots)))
    return torch.cat(tokens)


def speculate(model: Model, prompt: Tensor, guesses: Tensor) -> Tensor:
    pool, slots = model.layer.new_pool(1, ring_size=8), torch.tensor([0], device=DEVICE)
    tokens = model.pick(model.layer.prefill(model.embedding(prompt), pool, slots)[:, -1])
    while len(tokens) < NEW_TOKENS:
        # The latest token has not been through the layer yet, so it leads the drafts.
        drafts = guesses[len(tokens) : len(tokens) + DRAFTS]
        x = model.embedding(torch.cat([tokens[-1:], drafts]))
        picks = model.pick(model.layer.verify(x[None], pool, slots))[0]

        correct = (drafts == picks[:-1]).cumprod(0).sum()
        model.layer.accept(pool, slots, accepted=1 + correct[None])
        tokens = torch.cat([tokens, picks[: 1 + correct]])
        print(f"kept {correct} of {DRAFTS} drafts")
    return tokens[:NEW_TOKENS]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model, prompt = Model().to(DEVICE), torch.randint(VOCABULARY, (1, 10)).to(DEVICE)
    expected = generate(model, prompt, NEW_TOKENS + DRAFTS)
    mistakes = (torch.rand(len(expected)) < 0.3).to(DEVICE)
    tokens = speculate(model, prompt, guesses=(expected + mistakes) % VOCABULARY)
    assert torch.equal(tokens, expected[:NEW_TOKENS])
    print(f"The same tokens as ordinary decoding: {tokens.tolist()}")


if __name__ == "__main__":
    main()
