"""One small call of a patched text model for each way in which it trains and generates."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

TOKENS = 4
ROWS_OF_MASKS = (None, [0, 1, 1, 1], [1, 1, 1, 0])


def warmup_calls(model: Any, packs: bool, many: int | None) -> list[list[Callable[[], object]]]:
    """In the groups of `gdn_ops.warmup`, which are one call each since all share kernels.

    `many` is a number of short sequences that take other kernels, if the model has such.
    """
    weight = model.get_input_embeddings().weight

    def zeros(tokens: int, rows: int = 1) -> torch.Tensor:
        return weight.new_zeros(rows, tokens, weight.shape[1])

    def marks(row: list[int] | None, name: str = "attention_mask") -> dict[str, torch.Tensor]:
        return {} if row is None else {name: torch.tensor([row], device=weight.device)}

    def train(
        inputs: dict[str, torch.Tensor], backward: bool, tokens: int = TOKENS, rows: int = 1
    ) -> None:
        x = zeros(tokens, rows).requires_grad_()
        with torch.set_grad_enabled(backward):
            y = model(inputs_embeds=x, use_cache=False, **inputs)[0]
        if backward:
            torch.autograd.grad(y, x, torch.zeros_like(y))

    @torch.no_grad()
    def generate(row: list[int] | None) -> None:
        cache = DynamicCache(config=model.config)
        for tokens, added in ((TOKENS, 0), (1, 1), (2, 3)):  # a prefill, a step and a continuation
            mask = marks(row and row + [1] * added)
            model(inputs_embeds=zeros(tokens), past_key_values=cache, use_cache=True, **mask)

    batches = [marks(row) for row in ROWS_OF_MASKS]
    if packs:
        batches.append(marks([0, 1, 0, 1], "position_ids"))
    calls = [functools.partial(train, x, backward) for x in batches for backward in (True, False)]
    if many:
        calls.append(functools.partial(train, {}, True, rows=many))
    if many and packs:
        pairs = marks([0, 1] * many, "position_ids")
        calls.append(functools.partial(train, pairs, True, 2 * many))
    return [
        [call] for call in (*calls, *(functools.partial(generate, x) for x in ROWS_OF_MASKS[:2]))
    ]
