import pytest
import torch
from torch.export import Dim

from gdn_ops.adapters import fla
from tests.delta_rule import oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.signatures import signature
from tests.harness.targets import REFERENCE, TRITON, on

both = pytest.mark.parametrize("rule", [fla.chunk_gdn, fla.fused_recurrent_gdn])
EDGES = [0, 3, 3, 70]
LIMIT = 2e-4


def make_inputs(tokens=70, device="cpu"):
    shapes = {"q": (1, 16), "k": (1, 16), "v": (2, 32), "g": (2,), "beta": (2,)}
    x = {name: torch.rand(1, tokens, *shape, device=device) for name, shape in shapes.items()}
    return x | {"k": oracle.unit_rows(x["k"] - 0.5).float(), "g": -x["g"]}


def test_signatures_are_fla_s():
    assert signature(fla.chunk_gated_delta_rule) == (
        "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, "
        "use_qk_l2norm_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, "
        "state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, "
        "cp_context=None, return_intermediate_states=False, disable_recompute=False, "
        "use_graph=False, max_num_seqs=None, **kwargs"
    )
    assert signature(fla.fused_recurrent_gated_delta_rule) == (
        "q, k, v, g=None, gk=None, gv=None, beta=None, scale=None, initial_state=None, "
        "output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, "
        "A_log=None, dt_bias=None, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, "
        "state_v_first=False, cu_seqlens=None, **kwargs"
    )
    assert signature(fla.fused_gdn_gate) == "g, A_log, dt_bias=None, output_dtype=torch.float32"


@both
def test_flags_count_by_their_truth_as_in_fla(rule):
    inputs = make_inputs()
    o, state = rule(**inputs, output_final_state=None, use_qk_l2norm_in_kernel=1)
    assert state is None
    assert_same_bits(o, rule(**inputs, use_qk_l2norm_in_kernel=True)[0])


@both
def test_defaults(rule):
    inputs = make_inputs()
    o, state = rule(**inputs)
    assert state is None
    assert_within(o, oracle.delta_rule(**inputs)[0], LIMIT)


@on(REFERENCE, TRITON)
@both
@pytest.mark.parametrize("v_first", ["state_v_first", "transpose_state_layout"])
def test_every_option_takes_effect(target, rule, v_first):
    inputs = make_inputs(device=target.device)
    q, k, v, g, beta = inputs.values()
    with torch.device(target.device):
        state, (A_log, dt_bias) = torch.randn(3, 2, 32, 16).requires_grad_(), torch.randn(2, 2)
        cu_seqlens = torch.tensor(EDGES)
    o, final = rule(
        **inputs,
        **{v_first: True},
        scale=0.7,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        cu_seqlens=cu_seqlens,
    )
    exact = (oracle.unit_rows(q), oracle.unit_rows(k), v, oracle.log_decay(g, A_log, dt_bias))
    want_o, want_final = oracle.delta_rule(*exact, 2 * beta.sigmoid(), 0.7, state.mT, EDGES)
    assert_within(o, want_o, LIMIT)
    assert_within(final, want_final.mT, LIMIT)
    assert final.is_contiguous()
    got, want = (torch.autograd.grad(x.sum(), state)[0] for x in (o, want_o))
    assert_within(got, want, LIMIT)


def test_recurrent_without_gates_neither_decays_nor_damps():
    q, k, v, g, _ = make_inputs().values()
    o, _ = fla.fused_recurrent_gated_delta_rule(q, k, v)
    assert_within(o, oracle.delta_rule(q, k, v, 0 * g, torch.ones_like(g))[0], LIMIT)


def test_chunks_without_g_do_not_decay():
    inputs = make_inputs()
    o, _ = fla.chunk_gdn(**inputs | {"g": None})
    assert_within(o, oracle.delta_rule(**inputs | {"g": 0 * inputs["g"]})[0], LIMIT)


@on(REFERENCE, TRITON)
@both
@pytest.mark.parametrize(
    ("K", "V", "v_first"), [(60, 100, False), (100, 32, True), (16, 60, False)]
)
def test_head_sizes_that_16_does_not_divide(target, rule, K, V, v_first):
    shapes = [(1, 9, 1, K), (1, 9, 1, K), (1, 9, 2, V), (1, 9, 2), (2, 2, K, V)]
    leaves = [torch.randn(shape, device=target.device, requires_grad=True) for shape in shapes]
    q, k, v, gate, state = leaves
    o, final = rule(
        q,
        k,
        v,
        g=-gate.exp(),
        beta=gate.sigmoid(),
        initial_state=state.mT if v_first else state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        state_v_first=v_first,
        cu_seqlens=torch.tensor([0, 4, 9], device=target.device),
    )
    assert o.is_contiguous() and final.is_contiguous()
    exact = (oracle.unit_rows(q), oracle.unit_rows(k), v, -gate.exp(), gate.sigmoid())
    both_ways = (
        (o, final.mT if v_first else final),
        oracle.delta_rule(*exact, None, state, [0, 4, 9]),
    )
    # With the results as their own cotangents, the gradient of k would all but cancel.
    cotangents = [torch.randn_like(x) for x in both_ways[0]]
    gots, wants = (
        [*results, *torch.autograd.grad(results, leaves, cotangents)] for results in both_ways
    )
    for got, want in zip(gots, wants, strict=True):
        assert_within(got, want, LIMIT)


@on(REFERENCE, TRITON)
@pytest.mark.parametrize(
    ("rule", "typed_as"), [(fla.chunk_gdn, "q"), (fla.fused_recurrent_gdn, "v")]
)
def test_mixed_dtypes_are_rounded_only_in_the_output(target, rule, typed_as):
    inputs = make_inputs(device=target.device)
    inputs["v"] = inputs["v"].bfloat16()
    o, state = rule(**inputs, output_final_state=True)
    want_o, want_state = oracle.delta_rule(**inputs)
    assert o.dtype == inputs[typed_as].dtype
    assert_within(o, want_o, LIMIT if typed_as == "q" else 2**-8)
    assert_within(state, want_state, LIMIT)
    with torch.autocast(target.device, torch.bfloat16):
        o, _ = rule(**inputs)
    assert_same_bits(o, rule(**inputs | {name: inputs[name].bfloat16() for name in "qk"})[0])


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_gate(has_bias):
    g, A_log = (30 * torch.randn(2, 5, 3)).bfloat16(), torch.randn(3, requires_grad=True)
    dt_bias = torch.randn(3).bfloat16() if has_bias else None
    got, want = fla.fused_gdn_gate(g, A_log, dt_bias), oracle.log_decay(g, A_log, dt_bias)
    assert_within(got, want, 1e-6)
    assert_within(*(torch.autograd.grad(x.sum(), A_log)[0] for x in (got, want)), 1e-6)
    assert_same_bits(fla.fused_gdn_gate(g, A_log, dt_bias, torch.half), got.half())
    with pytest.raises(ValueError, match="A_log must have shape"):
        fla.fused_gdn_gate(g, A_log[:1], dt_bias)


def test_hints_change_nothing():
    inputs = make_inputs() | {"cu_seqlens": torch.tensor(EDGES)}
    hints = {"cu_seqlens_cpu": torch.tensor(EDGES), "use_graph": True, "max_num_seqs": 3}
    hints |= {"chunk_indices": torch.zeros(4, 2), "disable_recompute": True, "chunk_size": 32}
    got, _ = fla.chunk_gdn(**inputs, **hints)
    assert_same_bits(got, fla.chunk_gdn(**inputs)[0])


@both
def test_keywords_that_transformers_forwards_are_tolerated(rule):
    inputs = make_inputs(5)
    forwarded = {"use_cache": True, "seq_idx": None, "cu_seq_lens_k": None, "max_length_q": 5}
    assert_same_bits(rule(**inputs, **forwarded)[0], rule(**inputs)[0])


@pytest.mark.parametrize(
    "rule, options, error",
    [
        (fla.chunk_gdn, {"gk": torch.zeros(1, 5, 2, 16)}, TypeError),
        (fla.chunk_gdn, {"initial_state_indices": torch.zeros(1)}, TypeError),
        (fla.chunk_gdn, {"use_qk_l2norm": True}, TypeError),
        (fla.chunk_gdn, {"k": torch.zeros(1, 5, 1, 12)}, ValueError),
        (fla.chunk_gdn, {"v": torch.zeros(1, 5, 2, 260)}, ValueError),
        (fla.chunk_gdn, {"v": torch.zeros(1, 5, 2, 32, dtype=torch.int32)}, TypeError),
        (fla.chunk_gdn, {"initial_state": torch.zeros(1, 2, 16, 30)}, ValueError),
        (fla.chunk_gdn, {"A_log": torch.zeros(2)}, ValueError),
        (fla.fused_recurrent_gdn, {"dt_bias": torch.zeros(2)}, ValueError),
        (fla.chunk_gdn, {"cp_context": object()}, NotImplementedError),
        (fla.chunk_gdn, {"return_intermediate_states": True}, NotImplementedError),
        (fla.chunk_gdn, {"chunk_size": 48}, ValueError),
        (fla.chunk_gdn, {"head_first": False}, NotImplementedError),
        (fla.chunk_gdn, {"allow_neg_eigval": True}, ValueError),
        (fla.chunk_gdn, {"use_gate_in_kernel": True}, ValueError),
        (fla.chunk_gdn, {"cu_seqlens_cpu": torch.tensor([0, 5])}, ValueError),
        (fla.chunk_gdn, {"state_v_first": True, "transpose_state_layout": True}, ValueError),
        (
            fla.chunk_gdn,
            {"max_num_seqs": 2, "use_graph": True, "cu_seqlens": torch.tensor([0, 5])},
            ValueError,
        ),
        (fla.fused_recurrent_gdn, {"gk": torch.zeros(1, 5, 2, 16)}, NotImplementedError),
        (fla.fused_recurrent_gdn, {"gv": torch.zeros(1, 5, 2, 32)}, NotImplementedError),
        (fla.fused_recurrent_gdn, {"beta": torch.zeros(1, 5, 2, 32)}, NotImplementedError),
        (fla.fused_recurrent_gdn, {"use_gate_in_kernel": True, "g": None}, ValueError),
        (fla.fused_recurrent_gdn, {"ssm_state_indices": None}, TypeError),
    ],
)
def test_an_option_that_cannot_be_honoured_names_itself(rule, options, error):
    with pytest.raises(error, match=next(iter(options))):
        rule(**make_inputs(5) | options)


@both
def test_compiles_and_exports_with_dynamic_counts(rule):
    class Call(torch.nn.Module):
        def forward(self, inputs, state, cu_seqlens):
            options = {"output_final_state": True, "state_v_first": True, "use_cache": True}
            return rule(**inputs, initial_state=state, cu_seqlens=cu_seqlens, **options)

    tokens, sequences = Dim("tokens"), Dim("sequences")
    example = (make_inputs(), torch.randn(3, 2, 32, 16), torch.tensor(EDGES))
    shapes = ({name: {1: tokens} for name in example[0]}, {0: sequences}, {0: sequences + 1})
    exported = torch.export.export(Call(), example, dynamic_shapes=shapes).module()
    compiled = torch.compile(Call(), backend="aot_eager", fullgraph=True, dynamic=True)
    other = (make_inputs(9), torch.randn(2, 2, 32, 16), torch.tensor([0, 4, 9]))
    for traced in (exported, compiled):
        assert_same_bits(traced(*other), Call()(*other))
