"""Serve a whole transformers model with continuous batching and a prefix cache.

Requests arrive and leave at every step, and one packed call prefills the new ones and decodes the
others. The model is a tiny random Qwen3.5, and each reply must be that of its `generate`.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from gdn_ops.nn import GatedAttention, GatedDeltaNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, PREFIXES, PAGE, PAGES_A_REQUEST, PADDING = 3, 2, 16, 4, -1


def ints(values: Any) -> Tensor:
    return torch.tensor(values, device=DEVICE)


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the reply so far
    length: int  # of both, in the end
    done: int = 0  # tokens that the states and the cache hold
    slot: int = PADDING
    source: int = PADDING  # the slot with the state after those tokens
    pages: list[int] = field(default_factory=list)


class Engine:
    """Slot n owns a run of pages. A cached prefix is one page long, and has a slot of its own."""

    def __init__(self, model: Any) -> None:
        self.model, self.mixers = model, []
        slots = BATCH + PREFIXES
        for block in model.model.layers:
            if hasattr(block, "linear_attn"):
                linear = GatedDeltaNet.from_transformers(block.linear_attn)
                self.mixers.append((linear, linear.new_pool(slots)))
            else:
                # The kernels take 16-bit attention; fp32 lets us ask for the very same tokens.
                attention = GatedAttention.from_transformers(block.self_attn, backend="reference")
                self.mixers.append((attention, attention.new_cache(slots * PAGES_A_REQUEST, PAGE)))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.prefixes: dict[tuple[int, ...], int] = {}
        self.hits = 0

    def step(self) -> None:
        checkpoints = self.admit()
        picks = self.forward(checkpoints).argmax(-1).tolist()
        for request, pick in zip(self.running, picks, strict=True):
            request.done, request.source = len(request.tokens), request.slot
            request.tokens.append(pick)
        self.running = [x for x in self.running if len(x.tokens) < x.length]

    def admit(self) -> list[list[int]]:
        """Give free slots to waiting requests, and return the prefixes to cache on the way."""
        checkpoints, ready = [[PADDING] * 3], dict(self.prefixes)
        while self.waiting and len(self.running) < BATCH:
            request = self.waiting.popleft()
            request.slot = min(set(range(BATCH)) - {x.slot for x in self.running})
            request.pages = [request.slot * PAGES_A_REQUEST + n for n in range(PAGES_A_REQUEST)]
            prefix = tuple(request.tokens[:PAGE]) if len(request.tokens) > PAGE else ()
            if prefix in ready:
                request.done, request.source, self.hits = PAGE, ready[prefix], self.hits + 1
                request.pages[0] = ready[prefix] * PAGES_A_REQUEST
            elif prefix and prefix not in self.prefixes and len(self.prefixes) < PREFIXES:
                slot = self.prefixes[prefix] = BATCH + len(self.prefixes)
                checkpoints.append([len(self.running), PAGE, slot])
                request.pages[0] = slot * PAGES_A_REQUEST
            self.running.append(request)
        return checkpoints

    def forward(self, checkpoints: list[list[int]]) -> Tensor:
        """The logits after each running request's last token."""
        text, batch = self.model.model, self.running
        x = text.embed_tokens(ints([token for each in batch for token in each.tokens[each.done :]]))
        positions = ints([t for each in batch for t in range(each.done, len(each.tokens))])
        cos, sin = text.rotary_emb(x, positions.expand(3, 1, -1))
        cu_seqlens = ints([0, *accumulate(len(each.tokens) - each.done for each in batch)])
        slots, starts, pages, sources = (
            ints([getattr(each, name) for each in batch])
            for name in ("slot", "done", "pages", "source")
        )
        routes = {"sources": sources, "start_positions": starts, "checkpoints": ints(checkpoints)}
        for block, (mixer, state) in zip(text.layers, self.mixers, strict=True):
            normed = block.input_layernorm(x)
            if isinstance(mixer, GatedDeltaNet):
                x = x + mixer.prefill(normed, state, slots, cu_seqlens, **routes)
            else:
                x = x + mixer.prefill(normed, cos, sin, state, pages, starts, cu_seqlens)
            x = x + block.mlp(block.post_attention_layernorm(x))
        return self.model.lm_head(text.norm(x[cu_seqlens[1:] - 1]))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    options: dict[str, Any] = {**sizes, **heads, "initializer_range": 0.2}
    model: Any = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**options))
    engine = Engine(model.eval().to(DEVICE))

    system = torch.randint(100, (PAGE,)).tolist()
    prompts = [system * (n != 9) + torch.randint(100, (n,)).tolist() for n in (20, 9, 3, 30, 1)]
    requests = [Request(list(x), len(x) + 3 + n % 3) for n, x in enumerate(prompts)]
    for request in requests:  # one arrives at each step
        engine.waiting.append(request)
        engine.step()
    while engine.running or engine.waiting:
        engine.step()

    for prompt, request in zip(prompts, requests, strict=True):
        expected = model.generate(ints([prompt]), max_length=request.length, do_sample=False)
        assert request.tokens == expected[0].tolist()
        print("reply:", request.tokens[len(prompt) :])
    print(f"{engine.hits} of {len(requests)} requests started from a cached prefix")


if __name__ == "__main__":
    main()
