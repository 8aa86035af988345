"""Along which axes each op's work is independent: b is the batch, and h the heads or channels."""

import string
from collections.abc import Sequence

from gdn_ops.delta_rule.arguments import DIFFERENTIABLE as DELTA_RULE_INPUTS
from gdn_ops.distributed.strategies import Arguments, Layout, Rule, register
from gdn_ops.norm.arguments import DIFFERENTIABLE as NORM_INPUTS

Layouts = tuple[dict[str, Layout], Sequence[Layout | None]]

TOKENS, STATES, PARAMETERS = "b.h", "bh", "h"
# Every tensor argument of the ops over sequences, but for the indices, which are replicated.
SEQUENCE_LAYOUTS = {
    **dict.fromkeys(("q", "k", "v", "g", "beta", "x", "g_cumsum", "A"), TOKENS),
    **dict.fromkeys(("d_output", "dy", "d_sums", "dA", "dw", "du"), TOKENS),
    **dict.fromkeys(("initial_state", "d_final"), STATES),
    **dict.fromkeys(("A_log", "dt_bias", "weight", "bias"), PARAMETERS),
}
ROW_INPUTS = ("x", "x1", "residual", "gate", "summed", "dy", "dy1", "dsummed")


def _over_sequences(*results: str, final_state: bool = False) -> Rule:
    """Each result is laid out as the argument that it names, and is absent if that is."""

    def rule(arguments: Arguments) -> Layouts:
        layouts = SEQUENCE_LAYOUTS
        if arguments["cu_seqlens"] is not None:
            layouts = {name: layout.replace("b", ".") for name, layout in layouts.items()}
        outputs = [None if arguments[name] is None else layouts[name] for name in results]
        if final_state:
            outputs.append(layouts["initial_state"] if arguments["output_final_state"] else None)
        return layouts, outputs

    return rule


def _conv_backward(arguments: Arguments) -> Layouts:
    """The channels of a gradient in parts cannot be cut as those of x are."""
    layouts, outputs = _over_sequences("x", "weight", "bias", "initial_state")(arguments)
    if arguments["dy1"] is None and arguments["dy2"] is None:
        return layouts, outputs
    layouts = {name: layout.replace("h", ".") for name, layout in layouts.items()}
    layouts |= dict.fromkeys(("dy1", "dy2"), layouts["dy"])
    return layouts, [layout and layout.replace("h", ".") for layout in outputs]


def _delta_rule_on_pool(arguments: Arguments) -> Layouts:
    layouts = dict.fromkeys(("q", "k", "v", "out"), "..h") | {"A_log": "h", "dt_bias": "h"}
    layouts |= {"pool": ".h", "token_pool": ".h"}
    layouts |= {name: _last(min(arguments[name].ndim, 3)) for name in "ab"}
    return layouts, [] if "out" in arguments else ["..h"]


def _conv_on_pool(arguments: Arguments) -> Layouts:
    x = _last(arguments["x"].ndim)
    return {"x": x, "pool": ".h", "weight": "h", "bias": "h"}, [x]


def _conv_on_drafts(arguments: Arguments) -> Layouts:
    layouts, results = _conv_on_pool(arguments)
    return layouts | {"pool": _last(arguments["pool"].ndim - 1), "source_pool": ".h"}, results


def _attention_layouts(arguments: Arguments) -> dict[str, Layout]:
    pages = TOKENS if arguments["page_table"] is None else "..h"
    layouts = {
        **dict.fromkeys(("q", "gate", "output", "d_output"), TOKENS),
        **dict.fromkeys(("key_lengths", "key_starts", "page_table"), "b"),
        **{"k": pages, "v": pages, "lse": STATES},
    }
    if arguments["cu_seqlens"] is not None:
        return {name: layout.replace("b", ".") for name, layout in layouts.items()}
    return layouts


def _attention(arguments: Arguments) -> Layouts:
    layouts = _attention_layouts(arguments)
    return layouts, [layouts["output"], layouts["lse"]]


def _attention_backward(arguments: Arguments) -> Layouts:
    layouts = _attention_layouts(arguments)
    d_gate = None if arguments["gate"] is None else layouts["gate"]
    return layouts, [*(layouts[name] for name in "qkv"), d_gate]


def _whole_step(arguments: Arguments) -> Layouts:
    """A head's channels lie in three places of qkv and conv_pool, and a slot may be any row's."""
    return {}, [""]


def _last(ndim: int) -> Layout:
    return "h".rjust(ndim, ".")


def _rows(arguments: Arguments) -> tuple[dict[str, Layout], Layout]:
    """A norm's inputs, and the layout of its x: any dimension but the last may be cut."""
    x = arguments["dy" if "dy" in arguments else "x"]
    rows, rowscale = string.ascii_letters[: x.ndim - 1], arguments.get("rowscale")
    if rowscale is not None and tuple(rowscale.shape[: x.ndim - 1]) != tuple(x.shape[:-1]):
        rows = ""
    return dict.fromkeys((*ROW_INPUTS, "rowscale"), rows), rows


def _one_norm(arguments: Arguments) -> Layouts:
    layouts, rows = _rows(arguments)
    return layouts, [rows]


def _gated_norm_backward(arguments: Arguments) -> Layouts:
    layouts, rows = _rows(arguments)
    has_gradient = arguments["weight"] is not None and arguments["weight_needs_grad"]
    return layouts, [rows, rows, "" if has_gradient else None]


def _fused_norm(arguments: Arguments) -> Layouts:
    if arguments["dropout_p"] > 0:
        # A mask follows from the seed and the row's place in the local tensor.
        raise ValueError(f"dropout_p must be 0 for DTensors, got {arguments['dropout_p']}")
    layouts, rows = _rows(arguments)
    y1 = None if arguments["weight1"] is None else rows
    summed = rows if arguments["prenorm"] or arguments["residual"] is not None else None
    return layouts, [rows, y1, summed, None, None]


def _fused_norm_backward(arguments: Arguments) -> Layouts:
    layouts, _ = _rows(arguments)
    wanted = zip(NORM_INPUTS, arguments["gradient_dtypes"], strict=True)
    return layouts, [layouts.get(name, "") for name, code in wanted if code]


RULES: dict[str, Rule] = {
    "chunk_gated_delta_rule": _over_sequences("v", final_state=True),
    "recurrent_gated_delta_rule": _over_sequences("v", final_state=True),
    "_chunk_gated_delta_rule_backward": _over_sequences(*DELTA_RULE_INPUTS),
    "causal_conv1d": _over_sequences("x", final_state=True),
    "_causal_conv1d_gradients": _conv_backward,
    "chunk_gate_cumsum": _over_sequences("g"),
    "_chunk_gate_cumsum_backward": _over_sequences("g"),
    "wy_inverse": _over_sequences("beta"),
    "_wy_inverse_backward": _over_sequences("k", "beta", "g_cumsum"),
    "recompute_w_u": _over_sequences("v", "v"),
    "_recompute_w_u_backward": _over_sequences("k", "v", "beta", "g_cumsum", "A"),
    **{
        f"gated_delta_rule_{name}{form}": _delta_rule_on_pool
        for name in ("update", "prefill", "verify")
        for form in ("", "_into")
    },
    "causal_conv1d_update": _conv_on_pool,
    "causal_conv1d_prefill": _conv_on_pool,
    "causal_conv1d_verify": _conv_on_drafts,
    "decode_step": _whole_step,
    "deferred_decode_step": _whole_step,
    "verify_drafts": _whole_step,
    "accept_drafts": _whole_step,
    "flush_ring": _whole_step,
    "gqa_attention": _attention,
    "_attention_backward": _attention_backward,
    "l2norm": _one_norm,
    "_l2norm_backward": _one_norm,
    "gated_rms_norm": _one_norm,
    "_gated_rms_norm_backward": _gated_norm_backward,
    "layer_norm": _fused_norm,
    "rms_norm": _fused_norm,
    "_layer_norm_backward": _fused_norm_backward,
}


def register_rules() -> None:
    for name, rule in RULES.items():
        register(name, rule)
