import pytest
import torch
from torch.export import Dim

from gdn_ops.adapters import fla
from tests.delta_rule import oracle
from tests.harness.compare import assert_same_bits, assert_within
from tests.harness.signatures import signature

both = pytest.mark.parametrize("rule", [fla.chunk_kda, fla.fused_recurrent_kda])
EDGES = [0, 3, 3, 21]
LIMIT = 2e-5


def make_inputs(tokens=21, K=16, V=32):
    shapes = {"q": (1, K), "k": (1, K), "v": (2, V), "g": (2, K), "beta": (2,)}
    x = {name: torch.rand(1, tokens, *shape) for name, shape in shapes.items()}
    return x | {"k": oracle.unit_rows(x["k"] - 0.5).float(), "g": -x["g"]}


def test_signatures_are_fla_s():
    assert signature(fla.chunk_kda) == (
        "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, "
        "use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, "
        "use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, safe_gate=False, "
        "lower_bound=None, disable_recompute=False, return_intermediate_states=False, "
        "state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None, "
        "use_graph=False, max_num_seqs=None, **kwargs"
    )
    assert signature(fla.fused_recurrent_kda) == (
        "q, k, v, g, beta, A_log=None, dt_bias=None, scale=None, initial_state=None, "
        "output_final_state=False, use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, "
        "use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, lower_bound=None, "
        "state_v_first=False, cu_seqlens=None, **kwargs"
    )


@both
def test_defaults(rule):
    inputs = make_inputs()
    o, state = rule(**inputs)
    assert state is None
    assert_within(o, oracle.delta_rule(**inputs)[0], LIMIT)


@both
@pytest.mark.parametrize(
    ("K", "V", "lower_bound", "v_first"),
    [(16, 32, None, "state_v_first"), (20, 24, -5, "transpose_state_layout")],
)
def test_every_option_takes_effect(rule, K, V, lower_bound, v_first):
    inputs = make_inputs(K=K, V=V)
    inputs |= {"A_log": torch.randn(1, 1, 2, 1), "dt_bias": torch.randn(2 * K)}
    inputs["initial_state"] = torch.randn(3, 2, V, K)
    q, k, v, g, beta, A_log, dt_bias, state = leaves = [x.requires_grad_() for x in inputs.values()]
    o, final = rule(
        **inputs,
        **{v_first: True},
        scale=0.7,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        lower_bound=lower_bound,
        cu_seqlens=torch.tensor(EDGES),
    )
    assert o.is_contiguous() and final.is_contiguous()
    decay = oracle.channel_log_decay(g, A_log.flatten(), dt_bias, lower_bound)
    exact = (oracle.unit_rows(q), oracle.unit_rows(k), v, decay, 2 * beta.sigmoid())
    gots, wants = (
        [*results, *torch.autograd.grad(sum(x.square().sum() for x in results), leaves)]
        for results in ((o, final.mT), oracle.delta_rule(*exact, 0.7, state.mT, EDGES))
    )
    for got, want in zip(gots, wants, strict=True):
        assert_within(got, want, LIMIT)


@both
@pytest.mark.parametrize("lower_bound", [None, -2.0])
def test_a_raw_gate_needs_no_parameters(rule, lower_bound):
    inputs = make_inputs()
    o, _ = rule(**inputs, use_gate_in_kernel=True, lower_bound=lower_bound)
    g = oracle.channel_log_decay(inputs["g"], torch.zeros(2), None, lower_bound)
    assert_within(o, oracle.delta_rule(**inputs | {"g": g})[0], LIMIT)


@pytest.mark.parametrize(
    ("rule", "dtype"), [(fla.chunk_kda, torch.float32), (fla.fused_recurrent_kda, torch.bfloat16)]
)
def test_the_output_has_the_dtype_of_fla_s(rule, dtype):
    inputs = make_inputs()
    assert rule(**inputs | {"v": inputs["v"].bfloat16()})[0].dtype == dtype


def test_hints_and_the_keywords_of_transformers_change_nothing():
    inputs = make_inputs() | {"cu_seqlens": torch.tensor(EDGES)}
    inputs["g"] = 20 * inputs["g"]  # beyond what `safe_gate` promises
    hints = {"cu_seqlens_cpu": torch.tensor(EDGES), "use_graph": True, "max_num_seqs": 3}
    hints |= {"safe_gate": True, "disable_recompute": True, "chunk_size": 32}
    got, _ = fla.chunk_kda(**inputs, **hints, use_cache=True, input_ids=None)
    assert_same_bits(got, fla.chunk_kda(**inputs)[0])


RAW = {"use_gate_in_kernel": True}
FAULTS = [
    ({"g": torch.zeros(1, 5, 2)}, ValueError),
    ({"g": torch.zeros(1, 5, 1, 16)}, ValueError),
    ({"g": None}, TypeError),
    ({"beta": torch.zeros(1, 5, 2, 32)}, NotImplementedError),
    ({"A_log": torch.zeros(2)}, ValueError),
    ({"dt_bias": torch.zeros(32)}, ValueError),
    ({"lower_bound": -5.0}, ValueError),
    ({"A_log": torch.zeros(3), **RAW}, ValueError),
    ({"dt_bias": torch.zeros(2), **RAW}, ValueError),
    ({"dt_bias": torch.zeros(32), **RAW, **make_inputs(5, K=12)}, ValueError),
    ({"lower_bound": 5.0, **RAW}, ValueError),
    ({"allow_neg_eigval": True}, ValueError),
    ({"state_v_first": True, "transpose_state_layout": True}, ValueError),
    ({"ssm_state_indices": None}, TypeError),
]
CHUNK_FAULTS = [
    ({"safe_gate": True, **RAW}, ValueError),
    ({"cp_context": object()}, NotImplementedError),
    ({"return_intermediate_states": True}, NotImplementedError),
    ({"chunk_size": 16}, ValueError),
    ({"cu_seqlens_cpu": torch.tensor([0, 5])}, ValueError),
    ({"max_num_seqs": 2, "use_graph": True, "cu_seqlens": torch.tensor([0, 5])}, ValueError),
]


@pytest.mark.parametrize(
    "rule, options, error",
    [
        *((fla.chunk_kda, *fault) for fault in FAULTS + CHUNK_FAULTS),
        *((fla.fused_recurrent_kda, *fault) for fault in FAULTS),
        (fla.fused_recurrent_kda, {"safe_gate": True}, TypeError),
        (fla.chunk_gdn, {"g": torch.zeros(1, 5, 2, 16)}, ValueError),
    ],
)
def test_an_option_that_cannot_be_honoured_names_itself(rule, options, error):
    with pytest.raises(error, match=rf"\b{next(iter(options))}\b"):
        rule(**make_inputs(5) | options)


@pytest.mark.slow
@both
def test_compiles_and_exports_with_any_token_count(rule):
    class Call(torch.nn.Module):
        def forward(self, inputs):
            return rule(**inputs, **RAW, lower_bound=-5.0, output_final_state=True)

    example, tokens = make_inputs(), Dim("tokens")
    shapes = ({name: {1: tokens} for name in example},)
    exported = torch.export.export(Call(), (example,), dynamic_shapes=shapes).module()
    compiled = torch.compile(Call(), backend="aot_eager", fullgraph=True, dynamic=True)
    other = make_inputs(9)
    for traced in (exported, compiled):
        assert_same_bits(traced(other), Call()(other))
