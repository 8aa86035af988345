"""Small transformers models of every supported family, with random weights."""

import copy
import importlib.util
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness.compare import assert_within

transformers = pytest.importorskip("transformers")

# The stock models are the oracle, so they must not find these packages' kernels as they load.
HIDDEN = {"fla", "causal_conv1d"} - sys.modules.keys()
sys.modules.update(dict.fromkeys(HIDDEN))
MIXERS_ALONE = ["qwen4", "qwen4_moe", "qwen4_exp", "lara_mini"]
KDA_FAMILIES = ["kimi_linear", "glm5_next", "bailing_hybrid"]
for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid", *MIXERS_ALONE, *KDA_FAMILIES):
    if importlib.util.find_spec(f"transformers.models.{name}"):
        importlib.import_module(f"transformers.models.{name}.modeling_{name}")
for name in HIDDEN:
    del sys.modules[name]

from gdn_ops.adapters.transformers import patch  # noqa: E402

LIMIT = 2e-5
GRADIENT_LIMIT = 2e-4  # those of A_log and dt_bias are sums that mostly cancel
GENERATE = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
VOCABULARY = 96
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    # The last layer shows whether attention lets anything of padding or a neighbour through.
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Every token goes to every expert: rounding would change a router's choice, and swamp all else.
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "experts_implementation": "eager",
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "num_position_embeddings": 16,
}
INDEXED = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 64,
    "indexer_compress_ratio": 2,
}
LATENT = {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "mlp_layer_types": ["dense"] * 3,
    # With the usual one, heads whose output is nearly zero make the gradients so ill-conditioned
    # that moving the stock model's weights by an ulp changes some by 3e-4.
    "rms_norm_eps": 1e-2,
}
SPARSE = {
    "q_lora_rank": 16,
    "index_topk": 128,
    "index_kpool": 2,
    "index_head_dim": 16,
    "index_n_heads": 2,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
}
IMAGE_TOKEN = VOCABULARY - 1
FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid", "multimodal"]


def new_model(family, **sizes):
    if family in KDA_FAMILIES:
        return _kda_model(family, sizes)
    sizes = {**TINY, **sizes}
    t = transformers
    if family == "qwen3_5":
        return t.Qwen3_5ForCausalLM(t.Qwen3_5TextConfig(**sizes))
    if family == "olmo_hybrid":
        return t.OlmoHybridForCausalLM(t.OlmoHybridConfig(**sizes))
    if family == "qwen3_next":
        return t.Qwen3NextForCausalLM(t.Qwen3NextConfig(**sizes, **EXPERTS))
    if family == "qwen3_5_moe":
        del sizes["intermediate_size"]
        return t.Qwen3_5MoeForCausalLM(t.Qwen3_5MoeTextConfig(**sizes, **EXPERTS))
    if family in MIXERS_ALONE:
        return _mixers_alone(family, sizes)
    vision = {**VISION, "out_hidden_size": sizes["hidden_size"]}
    if family == "qwen4_multimodal":
        _skip_without("qwen4")
        config = t.Qwen4Config(
            text_config=sizes | INDEXED, vision_config=vision, image_token_id=IMAGE_TOKEN
        )
        return t.Qwen4ForConditionalGeneration(config)
    config = t.Qwen3_5Config(text_config=sizes, vision_config=vision, image_token_id=IMAGE_TOKEN)
    return t.Qwen3_5ForConditionalGeneration(config)


def _skip_without(model_type):
    if not importlib.util.find_spec(f"transformers.models.{model_type}"):
        pytest.skip(f"this transformers has no {model_type}")


def _mixers_alone(family, sizes):
    _skip_without(family)
    t = transformers
    if family == "qwen4":
        config = t.Qwen4TextConfig(**sizes, **INDEXED, output_gate_type="sigmoid")
        return t.Qwen4ForCausalLM(config)
    del sizes["intermediate_size"]
    if family == "lara_mini":
        kinds = ["linear_attention", "full_attention", "sliding_attention", "linear_attention"]
        sizes |= {"layer_types": kinds, "num_hidden_layers": 4, "sliding_window": 4}
        return t.LaraMiniForCausalLM(t.LaraMiniConfig(**sizes, **EXPERTS))
    if family == "qwen4_moe":
        return t.Qwen4MoeForCausalLM(t.Qwen4MoeTextConfig(**sizes, **INDEXED, **EXPERTS))
    return t.Qwen4ExpForCausalLM(t.Qwen4ExpTextConfig(**sizes, **INDEXED, **EXPERTS))


def _kda_model(family, options):
    _skip_without(family)
    t, heads = transformers, {"linear_num_heads": 2, "linear_head_dim": 16}
    sizes = {name: x for name, x in TINY.items() if not name.startswith(("linear_", "head_"))}
    sizes |= LATENT
    if family == "bailing_hybrid":
        sizes |= {"head_dim": 16, "qk_rope_head_dim": 8, "num_mtp_layers": 0}
        return t.BailingHybridForCausalLM(t.BailingHybridConfig(**sizes | options))
    if family == "kimi_linear":
        sizes |= heads | {"qk_rope_head_dim": 8}
        return t.KimiLinearForCausalLM(t.KimiLinearConfig(**sizes | options))
    vision = {name: x for name, x in VISION.items() if name != "num_position_embeddings"}
    vision |= {"out_hidden_size": sizes["hidden_size"], "projection_intermediate_size": 16}
    text = sizes | heads | SPARSE | options
    config = t.Glm5NextConfig(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN)
    return t.Glm5NextForConditionalGeneration(config)


def stock_model(family, **sizes):
    """Its weights are redrawn: with transformers' own, mixers add little and forget at once."""
    model = new_model(family, **sizes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-5, 0, weight.numel()).view_as(weight))
            elif weight.dim() == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def stock_and_patched(family, **sizes):
    stock = stock_model(family, **sizes)
    return stock, patch(copy.deepcopy(stock))


def draw_tokens(*shape, device="cpu"):
    return torch.randint(1, IMAGE_TOKEN, shape).to(device)


def left_padded(lengths, device="cpu"):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = draw_tokens(*mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def packing_marks(rows, device="cpu"):
    """Each of the three ways to mark samples, given every row's lengths."""
    sizes = torch.tensor([size for row in rows for size in row])
    edges = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    index = torch.arange(len(sizes)).repeat_interleave(sizes)
    marks = {
        "cu_seq_lens_q": edges.int(),
        "seq_idx": index.int().view(len(rows), -1),
        "position_ids": (torch.arange(len(index)) - edges[index]).view(len(rows), -1),
    }
    return {name: mark.to(device) for name, mark in marks.items()}


def logits_and_gradients(model, run=None, **inputs):
    """Of a loss that weighs every logit, except those of padding."""
    model.zero_grad()
    logits = (model if run is None else run)(**inputs).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    (logits * weights.to(logits.device)).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def assert_same_results(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_within(
            got[name], want[name], LIMIT if name == "logits" else GRADIENT_LIMIT, name=name
        )


def ops_called(run):
    names = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.name())
            return op(*args, **kwargs or {})

    with Watch():
        run()
    return {name.removeprefix("gdn::") for name in names if name.startswith("gdn::")}


def assert_generates_alike(patched, stock, **inputs):
    got, want = (model.generate(**GENERATE | copy.deepcopy(inputs)) for model in (patched, stock))
    assert torch.equal(got.sequences, want.sequences)
    assert_within(torch.stack(got.logits), torch.stack(want.logits), LIMIT, per=0)


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def one_by_one(model, rows):
    """Runs each of the packed samples alone."""

    def run(input_ids, **_):
        samples = input_ids.flatten().split([size for row in rows for size in row])
        outputs = [model(sample[None]) for sample in samples]
        logits = torch.cat([output.logits for output in outputs], 1)
        return type(outputs[0])(logits=logits.view(*input_ids.shape, -1))

    return run
