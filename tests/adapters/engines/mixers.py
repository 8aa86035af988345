"""transformers' GDN layers, which are the oracle of the tests that have an engine."""

import torch

from tests.adapters.engines.schedule import VOCABULARY, play
from tests.adapters.transformers_models import stock_model

# Relative errors, by the dtype of the states.
LIMITS = {"float32": 2e-5, "bfloat16": 1e-2}


def new_model(family):
    """The model, and its GDN layers. Their heads are few, but of the released models' sizes."""
    K, V = (96, 192) if family == "olmo_hybrid" else (128, 128)
    gate = {"output_gate_type": "sigmoid"} if family == "qwen4_exp" else {}
    model = stock_model(family, linear_key_head_dim=K, linear_value_head_dim=V, **gate)
    model.requires_grad_(False)
    return model, [x.linear_attn for x in model.model.layers if hasattr(x, "linear_attn")]


def check_against(mixers, engine, schedule, state_dtype="float32"):
    def oracle(x):
        return torch.cat([mixer(x[None]) for mixer in mixers])

    embeddings = torch.randn(VOCABULARY, mixers[0].hidden_size)
    play(schedule, engine, embeddings, oracle, LIMITS[state_dtype])
