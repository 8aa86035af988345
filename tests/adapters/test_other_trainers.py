"""The manual's recipes for TRL and Liger, against the stock model on each sample alone."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.adapters.transformers_models import (
    VOCABULARY,
    draw_tokens,
    patch,
    stock_model,
    transformers,
)
from tests.harness.compare import assert_within
from tests.harness.targets import INTERPRETER, TRITON, on

pytestmark = pytest.mark.slow
LIMIT = 2e-4  # of fp32 gradients through three layers


def mean_loss(model, samples):
    total = sum(model(x[None], labels=x[None]).loss * (len(x) - 1) for x in samples)
    return total / sum(len(x) - 1 for x in samples)


def new_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="0"
    )


def test_trl_packs_samples_and_trains_lora(tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    samples = [draw_tokens(length) for length in (9, 3, 14, 6)]
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    one_plain_step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}
    trainer = trl.SFTTrainer(
        patch(stock_model("qwen3_5")),
        trl.SFTConfig(
            tmp_path, packing=True, max_length=32, use_cpu=True, bf16=False, **one_plain_step
        ),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [x.tolist() for x in samples]}),
        processing_class=new_tokenizer(),
        peft_config=lora,
    )
    assert len(trainer.train_dataset) == 1
    stock = peft.get_peft_model(stock_model("qwen3_5"), lora)
    stock.load_state_dict(trainer.model.state_dict())
    (want := mean_loss(stock, samples)).backward()

    assert trainer.train().training_loss == pytest.approx(want.item(), rel=1e-5)
    trained = {name: x for name, x in stock.named_parameters() if x.requires_grad}
    assert any("linear_attn" in name for name in trained)
    for name, before in trained.items():
        assert_within(before - trainer.model.get_parameter(name), before.grad, LIMIT, name=name)


@pytest.fixture
def floats_as_tensors(monkeypatch):
    """Liger calls `.to` on a float argument, which only the interpreter leaves a Python float."""
    convert = interpreter._implicit_cvt

    def patched(x):
        if not isinstance(x, float):
            return convert(x)
        return tl.tensor(interpreter.TensorHandle(np.float32([x]), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", patched)


@pytest.mark.usefixtures("floats_as_tensors")
@on(INTERPRETER, TRITON)
@pytest.mark.parametrize("liger_goes_first", [False, True])
def test_liger_takes_the_mlps_and_the_loss(target, liger_goes_first):
    liger = pytest.importorskip("liger_kernel.transformers")
    stock, model = (stock_model("qwen3_5").to(target.device).train() for _ in range(2))
    model.load_state_dict(stock.state_dict())
    model = model if liger_goes_first else patch(model)
    liger.apply_liger_kernel_to_qwen3_5(model=model, rope=False, rms_norm=False)
    patch(model)

    samples = [draw_tokens(length, device=target.device) for length in (5, 3)]
    ids = torch.cat(samples)[None]
    positions = torch.cat([torch.arange(len(x)) for x in samples])[None].to(target.device)
    labels = ids.masked_fill(positions == 0, -100)
    with mock.patch("gdn_ops._runtime.device._simulated", None):  # only Liger's are interpreted
        result = model(ids, position_ids=positions, labels=labels)
        result.loss.backward()
    assert result.logits is None  # Liger's loss never makes them
    want = mean_loss(stock.double(), samples)
    assert_within(result.loss, want, 1e-5)
    want.backward()
    for name, weight in stock.named_parameters():
        assert_within(model.get_parameter(name).grad, weight.grad, LIMIT, name=name)
