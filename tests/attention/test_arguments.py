"""The errors of gqa_attention and GatedAttention."""

import re

import pytest
import torch

import gdn_ops
from gdn_ops._runtime.device import simulate
from gdn_ops.nn import GatedAttention, KVCache
from tests.attention.support import make_attention
from tests.nn.hybrid import make_attention_layer, rotary
from tests.nn.support import integers


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.bfloat16} | options)


@pytest.mark.parametrize(
    ("layout", "changes", "error", "message"),
    [
        ("dense", {"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ("dense", {"causal": 1}, TypeError, "causal must be a bool, got int"),
        ("dense", {"scale": "1"}, TypeError, "scale must be a number or None, got str"),
        ("dense", {"scale": 0.0}, ValueError, "scale must be positive and finite, got 0.0"),
        ("dense", {"q": zeros(2, 5, 3, 64)}, ValueError, "multiple of the 2 heads of k, got 3"),
        ("dense", {"q": zeros(2, 5, 4, 72)}, ValueError, "multiple of 16 from 16 to 256, got 72"),
        (
            "dense",
            {"k": zeros(3, 9, 2, 64)},
            ValueError,
            "k must have shape [B, S, HK, D] = [2, 9,",
        ),
        ("dense", {"v": zeros(2, 9, 2, 32)}, ValueError, "v must have shape"),
        ("dense", {"v": zeros(2, 9, 2, 64).half()}, TypeError, "v must have the dtype of q"),
        ("dense", {"gate": zeros(2, 5, 4)}, ValueError, "gate must have shape"),
        ("dense", {"v": zeros(2, 9, 2, 64, device="meta")}, ValueError, "v must be on the device"),
        ("dense", {"cu_seqlens": integers([0, 5])}, ValueError, "batch size of 1, got 2"),
        ("dense", {"cu_seqlens_k": integers([0, 5])}, ValueError, "cu_seqlens_k needs packed"),
        ("packed", {"cu_seqlens_k": None}, ValueError, "k must have the 15 tokens of q"),
        ("packed", {"cu_seqlens_k": integers([0, 5])}, ValueError, "[N + 1] = [3], got [2]"),
        ("packed", {"key_lengths": integers([1, 1])}, ValueError, "got both kinds"),
        ("cache", {"key_lengths": [9, 9]}, TypeError, "key_lengths must be a tensor or None"),
        ("cache", {"key_lengths": zeros(2)}, TypeError, "key_lengths must have dtype torch.int32"),
        (
            "cache",
            {"key_starts": integers([0])},
            ValueError,
            "key_starts must have shape [N] = [2]",
        ),
        ("packed-cache", {"k": zeros(1, 9, 2, 64)}, ValueError, "k must have shape [N, S, HK, D]"),
        ("paged", {"key_lengths": None}, ValueError, "page_table needs key_lengths"),
        ("paged", {"key_starts": integers([0, 0])}, ValueError, "key_starts must be None"),
        ("paged", {"page_table": integers([0, 1])}, ValueError, "page_table must have shape"),
        ("dense", {"backend": "cute"}, ValueError, "backend 'cute' needs CUDA tensors"),
    ],
)
def test_the_function_names_what_is_wrong(layout, changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        gdn_ops.gqa_attention(**make_attention("cpu", layout) | changes)


@pytest.mark.parametrize(
    ("arch", "changes", "error", "message"),
    [
        (80, {}, ValueError, "cannot run: it needs a Hopper GPU (sm_90), got sm_80"),
        (90, {"page_size": 4}, ValueError, "page size that is a multiple of 8, got 4"),
        (90, {"dtype": torch.float32}, TypeError, "for the attention kernels, got torch.float32"),
    ],
)
def test_a_kernel_says_why_it_cannot_run(arch, changes, error, message):
    with simulate(arch), pytest.raises(error, match=re.escape(message)):
        gdn_ops.gqa_attention(**make_attention("meta", "paged", **changes), backend="cute")


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ((24, 6, 4, 32), ValueError, "num_heads must be a multiple of num_kv_heads, 4, got 6"),
        ((24, 6, 0, 32), ValueError, "num_kv_heads must be positive, got 0"),
        ((24, 6, 1, 40), ValueError, "head_dim must have a head size that is a multiple of 16"),
        ((24.0, 6, 1, 32), TypeError, "hidden_size must be an int, got float"),
    ],
)
def test_the_layer_checks_its_sizes(sizes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        GatedAttention(*sizes)


def cache_of(x):
    return {"cache": KVCache(x, x)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": zeros(2, 3, 25)}, ValueError, "x must have shape [B, T, E] = [2, 3, 24]"),
        ({"cos": zeros(4, 8)}, ValueError, "cos must have shape [T, R] = [3, 8], got [4, 8]"),
        ({"sin": zeros(3, 6)}, ValueError, "sin must have shape"),
        ({"cos": zeros(3, 34), "sin": zeros(3, 34)}, ValueError, "head size, 32, got 34"),
        ({"cache": ()}, TypeError, "cache must be a KVCache, got tuple"),
        (cache_of(zeros(4, 8, 2, 32)), ValueError, "cache.keys must have shape"),
        (cache_of(zeros(4, 8, 1, 32)), TypeError, "cache.keys must have the dtype of the proj"),
        (cache_of(zeros(4, 9, 1, 32)[:, :8]), ValueError, "each page directly after"),
        ({"slots": integers([0])}, ValueError, "slots must have shape [N] = [2], got [1]"),
        ({"start_positions": zeros(2)}, TypeError, "start_positions must have dtype"),
        ({"x": torch.zeros(2, 3, 24, requires_grad=True)}, ValueError, "x requires grad"),
        ({"slots": integers([[0, 1], [2, -1]])}, ValueError, "slots[1, 1] must be one of the"),
        ({"slots": integers([1, 1])}, ValueError, "slots[0] and slots[1] must differ"),
        ({"slots": integers([[0, 1], [2, 4]])}, ValueError, "slots[1, 1] must be one of the cache"),
        ({"slots": integers([0, 1])}, ValueError, "start_positions[1] must leave room for 3"),
    ],
)
def test_prefill_raises_before_it_writes(changes, error, message):
    layer, (cos, sin) = make_attention_layer(), rotary(torch.arange(3))
    cache, starts = layer.new_cache(4, 8), integers([0, 0 if "differ" in message else 6])
    arguments = {"x": torch.randn(2, 3, 24), "cos": cos, "sin": sin, "cache": cache}
    arguments |= {"slots": integers([[0, 1], [2, 3]]), "start_positions": starts}
    with pytest.raises(error, match=re.escape(message)):
        layer.prefill(**arguments | changes)
    assert not cache.keys.any() and not cache.values.any()


def test_the_layer_finds_an_unfit_dtype_before_it_writes():
    layer, slots = make_attention_layer(), integers([0])
    cache = layer.new_cache(1, 8)
    layer.q_norm.backend = layer.k_norm.backend = "reference"
    with simulate(90), pytest.raises(TypeError, match="for the attention kernels"):
        layer.decode(torch.randn(1, 24), *rotary(slots), cache, slots, slots)
    assert not cache.keys.any()


def test_decode_takes_one_token_a_sequence():
    layer, slots = make_attention_layer(), integers([0, 1])
    inputs = (torch.randn(2, 3, 24), *rotary(torch.zeros(2, 3)), layer.new_cache(2, 8))
    with pytest.raises(ValueError, match="use prefill for longer sequences"):
        layer.decode(*inputs, slots, slots)
