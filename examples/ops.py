"""Call `torch.ops.gdn.*` directly: run a prompt through the chunked op, then decode from its state.

The outputs must equal those of one chunked call over all the tokens.
"""

import torch

import gdn_ops  # noqa: F401  (importing it registers the ops)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
H, HV, K, V = 2, 4, 64, 64
PROMPT, TOTAL = 70, 74


def main() -> None:
    torch.manual_seed(0)
    q, k = torch.randn(2, 1, TOTAL, H, K, device=DEVICE)
    v = torch.randn(1, TOTAL, HV, V, device=DEVICE)
    a, b = torch.randn(2, 1, TOTAL, HV, device=DEVICE)
    A_log, dt_bias = torch.randn(2, HV, device=DEVICE) - 2
    tokens = (q, k, v, a, b)

    # With these options the kernel normalises q and k, and makes the decay and beta from a and b.
    options = {"A_log": A_log, "dt_bias": dt_bias, "l2norm_qk": True, "sigmoid_beta": True}
    expected, _ = torch.ops.gdn.chunk_gated_delta_rule(*tokens, **options)

    prompt = [x[:, :PROMPT] for x in tokens]
    o, state = torch.ops.gdn.chunk_gated_delta_rule(*prompt, output_final_state=True, **options)

    # Decode updates a slot of a pool in place.
    pool, indices = torch.zeros(8, HV, K, V, device=DEVICE), torch.tensor([5], device=DEVICE)
    pool[indices] = state
    outputs = [o]
    for t in range(PROMPT, TOTAL):
        token = [x[:, t : t + 1] for x in tokens]
        outputs.append(torch.ops.gdn.gated_delta_rule_update(*token, A_log, dt_bias, pool, indices))

    error = (torch.cat(outputs, 1) - expected).norm() / expected.norm()
    print(f"Relative difference between prefill plus decode and one call: {error:.1e}")
    assert error < 1e-3


if __name__ == "__main__":
    main()
