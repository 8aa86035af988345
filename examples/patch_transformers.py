"""Move a transformers model onto gdn_ops, check it against the original, and generate.

It needs the `transformers` extra. The model is a tiny Qwen3.5 with random weights; for a released
one, pass the result of `from_pretrained` to `patch`.
"""

import copy

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from gdn_ops.adapters.transformers import patch, report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=4,  # three of Gated DeltaNet, and one of attention
        num_attention_heads=4,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    )
    original = Qwen3_5ForCausalLM(config).to(DEVICE).eval()
    model = patch(copy.deepcopy(original))
    print(report(model))

    ids = torch.randint(config.vocab_size, (2, 10), device=DEVICE)
    logits, expected = model(ids).logits, original(ids).logits
    error = (logits - expected).norm() / expected.norm()
    print(f"Relative difference between the patched and the original logits: {error:.1e}")
    assert error < 1e-2

    # The second prompt is shorter, and is padded on the left.
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=5, pad_token_id=0)
    print(f"Generated: {tokens[:, 10:].tolist()}")


if __name__ == "__main__":
    main()
