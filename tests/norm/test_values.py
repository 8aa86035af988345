"""Results and gradients of the norms against fp64."""

import functools
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gdn_ops
from gdn_ops._runtime.device import KNOWN_GPUS
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.targets import INTERPRETER, REFERENCE, TRITON, on
from tests.norm import oracle
from tests.norm.oracle import as_tuple, assert_matches_fp64, leaves, paired_with_fp64

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NORMS = ["l2norm", "gated_rms_norm", "rms_norm", "layer_norm"]
ROW_TENSORS = ("x", "x1", "residual", "gate")
USUAL_TENSORS = {
    "l2norm": ("x",),
    "gated_rms_norm": ("x", "gate", "weight"),
    "rms_norm": ("x", "weight"),
    "layer_norm": ("x", "weight", "bias"),
}


def draw(names, shape, dtype, target):
    shapes = {**dict.fromkeys(ROW_TENSORS, shape), "rowscale": shape[:-1]}
    return {
        name: torch.randn(shapes.get(name, shape[-1:])).to(target.device, dtype) for name in names
    }


def bind(name, target, **options):
    return functools.partial(getattr(gdn_ops, name), backend=target.backend, **options)


def exact(name, **options):
    fused = functools.partial(oracle.fused_norm, name)
    return functools.partial(getattr(oracle, name, fused), **options)


def results_and_gradients(function, tensors, incoming):
    tensors = leaves(tensors)
    results = as_tuple(function(**tensors))
    gradients = torch.autograd.grad(results, list(tensors.values()), [incoming] * len(results))
    return (*results, *gradients)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_heads_of_128(target, name, dtype):
    tensors = draw(USUAL_TENSORS[name], (2, 7, 3, 128), dtype, target)
    assert_matches_fp64(bind(name, target), exact(name), tensors)


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("l2norm", 3, FP32),
        ("gated_rms_norm", 192, BF16),
        ("layer_norm", 1001, FP16),
        ("rms_norm", 2048, BF16),
        ("rms_norm", 4096, BF16),
        ("layer_norm", 5120, BF16),
        ("layer_norm", 8200, FP32),  # the parameters' gradients leave the registers
        ("rms_norm", 32768, BF16),  # the longest row that forward reads once
        ("layer_norm", 16392, FP32),  # streamed, with a short last block
        ("gated_rms_norm", 40000, BF16),
        ("l2norm", 262144, BF16),
        ("layer_norm", 262144, FP32),
    ],
    ids=str,
)
def test_widths(target, name, width, dtype):
    tensors = draw(USUAL_TENSORS[name], (2, width), dtype, target)
    assert_matches_fp64(bind(name, target), exact(name), tensors)


def check_a_combination_of_options(target, width, seed):
    # Drawn one by one, most options would stay off: hypothesis favours small examples.
    random = Random(seed + width)
    torch.manual_seed(seed)
    name = random.choice(["layer_norm", "rms_norm"])
    optional = ("weight", "bias", "residual", "x1", "weight1", "bias1", "rowscale")
    names = ["x", *(tensor for tensor in optional if random.random() < 0.6)]
    if "bias1" in names and "weight1" not in names:
        names.remove("bias1")
    options = {
        "eps": 0.25,  # keeps the gradients of the narrowest rows well conditioned
        "dropout_p": random.choice([0.0, 0.3]),
        "zero_centered_weight": random.random() < 0.5,
        "prenorm": random.random() < 0.5,
    }
    shape = (*random.choice([(), (1, 2)] if width > 500 else [(), (5,), (2, 3)]), width)
    masks = []

    def function(**tensors):
        *results, kept, kept1 = bind(name, target, return_dropout_mask=True, **options)(**tensors)
        masks.extend((kept, kept1))
        return tuple(results)

    tensors = draw(names, shape, FP32, target)
    pairs = paired_with_fp64(function, exact(name, masks=masks, **options), tensors)
    for label, (got, want) in pairs.items():
        # Where terms cancel, rounding is relative to them. drowscale sums a whole row of terms.
        terms = width**0.5 if label == "drowscale" else 1
        assert (got - want).abs().max() <= 1e-5 * max(want.abs().max().item(), terms), label


@on(REFERENCE)
@settings(max_examples=200)
@given(width=st.integers(1, 300), seed=st.integers(0, 2**32))
def test_any_combination_of_options_in_the_reference(target, width, seed):
    check_a_combination_of_options(target, width, seed)


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize("width", [1, 2, 100, 128, 520, 8200, 16392])
@settings(max_examples=3)  # each compiles kernels of its own
@given(seed=st.integers(0, 2**32))
def test_any_combination_of_options_in_the_kernels(target, width, seed):
    check_a_combination_of_options(target, width, seed)


@given(
    name=st.sampled_from(["l2norm", "gated_rms_norm"]),
    tokens=st.integers(1, 9),
    heads=st.integers(1, 7),
    before=st.sampled_from([0, 1, 8, 128]),
    after=st.sampled_from([0, 3, 8, 64]),
)
def test_heads_sliced_from_a_projection(target, name, tokens, heads, before, after):
    tensors = draw(USUAL_TENSORS[name], (2, tokens, heads, 128), BF16, target)
    last = "x" if name == "l2norm" else "gate"
    projection = tensors[last].new_full((2, tokens, before + heads * 128 + after), torch.nan)
    view = projection[..., before : before + heads * 128].view(2, tokens, heads, 128)
    tensors[last] = view.copy_(tensors[last])
    assert_matches_fp64(bind(name, target), exact(name), tensors)


LAYOUTS = {
    "padded rows": lambda t: torch.cat([t, torch.full_like(t, torch.nan)], -1)[..., :128],
    "every other column": lambda t: torch.stack([t, t], -1)[..., 0],
    "transposed": lambda t: t.transpose(0, 2).contiguous().transpose(0, 2),
    "cut in time": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "cut in heads": lambda t: torch.cat([t, t], 2)[:, :, : t.shape[2]],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize(
    "strided", [("x",), ("residual", "dy"), ("x", "x1", "residual", "dy")], ids="+".join
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_changes_no_bit(target, layout, strided):
    dense = draw(("x", "x1", "residual", "weight"), (2, 3, 4, 128), BF16, target)
    dense["dy"] = torch.randn_like(dense["x"])
    moved = {name: LAYOUTS[layout](t) if name in strided else t for name, t in dense.items()}
    function = bind("rms_norm", target)
    got, want = (results_and_gradients(function, t, t.pop("dy")) for t in (moved, dense))
    assert_same_bits(got, want)


def test_expanded_and_strided_small_tensors(target):
    x = torch.randn(128, device=target.device).expand(5, 128)
    weight, rowscale = (torch.randn(size, device=target.device)[1::2] for size in (256, 10))
    tensors = {"x": x, "weight": weight, "rowscale": rowscale}
    # The gradient of a sum has stride 0 throughout.
    pairs = paired_with_fp64(
        lambda **t: bind("rms_norm", target, eps=1.0)(**t).sum(),
        lambda **t: exact("rms_norm", eps=1.0)(**t)[0].sum(),
        tensors,
    )
    for name in ("dx", "dweight", "drowscale"):
        assert_within(*pairs[name], 1e-5, name=name)


@pytest.mark.parametrize("weighted", [False, True])
def test_sigmoid_gate_with_mixed_dtypes(target, weighted):
    tensors = draw(("x",), (5, 128), BF16, target)
    tensors |= draw(("gate", "weight") if weighted else ("gate",), (5, 128), FP32, target)
    options = {"activation": "sigmoid", "eps": 1e-2}
    assert_matches_fp64(
        bind("gated_rms_norm", target, **options), exact("gated_rms_norm", **options), tensors
    )


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_saturated_gates(target, activation):
    tensors = draw(("x", "gate", "weight"), (8, 128), FP32, target)
    tensors["gate"] += torch.tensor([-1e4, -200, -60, -20, 0, 20, 200, 1e4]).to(target.device)[
        :, None
    ]
    name = "gated_rms_norm"
    pairs = paired_with_fp64(
        bind(name, target, activation=activation), exact(name, activation=activation), tensors
    )
    for label, (got, want) in pairs.items():
        torch.testing.assert_close(
            got.double(), want, rtol=1e-4, atol=1e-6 * want.abs().max().item(), msg=label
        )
    for label in ("result 0", "dgate"):
        assert_within(*(t[2:6] for t in pairs[label]), 1e-5, per=0, name=label)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_bf16_with_an_fp32_sum(target, name):
    tensors = draw(("x", "x1", "residual"), (5, 256), BF16, target)
    tensors |= draw(("weight",), (256,), FP32, target) | draw(
        ("bias",), (256,), torch.float64, target
    )
    function = bind(name, target, residual_in_fp32=True)
    assert [result.dtype for result in function(**tensors)] == [BF16, FP32]
    assert_matches_fp64(function, exact(name), tensors)


@pytest.mark.parametrize("residual_dtype", [BF16, FP32], ids=str)
def test_the_sum_is_normalised_before_it_is_rounded(target, residual_dtype):
    tensors = draw(("x", "weight"), (5, 256), BF16, target)
    tensors |= draw(("residual",), (5, 256), residual_dtype, target)
    pairs = paired_with_fp64(bind("rms_norm", target, out_dtype=FP32), exact("rms_norm"), tensors)
    assert_within(*pairs.pop("result 0"), oracle.LIMITS[FP32], per=0)
    assert pairs["result 1"][0].dtype == residual_dtype
    for name, pair in pairs.items():
        assert_within(*pair, oracle.LIMITS[BF16], name=name)


@pytest.mark.parametrize("used", [0, 1, 2], ids=["y", "y1", "sum"])
def test_gradients_from_one_result_alone(target, used):
    tensors = draw(("x", "residual"), (3, 128), FP32, target)
    weights = draw(("weight", "weight1"), (128,), FP32, target)
    doubles = {name: weight.double() for name, weight in weights.items()}
    assert_matches_fp64(
        lambda **t: bind("layer_norm", target)(**t, **weights)[used],
        lambda **t: exact("layer_norm")(**t, **doubles)[used],
        tensors,
    )


@pytest.mark.parametrize("trained", ["x", "weight"])
@pytest.mark.parametrize("name", ["gated_rms_norm", "rms_norm"])
def test_frozen_inputs(target, name, trained):
    frozen = draw(USUAL_TENSORS[name], (5, 128), FP32, target)
    tensors = {trained: frozen.pop(trained)}
    doubles = {key: tensor.double() for key, tensor in frozen.items()}
    assert_matches_fp64(bind(name, target, **frozen), exact(name, **doubles), tensors)


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize(("rows", "width"), [(150, 128), (9, 8200), (9, 16392)])
def test_programs_that_walk_many_tiles(target, monkeypatch, rows, width):
    one_sm = KNOWN_GPUS[90]._replace(sm_count=1)
    monkeypatch.setattr("gdn_ops.norm.ops.gpu_of", lambda device: one_sm)
    tensors = draw(USUAL_TENSORS["layer_norm"], (rows, width), FP32, target)
    assert_matches_fp64(bind("layer_norm", target), exact("layer_norm"), tensors)


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize("name", NORMS)
def test_a_row_does_not_depend_on_the_others(target, name):
    tensors = draw(USUAL_TENSORS[name], (41, 128), FP32, target)
    incoming = torch.randn_like(tensors["x"])
    tensors["x"][36], tensors["x"][38] = torch.nan, torch.inf
    alone = {key: t[37:38] if key in ROW_TENSORS else t for key, t in tensors.items()}
    y, dx, *_ = results_and_gradients(bind(name, target), tensors, incoming)
    want = results_and_gradients(bind(name, target), alone, incoming[37:38])[:2]
    assert y[36].isnan().all() and y[37].isfinite().all()
    assert_same_bits((y[37:38], dx[37:38]), want)


@pytest.mark.parametrize("shape", [(0, 128), (2, 0, 3, 128)], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_no_rows(target, name, shape):
    tensors = draw(USUAL_TENSORS[name], shape, BF16, target)
    y, *gradients = results_and_gradients(bind(name, target), tensors, tensors["x"])
    assert y.shape == shape
    assert_same_bits(gradients, [torch.zeros_like(tensor) for tensor in tensors.values()])


@pytest.mark.parametrize("name", NORMS)
def test_a_zero_row(target, name):
    tensors = draw(USUAL_TENSORS[name], (3, 128), FP32, target)
    tensors["x"][1] = 0
    assert_matches_fp64(bind(name, target), exact(name), tensors)


def test_l2norm_adds_eps_inside_the_root(target):
    x = torch.tensor([3.0, 0.0, 4.0], dtype=BF16, device=target.device)
    y = gdn_ops.l2norm(x, eps=75.0, out_dtype=FP32, backend=target.backend)
    torch.testing.assert_close(y.cpu(), torch.tensor([0.3, 0.0, 0.4]))


def test_one_plus_weight_is_formed_in_fp32(target):
    x = torch.ones(3, 128, dtype=BF16, device=target.device)
    weight = torch.full_like(x[0], 2**-9)
    y = bind("rms_norm", target, eps=0.0, zero_centered_weight=True, out_dtype=FP32)(x, weight)
    torch.testing.assert_close(y, torch.full_like(y, 1.001953125), rtol=0, atol=3e-7)


def test_padding_lanes_and_rows_are_not_counted(target):
    tensors = draw(USUAL_TENSORS["layer_norm"], (3, 100), FP32, target)
    signs = torch.tensor([-1.0, 1.0], device=target.device).repeat(3, 50)
    tensors["x"] = 10 + signs
    function = bind("layer_norm", target, eps=0.0)
    torch.testing.assert_close(function(tensors["x"]), signs)
    assert_matches_fp64(function, exact("layer_norm", eps=0.0), tensors)


@pytest.mark.parametrize("width", [100, 16392])
def test_layer_norm_of_rows_far_from_zero(target, width):
    tensors = draw(USUAL_TENSORS["layer_norm"], (3, width), FP32, target)
    tensors["x"] += 1e4
    tensors["x"][2] = 1000.1
    assert_matches_fp64(bind("layer_norm", target), exact("layer_norm"), tensors)


def test_fp16_squares_do_not_overflow(target):
    tensors = {"x": draw(("x",), (3, 128), FP16, target)["x"] * 1e4}
    got = gdn_ops.l2norm(tensors["x"], backend=target.backend)
    assert_within(got, oracle.l2norm(tensors["x"].double()), oracle.LIMITS[FP16], per=0)
