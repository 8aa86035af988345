"""Train a small language model on packed sentences, in mixed precision, to predict their bytes."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gdn_ops.nn import GatedDeltaNet, RMSNorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SENTENCES = [
    b"Each token decays the state, corrects it and reads it.",
    b"Nothing passes from one packed sequence to the next.",
    b"So there is no padding, and no mask.",
]


class LanguageModel(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.norms = nn.ModuleList(RMSNorm(width) for _ in range(depth))
        self.mixers = nn.ModuleList(
            GatedDeltaNet(width, 1, 2, key_head_dim=32, value_head_dim=32) for _ in range(depth)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, ids: Tensor, cu_seqlens: Tensor) -> Tensor:
        x = self.embedding(ids)
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer(norm(x), cu_seqlens)
        return self.head(x)


def pack(sequences: list[bytes]) -> tuple[Tensor, Tensor]:
    """The sequences end to end as `[1, T]`, and their `cu_seqlens`."""
    ids = torch.tensor([list(b"".join(sequences))], device=DEVICE)
    return ids, torch.tensor([0, *itertools.accumulate(map(len, sequences))], device=DEVICE)


def main() -> None:
    torch.manual_seed(0)
    model = LanguageModel().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    ids, cu_seqlens = pack([sentence[:-1] for sentence in SENTENCES])
    targets, _ = pack([sentence[1:] for sentence in SENTENCES])

    for step in range(1, 21):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = F.cross_entropy(model(ids, cu_seqlens)[0], targets[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # From the current byte alone, the best possible loss on these sentences is above 1.
    assert loss < 0.5


if __name__ == "__main__":
    main()
