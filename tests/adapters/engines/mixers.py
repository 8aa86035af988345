"""transformers' GDN layers, which are the oracle of the tests that have an engine."""

import torch

from tests.adapters.engines.schedule import VOCABULARY, play
from tests.adapters.transformers_models import stock_model

# Relative errors, by the dtype of the states.
LIMITS = {"float32": 2e-5, "bfloat16": 1e-2}


def new_model(family, **sizes):
    """The model, and its GDN layers."""
    model = stock_model(family, **sizes).requires_grad_(False)
    return model, [x.linear_attn for x in model.model.layers if hasattr(x, "linear_attn")]


def check_against(mixers, engine, schedule, state_dtype="float32"):
    def oracle(x):
        return torch.cat([mixer(x[None]) for mixer in mixers])

    embeddings = torch.randn(VOCABULARY, mixers[0].hidden_size)
    play(schedule, engine, embeddings, oracle, LIMITS[state_dtype])
